"""Counts of attempts for charts and metrics, so that neither has to read jobs."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable

from sqlalchemy import delete, func, select

from afterwork.model.instants import MINUTE, to_datetime
from afterwork.model.record import Record
from afterwork.model.results import ActivityPoint, DurationBucket
from afterwork.store.tables import activity
from afterwork.store.transaction import Tx

# The upper bounds, in microseconds, of the duration buckets; one more bucket takes the rest.
BUCKETS = (5_000, 25_000, 100_000, 500_000, 2_500_000, 10_000_000, 60_000_000, 300_000_000, 1_800_000_000)
# The rows of this minute count all time, by bucket. The others count one minute, in bucket 0.
_ALL_TIME = 0


class Tally:
    """Attempts and their microseconds, by queue, outcome and bucket."""

    def __init__(self) -> None:
        self.counts: dict[tuple[str, str, int], list[int]] = defaultdict(lambda: [0, 0])

    def count(self, records: Iterable[Record]) -> None:
        """Counts the last attempt of each."""
        for record in records:
            attempt = record.attempts[-1]
            took = (attempt.finished_at or 0) - attempt.started_at
            counts = self.counts[record.queue, attempt.outcome, bisect_left(BUCKETS, took)]
            counts[0] += 1
            counts[1] += took


def add(tx: Tx, tally: Tally, now: int) -> None:
    attempts: Counter[tuple[int, str, str, int]] = Counter()
    micros: Counter[tuple[int, str, str, int]] = Counter()
    for (queue, outcome, bucket), (count, spent) in tally.counts.items():
        for key in ((_ALL_TIME, queue, outcome, bucket), (now // MINUTE, queue, outcome, 0)):
            attempts[key] += count
            micros[key] += spent
    names = activity.c.keys()
    rows = [dict(zip(names, (*key, attempts[key], micros[key]), strict=True)) for key in sorted(attempts)]
    if rows:
        tx.execute(tx.dialect.upsert(activity, add=("attempts", "micros")), rows)


def series(tx: Tx, since: int, step_minutes: int, queue: str | None) -> list[ActivityPoint]:
    slot = (activity.c.minute - activity.c.minute % step_minutes).label("slot")
    query = select(slot, activity.c.outcome, func.sum(activity.c.attempts))
    query = query.where(activity.c.minute >= max(since // MINUTE, _ALL_TIME + 1))
    query = query.where(activity.c.queue == queue) if queue else query
    rows = tx.rows(query.group_by(slot, activity.c.outcome).order_by(slot))
    return [ActivityPoint(to_datetime(minute * MINUTE), outcome, int(count)) for minute, outcome, count in rows]


def all_time(tx: Tx) -> list[DurationBucket]:
    bounds = [*(bound / 1e6 for bound in BUCKETS), float("inf")]
    return [
        DurationBucket(row.queue, row.outcome, bounds[row.bucket], row.attempts, row.micros / 1e6)
        for row in tx.rows(select(activity).where(activity.c.minute == _ALL_TIME))
    ]


def prune(tx: Tx, before: int) -> None:
    tx.execute(delete(activity).where(activity.c.minute.between(_ALL_TIME + 1, before // MINUTE)))
