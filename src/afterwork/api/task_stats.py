"""Works out each task's throughput, failure rate and durations from the counts of its attempts."""

from collections.abc import Iterable
from itertools import accumulate, groupby
from operator import attrgetter

from afterwork.model.instants import MINUTE, SECOND, to_datetime
from afterwork.model.job import FAILURES, Outcome
from afterwork.model.status import TaskStats
from afterwork.store.activity import TaskBucket

# Something else ended the others, so their length says nothing about the task.
_TIMED = (Outcome.COMPLETED, Outcome.FAILED, Outcome.TIMED_OUT)


def task_stats(buckets: Iterable[TaskBucket], since: int, now: int) -> list[TaskStats]:
    """Those that fail most come first, then the busiest."""
    found, minutes = [], max(now - since, 1) / MINUTE
    for task, group in groupby(sorted(buckets), attrgetter("task")):
        rows = list(group)
        completed = sum(row.attempts for row in rows if row.outcome == Outcome.COMPLETED)
        failed = sum(row.attempts for row in rows if row.outcome in FAILURES)
        timed = [row for row in rows if row.outcome in _TIMED]
        timed.sort(key=lambda row: (row.bucket, row.micros / row.attempts))
        found.append(
            TaskStats(
                task,
                to_datetime(since),
                completed,
                failed,
                per_minute=(completed + failed) / minutes,
                failure_rate=failed / (completed + failed or 1),
                p50_seconds=_percentile(timed, 50),
                p95_seconds=_percentile(timed, 95),
            )
        )
    return sorted(found, key=lambda one: (-one.failure_rate, -one.per_minute))


def _percentile(rows: list[TaskBucket], percent: int) -> float | None:
    """The mean of the bucket in which it lies."""
    total = sum(row.attempts for row in rows)
    for row, so_far in zip(rows, accumulate(row.attempts for row in rows), strict=True):
        if so_far * 100 >= total * percent:
            return row.micros / row.attempts / SECOND
    return None
