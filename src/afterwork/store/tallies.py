"""Counts by queue, status and task, for a filter that the tables' columns decide."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, String, and_, cast, func, select

from afterwork.model.filter import Filter
from afterwork.model.ids import LOWEST_ID
from afterwork.model.job import Status
from afterwork.model.segment import Probes, Segment
from afterwork.model.tally import TOO_MANY_TASKS, Tally
from afterwork.store import catalog
from afterwork.store.lookup import in_every_queue, row_conditions, segment_conditions
from afterwork.store.tables import State, finished, finished_by_age, jobs, segments
from afterwork.store.transaction import Tx

_PAGE = 2000


def count_rows(tx: Tx, wanted: Filter) -> int:
    counts = [select(func.count()).select_from(table).where(*_rows(tx, table, wanted)) for table in (finished, jobs)]
    return sum(int(tx.scalar(query)) for query in counts)


def of_rows(tx: Tx, wanted: Filter) -> Iterator[tuple[str, str, str, Tally]]:
    groups = _grouped(tx, finished, wanted, finished.c.status, finished.c.finished_at).subquery()
    # Looked up afterwards, because PostgreSQL has no max() of ids, and turning each into text would double the time.
    same = [finished.c[name] == groups.c[name] for name in ("queue", "status", "task")]
    example = select(func.max(cast(finished.c.id, String))).where(*same, finished.c.finished_at == groups.c.latest)
    query = select(groups, tx.dialect.using(example, finished_by_age).scalar_subquery())
    for queue, status, task, *one in tx.rows(query):
        yield queue, status, task, tuple(one)
    query = _grouped(tx, jobs, wanted, jobs.c.state, jobs.c.created_at).add_columns(func.max(cast(jobs.c.id, String)))
    for queue, state, task, *one in tx.rows(query):
        yield queue, (Status.RUNNING if state == State.CLAIMED else Status.PENDING).value, task, tuple(one)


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


def _grouped(tx: Tx, table: Any, wanted: Filter, status: Any, at: Any) -> Any:
    key = table.c.queue, status, table.c.task
    query = select(*key, func.count().label("jobs"), func.min(at).label("earliest"), func.max(at).label("latest"))
    return query.where(*_rows(tx, table, wanted)).group_by(*key)


def _rows(tx: Tx, table: Any, wanted: Filter) -> list[ColumnElement[bool]]:
    return in_every_queue(tx, table, wanted) + row_conditions(tx, table, wanted, with_schedules=False, by_id=False)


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
