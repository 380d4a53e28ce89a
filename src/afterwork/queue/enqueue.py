"""Writes new jobs, on our connection or the caller's."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, TypeVar

from afterwork.archive.context import ArchiveContext
from afterwork.context.current import current
from afterwork.model.errors import Conflict
from afterwork.model.record import Record
from afterwork.queue.batch import BatchBlock
from afterwork.queue.batcher import Batchers
from afterwork.queue.insertion import Insertion, is_plain
from afterwork.queue.options import EnqueueOptions, TaskOptions
from afterwork.queue.transactions import Make, Transactions
from afterwork.store import callers, jobs, lone_jobs, unique_keys
from afterwork.store.batches import BatchRow
from afterwork.store.dialects.base import LOCK_WAIT
from afterwork.store.session import Plan
from afterwork.store.transaction import Tx

_T = TypeVar("_T")


class Enqueuer:
    """Each method returns what is stored: the new record, or the one that holds its unique key."""

    def __init__(self, context: ArchiveContext) -> None:
        self.context = context
        self.open_blocks: dict[str, BatchBlock] = {}
        self.transactions = Transactions()
        self._batchers = Batchers(self._write, self._start_alone)

    def add(self, make: Make, chosen: EnqueueOptions) -> Sequence[Record]:
        if block := self.block_for(chosen):
            return block.collect(list(make()), chosen.connection)
        return self.write(make, chosen.connection)

    def add_many(self, make: Make, chosen: EnqueueOptions, task: TaskOptions) -> list[str]:
        if task.debounce or chosen.batch or chosen.after:
            return [record.id for record in self.add(make, chosen)]
        if (stored := self._add_in_theirs(make, chosen.connection, ())) is not None:
            return [record.id for record in stored]
        return self._stream(make, bool(task.unique_key))

    def add_in(self, tx: Tx, records: Sequence[Record], batches: Sequence[BatchRow] = ()) -> Sequence[Record]:
        return tx.run(Insertion(self.context, tx).add(records, batches))

    def write(self, make: Make, connection: Any, batches: Sequence[BatchRow] = ()) -> Sequence[Record]:
        stored = self._add_in_theirs(make, connection, batches)
        return self._write(list(make()), batches=batches) if stored is None else stored

    async def aadd(self, make: Make, chosen: EnqueueOptions) -> Sequence[Record]:
        """For one job."""
        if block := self.block_for(chosen):
            return await self.beside_transaction(block.collect, list(make()), chosen.connection)
        # A job that names others can be refused for that, which must not fail those that share its write.
        if chosen.connection is not None or self.transactions.run_sync or chosen.batch or chosen.after:
            return await self.awrite(make, chosen.connection)
        if self.context.db.fresh_identity is None:
            await asyncio.to_thread(self.context.db.require_queue, "enqueue")
        [record] = make()
        return [await self._batchers.add(record)]

    async def aadd_many(self, make: Make, chosen: EnqueueOptions, task: TaskOptions) -> list[str]:
        if chosen.connection is not None and not self.block_for(chosen):
            return [record.id for record in await self.awrite(make, chosen.connection)]
        return await self.off_loop(self.add_many, make, chosen, task)

    async def awrite(self, make: Make, connection: Any, batches: Sequence[BatchRow] = ()) -> Sequence[Record]:
        if connection is None:
            return await self.off_loop(self.write, make, None, batches)
        if callers.is_async(connection):
            return await self._run_on(callers.run_async, connection, make, batches)  # type: ignore[no-any-return]
        return self.write(make, connection, batches)  # a sync connection may belong to this thread

    async def beside_transaction(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Calls what does no I/O, but may ask for a mark."""
        run_sync = self.transactions.run_sync
        return await run_sync(function)(*arguments) if run_sync else function(*arguments)

    def off_loop(self, function: Callable[..., _T], *arguments: Any) -> Awaitable[_T]:
        run_sync = self.transactions.run_sync
        return run_sync(function)(*arguments) if run_sync else asyncio.to_thread(function, *arguments)

    def block_with(self, ids: Collection[str]) -> BatchBlock | None:
        """The open block that holds one of these jobs or batches."""
        return next((block for block in [*self.open_blocks.values()] if block.holds_any(ids)), None)

    def uncommitted(self, job_id: str) -> Record | None:
        """A job that only an open block has, or the framework's transaction."""
        if block := self.block_with([job_id]):
            return block.get(job_id)
        return self.transactions.get(self.context.db, job_id)

    def block_for(self, chosen: EnqueueOptions) -> BatchBlock | None:
        if not (chosen.batch or chosen.after):
            return None
        if chosen.batch in self.open_blocks:
            return self.open_blocks[chosen.batch]
        if chosen.batch and not ((job := current.get(None)) and job.record.batch_id == chosen.batch):
            raise Conflict(
                f"Only the `with` block of batch {chosen.batch}, and its running members, can add jobs to it."
            )
        return self.block_with(chosen.after)

    def _add_in_theirs(self, make: Make, connection: Any, batches: Sequence[BatchRow]) -> Sequence[Record] | None:
        """Returns None if the caller has no transaction, and the jobs are still to be written."""
        with self.transactions.join() if connection is None else nullcontext(connection) as joined:
            if joined is not None:
                return self._run_on(callers.run, joined, make, batches)  # type: ignore[no-any-return]
        self.context.db.require_queue("enqueue")
        return self.transactions.hold(make, batches)

    def _run_on(self, run: Callable[..., Any], connection: Any, make: Make, batches: Sequence[BatchRow]) -> Any:
        plan, divert = self._callers_plan(make, batches), self.transactions.divert(make, batches)
        return run(self.context.db, connection, plan, divert)

    def _write(
        self, records: Sequence[Record], key_wait: float = LOCK_WAIT, batches: Sequence[BatchRow] = ()
    ) -> Sequence[Record]:
        database, keyed = self.context.db, any(record.unique_key for record in records)
        database.require_queue("enqueue")
        if batches or keyed or len(records) > 1 or not all(map(is_plain, records)):
            return database.write(lambda tx: self.add_in(tx, records, batches), key_wait if keyed else LOCK_WAIT)
        for record in records:
            lone_jobs.add(database, jobs.to_row(record, record.created_at))
        return records

    def _start_alone(self, record: Record, *callbacks: Any) -> bool:
        database = self.context.db
        if not (database.kept.slot and is_plain(record)):
            return False
        return lone_jobs.start_adding(database, jobs.to_row(record, record.created_at), *callbacks)

    def _stream(self, make: Make, keyed: bool) -> list[str]:
        ids: list[str] = []

        def records() -> Iterator[Record]:
            ids.clear()
            for record in make():
                ids.append(record.id)
                yield record

        add = Insertion.stream_unique if keyed else Insertion.stream
        holders = self.context.db.write(lambda tx: tx.run(add(Insertion(self.context, tx), records())))
        return [holders[one].id if one in holders else one for one in ids] if holders else ids

    def _callers_plan(self, make: Make, batches: Sequence[BatchRow]) -> Plan[Sequence[Record]]:
        records, database = list(make()), self.context.db
        locks_keys = database.dialect.name == "mysql" and any(record.unique_key for record in records)
        several_steps = batches or locks_keys or not all(map(is_plain, records))
        if several_steps and (yield from unique_keys.commits_each_statement(database)):
            return self._write(records, batches=batches)
        return (yield from Insertion(self.context, None).add(records, batches))
