"""Counts by queue, status and task, for a filter that the tables' columns decide."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, String, and_, cast, func, select

from afterwork.model.filter import Filter
from afterwork.model.ids import LOWEST_ID
from afterwork.model.job import FINAL_STATUSES, Status
from afterwork.model.schedule import is_schedules
from afterwork.model.segment import Probes, Segment
from afterwork.model.tally import TOO_MANY_TASKS, Tally
from afterwork.store import catalog
from afterwork.store.lookup import in_every_queue, row_conditions, segment_conditions, time_conditions
from afterwork.store.tables import State, finished, finished_by_age, jobs, segments
from afterwork.store.transaction import Tx

_PAGE = 2000


def count_rows(tx: Tx, wanted: Filter) -> int:
    counts = [select(func.count()).select_from(table).where(*_rows(tx, table, wanted)) for table in (finished, jobs)]
    return sum(int(tx.scalar(query)) for query in counts)


def of_rows(tx: Tx, wanted: Filter, by: str) -> Iterator[tuple[str, Tally]]:
    """A key may come more than once."""
    yield from _of_finished(tx, wanted, by)
    key = jobs.c["state" if by == "status" else by]
    query = select(key, *_sums(jobs.c.created_at), func.max(cast(jobs.c.id, String))).group_by(key)
    for value, *one in tx.rows(query.where(*_rows(tx, jobs, wanted))):
        status = Status.RUNNING if value == State.CLAIMED else Status.PENDING
        yield status.value if by == "status" else value, tuple(one)


def _of_finished(tx: Tx, wanted: Filter, by: str) -> Iterator[tuple[str, Tally]]:
    # Each further column of the key, or condition, adds a twentieth to the time. So schedules are dropped afterwards.
    key = [finished.c[name] for name in dict.fromkeys((by, "queue"))]
    where = _rows(tx, finished, wanted, with_schedules=wanted.queue is None)
    groups = select(*key, *_sums(finished.c.finished_at)).where(*where).group_by(*key).subquery()
    # Looked up afterwards, because PostgreSQL has no max() of ids, and turning each into text would double the time.
    same = [*(column == groups.c[column.name] for column in key), finished.c.finished_at == groups.c.latest]
    same += time_conditions(finished.c.created_at, finished.c.created_at, wanted.created_after, wanted.created_before)
    same += [finished.c.task == wanted.task] if wanted.task else []
    example = tx.dialect.using(select(func.max(cast(finished.c.id, String))).where(*same), finished_by_age)
    examples = [
        example.where(finished.c.status == str(one)).scalar_subquery() for one in wanted.status or FINAL_STATUSES
    ]
    for row in tx.rows(select(groups, *examples)):
        if not is_schedules(row.queue) or wanted.queue:
            yield row[0], (row.jobs, row.earliest, row.latest, max(filter(None, row[-len(examples) :])))


def of_segments(tx: Tx, wanted: Filter) -> Iterator[tuple[str, str, str]]:
    """The queue, status and stored tallies of each segment for which those are the answer."""
    query = select(segments.c.id, segments.c.queue, segments.c.status, segments.c.tasks)
    query = query.where(*_segments(tx, wanted), _is_summed(wanted)).order_by(segments.c.id).limit(_PAGE)
    after = LOWEST_ID
    while rows := tx.rows(query.where(segments.c.id > after)):
        yield from ((queue, status, tasks) for _, queue, status, tasks in rows)
        after = rows[-1].id


def unsummed_segments(tx: Tx, wanted: Filter, limit: int) -> list[Segment]:
    """The others that may hold a match."""
    query = select(*catalog.HEADER).where(*_segments(tx, wanted), ~_is_summed(wanted)).limit(limit)
    return [*map(catalog.to_segment, tx.rows(query))]


def _sums(at: Any) -> list[Any]:
    return [func.count().label("jobs"), func.min(at).label("earliest"), func.max(at).label("latest")]


def _rows(tx: Tx, table: Any, wanted: Filter, with_schedules: bool = False) -> list[ColumnElement[bool]]:
    return in_every_queue(tx, table, wanted) + row_conditions(tx, table, wanted, with_schedules, by_id=False)


def _segments(tx: Tx, wanted: Filter) -> list[ColumnElement[bool]]:
    return segment_conditions(tx, wanted, Probes([], []), with_schedules=False)


def _is_summed(wanted: Filter) -> ColumnElement[bool]:
    """Tallies are of the whole body, so they serve unless it has removed jobs, or some outside the filter's times."""
    column = segments.c
    whole = [column.tasks.is_not(None), column.tasks != TOO_MANY_TASKS, column.removed.is_(None)]
    for event in ("created", "finished"):
        after, before = getattr(wanted, f"{event}_after"), getattr(wanted, f"{event}_before")
        whole += [] if after is None else [column[f"{event}_min"] >= after]
        whole += [] if before is None else [column[f"{event}_max"] < before]
    return and_(*whole)
