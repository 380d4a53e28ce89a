"""Reads jobs from all three places: unfinished rows, finished rows and the catalog."""

from collections.abc import Iterable, Sequence
from itertools import groupby, starmap
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Integer,
    Table,
    and_,
    cast,
    false,
    func,
    literal,
    null,
    or_,
    select,
    true,
)

from afterwork.model.filter import Filter
from afterwork.model.ids import hour_range, id_fingerprints, lowest_id_after
from afterwork.model.job import Status
from afterwork.model.needles import ESCAPES, IMPORTED_ROUGHLY, UNREAD_MARKS, Needles, needles_for
from afterwork.model.record import Record, decode_record, id_of_line, may_be_encrypted
from afterwork.model.schedule import SCHEDULES_QUEUE, is_schedules
from afterwork.model.segment import Probe, Probes, Segment
from afterwork.store import attempted, catalog
from afterwork.store.bounded_reads import is_cut_short, read_records, select_bounded
from afterwork.store.finished import is_redacted, queues
from afterwork.store.tables import State, erased, finished, jobs, locators, segments
from afterwork.store.transaction import Tx
from afterwork.store.waits import describe_unfinished

_LOCATORS_PER_PAGE = 256
_FEW_ROWS = 5000
_MOST_QUEUES = 2000


class Piece(NamedTuple):
    """The ids that one segment has from one hour."""

    low_id: str
    high_id: str
    segment: Segment


class Page(NamedTuple):
    """Everything that may match, from just past a cursor up to and including `edge` (None: the end)."""

    rows: list[tuple[Record, bytes]]
    pieces: list[Piece]
    edge: str | None
    unparsed: Sequence[bytes] = ()  # finished rows, where those were asked for in bulk


def read_page(
    tx: Tx,
    wanted: Filter,
    probes: Probes,
    cursor: str,
    *,
    descending: bool,
    row_limit: int,
    with_schedules: bool,
    skip_redacted: bool = False,
    until: str | None = None,
    in_bulk: bool = False,
) -> Page:
    pieces: list[Piece] = []
    rows: list[tuple[Record, bytes]] = []
    unparsed: list[bytes] = []
    edge = until
    if wanted.archived is not False:
        where = segment_conditions(tx, wanted, probes, with_schedules)
        where += [catalog.UNREDACTED] if skip_redacted else []
        where += [locators.c.low_id <= until] if until else []
        pieces, edge = _pieces(tx, where, cursor, descending, min(row_limit, _LOCATORS_PER_PAGE))
        edge = edge or until
    if wanted.archived is not True:
        in_payload = [one for one in needles_for(wanted) if one.in_payload]
        for table in (finished, jobs):
            by_id, where = _way_in(tx, table, wanted)
            key = table.c.id if by_id else tx.dialect.unindexed(table.c.id)
            if table is jobs and wanted.failed_after is not None:
                ids = attempted.beyond(tx, cursor, descending, row_limit)
                where.append(tx.among(jobs.c.id, ids) if ids else false())
                if len(ids) == row_limit:
                    edge = (max if descending else min)(ids[-1], edge or ids[-1])
            where += row_conditions(tx, table, wanted, with_schedules, by_id)
            where += [~is_redacted(tx)] if skip_redacted and table is finished else []
            where.append(key < cursor if descending else key > cursor)
            if edge is not None:
                where.append(key >= edge if descending else key <= edge)
            query = select_bounded(table, null()).where(*where).order_by(key.desc() if descending else key)
            query = (tx.dialect.by_id(query) if by_id else query).limit(row_limit)
            # Straight from the driver, a row costs half as much, but the statement is compiled each time.
            direct = in_bulk and table is finished
            found = tx.dialect.fetch(tx, tx.dialect.compile(query), {}) if direct else tx.rows(query)
            lines = read_records(tx, tx.among, table, found)
            if len(lines) == row_limit or is_cut_short(lines):
                edge = id_of_line(lines[-1])
            for one in in_payload:  # parsing a payload takes ten times as long
                lines = [line for line in lines if one.may_be_in(line) or may_be_encrypted(line)]
            if direct:
                unparsed = lines
            else:
                rows += _decode(tx, table, lines, wanted)
    return Page(rows, pieces, edge, unparsed)


def rows_by_id(tx: Tx, ids: Sequence[str]) -> list[tuple[Record, bytes]]:
    rows: list[tuple[Record, bytes]] = []
    for table in (finished, jobs):
        if len(rows) < len(ids):
            rows += _decode(tx, table, tx.column(select(table.c.record).where(tx.among(table.c.id, ids))))
    return rows


def segments_by_id(tx: Tx, ids: Sequence[str]) -> list[Segment]:
    """The segments that may hold any of these jobs."""
    candidates = set()
    for _, group in groupby(sorted(ids), hour_range):
        members = list(group)
        marks = [id_fingerprints([job_id]) for job_id in members]
        for segment_id, fingerprints in fingerprints_between(tx, members[0], members[-1]):
            if any(mark in fingerprints for mark in marks):
                candidates.add(segment_id)
    return catalog.by_ids(tx, candidates)


def may_match(tx: Tx, wanted: Filter, probes: Probes, segment_ids: Iterable[str]) -> list[str]:
    """Those of the segments that the catalog cannot rule out."""
    where = segment_conditions(tx, wanted, probes, with_schedules=True)
    return tx.column(select(segments.c.id).where(tx.among(segments.c.id, segment_ids), *where))


def fingerprints_between(tx: Tx, low_id: str, high_id: str) -> list[tuple[str, bytes]]:
    return list(
        tx.rows(select(locators.c.segment_id, locators.c.fingerprints).where(catalog.overlapping(low_id, high_id)))
    )


def erased_among(tx: Tx, ids: Sequence[str]) -> set[str]:
    return set(tx.column(select(erased.c.id).where(tx.among(erased.c.id, ids))))


def _decode(tx: Tx, table: Table, lines: list[bytes], wanted: Filter | None = None) -> list[tuple[Record, bytes]]:
    rows = [(decode_record(line), line) for line in lines]
    if wanted and wanted.links:  # a batch's dependents hold its id too, and describing them is dear
        rows = [row for row in rows if wanted.matches_links(row[0])]
    if table is jobs and rows:
        describe_unfinished(tx, [record for record, _ in rows])
    return rows


def _pieces(
    tx: Tx, where: list[ColumnElement[bool]], cursor: str, descending: bool, limit: int
) -> tuple[list[Piece], str | None]:
    low, high = locators.c.low_id, locators.c.high_id
    query = select(low, high, locators.c.segment_id).join(segments, segments.c.id == locators.c.segment_id)
    query = query.where(*where)
    if descending:
        ahead = tx.rows(query.where(low < cursor).order_by(low.desc()).limit(limit))
        edge = ahead[-1].low_id if len(ahead) == limit else None
        across = tx.rows(query.where(catalog.overlapping(edge, edge))) if edge else []
    else:
        ahead = tx.rows(query.where(low > cursor).order_by(low).limit(limit))
        edge = ahead[-1].low_id if len(ahead) == limit else None
        across = tx.rows(query.where(catalog.overlapping(cursor, cursor), high > cursor))
        across = [*across, *tx.rows(query.where(low == edge))] if edge else across
    found = {tuple(row) for row in (*ahead, *across)}
    if not found:
        return [], edge
    headers = {segment.id: segment for segment in catalog.by_ids(tx, {row[2] for row in found})}
    return [Piece(low_id, high_id, headers[segment_id]) for low_id, high_id, segment_id in found], edge


def _queue_conditions(queue: Any, wanted: Filter, with_schedules: bool) -> list[ColumnElement[bool]]:
    if wanted.queue is not None:
        return [queue.in_((wanted.queue, SCHEDULES_QUEUE)) if with_schedules else queue == wanted.queue]
    return [] if with_schedules else [~is_schedules(queue)]


def time_conditions(low: Any, high: Any, after: int | None, before: int | None) -> list[ColumnElement[bool]]:
    return ([] if after is None else [high >= after]) + ([] if before is None else [low < before])


def segment_conditions(tx: Tx, wanted: Filter, probes: Probes, with_schedules: bool) -> list[ColumnElement[bool]]:
    column = segments.c
    return [
        *_queue_conditions(column.queue, wanted, with_schedules),
        *([column.status.in_(wanted.status)] if wanted.status else []),
        *time_conditions(column.created_min, column.created_max, wanted.created_after, wanted.created_before),
        *time_conditions(column.finished_min, column.finished_max, wanted.finished_after, wanted.finished_before),
        _passes(tx, column.tag_bloom, probes.tags),
        *[
            or_(catalog.LACKS_VALUE_BLOOM, *[_passes(tx, column.value_bloom, one) for one in group])
            for group in probes.values
        ],
    ]


def _passes(tx: Tx, bloom: Any, probes: list[Probe]) -> ColumnElement[bool]:
    def byte_at(place: int) -> Any:
        return func.substr(bloom, cast(literal(place, BigInteger) % func.length(bloom) + 1, Integer), 1)

    return and_(true(), *[tx.dialect.contains(passing, byte_at(place)) for place, passing in probes])


def in_every_queue(tx: Tx, table: Table, wanted: Filter) -> list[ColumnElement[bool]]:
    """The index of finished rows begins with the queue. Naming each lets it find the few that did not complete."""
    if table is not finished or wanted.queue or not wanted.status or Status.COMPLETED in wanted.status:
        return []
    names = queues(tx) if any(Status(status).is_final for status in wanted.status) else []
    return [finished.c.queue.in_(names) if names else false()] if len(names) <= _MOST_QUEUES else []


def _way_in(tx: Tx, table: Table, wanted: Filter) -> tuple[bool, list[ColumnElement[bool]]]:
    """Whether to go by id, as where the other index gives too many rows to sort for each page; and what helps it."""
    named = in_every_queue(tx, table, wanted)
    if not ((wanted.queue or named) if table is finished else wanted.status and wanted.failed_after is None):
        return True, []
    ended = {"finished_after": wanted.finished_after, "finished_before": wanted.finished_before}
    indexed = replace(Filter(queue=wanted.queue, status=wanted.status), **ended)
    query = select(literal(1)).select_from(table).where(*row_conditions(tx, table, indexed, not wanted.queue, False))
    return (True, []) if tx.rows(query.where(*named).limit(1).offset(_FEW_ROWS)) else (False, named)


def _may_hold(tx: Tx, table: Table, needles: Needles) -> ColumnElement[bool]:
    record = table.c.record
    contains = tx.dialect.payload_contains if needles.in_payload else tx.dialect.contains

    def has(literal: bytes, forms: Sequence[bytes]) -> ColumnElement[bool]:
        return and_(contains(record, literal), or_(*[contains(record, one) for one in forms]) if forms else true())

    if not needles.in_payload:
        return or_(*starmap(has, needles.literals.items()))
    escapes = [contains(record, one) for one in ESCAPES if one in needles.literals]
    otherwise = or_(*escapes, has(IMPORTED_ROUGHLY, UNREAD_MARKS))
    return or_(
        *[has(one, forms) for one, forms in needles.literals.items() if one not in ESCAPES],
        # Each is one more scan of the record, which few records need.
        and_(finished.c.literal.is_(None), otherwise) if table is finished else otherwise,
    )


def row_conditions(
    tx: Tx, table: Table, wanted: Filter, with_schedules: bool, by_id: bool
) -> list[ColumnElement[bool]]:
    column = table.c
    leading: Any = column.queue if table is finished else column.state
    leading = tx.dialect.unindexed(leading) if by_id else leading
    where = _queue_conditions(leading if table is finished else column.queue, wanted, with_schedules)
    where += [column.task == wanted.task] if wanted.task else []
    where += time_conditions(column.created_at, column.created_at, wanted.created_after, wanted.created_before)
    where += [column.id >= lowest_id_after(one) for one in (wanted.batch, wanted.parent, wanted.depends_on) if one]
    needles = needles_for(replace(wanted, task=None))
    where += [or_(column.key_id.is_not(None), _may_hold(tx, table, one)) for one in needles]
    if table is finished:
        final = [status for status in wanted.status if Status(status).is_final]
        where += [column.status.in_(final) if final else false()] if wanted.status else []
        return where + time_conditions(
            column.finished_at, column.finished_at, wanted.finished_after, wanted.finished_before
        )
    if wanted.finished_after is not None or wanted.finished_before is not None:
        return [false()]
    states: dict[str, list[State]] = {
        "pending": [state for state in State if state != State.CLAIMED],
        "running": [State.CLAIMED],
    }
    allowed = [int(state) for status in wanted.status for state in states.get(status, [])]
    return where + ([leading.in_(allowed) if allowed else false()] if wanted.status else [])
