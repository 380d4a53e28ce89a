"""A pool of connections to one database, and the ways to use one."""

import random
import threading
import time
import weakref
from collections.abc import Callable
from itertools import count
from typing import Any, TypeVar

from sqlalchemy import event, select
from sqlalchemy.exc import DBAPIError, DisconnectionError

from afterwork.model.clock import Clock, elapsed
from afterwork.model.errors import AfterworkError, DatabaseBusy, DatabaseUnavailable, NotMigrated
from afterwork.model.forks import at_fork
from afterwork.model.instants import SECOND
from afterwork.store import migrations
from afterwork.store.dialects import dialect_for
from afterwork.store.dialects.base import LOCK_WAIT, Dialect, Mode
from afterwork.store.kept_connection import LAST_USED, TRUSTED_IDLE, KeptConnection
from afterwork.store.migrations import Identity, Role
from afterwork.store.session import Plan
from afterwork.store.transaction import Tx
from afterwork.store.urls import describe, parse_url

_T = TypeVar("_T")

# In seconds: how long a process trusts the version and time that it read, and how long `migrate` waits for workers.
VERSION_CHECK = 5.0
_WORKERS_STOP = 60.0
_DEADLOCK_RETRIES = 20
_ROUND_TRIPS_KEPT = 60

_open: "weakref.WeakSet[Database]" = weakref.WeakSet()
_inherited_pools: list[object] = []


class Database:
    def __init__(self, url: str, clock: Clock, role: Role = "queue", signing_key: str = "") -> None:
        parsed = parse_url(url)
        self.label = describe(parsed)
        self.clock = clock
        self.dialect = self._choose_dialect(dialect_for(parsed))
        self.engine = self.dialect.create_engine()
        self.kept = KeptConnection(self.engine)
        self._role = role
        self.signing_key = signing_key
        self._identity: Identity | None = None
        self._checked_at = 0.0, 0.0
        self._round_trips: tuple[float, ...] = ()
        # A worker checks the version itself, and must still write its outcomes once it has found itself too old.
        self.workers: set[str] = set()
        self.before_use: Callable[[], None] | None = None  # for the test sandbox
        self.before_write: Callable[[], None] | None = None  # for a framework, whose transaction may have the lock
        event.listen(self.engine, "checkin", _note_idle)
        event.listen(self.engine, "checkout", self._ping_if_idle)
        _open.add(self)

    def read(self, work: Callable[[Tx], _T]) -> _T:
        """No transaction: each statement stands, and commits, alone."""
        return self._run_when_ready(work, None)

    def probe(self, work: Callable[[Tx], _T]) -> _T:
        """Like `read`, for queries that must use an index whatever the statistics say."""
        return self._run_when_ready(work, "probe")

    def snapshot(self, work: Callable[[Tx], _T]) -> _T:
        return self._run_when_ready(work, "snapshot")

    def write(self, work: Callable[[Tx], _T], lock_wait: float = LOCK_WAIT) -> _T:
        """One transaction. After a deadlock `work` runs again, so it must keep no state of its own."""
        if self.before_write:
            self.before_write()
        for attempt in count(1):
            try:
                return self._run_when_ready(work, "write", lock_wait)
            except DatabaseBusy:
                if attempt == _DEADLOCK_RETRIES:
                    raise
                time.sleep(random.uniform(0, 0.005 * attempt))
        raise AssertionError

    def now(self) -> int:
        """The time, straight after a reading of the database's clock."""
        self.read(lambda tx: tx.run(self.synchronise()))
        return self.clock.micros()

    def synchronise(self) -> Plan[None]:
        if self._role == "queue":
            asked_at = elapsed()
            self.clock.synchronise(int((yield select(self.dialect.now), None)[0][0]), asked_at)
            self._round_trips = (*self._round_trips[-_ROUND_TRIPS_KEPT:], (elapsed() - asked_at) / SECOND)

    @property
    def round_trip(self) -> float:
        """In seconds. The least of many, because a busy interpreter makes most look slow."""
        return min(self._round_trips, default=0)

    @property
    def identity(self) -> Identity:
        return self.fresh_identity or self.check_version()

    @property
    def fresh_identity(self) -> Identity | None:
        # By both clocks, because the monotonic one stands still while a machine sleeps.
        age = max(time.monotonic() - self._checked_at[0], abs(time.time() - self._checked_at[1]))
        return self._identity if self.workers or age < VERSION_CHECK else None

    def check_version(self) -> Identity:
        """Raises unless this release may use the database. A SQLite file is migrated first, if need be."""
        found = self.stored_identity()
        if self.migrates_itself(found):
            self._apply_migrations("queue")
            found = self.stored_identity()
        if found:
            self._run(lambda tx: tx.run(self.synchronise()), None)
        return self.accept(found)

    def migrates_itself(self, found: Identity | None) -> bool:
        # A tier's file that is not there may be on a disk that is not mounted.
        return self.dialect.name == "sqlite" and (
            found.version < migrations.VERSION if found else self._role == "queue"
        )

    def accept(self, found: Identity | None) -> Identity:
        self._identity, self._checked_at = (
            migrations.require_current(found, self.label),
            (time.monotonic(), time.time()),
        )
        return self._identity

    def require_queue(self, action: str) -> None:
        self.identity.require_queue(self.label, action)

    def stored_identity(self) -> Identity | None:
        if not self.dialect.exists():
            return None
        return self._run(lambda tx: tx.run(migrations.read_identity(tx.dialect)), None)

    def missing_migrations(self) -> int:
        identity = self.stored_identity()
        migrations.refuse_newer(identity, self.label)
        return max(0, migrations.VERSION - (identity.version if identity else 0))

    def migrate(self, role: Role) -> int:
        """Applies the missing migrations, and returns how many there were."""
        if self._run(lambda tx: tx.run(migrations.announce(tx.dialect)), "write"):
            time.sleep(VERSION_CHECK)
            deadline = time.monotonic() + _WORKERS_STOP
            while time.monotonic() < deadline and self._run(
                lambda tx: tx.run(migrations.outdated_workers(tx.dialect)), None
            ):
                time.sleep(0.1)
        return self._apply_migrations(role)

    def watch(self, wake: Callable[[], None], stop: threading.Event) -> None:
        """Calls `wake` whenever there may be new work, until stopped."""
        try:
            self.dialect.watch(self.engine, wake, stop)
        except self.dialect.driver_error as error:
            raise self.translate(error) from error

    def close(self) -> None:
        self.engine.dispose()

    def close_if_used(self) -> None:
        if self.kept.slot or self.engine.pool.checkedin():  # type: ignore[attr-defined]
            self.close()

    def translate(self, error: Exception) -> AfterworkError:
        kind = self.dialect.classify(error)
        cause = " ".join(self.dialect.cause(error).split()).rstrip(".?")
        if kind is NotMigrated:
            return migrations.not_migrated(self.label)
        if kind is DatabaseUnavailable:
            return kind(f"Cannot reach {self.label}: {cause}.")
        return kind(f"{self.label} refused a statement: {cause}.")

    def _choose_dialect(self, dialect: Dialect) -> Dialect:
        return dialect

    def _apply_migrations(self, role: Role) -> int:
        return self._run(lambda tx: migrations.migrate(tx, role, self.label), "write")

    def _run_when_ready(self, work: Callable[[Tx], _T], mode: Mode | None, lock_wait: float = LOCK_WAIT) -> _T:
        if self.before_use:
            self.before_use()
        if self.fresh_identity is None:
            self.check_version()
        return self._run(work, mode, lock_wait)

    def _run(self, work: Callable[[Tx], _T], mode: Mode | None, lock_wait: float = LOCK_WAIT) -> _T:
        try:
            return self._run_once(work, mode, lock_wait)
        except DatabaseUnavailable as error:
            if not self._is_demotion(error.__cause__):
                raise
        # That server wrote nothing, and a new connection may find the primary.
        return self._run_once(work, mode, lock_wait)

    def _is_demotion(self, cause: BaseException | None) -> bool:
        return isinstance(cause, self.dialect.driver_error) and self.dialect.is_read_only(cause)

    def _run_once(self, work: Callable[[Tx], _T], mode: Mode | None, lock_wait: float) -> _T:
        dialect = self.dialect
        try:
            with dialect.in_use:
                self.kept.release()
                pool = self.engine.pool
                tx = Tx(self.engine.connect(), dialect, pool)
                tx.signing_key = self.signing_key
                try:
                    begun = mode is not None and dialect.begin(tx, mode, lock_wait)
                    result = work(tx)
                    if tx.before_commit and self._role == "queue":
                        tx.before_commit(tx)
                    if begun and not tx.take_opening():
                        dialect.run(tx, "COMMIT")
                except BaseException as error:
                    self.abandon(tx, error)
                    raise
                finally:
                    if not tx.is_kept:
                        tx.connection.close()
                return result
        except DBAPIError as error:
            raise self.translate(error.orig if isinstance(error.orig, Exception) else error) from error.orig
        except dialect.driver_error as error:
            raise self.translate(error) from error

    def abandon(self, tx: Tx, error: BaseException) -> None:
        tx.take_opening()
        if tx.connection.invalidated:
            return
        cause = error.orig if isinstance(error, DBAPIError) else error
        try:
            if self._is_demotion(cause):
                self.engine.dispose()  # after a failover, only new connections find the primary
            # After an interrupt the driver may be in mid-message, and only closing is safe.
            elif isinstance(error, Exception):
                return self.dialect.rollback(tx)
        except self.dialect.driver_error:
            self.engine.dispose()  # the server went away, and took the idle connections with it
        tx.connection.invalidate()

    def _ping_if_idle(self, driver: Any, entry: Any, _proxy: object) -> None:
        if time.monotonic() - entry.info.get("idle_since", float("inf")) > TRUSTED_IDLE:
            try:
                self.engine.dialect.do_ping(driver)
            except self.dialect.driver_error as error:
                raise DisconnectionError from error


def _note_idle(_driver: object, entry: Any) -> None:
    entry.info["idle_since"] = entry.info.pop(LAST_USED, None) or time.monotonic()


def _drop_parent_connections() -> None:
    for database in _open:
        # Kept alive, because a driver that collects a connection may say goodbye on the parent's socket.
        _inherited_pools.append((database.engine.pool, database.kept.slot))
        database.kept.slot = []
        database.engine.dispose(close=False)


at_fork(after_in_child=_drop_parent_connections)
