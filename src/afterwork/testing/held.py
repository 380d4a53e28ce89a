"""Holds back what is enqueued in a caller's transaction, and adds it to the scratch file once that has committed."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from afterwork.model.record import Record
from afterwork.queue.enqueue import Enqueuer
from afterwork.queue.insertion import is_plain
from afterwork.queue.transactions import Make, Mark, Transactions
from afterwork.store import callers
from afterwork.store.batches import BatchRow
from afterwork.store.commit_marks import CommitMarks
from afterwork.store.database import Database
from afterwork.store.session import Plan
from afterwork.store.transaction import Tx


@dataclass(eq=False)
class _Enqueue:
    records: Sequence[Record]
    batches: Sequence[BatchRow]
    mark: Mark | int = 0  # a framework's, or one on the caller's connection
    instead: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        self.names = {batch.id for batch in self.batches}
        self.names.update(name for record in self.records for name in (record.id, record.unique_key) if name)


class _Tried(Exception):
    """Rolls a trial back."""


class HeldJobs(Transactions):
    def __init__(self, enqueuer: Enqueuer) -> None:
        self._enqueuer, self._context = enqueuer, enqueuer.context
        self._outer, self.run_sync = enqueuer.transactions, enqueuer.transactions.run_sync
        self._marks = CommitMarks()
        self._held: dict[_Enqueue, None] = {}
        self._lock, self._busy, self._pid = threading.RLock(), False, os.getpid()
        # A transaction that is open around the sandbox will not end in it, so it counts as none.
        self._floor = mark.depth if (mark := self.mark()) else 0

    def close(self) -> None:
        self._marks.close()

    def add_committed(self) -> None:
        self._note_fork()
        if not self._held:
            return
        with self._alone() as is_outermost:
            committed = self._marks.committed() if is_outermost else set()
            for one in [*self._held] if is_outermost else []:
                if one.mark in committed if isinstance(one.mark, int) else one.mark.depth <= self._floor:
                    self._held.pop(one, None)
                    add = partial(self._enqueuer.add_in, records=one.records, batches=one.batches)
                    one.instead() if one.instead else self._context.db.write(add)

    def join(self) -> AbstractContextManager[Any]:
        return self._outer.join()

    def mark(self) -> Mark | None:
        return self._outer.mark()

    def hold(self, make: Make, batches: Sequence[BatchRow]) -> Sequence[Record] | None:
        mark = self.mark()
        if mark is None or mark.depth <= self._floor:
            return None
        self._note_fork()
        new = _Enqueue(list(make()), batches, mark)
        stored = self._try(new, lambda one: not isinstance(one.mark, int))
        self._hold(new, mark)
        return stored

    def defer(self, action: Callable[[], object]) -> bool:
        if (mark := self.mark()) is None or mark.depth <= self._floor:
            return False
        self._hold(_Enqueue((), (), mark, action), mark)
        return True

    def divert(self, make: Make, batches: Sequence[BatchRow]) -> callers.Divert[Sequence[Record]]:
        return partial(self._plan, make, batches)

    def _plan(
        self, make: Make, batches: Sequence[BatchRow], own_plan: Plan[Sequence[Record]], caller: callers.Caller
    ) -> Plan[Sequence[Record]]:
        if caller.backend == "sqlite" and (yield from callers.other_file_plan(self._context.db)) is None:
            return (yield from own_plan)
        self._note_fork()
        yield from self._marks.watch_plan(*caller)
        new = _Enqueue(list(make()), batches)
        standing = (yield from self._marks.standing_plan()) if self._named_by(new) else set()
        stored = self._try(new, lambda one: one.mark in standing)
        if new.names:
            new.mark = yield from self._marks.add_plan(caller.backend, caller.connection)
            self._held[new] = None
        return stored

    def get(self, database: Database, job_id: str) -> Record | None:
        held = [one for one in [*self._held] if job_id in one.names and not isinstance(one.mark, int)]
        return next((record for one in held for record in one.records if record.id == job_id), None)

    def _hold(self, new: _Enqueue, mark: Mark) -> None:
        self._held[new] = None
        mark.on_undo(partial(self._held.pop, new, None))

    def _note_fork(self) -> None:
        if self._pid != os.getpid():  # the parent adds its own
            self._held, self._lock, self._busy, self._pid = {}, threading.RLock(), False, os.getpid()

    def _named_by(self, new: _Enqueue) -> list[_Enqueue]:
        named = {name for record in new.records for name in (record.unique_key, *record.depends_on) if name}
        return [one for one in [*self._held] if not named.isdisjoint(one.names)] if named else []

    def _try(self, new: _Enqueue, is_visible: Callable[[_Enqueue], Any]) -> Sequence[Record]:
        """Answers or refuses as the database would, after the earlier enqueues of that transaction which it names."""
        if all(is_plain(record) and not record.unique_key for record in new.records):
            return new.records
        self.add_committed()
        earlier = [*filter(is_visible, self._named_by(new))]

        def work(tx: Tx) -> Any:
            for one in earlier:
                self._enqueuer.add_in(tx, [replace(record, depends_on=()) for record in one.records], one.batches)
            raise _Tried(self._enqueuer.add_in(tx, new.records, new.batches))

        try:
            with self._alone():
                return self._context.db.write(work)  # type: ignore[no-any-return]
        except _Tried as tried:
            return tried.args[0]  # type: ignore[no-any-return]

    @contextmanager
    def _alone(self) -> Iterator[bool]:
        """Our own writes come back to `add_committed`, as each use of the database does."""
        with self._lock:
            was_busy, self._busy = self._busy, True
            try:
                yield not was_busy
            finally:
                self._busy = was_busy
