"""Claims jobs: enough to fill the free slots, and more only while jobs are short."""

import heapq
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from afterwork.context import Context
from afterwork.model.instants import SECOND
from afterwork.model.record import decode_record
from afterwork.queue.task import Task
from afterwork.store import claims
from afterwork.store.bounded_reads import is_cut_short, next_limit
from afterwork.store.claims import ClaimQueries, Head
from afterwork.store.jobs import LAST_TURN, SUSPECT_TURN, TIME_BITS
from afterwork.store.transaction import Tx
from afterwork.worker.limits import Allowance
from afterwork.worker.options import WorkerOptions
from afterwork.worker.running_job import Claim, RunningJob
from afterwork.worker.state import WorkerState

_LARGEST_CLAIM = 1000
# A worker claims ahead only as many jobs as it finished in this many seconds.
_HORIZON = 0.1
_POLL = 1.0
_LIMITED_POLL = 0.05
# Behind an old snapshot a read_heads wades through dead rows. Past this cost, claims go on from where
# they were, and surveys get a fixed share of the time.
_CHEAP_SURVEY = 0.003
_SURVEY_SHARE = 1 / 20
_REPORT_INTERVAL = 60


class Claimer:
    def __init__(
        self,
        context: Context,
        state: WorkerState,
        tasks: Mapping[str, Task[..., Any]],
        options: WorkerOptions,
        name: str,
        on_jobs: Callable[[], None],
        on_drained: Callable[[], None],
    ) -> None:
        self._context = context
        self._state = state
        self._tasks = tasks
        self._options = options
        self._name = name
        self._on_jobs = on_jobs
        self._on_drained = on_drained
        self._task_count = -1
        self._wait = _POLL  # how long this round may sleep; each step may shorten it
        self._heads: list[Head] = []
        self._continued: set[str] = set()  # queues whose head is where the last claim ended
        self._known_until = LAST_TURN  # past this turn, a queue may have jobs that no head shows
        self._next_due: int | None = None
        self._surveyed_at = self._survey_cost = self._reported_at = float("-inf")
        self._finishes: deque[tuple[float, int]] = deque([(0.0, 0)])
        self._claim_limit = _LARGEST_CLAIM
        self._reported: set[tuple[str, str | None]] = set()

    def run_once(self) -> float:
        wanted = self._wanted()
        if wanted <= 0:
            return _POLL
        self._wait = _POLL
        self._survey_if_due()
        claimed = 0
        while self._heads and claimed < wanted:
            claimed += self._claim_next(min(wanted - claimed, self._claim_limit))
        if claimed and self._heads:
            return 0
        if not claimed and not self._state.claims:
            self._on_idle()
        if self._next_due is not None:
            self._wait = min(self._wait, max(0.001, (self._next_due - self._context.clock.micros()) / SECOND))
        return self._wait

    def _wanted(self) -> int:
        state, now = self._state, time.monotonic()
        self._finishes.append((now, state.quick_finishes))
        while self._finishes[0][0] < now - _HORIZON:
            self._finishes.popleft()
        ahead = min(state.quick_finishes - self._finishes[0][1], 2 * _LARGEST_CLAIM)
        backlog = max(0, len(state.outbox) - _LARGEST_CLAIM)
        wanted = self._options.concurrency + ahead - len(state.running) - len(state.waiting) - backlog
        return min(wanted, _LARGEST_CLAIM) if wanted >= ahead // 2 else 0

    def _survey_if_due(self) -> None:
        if self._task_count != len(self._tasks):
            self._task_count = len(self._tasks)
            self._queries = ClaimQueries(
                self._context.db.dialect, self._options.queues, list(self._tasks), self._context.keyring.ids
            )
        allowance = max(_CHEAP_SURVEY, (time.monotonic() - self._surveyed_at) * _SURVEY_SHARE)
        if self._heads and self._survey_cost > allowance:
            self._wait = 0
            return
        database, now = self._context.db, self._context.clock.micros()
        self._survey()
        if self._next_due is not None and self._next_due <= now and database.write(lambda tx: claims.promote(tx, now)):
            self._survey()

    def _survey(self) -> None:
        started, with_suspects = time.monotonic(), not self._state.has_suspect
        self._heads, self._next_due = self._context.db.probe(lambda tx: self._queries.read_heads(tx, with_suspects))
        heapq.heapify(self._heads)
        self._known_until = LAST_TURN
        self._continued.clear()
        self._surveyed_at = time.monotonic()
        self._survey_cost = self._surveyed_at - started

    def _claim_next(self, limit: int) -> int:
        head = heapq.heappop(self._heads)
        if head.turn > self._known_until:
            self._heads.clear()
            return 0
        suspect = head.turn == SUSPECT_TURN
        if suspect:
            self._survey_cost = 0  # the queue's other jobs show only in the next read_heads
            if self._state.has_suspect:
                self._wait = 0
                return 0
            last, limit = SUSPECT_TURN, 1
        else:
            # No further than the priority at which another queue's job is waiting.
            last = min(self._heads[0].turn | (1 << TIME_BITS) - 1 if self._heads else LAST_TURN, self._known_until)
        token, lease, asked = secrets.randbits(63), self._options.lease, time.monotonic()
        rows = self._context.db.write(lambda tx: self._claim(tx, head, last, limit, token))
        if rows:
            claim = Claim(token, self._name, time.monotonic(), asked + lease, self._context.clock)
            tasks, records = self._tasks, [(turn, decode_record(line)) for turn, line in rows]
            if suspect:
                self._state.suspect_token, self._wait = token, 0
            self._state.add(claim, [(turn, RunningJob(r, tasks[r.task], claim)) for turn, r in records])
            self._on_jobs()
        lines = [line for _, line in rows]
        self._claim_limit = next_limit(_LARGEST_CLAIM, lines)
        if head.limited:
            self._wait = min(self._wait, _LIMITED_POLL)
        elif not suspect and (len(rows) == limit or is_cut_short(lines)):
            heapq.heappush(self._heads, head._replace(turn=max(rows)[0]))
            self._continued.add(head.queue)
        elif not suspect and last != LAST_TURN and (rows or head.queue in self._continued):
            self._known_until, self._wait = last, 0
        elif not rows and head.queue not in self._continued:
            self._wait = min(self._wait, _LIMITED_POLL)  # another worker had it locked, and may give it back
        return len(rows)

    def _claim(self, tx: Tx, head: Head, last: int, limit: int, token: int) -> list[tuple[int, bytes]]:
        clock = self._context.clock
        allowance = Allowance(tx, head.queue, limit, clock.offset) if head.limited else None
        if allowance:
            limit, self._wait = allowance.jobs, min(self._wait, allowance.seconds_to_next)
            if limit <= 0:
                return []
        lease = int(self._options.lease * SECOND) + clock.offset
        rows = self._queries.claim(
            tx, head.queue, (head.turn, last), limit, token=token, worker=self._name, at=clock.micros(), lease=lease
        )
        if allowance:
            allowance.spend(len(rows))
        return rows

    def _on_idle(self) -> None:
        database, drained = self._context.db, False
        if self._options.drain:
            drained = not database.probe(lambda tx: self._queries.any_left(tx, self._context.clock.micros()))
            self._wait = min(self._wait, _LIMITED_POLL)
        if drained or time.monotonic() - self._reported_at > _REPORT_INTERVAL:
            self._reported_at = time.monotonic()
            self._report_unrunnable()
        if drained:
            self._on_drained()

    def _report_unrunnable(self) -> None:
        for task, key_id in self._context.db.probe(self._queries.unrunnable):
            if (task, key_id) not in self._reported:
                self._reported.add((task, key_id))
                lacks = f"have the encryption key {key_id!r}" if task in self._tasks else "know that task"
                message = f"Jobs of {task} are left waiting, because worker {self._name} does not {lacks}."
                self._context.log.note(logging.WARNING, "worker", message)
