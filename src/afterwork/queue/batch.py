"""`with app.batch(...)`: collects jobs, and adds them in one transaction when the block ends."""

import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Self
from uuid import UUID

from msgspec.structs import replace

from afterwork.model.errors import Conflict, InvalidInput, JobNotFound
from afterwork.model.ids import as_uuid, new_id
from afterwork.model.record import Record
from afterwork.model.text import check_name
from afterwork.queue.transactions import Mark
from afterwork.store.batches import BatchRow
from afterwork.store.dependencies import Target
from afterwork.store.waits import waits_of

if TYPE_CHECKING:
    from afterwork.queue.enqueue import Enqueuer


class BatchBlock:
    """It takes its members, and whatever waits for it or for them. If the block raises, none of these is added."""

    def __init__(self, enqueuer: "Enqueuer", name: str, connection: Any) -> None:
        self.name = check_name(name, "A batch name")
        self._enqueuer, self._connection = enqueuer, connection
        self._batches: list[BatchRow] = []  # its own, and those of inner blocks that wait for it
        self._records: dict[str, Record] = {}
        self._holders: dict[str, Record] = {}  # by unique key
        self._contents: dict[str, Target] = {}
        self._after_it: set[str] = set()
        self._keys_after_it: set[str] = set()  # the ordered ones
        self._undone: set[str] = set()  # by a framework's savepoints
        self._in_transaction = False
        self._lock, self._pid = threading.Lock(), os.getpid()

    def __repr__(self) -> str:
        return f"<Batch {self.name}>"

    @property
    def id(self) -> UUID:
        if not self._batches:
            raise Conflict(f"Batch {self.name!r} has not begun; use it in a `with` block.")
        return as_uuid(self._batches[0].id)

    def __enter__(self) -> Self:
        self._enqueuer.write(list, self._connection)  # reads the clock, and refuses a wrong connection at once
        return self._begin()

    async def __aenter__(self) -> Self:
        await self._enqueuer.awrite(list, self._connection)
        return await self._enqueuer.beside_transaction(self._begin)

    def __exit__(self, kind: object, *_: object) -> None:
        records = self._end(failed=kind is not None)
        if records is not None:
            self._enqueuer.write(lambda: records, self._connection, self._batches)

    async def __aexit__(self, kind: object, *_: object) -> None:
        records = self._end(failed=True) if kind else await self._enqueuer.beside_transaction(self._end, False)
        if records is not None:
            await self._enqueuer.awrite(lambda: records, self._connection, self._batches)

    def holds_any(self, ids: Iterable[str]) -> bool:
        return any(one in self._contents or one in self._undone for one in ids)

    def get(self, job_id: str) -> Record | None:
        return self._records.get(job_id)

    def collect(self, records: Sequence[Record], connection: Any, batches: Sequence[BatchRow] = ()) -> list[Record]:
        """Returns what will be stored for each: itself, or the job of this block that has its unique key."""
        if connection is not None and connection is not self._connection:
            raise InvalidInput(f"Batch {self.name!r} adds its jobs itself; give the connection to app.batch().")
        if self._pid != os.getpid():
            raise Conflict(f"Batch {self.name!r} is open in another process, which alone can enqueue for it.")
        with self._lock:
            if self._batches[0].id not in self._enqueuer.open_blocks:
                raise Conflict(f"The block of batch {self.name!r} has ended; let it wait for all that enqueues for it.")
            return self._collect(records, batches)

    def _collect(self, records: Sequence[Record], batches: Sequence[BatchRow]) -> list[Record]:
        own_id, mark = self._batches[0].id, self._mark()
        if mark and not self._in_transaction:
            raise InvalidInput(
                f"Batch {self.name!r} adds its jobs when its block ends, which would be after this transaction has "
                "committed; begin the transaction first, as in `with atomic(), app.batch(...)`."
            )
        for record in records:
            for undone in self._undone.intersection(record.depends_on):
                raise JobNotFound(f"There is no job or batch {undone} to wait for, because it was rolled back.")
            if record.batch_id == own_id and self._after_it.intersection(record.depends_on):
                raise InvalidInput(f"A member of batch {self.name!r} cannot wait for a job that waits for that batch.")
            if record.batch_id == own_id and record.ordered and record.limit_key in self._keys_after_it:
                raise InvalidInput(
                    f"A job that waits for batch {self.name!r} stands before this member in the ordered key "
                    f"{record.limit_key!r}, so neither could start; enqueue the members first."
                )
            if (holder := self._holders.get(record.unique_key or "")) and holder.batch_id != record.batch_id:
                raise Conflict(f"Job {holder.id} has the unique key {record.unique_key!r}, but another batch or none.")
        if mark:
            mark.on_undo(partial(self._forget, [record.id for record in records], batches))
        self._take_batches(batches)
        return [*map(self._collect_one, records)]

    def _mark(self) -> Mark | None:
        return self._enqueuer.transactions.mark() if self._connection is None else None

    def _forget(self, ids: Sequence[str], batches: Sequence[BatchRow]) -> None:
        if self._contents:  # or else the block has ended, and the database forgets them
            self._batches = [batch for batch in self._batches if batch not in batches]
            for one in [*ids, *(batch.id for batch in batches)]:
                self._undone.add(one)
                self._contents.pop(one, None)
                if record := self._records.pop(one, None):
                    self._holders.pop(record.unique_key or "", None)

    def _collect_one(self, record: Record) -> Record:
        if record.unique_key and (holder := self._holders.setdefault(record.unique_key, record)) is not record:
            return holder
        self._records[record.id] = record
        self._contents[record.id] = _JOB
        if not (record.depends_on or record.needs_approval):
            return record
        if self._after_it.intersection(record.depends_on):
            self._after_it.add(record.id)
            self._keys_after_it.update([record.limit_key] if record.ordered and record.limit_key else [])
        targets = {one: self._contents[one] for one in record.depends_on if one in self._contents}
        return replace(record, waiting_for=waits_of(record, targets))

    def _begin(self) -> Self:
        if self._batches:
            raise Conflict(f"Batch {self.name!r} has been used; call app.batch() again.")
        batch = BatchRow(new_id(), self.name, self._enqueuer.context.clock.micros())
        self._in_transaction, self._pid = self._mark() is not None, os.getpid()
        self._take_batches([batch])
        self._after_it.add(batch.id)
        self._enqueuer.open_blocks[batch.id] = self
        return self

    def _end(self, failed: bool) -> list[Record] | None:
        """Returns the jobs to add, unless they wait for a block that is still open, which then takes them all."""
        with self._lock if self._pid == os.getpid() else nullcontext():  # a fork may have copied it locked
            del self._enqueuer.open_blocks[self._batches[0].id]
        records, self._records, self._holders, self._contents = [*self._records.values()], {}, {}, {}
        if failed:
            return None
        if outer := self._enqueuer.block_with({target for record in records for target in record.depends_on}):
            outer.collect(records, self._connection, self._batches)
            if any(outer._after_it.intersection(record.depends_on) for record in records):
                outer._after_it.update(batch.id for batch in self._batches)
            return None
        return records

    def _take_batches(self, batches: Sequence[BatchRow]) -> None:
        self._batches += batches
        self._contents |= dict.fromkeys([batch.id for batch in batches], _BATCH)


_JOB, _BATCH = Target(None), Target(None, is_batch=True)
