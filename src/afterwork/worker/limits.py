"""What a queue's concurrency limit and rate limit let a worker claim."""

from afterwork.model.durations import parse_rate
from afterwork.model.instants import SECOND
from afterwork.store import claims, queues
from afterwork.store.transaction import Tx

_SHORTEST_WAIT = 0.005


class Allowance:
    """Holds the queue's lock until the transaction ends, so that workers take turns.

    A rate hands out start times, up to `lead` seconds ahead, so that a distant database does not lower it.
    """

    def __init__(self, tx: Tx, queue: str, wanted: int, lead: float, clock_offset: int) -> None:
        self._tx, self._queue, self._lead = tx, queue, int(lead * SECOND)
        self._interval = self._now = self._start = self.jobs = 0
        self.room: int | None = None  # under the concurrency limit
        if (controls := queues.try_lock(tx, queue)) is None:
            return
        self.jobs = wanted
        if controls.concurrency:
            self.room = controls.concurrency - claims.claimed_in(tx, queue)
            self.jobs = min(self.jobs, self.room)
        if controls.rate:
            self._interval, self._now = parse_rate(controls.rate).interval, controls.now + clock_offset
            self._start = max(controls.next_start or 0, self._now)
            self.jobs = min(self.jobs, (self._now + self._lead - self._start) // self._interval + 1)

    def spend(self, jobs: int) -> list[float]:
        """Returns the seconds from now at which each job may start, if the queue has a rate."""
        if not (self._interval and jobs):
            return []
        waits = [(self._start + place * self._interval - self._now) / SECOND for place in range(jobs)]
        self._start += jobs * self._interval
        queues.set_next_start(self._tx, self._queue, self._start)
        return waits

    @property
    def seconds_to_next(self) -> float:
        return max(_SHORTEST_WAIT, (self._start - self._now - self._lead) / SECOND)
