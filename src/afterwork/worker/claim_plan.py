"""Decides which queue a worker claims from next. It does no I/O: the claimer tells it what the database said."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

from afterwork.store.heads import Head
from afterwork.store.jobs import LAST_TURN, SUSPECT_TURN, TIME_BITS


class Step(NamedTuple):
    """A claim to make: the queue's jobs from its head's turn up to `last`."""

    head: Head
    last: int

    @property
    def is_suspect(self) -> bool:
        return self.head.turn == SUSPECT_TURN


class ClaimPlan:
    """Higher priority goes first. At equal priority, the queue that was served longest ago does.

    A queue that appears joins the line just before the one served last, so that new ones cannot starve the old.
    """

    def __init__(self) -> None:
        self._heads: dict[str, Head] = {}
        self._order: list[tuple[int, float, Head]] = []  # a heap; it may hold heads that were since replaced
        self._resting: list[tuple[float, Head]] = []  # a heap, by when each may be tried again
        self._served: dict[str, float] = {}
        self._claims = 0
        self._known_until = LAST_TURN  # past this turn, a queue may have jobs that no head shows
        self.is_stale = True  # whether it cannot go on until every head is read again

    @property
    def has_heads(self) -> bool:
        return bool(self._heads)

    @property
    def next_try(self) -> float:
        return 0 if self._heads or self.is_stale else self._resting[0][0] if self._resting else float("inf")

    def restart(self, heads: Iterable[tuple[Head, float]]) -> None:
        """Takes the head of every queue, each with the time from which it may be tried."""
        self._heads, self._order, self._resting = {}, [], []
        self._known_until, self.is_stale, served, self._served = LAST_TURN, False, self._served, {}
        for head, not_before in heads:
            if head.queue in served:
                self._served[head.queue] = served[head.queue]
            self.offer(head, not_before)

    def offer(self, head: Head, not_before: float = 0) -> None:
        if not_before:
            heapq.heappush(self._resting, (not_before, head))
        elif head.queue not in self._heads or head.level < self._heads[head.queue].level:
            self._heads[head.queue] = head
            heapq.heappush(self._order, (head.level, self._served.setdefault(head.queue, self._claims - 0.5), head))

    def next_step(self, now: float) -> Step | None:
        while self._resting and self._resting[0][0] <= now:
            self.offer(heapq.heappop(self._resting)[1])
        head = self._best()
        self.is_stale |= (head.turn if head else LAST_TURN) > self._known_until
        if head is None or self.is_stale:
            return None
        del self._heads[head.queue]
        self._served[head.queue] = self._claims = self._claims + 1
        if head.turn == SUSPECT_TURN:
            self.is_stale = True  # the queue's other jobs lie behind its suspects
            return Step(head, SUSPECT_TURN)
        # No further than the priority at which another queue's job is waiting.
        rival = self._best()
        return Step(head, min(rival.turn | (1 << TIME_BITS) - 1 if rival else LAST_TURN, self._known_until))

    def note_more(self, step: Step, turn: int, not_before: float = 0) -> None:
        """The step left jobs behind, from this turn on."""
        if not step.is_suspect:
            self.offer(step.head._replace(turn=turn), not_before)

    def note_done(self, step: Step) -> None:
        """The step took all that it reached."""
        self._known_until = min(self._known_until, step.last)

    def _best(self) -> Head | None:
        while self._order and self._heads.get(self._order[0][2].queue) is not self._order[0][2]:
            heapq.heappop(self._order)
        return self._order[0][2] if self._order else None
