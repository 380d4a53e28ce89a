"""How many jobs a worker claims: enough to fill the free slots, and more only while jobs are short."""

import time
from collections import deque

from afterwork.store.database import Database
from afterwork.worker.state import WorkerState

BATCH = 1000
_MOST_BATCHES = 6
_TRIPS_PER_CLAIM = 6  # on MySQL; PostgreSQL takes three
_CLAIMS_REMEMBERED = 10
# In seconds. A job that is claimed ahead is to wait no longer than _HORIZON for its slot.
_HORIZON = 0.1
# The most work in one claim, whose last job would be given back if it waited much longer.
_LONGEST_CLAIM = 0.15
# A busy worker gets through a batch in about this time.
_BATCH_TIME = 0.02


def largest_claim(database: Database) -> int:
    """It must last until the next has come back, which even a database next door takes a batch's time for."""
    return BATCH * min(2 + int(_TRIPS_PER_CLAIM * database.round_trip / _BATCH_TIME), _MOST_BATCHES)


class Appetite:
    def __init__(self, database: Database, state: WorkerState, concurrency: int) -> None:
        self._database, self._state, self._concurrency = database, state, concurrency
        self._samples: deque[tuple[float, int, float]] = deque([(0.0, 0, 0.0)])

    def wanted(self, lead: float) -> int:
        state, largest = self._state, largest_claim(self._database)
        on_its_way = _TRIPS_PER_CLAIM * self._database.round_trip
        span = max(_HORIZON + on_its_way, lead)
        rate = self._rate(span, on_its_way)
        ahead = min(int(rate * span), 2 * largest)
        backlog = max(0, len(state.outbox) - largest)
        wanted = self._concurrency + ahead - state.in_hand - backlog
        most = min(largest, self._concurrency + int(rate * max(_LONGEST_CLAIM, lead)))
        return min(wanted, most) if wanted >= ahead // 2 and not state.holds_too_much else 0

    def _rate(self, span: float, on_its_way: float) -> float:
        """The quick jobs that it has lately finished in a second."""
        now, memory = time.monotonic(), span + _CLAIMS_REMEMBERED * on_its_way
        finished, idle = self._state.quick_finishes, self._state.idle_time(now)
        if finished == self._state.quick_finishes_at_give_back and len(self._state.running) >= self._concurrency:
            self._samples.clear()  # long jobs have filled the slots
        self._samples.append((now, finished, idle))
        # The oldest sample that is kept lies before the memory only if none lies within it.
        while len(self._samples) > 2 and self._samples[0][0] < now - memory:
            self._samples.popleft()
        since, finished_before, idle_before = self._samples[0]
        # A distant worker stands idle while it waits for claims, and could have done more in that time.
        busy = now - since - (idle - idle_before)
        least = span * max(1, (now - since) / memory) / (1 + on_its_way / _BATCH_TIME)
        return (finished - finished_before) / max(busy, least)
