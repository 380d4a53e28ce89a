"""Segment headers and locators, and the bodies that this database holds itself."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, bindparam, case, delete, func, select, update

from afterwork.model.ids import LOWEST_ID, hour_range
from afterwork.model.job import LOCAL
from afterwork.model.ledger import new_salt
from afterwork.model.schedule import is_schedules
from afterwork.model.segment import ALL_REDACTED, Locator, Segment, SegmentIndex
from afterwork.store import ledger
from afterwork.store.database import Database
from afterwork.store.dialects.base import Compiled, Dialect
from afterwork.store.statements import Statement
from afterwork.store.tables import bodies, locators, segments
from afterwork.store.transaction import Tx

_FIELDS = Segment.__struct_fields__
HEADER = [segments.c[name] for name in _FIELDS]
_PAGE = 1000
# A filter of odd length is from release 0.1.0, which hashed values as they were spelt, so it may hide a match.
LACKS_VALUE_BLOOM = segments.c.value_bloom.is_(None) | (func.length(segments.c.value_bloom) % 2 == 1)
UNREDACTED = segments.c.value_bloom.is_(None) | (segments.c.value_bloom != ALL_REDACTED)
_delete_locators = Statement(lambda dialect: delete(locators).where(dialect.among_listed(locators.c.segment_id, "ids")))


class Totals(NamedTuple):
    queue: str
    status: str
    tier: str
    segments: int
    jobs: int
    original_bytes: int
    stored_bytes: int
    oldest_archived: int
    newest_archived: int


def overlapping(low_id: str, high_id: str) -> ColumnElement[bool]:
    """The locators that reach into a range of ids. None leaves its hour, so the index finds them in a short stretch."""
    return locators.c.low_id.between(hour_range(low_id)[0], high_id) & (locators.c.high_id >= low_id)


def to_segment(row: Sequence[Any]) -> Segment:
    values = dict(zip(_FIELDS, row, strict=False))
    values["removed"] = tuple(values["removed"].split()) if values["removed"] else ()
    return Segment(**values)


def add(tx: Tx, entries: Sequence[tuple[Segment, SegmentIndex]]) -> None:
    rows = [
        (*msgspec.structs.astuple(header)[:-1], " ".join(header.removed) or None, *index[1:])
        for header, index in entries
    ]
    if rows:
        tx.insert(segments, (*_FIELDS, *SegmentIndex._fields[1:]), rows)
        tx.insert(locators, Locator._fields, [one for _, index in entries for one in index.locators])
    for header, _ in entries:
        ledger.pending(tx).add(header)


def drop(tx: Tx, headers: Sequence[Segment]) -> None:
    """Removes headers with their locators and local bodies. The caller holds the locks."""
    discard(tx, headers)
    for header in headers:
        ledger.pending(tx).drop(header)


def discard(tx: Tx, headers: Sequence[Segment]) -> None:
    """Like `drop`, for rows of which the ledger knows nothing."""
    ids = [header.id for header in headers]
    if ids:
        tx.delete(segments, ids)
        _delete_locators(tx, ids)
        tx.delete(bodies, [header.id for header in headers if header.tier == LOCAL])


def discard_remains(tx: Tx, segment_id: str) -> None:
    """Removes what a header has left behind that was deleted by hand."""
    _delete_locators(tx, [segment_id])
    tx.delete(bodies, [segment_id])


def mark_removed(tx: Tx, header: Segment, ids: Sequence[str]) -> None:
    values = {"removed": " ".join([*header.removed, *ids]), "jobs": header.jobs - len(ids)}
    tx.execute(update(segments).where(segments.c.id == header.id).values(values | {"version": header.version + 1}))
    ledger.pending(tx).drop(header)
    ledger.pending(tx).add(
        msgspec.structs.replace(header, jobs=header.jobs - len(ids), removed=(*header.removed, *ids))
    )


def salt(tx: Tx, headers: Sequence[Segment]) -> Sequence[Segment]:
    """Gives a salt to those that have none. To whoever has read one of them before, it has then changed."""
    rows = []
    for header in headers:
        if header.salt is None:
            header.salt = new_salt()
            rows.append({"segment_id": header.id, "fresh": header.salt})
    if rows:
        chosen = update(segments).where(segments.c.id == bindparam("segment_id"))
        tx.execute(chosen.values(salt=bindparam("fresh"), version=segments.c.version + 1), rows)
    return headers


def set_summary(tx: Tx, segment_id: str, bloom: bytes, tasks: str) -> None:
    tx.execute(update(segments).where(segments.c.id == segment_id).values(value_bloom=bloom, tasks=tasks))


def lock(tx: Tx, ids: Iterable[str]) -> dict[str, Segment]:
    query = select(*HEADER).where(tx.among(segments.c.id, ids)).order_by(segments.c.id)
    return {row.id: to_segment(row) for row in tx.rows(tx.dialect.by_id(query).with_for_update())}


def by_ids(tx: Tx, ids: Collection[str]) -> list[Segment]:
    return [*map(to_segment, tx.rows(select(*HEADER).where(tx.among(segments.c.id, ids))))] if ids else []


def versions(tx: Tx, ids: Iterable[str], *, lock: bool = False) -> dict[str, int]:
    query = select(segments.c.id, segments.c.version).where(tx.among(segments.c.id, ids)).order_by(segments.c.id)
    query = tx.dialect.by_id(query)
    return dict(tx.rows(query.with_for_update() if lock else query))


def redacted_among(tx: Tx, ids: Iterable[str]) -> set[str]:
    return set(tx.column(select(segments.c.id).where(tx.among(segments.c.id, ids), ~UNREDACTED)))


def in_object(tx: Tx, tier: str, name: str) -> list[Segment]:
    rows = tx.rows(select(*HEADER).where(segments.c.object == name, segments.c.tier == tier))
    return sorted(map(to_segment, rows), key=lambda header: header.part)


def pages(
    database: Database,
    *,
    tier: str | None = None,
    queue: str | None = None,
    statuses: Sequence[str] = (),
    archived_until: int | None = None,
    all_archived_until: int | None = None,
    finished_before: int | None = None,
    skip_redacted: bool = False,
    smaller_than: tuple[int, int] | None = None,
    without_summary: bool = False,
    after: str = LOWEST_ID,
) -> Iterator[list[Segment]]:
    """Headers in the order in which they were made, with no snapshot held between pages."""
    column = segments.c
    where: list[ColumnElement[bool]] = [column.status.in_(statuses)] if statuses else []
    where += [column.tier == tier] if tier else []
    where += [column.queue == queue] if queue else []
    where += [] if archived_until is None else [column.archived_min <= archived_until]
    where += [] if all_archived_until is None else [column.archived_at <= all_archived_until]
    where += [] if finished_before is None else [column.finished_min < finished_before]
    where += [UNREDACTED] if skip_redacted else []
    where += [column.jobs < smaller_than[0], column.original_bytes < smaller_than[1]] if smaller_than else []
    where += [LACKS_VALUE_BLOOM | column.tasks.is_(None)] if without_summary else []
    query = select(*HEADER).where(*where).order_by(column.id).limit(_PAGE)
    while rows := database.read(lambda tx: tx.rows(query.where(column.id > after))):  # noqa: B023
        yield [to_segment(row) for row in rows]
        after = rows[-1].id


def pages_in(tx: Tx, size: int = _PAGE) -> Iterator[list[Segment]]:
    """Every header, as one transaction sees them."""
    query = select(*HEADER).order_by(segments.c.id).limit(size)
    rows = tx.rows(query)
    while rows:
        yield [to_segment(row) for row in rows]
        rows = tx.rows(query.where(segments.c.id > rows[-1].id))


def objects_in(tx: Tx, tier: str) -> set[str]:
    return set(tx.column(select(segments.c.object).where(segments.c.tier == tier).distinct()))


def headers(database: Database, **selection: Any) -> Iterator[Segment]:
    return (header for page in pages(database, **selection) for header in page)


def small_objects(tx: Tx, tier: str, prefix: str, below: int) -> list[tuple[str, int]]:
    """The objects under a prefix that hold fewer than so many bytes, smallest first."""
    size = func.sum(segments.c.original_bytes)
    query = select(segments.c.object, size).where(
        segments.c.tier == tier, segments.c.object > prefix, segments.c.object < prefix + "~"
    )
    rows = tx.rows(query.group_by(segments.c.object).having(size < below))
    return sorted(((name, int(total)) for name, total in rows), key=lambda row: row[1])


def index_of(tx: Tx, segment_id: str) -> SegmentIndex | None:
    query = select(*[locators.c[name] for name in Locator._fields]).where(locators.c.segment_id == segment_id)
    places = sorted(Locator(*row) for row in tx.rows(query))
    value_bloom = case((~LACKS_VALUE_BLOOM, segments.c.value_bloom))
    blooms = tx.rows(select(segments.c.tag_bloom, value_bloom, segments.c.tasks).where(segments.c.id == segment_id))
    return SegmentIndex(places, *blooms[0]) if blooms else None


def totals(tx: Tx, *, with_schedules: bool = False) -> list[Totals]:
    column = segments.c
    group = (column.queue, column.status, column.tier)
    sums = [func.sum(column[name]) for name in ("jobs", "original_bytes", "stored_bytes")]
    query = select(*group, func.count(), *sums, func.min(column.archived_at), func.max(column.archived_at))
    return [
        Totals(*row[:3], *map(int, row[3:]))
        for row in tx.rows(query.group_by(*group))
        if with_schedules or not is_schedules(row.queue)
    ]


def add_body(tx: Tx, body_id: str, body: bytes) -> None:
    tx.insert(bodies, ("id", "body"), [(body_id, body)])


def read_body(tx: Tx, body_id: str) -> bytes | None:
    rows = tx.dialect.fetch(tx, _body_query(tx.dialect), {"body_id": body_id})
    return rows[0][0] if rows else None


def drop_body(tx: Tx, body_id: str) -> None:
    tx.delete(bodies, [body_id])


@lru_cache(16)
def _body_query(dialect: Dialect) -> Compiled:
    return dialect.compile(select(bodies.c.body).where(bodies.c.id == bindparam("body_id")))
