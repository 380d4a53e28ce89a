"""Claims jobs: enough to fill the free slots, and more only while jobs are short."""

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
from afterwork.store.claims import ClaimQueries
from afterwork.store.transaction import Tx
from afterwork.worker.claim_plan import ClaimPlan, Step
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
_CHEAP_READ = 0.003
_READ_SHARE = 1 / 20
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
        self._plan = ClaimPlan()
        self._next_due: int | None = None
        self._read_at = self._read_cost = self._reported_at = float("-inf")
        self._finishes: deque[tuple[float, int]] = deque([(0.0, 0)])
        self._claim_limit = _LARGEST_CLAIM
        self._reported: set[tuple[str, str | None]] = set()

    def run_once(self) -> float:
        wanted = self._wanted()
        if wanted <= 0:
            return _POLL
        fresh, claimed = self._read_heads_if_due(), 0
        while claimed < wanted and (step := self._plan.next_step(time.monotonic())):
            claimed += self._claim(step, 1 if step.is_suspect else min(wanted - claimed, self._claim_limit))
        wait = min(_POLL if fresh else 0, self._plan.next_try - time.monotonic())
        if not claimed and not self._state.claims:
            self._on_idle()
            wait = min(wait, _LIMITED_POLL) if self._options.drain else wait
        if self._next_due is not None:
            wait = min(wait, max(0.001, (self._next_due - self._context.clock.micros()) / SECOND))
        return max(0, wait)

    def _wanted(self) -> int:
        state, now = self._state, time.monotonic()
        self._finishes.append((now, state.quick_finishes))
        while self._finishes[0][0] < now - _HORIZON:
            self._finishes.popleft()
        ahead = min(state.quick_finishes - self._finishes[0][1], 2 * _LARGEST_CLAIM)
        backlog = max(0, len(state.outbox) - _LARGEST_CLAIM)
        wanted = self._options.concurrency + ahead - len(state.running) - len(state.waiting) - backlog
        return min(wanted, _LARGEST_CLAIM) if wanted >= ahead // 2 else 0

    def _read_heads_if_due(self) -> bool:
        if self._task_count != len(self._tasks):
            self._task_count = len(self._tasks)
            self._queries = ClaimQueries(
                self._context.db.dialect, self._options.queues, list(self._tasks), self._context.keyring.ids
            )
        affordable = max(_CHEAP_READ, (time.monotonic() - self._read_at) * _READ_SHARE)
        if not self._plan.is_stale and not self._plan.next_try and self._read_cost > affordable:
            return False
        database, now = self._context.db, self._context.clock.micros()
        self._read_heads()
        if self._next_due is not None and self._next_due <= now and database.write(lambda tx: claims.promote(tx, now)):
            self._read_heads()
        return True

    def _read_heads(self) -> None:
        started, with_suspects = time.monotonic(), not self._state.has_suspect
        heads, self._next_due = self._context.db.probe(lambda tx: self._queries.read_heads(tx, with_suspects))
        self._plan.restart((head, 0) for head in heads)
        self._read_at = time.monotonic()
        self._read_cost = self._read_at - started

    def _claim(self, step: Step, limit: int) -> int:
        clock, head, token, asked = self._context.clock, step.head, secrets.randbits(63), time.monotonic()
        terms: dict[str, Any] = {
            "token": token,
            "worker": self._name,
            "lease": int(self._options.lease * SECOND) + clock.offset,
        }

        def work(tx: Tx) -> tuple[list[tuple[int, bytes]], float]:
            allowance = Allowance(tx, head.queue, limit, clock.offset) if head.limited else None
            most = allowance.jobs if allowance else limit
            rows = (
                self._queries.claim(tx, head.queue, (head.turn, step.last), most, at=clock.micros(), **terms)
                if most > 0
                else []
            )
            if allowance:
                allowance.spend(len(rows))
            return rows, min(_LIMITED_POLL, allowance.seconds_to_next) if allowance else _LIMITED_POLL

        rows, rest = self._context.db.write(work)
        if rows:
            claim = Claim(token, self._name, time.monotonic(), asked + self._options.lease, clock)
            tasks, records = self._tasks, [(turn, decode_record(line)) for turn, line in rows]
            if step.is_suspect:
                self._state.suspect_token = token
            self._state.add(claim, [(turn, RunningJob(r, tasks[r.task], claim)) for turn, r in records])
            self._on_jobs()
        lines = [line for _, line in rows]
        self._claim_limit = next_limit(_LARGEST_CLAIM, lines)
        if head.limited or not rows:  # another worker may have had the head locked, and give it back
            self._plan.note_more(step, head.turn, time.monotonic() + rest)
        elif len(rows) == limit or is_cut_short(lines):
            self._plan.note_more(step, max(rows)[0])
        else:
            self._plan.note_done(step)
        return len(rows)

    def _on_idle(self) -> None:
        database, drained = self._context.db, False
        if self._options.drain:
            drained = not database.probe(lambda tx: self._queries.any_left(tx, self._context.clock.micros()))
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
