"""Reads rows of records in batches that are bounded by bytes as well as by count."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

from sqlalchemy import ColumnElement, Index, String, Table, bindparam, case, cast, column, func, select

from afterwork.model.segment import BATCH_BYTES
from afterwork.store.session import Session

# Records up to this size come with the first query; a thousand of them still fit a batch.
_INLINE_BYTES = 4096


def select_bounded(table: Table, key: Any) -> Any:
    """Each row's key and its record, or, in place of a large record, its id and size."""
    size = func.length(table.c.record)
    large = size > _INLINE_BYTES
    return select(key, case((~large, table.c.record)), case((large, cast(table.c.id, String))), case((large, size)))


def read_records(session: Session, among: Any, table: Table, rows: Sequence[Any]) -> list[bytes]:
    """Cuts the rows of `select_bounded` off at BATCH_BYTES, and fetches the large records that remain."""
    records = [*map(itemgetter(1), rows)]
    sizes = map(len, records) if all(records) else (row[3] or len(row[1]) for row in rows)
    del records[bisect_left([*accumulate(sizes)], BATCH_BYTES) + 1 :]
    if all(records):
        return records
    rows = rows[: len(records)]
    ids = [row[2] for row in rows if row[3]]
    large = dict(session.rows(select(table.c.id, table.c.record).where(among(table.c.id, ids))))
    return [record or large[job_id] for _, record, job_id, _ in rows]


def read_bounded(session: Session, among: Any, table: Table, rows: Sequence[Any]) -> list[tuple[Any, bytes]]:
    """Like `read_records`, each with its key."""
    return [*zip(map(itemgetter(0), rows), read_records(session, among, table, rows), strict=False)]


def bounded_addresses(index: Index, where: ColumnElement[bool], address: ColumnElement[Any]) -> Any:
    """A query for the physical addresses of the first `:limit` unlocked rows in the index, up to BATCH_BYTES."""
    assert index.table is not None
    sized = select(address.label("address"), func.length(index.table.c.record).label("size")).where(where)
    first = sized.order_by(index.expressions[-1]).limit(bindparam("limit")).with_for_update(skip_locked=True).subquery()
    summed = select(first.c.address, (func.sum(first.c.size).over(rows=(None, 0)) - first.c.size).label("before"))
    return select(summed.subquery().c.address).where(column("before") < BATCH_BYTES)


def is_cut_short(records: Sequence[bytes]) -> bool:
    return sum(map(len, records)) >= BATCH_BYTES


def next_limit(wanted: int, records: Sequence[bytes]) -> int:
    """After a batch that bytes cut short, asks for fewer rows, so that few are locked in vain."""
    return min(wanted, 2 * len(records)) if is_cut_short(records) else wanted
