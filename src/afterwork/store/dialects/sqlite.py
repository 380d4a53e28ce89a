"""SQLite: one writer at a time, in WAL mode with every commit synced."""

import os
import re
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import (
    URL,
    BigInteger,
    Column,
    ColumnElement,
    Engine,
    Executable,
    Index,
    Table,
    func,
    literal_column,
    select,
    text,
)
from sqlalchemy.dialects import sqlite

from afterwork.model.errors import (
    AfterworkError,
    ConfigError,
    DatabaseError,
    DatabaseTimeout,
    DatabaseUnavailable,
    NotMigrated,
    RowRefused,
)
from afterwork.model.forks import at_fork
from afterwork.store.bounded_reads import bounded_addresses
from afterwork.store.dialects import sqlite_wal
from afterwork.store.dialects.base import LOCK_WAIT, Dialect, Mode, Take, on_conflict
from afterwork.store.session import Params, Session

OLDEST = (3, 34)  # the oldest that was tested; before 3.32 a statement takes too few parameters
_LOCK_POLL = 0.0005
_WATCH_INTERVAL = 0.005
_ROWS_PER_INSERT = 100


class _ForkGate:
    """Lets a fork happen only while this process has no SQLite connection open.

    A child inherits SQLite's memory of its file locks but not the locks, so the parent could delete
    the write-ahead log under it, and with it jobs that the child had committed.
    """

    def __init__(self) -> None:
        self.engines: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._reset()
        at_fork(before=self._close_all, after_in_parent=self._reopen, after_in_child=self._reset)

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            while self.forks_waiting and thread not in self._users:
                self._changed.wait()
            self._users.append(thread)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._users.remove(threading.get_ident())
            if self.forks_waiting:
                self._changed.notify_all()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._users: list[int] = []
        self.forks_waiting = 0

    def _close_all(self) -> None:
        with self._changed:
            self.forks_waiting += 1
            self._changed.wait_for(lambda: set(self._users) <= {threading.get_ident()})
            for engine in self.engines:
                engine.dispose()

    def _reopen(self) -> None:
        with self._changed:
            self.forks_waiting -= 1
            self._changed.notify_all()


_gate = _ForkGate()


class SQLite(Dialect):
    name = "sqlite"
    # Rounded, because the float may fall just short of its millisecond, which would set a process's clock back.
    now = literal_column("CAST(round((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000", BigInteger)
    driver_error = sqlite3.Error
    concurrent_writers = False
    in_use = _gate
    compiler = sqlite.dialect(paramstyle="named")

    def __init__(self, url: URL) -> None:
        super().__init__(url)
        self._checkpoints_by_hand = sqlite_wal.has_reset_bug(sqlite3.sqlite_version_info)

    def create_engine(self) -> Engine:
        engine = super().create_engine()
        _gate.engines.add(engine)
        return engine

    def exists(self) -> bool:
        return os.path.exists(str(self.url.database))

    def connect_args(self) -> dict[str, Any]:
        return {"timeout": LOCK_WAIT}

    def prepare_connection(self, driver: sqlite3.Connection) -> None:
        _require_features(driver)
        if driver.execute("PRAGMA encoding").fetchall() != [("UTF-8",)]:
            raise ConfigError(f"{self.url.database} is a UTF-16 database; Afterwork needs UTF-8.")
        _when_unlocked(driver, "PRAGMA journal_mode=WAL")
        driver.execute("PRAGMA synchronous=FULL")
        driver.execute("PRAGMA cache_size=-16000")
        driver.execute("PRAGMA journal_size_limit=67108864")
        if self._checkpoints_by_hand:
            sqlite_wal.stop_automatic_checkpoints(driver)
            self._real_path = os.path.realpath(str(self.url.database))  # the log lies beside a link's target

    def begin(self, session: Session, mode: Mode, lock_wait: float = LOCK_WAIT) -> bool:
        # There is one lock, so giving up early would let no other work go first.
        if mode == "write":
            _when_unlocked(session.driver, "BEGIN IMMEDIATE")
            if self._checkpoints_by_hand and sqlite_wal.checkpoint_is_due(self._real_path):
                sqlite_wal.checkpoint(self._real_path)
                # Only a transaction that begins after the checkpoint starts the log afresh.
                session.driver.execute("ROLLBACK")
                _when_unlocked(session.driver, "BEGIN IMMEDIATE")
        elif mode == "snapshot":
            session.driver.execute("BEGIN")
        return mode != "probe"

    def classify(self, error: Exception) -> type[AfterworkError]:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_INTERRUPT):
            return DatabaseTimeout
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL):
            return DatabaseUnavailable
        if code in (sqlite3.SQLITE_CONSTRAINT, sqlite3.SQLITE_TOOBIG):
            return RowRefused
        return NotMigrated if "no such table: afterwork_" in str(error) else DatabaseError

    def find_column(self, table: str, name: str) -> Executable:
        return text("SELECT 1 FROM pragma_table_info(:table) WHERE name = :name").bindparams(table=table, name=name)

    def find_index(self, name: str) -> Executable:
        return text("SELECT 1 FROM sqlite_master WHERE name = :name").bindparams(name=name)

    def taker(self, index: Index, where: ColumnElement[bool], change: dict[str, Any] | None = None) -> Take:
        table, order = index.table, index.expressions[-1]
        assert table is not None
        address: ColumnElement[Any] = literal_column("rowid")
        # The batch comes as one row, because each row would hand the interpreter's lock to other threads.
        lines = sa.cast(func.group_concat(table.c.record, "\n"), sa.LargeBinary)
        batch = select(func.json_group_array(address), func.json_group_array(order), lines)
        read = self.compile(batch.where(address.in_(bounded_addresses(index, where, address))))
        chosen = address.in_(select(func.json_each(sa.bindparam("addresses")).table_valued("value")))
        write = self.compile((sa.delete(table) if change is None else sa.update(table).values(change)).where(chosen))

        def take(session: Session, params: Params) -> list[tuple[int, bytes]]:
            [(addresses, keys, records)] = self.fetch(session, read, params)
            if records is None:
                return []
            self.fetch(session, write, {**params, "addresses": addresses})
            return list(zip(msgspec.json.decode(keys), records.split(b"\n"), strict=True))

        return take

    def unindexed(self, column: Column[Any]) -> ColumnElement[Any]:
        return sa.UnaryExpression(column, operator=sa.sql.operators.custom_op("+"), type_=column.type)

    def payload_contains(self, record: Any, needle: bytes) -> ColumnElement[bool]:
        # GLOB leaps to a plain first character, where instr() steps. Its patterns may not be long.
        escaped = re.sub(r"[*?[]", r"[\g<0>]", needle.decode().lstrip('*?["')[:200])
        return sa.cast(record, sa.Text).bool_op("GLOB")(f"*{escaped}*")

    def id_list(self, ids: list[str]) -> object:
        return msgspec.json.encode(ids).decode()

    def among_listed(self, column: Column[Any], name: str | None, value: object = None) -> ColumnElement[bool]:
        return column.in_(select(func.json_each(sa.bindparam(name, value, sa.String)).table_valued("value")))

    def insert(self, session: Session, table: Table, columns: tuple[str, ...], rows: Iterable[Sequence[Any]]) -> None:
        # Many rows to a statement, because each statement hands the interpreter's lock to other threads.
        head, marks = f"INSERT INTO {table.name} ({','.join(columns)}) VALUES ", f"({','.join('?' * len(columns))})"
        remaining = iter(rows)
        while some := list(islice(remaining, _ROWS_PER_INSERT)):
            session.driver.execute(head + ",".join([marks] * len(some)), [*chain.from_iterable(some)])

    def insert_one(self, session: Session, table: Table, columns: tuple[str, ...], row: Sequence[Any]) -> None:
        self.begin(session, "write")
        self.insert(session, table, columns, [row])
        session.driver.execute("COMMIT")

    def build_upsert(self, table: Table, replace: Sequence[str], add: Sequence[str]) -> Executable:
        return on_conflict(sqlite.insert(table), replace, add)

    def make_way(self) -> None:
        time.sleep(1.5 * _LOCK_POLL)

    def watch(self, engine: Engine, wake: Callable[[], None], stop: threading.Event) -> None:
        while not stop.is_set():
            with _gate, closing(engine.raw_connection()) as pooled:
                cursor, seen = pooled.cursor(), None
                while not _gate.forks_waiting and not stop.is_set():
                    # It changes whenever another connection commits, and reads only shared memory.
                    version = cursor.execute("PRAGMA data_version").fetchall()
                    if version != seen:
                        seen = version
                        wake()
                    time.sleep(_WATCH_INTERVAL)


def _require_features(driver: sqlite3.Connection) -> None:
    needed = f"Afterwork needs SQLite {OLDEST[0]}.{OLDEST[1]} or newer, with its JSON functions"
    if sqlite3.sqlite_version_info < OLDEST:
        raise ConfigError(f"{needed}, but this Python has {sqlite3.sqlite_version}.")
    try:
        driver.execute("SELECT json('1')").fetchall()
    except sqlite3.OperationalError as error:
        if "no such function" not in str(error):
            raise
        raise ConfigError(f"{needed}, but this Python's was built without them.") from None


def _when_unlocked(driver: sqlite3.Connection, sql: str) -> None:
    # SQLite's own wait backs off to 100 ms between tries, and so loses every race to a busy writer.
    driver.execute("PRAGMA busy_timeout=0")
    deadline = time.monotonic() + LOCK_WAIT
    try:
        while True:
            try:
                driver.execute(sql)
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(_LOCK_POLL)
    finally:
        driver.execute(f"PRAGMA busy_timeout={LOCK_WAIT * 1000:.0f}")
