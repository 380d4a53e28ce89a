"""Moves a whole queue to another database. At no time do both take work, and a kill at any point loses nothing.

The old database's role goes from "queue" to "moving" to "moved", and the new one's from "arriving" to "queue".
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
from sqlalchemy import Table

from afterwork.archive.context import ArchiveContext
from afterwork.archive.tiers import custody
from afterwork.model.errors import (
    Conflict,
    DatabaseError,
    DatabaseTimeout,
    DatabaseUnavailable,
    InvalidInput,
    OutOfStep,
    TierUnavailable,
    VerificationFailed,
)
from afterwork.model.ids import new_id
from afterwork.model.job import LOCAL
from afterwork.model.results import MoveResult, OnProgress
from afterwork.store import journal, meta, tables, unique_keys, whole_tables, workers
from afterwork.store.database import Database
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx
from afterwork.store.whole_tables import Key, Row

_CANCEL = "`afterwork move --cancel`"
# A database with a row in one of these is in use. `migrate` alone may have written to the others.
_CONTENTS = (tables.jobs, tables.finished, tables.segments, tables.schedules, tables.holds, tables.erased)
_SETTING_UP = ("migrate", "floor", "spare")


class _Ticket(NamedTuple):
    """Ties the two databases together. The old one keeps it as "moved_to", and the new one as "moved_from"."""

    id: str
    source: str  # the queue's name
    target: str  # a label, which has no password


class QueueMove:
    def __init__(self, context: ArchiveContext, url: str, by: str, on_progress: OnProgress | None) -> None:
        self._old = context
        tiers = context.settings.tiers
        self._new = ArchiveContext(replace(context.settings, tiers=tiers | {LOCAL: replace(tiers[LOCAL], url=url)}))
        self._by = by
        self._on_progress = on_progress or (lambda done, total: None)
        self._done = self._total = 0
        self._stands_still = False

    def run(self) -> MoveResult:
        old, new = self._old.db, self._new.db
        try:
            if not old.dialect.exists():
                raise InvalidInput(f"{old.label} does not exist.")
            ticket = self._resume() if old.check_version().role in ("moving", "moved") else self._begin()
            if old.check_version().role == "moving":
                self._stands_still = True
                self._freeze()
            rows = {table: old.read(lambda tx: whole_tables.count(tx, table)) for table in whole_tables.portable()}  # noqa: B023
            if old.identity.role == "moving":
                self._total = 2 * sum(rows.values())
                for table in rows:
                    self._copy(table)
                for table in rows:
                    self._check(table)
                self._commit(ticket)
                self._stands_still = False
            if new.check_version().role == "arriving":
                self._open_for_work()
            if new.check_version().role == "queue":
                self._hand_over_tiers()
            return MoveResult(new.label, {table.name: count for table, count in rows.items()})
        except DatabaseError as error:
            if self._stands_still:
                advice = f"The queue takes no work until you run the move again, or {_CANCEL}."
                raise type(error)(f"{error} {advice}") from error
            raise
        finally:
            self._new.tiers.close()
            new.close()

    def _begin(self) -> _Ticket:
        old, new = self._old.db, self._new.db
        old.require_queue("be moved")
        _require_no_workers(old)
        for error in (self._old.tiers.check() or self._old.tiers.sync()).values():
            raise error
        if found := new.stored_identity():
            self._require_unused(found.role, found.name)
        new.migrate("queue")
        self._old.log.flush()
        ticket = _Ticket(new_id(), old.identity.name, new.label)
        new.write(lambda tx: self._reserve(tx, ticket))
        old.write(lambda tx: _change_role(tx, "queue", "moving", moved_to=ticket))
        return ticket

    def _require_unused(self, role: str, name: str) -> None:
        old, new = self._old.db, self._new.db
        if role == "arriving":  # left by a move that was cancelled, or killed at its very start
            left = new.read(lambda tx: _ticket(tx, "moved_from"))
            if left is None or left.source != old.identity.name:
                raise Conflict(f"Another queue is being moved to {new.label}.")
        elif name == old.identity.name and role == "queue":
            raise Conflict(f"{new.label} is this queue's own database, or a copy of it; move to an empty one.")
        elif role != "queue":
            raise Conflict(f"{new.label} is an archive, or the former home of a queue; move to an empty database.")

    def _reserve(self, tx: Tx, ticket: _Ticket) -> None:
        meta.lock_for_adding_history(tx)
        if meta.get(tx, "role") == "queue":
            has_past = any(journal.last_at(tx, action) for action in journal.ACTIONS if action not in _SETTING_UP)
            if has_past or workers.alive(tx) or any(whole_tables.last_key(tx, table) for table in _CONTENTS):
                raise Conflict(f"{ticket.target} is in use by another queue; move to an empty database.")
            _change_role(tx, "queue", "arriving")
        elif self._old.db.check_version().role != "queue":
            raise Conflict("Another process has begun to move this queue.")
        _change_role(tx, "arriving", "arriving", moved_from=ticket)
        for table in whole_tables.portable():
            whole_tables.empty(tx, table)

    def _resume(self) -> _Ticket:
        old, new = self._old.db, self._new.db
        ticket = old.read(lambda tx: _ticket(tx, "moved_to"))
        assert ticket is not None
        if new.stored_identity() and new.read(lambda tx: _ticket(tx, "moved_from")) == ticket:
            return ticket
        if old.identity.role == "moved":
            raise Conflict(f"The queue in {old.label} has moved already, to {ticket.target}.")
        raise Conflict(f"The queue is being moved to {ticket.target}; finish that move, or run {_CANCEL}.")

    def _freeze(self) -> None:
        """A process may trust the role for a few seconds more, or be in mid-transaction, so the tables must refuse."""
        old = self._old.db
        try:
            for table in whole_tables.portable():
                old.write(lambda tx: whole_tables.freeze(tx, table))  # noqa: B023
        except (DatabaseTimeout, DatabaseUnavailable):
            raise
        except DatabaseError as error:  # a privilege is lacking, so running it again would not help
            cancel_move(old, self._by)
            self._stands_still = False
            raise DatabaseError(
                f"The move needs to make triggers, so it is cancelled and the queue takes work as before. {error}"
            ) from error
        try:
            _require_no_workers(old)
        except Conflict:  # one started just now, and must be able to write its outcomes
            cancel_move(old, self._by)
            raise

    def _copy(self, table: Table) -> None:
        old, new = self._old.db, self._new.db
        copied = new.probe(lambda tx: whole_tables.last_key(tx, table))
        self._advance(old.read(lambda tx: whole_tables.count_until(tx, table, copied)))
        for rows in _pages(old, table, copied):
            new.write(lambda tx: whole_tables.add(tx, table, rows))  # noqa: B023
            self._advance(len(rows))

    def _check(self, table: Table) -> None:
        copies = (row for rows in _pages(self._new.db, table) for row in rows)
        for rows in _pages(self._old.db, table):
            if any(row != next(copies, None) for row in rows):
                break
            self._advance(len(rows))
        else:
            if next(copies, None) is None:
                return
        raise VerificationFailed(
            f"{table.name} in {self._new.db.label} differs from the original, so the queue has not moved; "
            f"run {_CANCEL}, and move again."
        )

    def _commit(self, ticket: _Ticket) -> None:
        """After this there is no way back, only forward."""
        self._new.db.write(unique_keys.rebuild)
        values = self._old.db.read(meta.of_the_queue)
        self._new.db.write(lambda tx: meta.replace_of_the_queue(tx, values))
        if self._new.db.read(lambda tx: _ticket(tx, "moved_from")) != ticket:
            raise Conflict(f"Another process has begun a move to {ticket.target}; run {_CANCEL}, and move again.")

        def give_up(tx: Tx) -> None:
            _change_role(tx, "moving", "moved")
            if _ticket(tx, "moved_to") != ticket:
                raise Conflict("Another process has cancelled this move.")

        self._old.db.write(give_up)
        self._old.db.check_version()

    def _open_for_work(self) -> None:
        old, new = self._old.db, self._new.db
        operation = Operation("relocate", self._by, new.now(), details={"from": old.label, "to": new.label})

        def open_for_work(tx: Tx) -> None:
            _change_role(tx, "arriving", "queue")
            journal.record(tx, operation)

        new.write(open_for_work)

    def _hand_over_tiers(self) -> None:
        """Last, so that a tier that is down keeps no job waiting. Until then, the new database touches none."""
        old, new = self._old.db, self._new.db
        for tier in self._new.tiers.remote():
            try:
                try:
                    copy = custody.require_own(new, tier)
                except OutOfStep:
                    copy = custody.require_own(old, tier)
                custody.publish(new, copy)
            except TierUnavailable as error:
                raise TierUnavailable(
                    f"The queue has moved and takes work in {new.label}, but run the move again to hand it every "
                    f"tier. {error}"
                ) from error

    def _advance(self, rows: int) -> None:
        self._done += rows
        self._on_progress(self._done, self._total)


def cancel_move(database: Database, by: str) -> None:
    """Lets a queue whose move has not ended take work again."""

    def reopen(tx: Tx) -> bool:
        meta.lock_for_adding_history(tx)
        if meta.get(tx, "role") == "moved":
            raise Conflict(
                f"The queue in {database.label} has moved, which cannot be cancelled; move it to a new database."
            )
        if moving := meta.get(tx, "role") == "moving":
            _change_role(tx, "moving", "queue")
        return moving

    reopened = database.write(reopen)
    database.check_version()
    database.require_queue("cancel a move")
    for table in whole_tables.portable():
        database.write(lambda tx: whole_tables.thaw(tx, table))  # noqa: B023
    if reopened:  # only now, because the journal was frozen too
        operation = Operation("cancel_move", by, database.now())
        database.write(lambda tx: journal.record(tx, operation))


def _pages(database: Database, table: Table, after: Key = ()) -> Iterator[list[Row]]:
    while rows := database.probe(lambda tx: whole_tables.page_after(tx, table, after)):  # noqa: B023
        yield rows
        after = whole_tables.key_of(table, rows[-1])


def _require_no_workers(database: Database) -> None:
    if alive := database.read(workers.alive):
        raise Conflict(
            f"The queue cannot move while workers run ({', '.join(worker.name for worker in alive[:5])}); stop them. "
            "A killed worker counts as alive until 10 seconds after its lease."
        )


def _ticket(tx: Tx, name: str) -> _Ticket | None:
    return msgspec.json.decode(meta.get(tx, name) or "null", type=_Ticket | None)


def _change_role(tx: Tx, old: str, new: str, **tickets: _Ticket) -> None:
    meta.lock_for_adding_history(tx)
    if meta.get(tx, "role") != old:
        raise Conflict("Another process has begun, ended or cancelled this move.")
    meta.put(tx, "role", new)
    for name, ticket in tickets.items():
        meta.put(tx, name, msgspec.json.encode(ticket).decode())
