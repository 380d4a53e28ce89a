"""Keeps a worker's claim plan up to date, at a cost that does not grow with other people's jobs.

Reading the head of every queue is exact, and usually cheap. Many queues, a backlog of unknown tasks, or the dead rows
behind an old snapshot make it dear. It then gets a fixed share of the time, and otherwise only new jobs are read.
"""

import time
from collections import deque
from collections.abc import Iterable

from afterwork.archive.context import ArchiveContext
from afterwork.model.ids import id_from_ago
from afterwork.model.instants import SECOND
from afterwork.queue.admission import admit_due
from afterwork.store.heads import Head, HeadQueries, Reading
from afterwork.worker.claim_plan import ClaimPlan

_SHARE = 1 / 50
# In seconds.
_CHEAP = 0.002
_LATE_COMMIT = 5.0
_LOCKED_PAUSE = 0.05
_FULL_POLL = 0.25


class HeadReader:
    def __init__(self, context: ArchiveContext, queries: HeadQueries, plan: ClaimPlan, served: tuple[str, ...]) -> None:
        self._context = context
        self._queries = queries
        self._plan = plan
        self._served = served
        self._read_at = self._due_at = float("-inf")
        # The least of a few, because a busy interpreter makes some readings look slow.
        self._costs, self._short_costs = deque([0.0], 2), deque([0.0], 2)
        self._stamp: str | None = None
        self._full: dict[str, Head] = {}
        self._exact = True
        self._look_by = float("inf")

    @property
    def next_reading(self) -> float:
        """When the plan may lack something that nothing will announce."""
        incomplete = self._read_at + min(self._costs) / _SHARE if not self._exact else float("inf")
        return min(
            self._due_at, self._look_by, incomplete, time.monotonic() + _FULL_POLL if self._full else float("inf")
        )

    def refresh(self, *, with_suspects: bool, lead: float) -> None:
        """`lead` is how many seconds ahead a job of a rate-limited queue may be claimed."""
        self._look_by = float("inf")
        if self._plan.is_stale or self._is_affordable() or not self._read_newest(lead):
            self._read_all(with_suspects, lead)
        if self._due_at <= time.monotonic():
            any_due, ready = admit_due(self._context)
            self._due_at = time.monotonic() + (0 if any_due else _LOCKED_PAUSE)
            if any_due and self._exact:
                return self._read_all(with_suspects, lead)
            self.note_ready(ready)

    def note_ready(self, heads: Iterable[Head]) -> None:
        """These jobs have become ready since the last reading, and may be too old for the next to find."""
        for head in heads:
            if not self._served or head.queue in self._served:
                self._plan.offer(head.from_level_start())

    def look_again_by(self, at: float) -> None:
        self._look_by = at

    def note_full(self, head: Head) -> None:
        self._full[head.queue] = head

    def note_room(self, queue: str) -> None:
        if head := self._full.pop(queue, None):
            self._plan.offer(head.from_level_start())

    def _is_affordable(self) -> bool:
        return min(self._costs) <= max(_CHEAP, 2 * min(self._short_costs), (time.monotonic() - self._read_at) * _SHARE)

    def _read_all(self, with_suspects: bool, lead: float) -> None:
        started, offset = time.monotonic(), self._context.clock.offset
        reading = self._context.db.probe(lambda tx: self._queries.read_all(tx, with_suspects, offset))
        self._read_at, self._exact, self._stamp, self._full = time.monotonic(), True, reading.controls_stamp, {}
        self._costs.append(self._read_at - started)
        self._plan.restart(self._take(reading, lead))

    def _read_newest(self, lead: float) -> bool:
        """False if a queue's controls have changed."""
        started, offset = time.monotonic(), self._context.clock.offset
        since = id_from_ago(started - self._read_at + _LATE_COMMIT)
        reading = self._context.db.probe(lambda tx: self._queries.read_newest(tx, since, offset))
        self._short_costs.append(time.monotonic() - started)
        self._exact = False
        for head, not_before in self._take(reading, lead):
            self._plan.offer(head.from_level_start(), not_before)
        return reading.controls_stamp == self._stamp

    def _take(self, reading: Reading, lead: float) -> list[tuple[Head, float]]:
        now, due = time.monotonic(), reading.next_due
        self._due_at = float("inf") if due is None else now + (due - self._context.clock.micros()) / SECOND
        self._full |= {head.queue: head for head in reading.full}
        return [(head, now + wait / SECOND - lead if wait > lead * SECOND else 0) for head, wait in reading.heads]
