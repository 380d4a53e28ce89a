"""Writes new jobs, on our connection or the caller's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from afterwork.context import Context
from afterwork.model.record import Record
from afterwork.queue.batcher import Batcher
from afterwork.store import callers, jobs
from afterwork.store.session import Plan
from afterwork.store.transaction import Tx

_BATCH = 1000


class Enqueuer:
    """Each method returns what is stored: the new record, or the one that holds its unique key."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._batcher = Batcher(self.add_all)

    def add(self, record: Record, connection: Any = None) -> Record:
        return self.add_all([record], connection)[0]

    def add_all(self, records: Sequence[Record], connection: Any = None) -> Sequence[Record]:
        database = self.context.db
        if connection is not None:
            return callers.run(database, connection, self._plan(records))
        database.require_queue("enqueue")
        if any(record.unique_key for record in records):
            return database.write(lambda tx: self.add_in(tx, records))
        if len(records) == 1:
            row = jobs.to_row(records[0], records[0].created_at)
            database.read(lambda tx: jobs.add_alone(tx, row))
        else:
            self.stream(lambda: records)
        return records

    def add_in(self, tx: Tx, records: Sequence[Record]) -> Sequence[Record]:
        return tx.run(self._plan(records))

    def stream(self, records: Callable[[], Iterable[Record]]) -> list[str]:
        """Adds records without unique keys as they are made, so that the database works meanwhile."""
        ids: list[str] = []

        def rows() -> Iterator[jobs.Row]:
            ids.clear()
            for place, record in enumerate(records()):
                ids.append(record.id)
                yield jobs.to_row(record, record.created_at, place)

        self.context.db.require_queue("enqueue")
        self.context.db.write(lambda tx: jobs.add(tx, rows()))
        return ids

    async def aadd(self, record: Record, connection: Any = None) -> Record:
        if connection is not None:
            return (await self.aadd_on([record], connection))[0]
        return await self._batcher.add(record)

    async def aadd_on(self, records: Sequence[Record], connection: Any) -> Sequence[Record]:
        if callers.is_async(connection):
            return await callers.run_async(self.context.db, connection, self._plan(records))
        return self.add_all(records, connection)  # a sync connection may belong to this thread

    def _plan(self, records: Sequence[Record]) -> Plan[Sequence[Record]]:
        holders: dict[str, Record] = {}
        for start in range(0, len(records), _BATCH):
            batch = enumerate(records[start : start + _BATCH], start)
            rows = [jobs.to_row(record, record.created_at, place) for place, record in batch]
            holders |= yield from jobs.add_plan(self.context.db.dialect, rows)
        return [holders.get(record.id, record) for record in records]
