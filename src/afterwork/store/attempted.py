"""The unfinished jobs that have run before, so that their errors are found without reading the whole queue.

It is a table and not an index, because MySQL would make every enqueue pay for one.
"""

from collections.abc import Iterable

from sqlalchemy import select

from afterwork.model.record import Record
from afterwork.store.tables import attempted
from afterwork.store.transaction import Tx


def add(tx: Tx, records: Iterable[Record]) -> None:
    if ids := sorted(record.id for record in records if record.attempts):
        tx.dialect.add_ids(tx, attempted, ids)


def among_ended(records: Iterable[Record]) -> list[str]:
    """Those that may be listed. A job that its first attempt completed never was."""
    return [one.id for one in records if one.attempts and (one.status != "completed" or len(one.attempts) > 1)]


def remove(tx: Tx, ids: Iterable[str]) -> None:
    tx.delete(attempted, ids)


def beyond(tx: Tx, cursor: str, descending: bool, limit: int) -> list[str]:
    key = attempted.c.id
    query = select(key).where(key < cursor if descending else key > cursor)
    return tx.column(query.order_by(key.desc() if descending else key).limit(limit))
