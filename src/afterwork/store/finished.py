"""Finished jobs that are not archived yet."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, and_, bindparam, func, select

from afterwork.model.job import FINAL_STATUSES
from afterwork.model.needles import is_literal
from afterwork.model.record import Record, encode_record
from afterwork.store.dialects.base import Dialect, Take
from afterwork.store.tables import finished, finished_by_age
from afterwork.store.transaction import Tx

Row = tuple[Any, ...]
COLUMNS = ("id", "created_at", "finished_at", "queue", "status", "task", "key_id", "literal", "record")
TASK, KEY_ID = COLUMNS.index("task"), COLUMNS.index("key_id")


def add(tx: Tx, records: Iterable[Record]) -> None:
    add_rows(tx, to_rows(records))


def to_rows(records: Iterable[Record]) -> list[Row]:
    rows: list[Row] = []
    for r in records:
        line = encode_record(r)
        literal = 1 if is_literal(r, line) else None
        rows.append((r.id, r.created_at, r.finished_at, r.queue, r.status, r.task, r.key_id, literal, line))
    return rows


def add_rows(tx: Tx, rows: list[Row]) -> None:
    if rows:
        tx.insert(finished, COLUMNS, rows)


def remove(tx: Tx, ids: Iterable[str]) -> int:
    return tx.delete(finished, ids)


def lock(tx: Tx, ids: Iterable[str]) -> dict[str, bytes]:
    query = select(finished.c.id, finished.c.record).where(tx.among(finished.c.id, ids)).order_by(finished.c.id)
    return dict(tx.rows(tx.dialect.by_id(query).with_for_update()))


def queues(tx: Tx) -> list[str]:
    names, params = tx.dialect.queue_names(finished_by_age)
    return [name for (name,) in tx.execute(select(names.c.name), params(tx))]


def oldest(tx: Tx) -> dict[tuple[str, str], int]:
    """The earliest finish of each queue and status, at one index probe apiece."""
    names, params = tx.dialect.queue_names(finished_by_age)

    def first(status: str) -> Any:
        query = select(finished.c.finished_at).where(finished.c.queue == names.c.name, finished.c.status == status)
        return tx.dialect.first_in(query, finished_by_age).correlate(names).scalar_subquery()

    statuses = [status.value for status in FINAL_STATUSES]
    rows: Iterable[Any] = tx.execute(select(names.c.name, *map(first, statuses)), params(tx))
    return {
        (queue, status): at
        for queue, *times in rows
        for status, at in zip(statuses, times, strict=True)
        if at is not None
    }


def is_redacted(tx: Tx) -> ColumnElement[bool]:
    # The first payload in a line is the job's own. Where that is empty and no result follows, nothing quotes a record.
    record, position = finished.c.record, tx.dialect.position
    blank = position(record, b'"payload":') == position(record, b'"payload":{},"finished_at":')
    return and_(blank, tx.dialect.contains(record, b',"redacted":true'))


def first_between(tx: Tx, queue: str, status: str, first: int, last: int, skip_redacted: bool = False) -> int | None:
    query = select(finished.c.finished_at).where(_range(queue, status, first, last)).order_by(finished.c.finished_at)
    query = query.where(~is_redacted(tx)) if skip_redacted else query
    return tx.scalar(tx.dialect.using(query, finished_by_age).limit(1))  # type: ignore[no-any-return]


def id_at(tx: Tx, queue: str, status: str, finished_at: int) -> str | None:
    return tx.scalar(select(finished.c.id).where(_range(queue, status, finished_at, finished_at)).limit(1))  # type: ignore[no-any-return]


def ids_between(tx: Tx, queue: str, status: str, first: int, last: int, limit: int) -> list[str]:
    """Of the latest, which are the nearest to a cutoff."""
    query = select(finished.c.id).where(_range(queue, status, first, last)).order_by(finished.c.finished_at.desc())
    return tx.column(tx.dialect.using(query, finished_by_age).limit(limit))


def count_between(tx: Tx, queue: str, status: str, first: int, last: int) -> int:
    query = select(func.count()).select_from(finished).where(_range(queue, status, first, last))
    return int(tx.scalar(tx.dialect.using(query, finished_by_age)))


def bytes_between(tx: Tx, queue: str, status: str, first: int, last: int) -> int:
    query = select(func.sum(func.length(finished.c.record) + 1)).where(_range(queue, status, first, last))
    return int(tx.scalar(tx.dialect.using(query, finished_by_age)) or 0)


def take(tx: Tx, queue: str, status: str, first: int, last: int, limit: int) -> list[tuple[int, bytes]]:
    """Deletes the oldest rows that nobody else is taking, and returns each one's finish and record."""
    params = {"queue": queue, "status": status, "first": first, "last": last, "limit": limit}
    return _taker(tx.dialect)(tx, params)


def counts(tx: Tx) -> Mapping[tuple[str, str], int]:
    query = select(finished.c.queue, finished.c.status, func.count()).group_by(finished.c.queue, finished.c.status)
    return {(queue, status): count for queue, status, count in tx.rows(query)}


@lru_cache(16)
def _taker(dialect: Dialect) -> Take:
    bounds = bindparam("first", type_=BigInteger), bindparam("last", type_=BigInteger)
    return dialect.taker(finished_by_age, _range(bindparam("queue"), bindparam("status"), *bounds))


def _range(queue: Any, status: Any, first: Any, last: Any) -> ColumnElement[bool]:
    return and_(finished.c.queue == queue, finished.c.status == status, finished.c.finished_at.between(first, last))
