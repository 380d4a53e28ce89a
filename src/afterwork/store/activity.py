"""Counts of attempts for charts and metrics, so that neither has to read jobs."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Table, delete, func, select

from afterwork.model.instants import DAY, MINUTE, to_datetime
from afterwork.model.record import Record
from afterwork.model.status import ActivityPoint, DurationBucket
from afterwork.store.tables import activity, task_activity
from afterwork.store.transaction import Tx

KEPT = 8 * DAY
# The upper bounds, in microseconds, of the duration buckets; one more bucket takes the rest.
BUCKETS = (5_000, 25_000, 100_000, 500_000, 2_500_000, 10_000_000, 60_000_000, 300_000_000, 1_800_000_000)
BOUNDS_IN_SECONDS = (*(bound / 1e6 for bound in BUCKETS), float("inf"))
# A task's buckets divide those further, from a millisecond to a day. Each bound is at most a third above the last.
_STEPS = (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)
_TASK_BUCKETS = sorted({*BUCKETS, *(step * 10**power for step in _STEPS for power in range(2, 10))})
_WIDER_BUCKET = [*(bisect_left(BUCKETS, bound) for bound in _TASK_BUCKETS), len(BUCKETS)]
# A task's attempts are counted by the minute and by the hour. This is how long the rows of each width are kept.
_TASKS_KEPT = {1: 180 * MINUTE, 60: KEPT}
# The rows of this minute count all time, by bucket. The others count one minute, in bucket 0.
_ALL_TIME = 0

_Counts = dict[tuple[Any, ...], list[int]]  # attempts and their microseconds, by the key of a row


class TaskBucket(NamedTuple):
    task: str
    outcome: str
    bucket: int  # a higher one has longer attempts
    attempts: int
    micros: int


class Tally:
    """Attempts and their microseconds, by queue, task, outcome and bucket."""

    def __init__(self) -> None:
        self.counts = _no_counts()

    def count(self, records: Iterable[Record]) -> None:
        """Counts the last attempt of each."""
        for record in records:
            attempt = record.attempts[-1]
            took = (attempt.finished_at or 0) - attempt.started_at
            counts = self.counts[record.queue, record.task, attempt.outcome, bisect_left(_TASK_BUCKETS, took)]
            counts[0] += 1
            counts[1] += took


def add(tx: Tx, tally: Tally, now: int) -> None:
    minute, of_queues, of_tasks = now // MINUTE, _no_counts(), _no_counts()
    for (queue, task, outcome, bucket), (attempts, micros) in tally.counts.items():
        for counts in (
            of_queues[_ALL_TIME, queue, outcome, _WIDER_BUCKET[bucket]],
            of_queues[minute, queue, outcome, 0],
            *(of_tasks[width, minute - minute % width, task, outcome, bucket] for width in _TASKS_KEPT),
        ):
            counts[0] += attempts
            counts[1] += micros
    _add_to(tx, activity, of_queues)
    _add_to(tx, task_activity, of_tasks)


def series(tx: Tx, since: int, step_minutes: int, queue: str | None) -> list[ActivityPoint]:
    rows = _by_slot(tx, since, step_minutes, queue)
    return [ActivityPoint(to_datetime(minute * MINUTE), outcome, int(count)) for minute, outcome, count in rows]


def series_by_queue(tx: Tx, since: int, step_minutes: int) -> dict[str, list[ActivityPoint]]:
    rows, found = _by_slot(tx, since, step_minutes, None, activity.c.queue), defaultdict(list)
    starts = {minute: to_datetime(minute * MINUTE) for minute in {row[0] for row in rows}}
    for minute, outcome, queue, count in rows:
        found[queue].append(ActivityPoint(starts[minute], outcome, int(count)))
    return dict(found)


def by_task(tx: Tx, last: int, now: int) -> tuple[int, list[TaskBucket]]:
    """Also gives the instant that it counts from: the start of a minute or, for a long time, of an hour."""
    last, column = min(last, KEPT), task_activity.c
    width = min(width for width, kept in _TASKS_KEPT.items() if last <= kept)
    first = (now - last) // (width * MINUTE) * width
    group = column.task, column.outcome, column.bucket
    query = select(*group, func.sum(column.attempts), func.sum(column.micros))
    rows = tx.rows(query.where(column.width == width, column.minute >= first).group_by(*group))
    return first * MINUTE, [TaskBucket(*row[:3], *map(int, row[3:])) for row in rows]


def all_time(tx: Tx) -> list[DurationBucket]:
    return [
        DurationBucket(row.queue, row.outcome, BOUNDS_IN_SECONDS[row.bucket], row.attempts, row.micros / 1e6)
        for row in tx.rows(select(activity).where(activity.c.minute == _ALL_TIME))
    ]


def prune(tx: Tx, now: int) -> None:
    tx.execute(delete(activity).where(activity.c.minute.between(_ALL_TIME + 1, (now - KEPT) // MINUTE)))
    for width, kept in _TASKS_KEPT.items():
        ended = task_activity.c.minute <= (now - kept) // MINUTE - width
        tx.execute(delete(task_activity).where(task_activity.c.width == width, ended))


def _no_counts() -> _Counts:
    return defaultdict(lambda: [0, 0])


def _add_to(tx: Tx, table: Table, counts: _Counts) -> None:
    # In the order of their keys, so that two workers cannot deadlock.
    names = table.c.keys()
    if rows := [dict(zip(names, (*key, *counts[key]), strict=True)) for key in sorted(counts)]:
        tx.execute(tx.dialect.upsert(table, add=("attempts", "micros")), rows)


def _by_slot(tx: Tx, since: int, step_minutes: int, queue: str | None, *more: Any) -> Sequence[Any]:
    slot = (activity.c.minute - activity.c.minute % step_minutes).label("slot")
    query = select(slot, activity.c.outcome, *more, func.sum(activity.c.attempts))
    query = query.where(activity.c.minute >= max(since // MINUTE, _ALL_TIME + 1))
    query = query.where(activity.c.queue == queue) if queue else query
    return tx.rows(query.group_by(slot, activity.c.outcome, *more).order_by(slot))
