"""Writes new jobs, on our connection or the caller's."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from afterwork.context import Context
from afterwork.model.record import Record
from afterwork.queue.batcher import Batchers
from afterwork.store import callers, jobs, unique_keys
from afterwork.store.dialects.base import LOCK_WAIT
from afterwork.store.session import Plan
from afterwork.store.transaction import Tx

# Records are made only once the database's clock has been read, which on a caller's connection is a step of the plan.
Make = Callable[[], Iterable[Record]]

_BATCH = 1000


class Enqueuer:
    """Each method returns what is stored: the new record, or the one that holds its unique key."""

    # A framework sets these, so that an enqueue joins its transaction, on the thread that holds that.
    join_transaction: Callable[[], AbstractContextManager[Any]] = staticmethod(nullcontext)
    run_sync: Callable[[Callable[..., Any]], Callable[..., Awaitable[Any]]] | None = None

    def __init__(self, context: Context) -> None:
        self.context = context
        self._batchers = Batchers(self._write)

    def add(self, make: Make, connection: Any = None) -> Sequence[Record]:
        with nullcontext(connection) if connection is not None else self.join_transaction() as joined:
            if joined is not None:
                return callers.run(self.context.db, joined, self._callers_plan(make))
        self.context.db.require_queue("enqueue")
        return self._write(list(make()))

    def add_many(self, make: Make, connection: Any, keyed: bool) -> list[str]:
        with nullcontext(connection) if connection is not None else self.join_transaction() as joined:
            if joined is not None or keyed:
                return [record.id for record in self.add(make, joined)]
        self.context.db.require_queue("enqueue")
        return self._stream(make)

    def add_in(self, tx: Tx, records: Sequence[Record]) -> Sequence[Record]:
        return tx.run(self._plan(records, for_caller=False))

    async def aadd(self, make: Make, connection: Any) -> Sequence[Record]:
        database = self.context.db
        if connection is not None:
            if callers.is_async(connection):
                return await callers.run_async(database, connection, self._callers_plan(make))
            return self.add(make, connection)  # a sync connection may belong to this thread
        if self.run_sync:
            return await self.run_sync(self.add)(make)  # type: ignore[no-any-return]
        if database.fresh_identity is None:
            await asyncio.to_thread(database.require_queue, "enqueue")
        [record] = make()
        return [await self._batchers.add(record)]

    async def aadd_many(self, make: Make, connection: Any, keyed: bool) -> list[str]:
        if connection is not None:
            return [record.id for record in await self.aadd(make, connection)]
        if self.run_sync:
            return await self.run_sync(self.add_many)(make, None, keyed)  # type: ignore[no-any-return]
        return await asyncio.to_thread(self.add_many, make, None, keyed)

    def _write(self, records: Sequence[Record], lock_wait: float = LOCK_WAIT) -> Sequence[Record]:
        database = self.context.db
        database.require_queue("enqueue")
        if any(record.unique_key for record in records):
            return database.write(lambda tx: self.add_in(tx, records), lock_wait)
        if len(records) == 1:
            row = jobs.to_row(records[0], records[0].created_at)
            database.read(lambda tx: jobs.add_alone(tx, row))
        else:
            self._stream(lambda: records)
        return records

    def _stream(self, make: Make) -> list[str]:
        """Adds records without unique keys as they are made, so that the database works meanwhile."""
        ids: list[str] = []

        def rows() -> Iterator[jobs.Row]:
            ids.clear()
            for place, record in enumerate(make()):
                ids.append(record.id)
                yield jobs.to_row(record, record.created_at, place)

        self.context.db.write(lambda tx: jobs.add(tx, rows()))
        return ids

    def _callers_plan(self, make: Make) -> Plan[Sequence[Record]]:
        records = list(make())
        if any(record.unique_key for record in records) and (yield from unique_keys.needs_transaction(self.context.db)):
            return self._write(records)
        return (yield from self._plan(records, for_caller=True))

    def _plan(self, records: Sequence[Record], *, for_caller: bool) -> Plan[Sequence[Record]]:
        database = self.context.db
        holders: dict[str, Record] = {}
        for start in range(0, len(records), _BATCH):
            batch = enumerate(records[start : start + _BATCH], start)
            rows = [jobs.to_row(record, record.created_at, place) for place, record in batch]
            holders |= yield from jobs.add_plan(database.dialect, rows, database if for_caller else None)
        return [holders.get(record.id, record) for record in records]
