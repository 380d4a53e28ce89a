"""Claims jobs, and hands them to the slots."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from afterwork.archive.context import ArchiveContext
from afterwork.model.errors import DatabaseTimeout
from afterwork.model.instants import SECOND
from afterwork.model.record import decode_record, id_of_line
from afterwork.queue.key_limits import Verdict
from afterwork.queue.lifecycle import SHORT_LOCK_WAIT
from afterwork.queue.task import Task
from afterwork.store.bounded_reads import is_cut_short, next_limit
from afterwork.store.claims import ClaimQuery, Terms
from afterwork.store.heads import HeadQueries
from afterwork.store.transaction import Tx
from afterwork.worker.appetite import BATCH, Appetite, largest_claim
from afterwork.worker.claim_plan import ClaimPlan, Step
from afterwork.worker.head_reader import HeadReader
from afterwork.worker.limits import Allowance
from afterwork.worker.options import WorkerOptions
from afterwork.worker.running_job import Claim, RunningJob
from afterwork.worker.screening import Screening
from afterwork.worker.state import WorkerState

# In seconds.
_LONGEST_ROUND = 0.05
_POLL = 1.0
_SHORT_POLL = 0.05
_SHORTEST_LEAD = 0.02
_BUSY_LEAD = 0.15  # beside a backlog, a rate must be served until two whole batches have run
_REPORT_INTERVAL = 60


class _Taken(NamedTuple):
    rows: list[tuple[int, bytes]]  # each job's turn and record
    verdict: Verdict
    allowance: Allowance | None
    waits: list[float]  # by the queue's rate, for the jobs that were not put aside


class Claimer:
    def __init__(
        self,
        context: ArchiveContext,
        state: WorkerState,
        tasks: Callable[[], Mapping[str, Task[..., Any]]],
        options: WorkerOptions,
        name: str,
        on_drained: Callable[[], None],
    ) -> None:
        self._context = context
        self._state = state
        self._find_tasks = tasks
        self._options = options
        self._name = name
        self._on_drained = on_drained
        self._tasks: Mapping[str, Task[..., Any]] | None = None
        self._appetite = Appetite(context.db, state, options.concurrency)
        self._claim_limit = BATCH
        self._lead = _SHORTEST_LEAD
        self._slots_sleep = False
        self._refreshed_at = self._whole_batch_at = self._reported_at = self._planned_after = float("-inf")
        self._reported: set[tuple[str, str | None]] = set()

    def run_once(self) -> float:
        wait = _POLL
        try:
            if (wanted := self._appetite.wanted(self._lead)) > 0:
                wait = self._refresh_plan() or self._claim_round(wanted)
        finally:
            if wait:
                self._wake_slots()
        return wait

    def _wake_slots(self) -> None:
        if self._slots_sleep:
            self._slots_sleep = False
            self._state.on_jobs()

    def _refresh_plan(self) -> float:
        """Returns the seconds to wait, if it is too early to claim."""
        if (tasks := self._find_tasks()) is not self._tasks:
            self._compile(tasks)
        if self._plan_lacks_given_back_jobs:
            gave_back_at = self._state.gave_back_at
            # Jobs that were given back keep their turn, unless a lock on one of them would hold up all others.
            if self._state.returning and time.monotonic() < gave_back_at + _POLL:
                return _SHORT_POLL
            self._plan.is_stale, self._planned_after = True, gave_back_at
        while self._state.freed:
            self._heads.note_room(self._state.freed.pop())
        self._heads.note_ready([self._state.released.pop() for _ in range(len(self._state.released))])
        # Whole batches that follow each other at once are as one round.
        goes_on = self._slots_sleep and self._plan.has_heads and not self._plan.is_stale
        if not goes_on or time.monotonic() > self._refreshed_at + _LONGEST_ROUND:
            self._refreshed_at = time.monotonic()
            self._heads.refresh(with_suspects=not self._state.has_suspect, lead=self._lead)
        else:  # a new job's notification may have been spent on this call
            self._heads.look_again_by(time.monotonic())
        return 0

    def _claim_round(self, wanted: int) -> float:
        claimed, ends = 0, time.monotonic() + _LONGEST_ROUND
        while claimed < wanted and (now := time.monotonic()) < ends and (step := self._plan.next_step(now)):
            claimed += self._claim(step, 1 if step.is_suspect else min(wanted - claimed, self._claim_limit))
            if self._plan_lacks_given_back_jobs:
                return 0
        idle = not claimed and not self._state.claims
        if idle:
            self._on_idle()
        wait = min(self._plan.next_try, self._heads.next_reading) - time.monotonic()
        return max(0, min(wait, _SHORT_POLL if idle and self._options.drain else _POLL))

    @property
    def _plan_lacks_given_back_jobs(self) -> bool:
        return self._state.gave_back_at > self._planned_after

    def _compile(self, tasks: Mapping[str, Task[..., Any]]) -> None:
        context, self._plan = self._context, ClaimPlan()
        self._queries = HeadQueries(context.db.dialect, self._options.queues, list(tasks), context.keyring.ids)
        self._query = ClaimQuery(context.db.dialect, self._queries.runnable)
        self._heads = HeadReader(context, self._queries, self._plan, self._options.queues)
        self._tasks = tasks

    def _claim(self, step: Step, limit: int) -> int:
        token, asked = secrets.randbits(63), time.monotonic()
        try:
            taken = self._write_claim(step, limit, token)
        except BaseException:
            self._plan.is_stale = True
            raise
        if taken.allowance or taken.verdict.waits:
            least = _BUSY_LEAD if asked < self._whole_batch_at + _POLL else _SHORTEST_LEAD
            self._lead = min(max(least, 2 * (time.monotonic() - asked)), self._options.lease / 4, _POLL)
        elif len(taken.rows) >= BATCH:
            self._whole_batch_at = asked
        self._claim_limit = next_limit(largest_claim(self._context.db), [line for _, line in taken.rows])
        self._update_plan(step, limit, taken)
        self._heads.note_ready(taken.verdict.let_in)
        aside = taken.verdict.put_aside
        if rows := [row for row in taken.rows if id_of_line(row[1]) not in aside] if aside else taken.rows:
            self._hand_over(step, rows, token, asked, taken)
        return len(rows)

    def _write_claim(self, step: Step, limit: int, token: int) -> _Taken:
        database, screening = self._context.db, Screening(self._tasks or {}, self._context.clock, self._lead)
        take = partial(self._take, step, limit, token)
        try:
            return database.write(partial(take, screening), SHORT_LOCK_WAIT)
        except DatabaseTimeout:  # a locked key must not hold up the jobs that have none
            return database.write(partial(take, screening._replace(keys_are_locked=True)))

    def _take(self, step: Step, limit: int, token: int, screening: Screening, tx: Tx) -> _Taken:
        clock, head = self._context.clock, step.head
        tx.dialect.once_sent(tx, self._wake_slots)
        allowance = Allowance(tx, head.queue, limit, self._lead, clock.offset) if head.limited else None
        limit = allowance.jobs if allowance else limit
        terms = Terms(token, self._name, clock.micros(), int(self._options.lease * SECOND) + clock.offset)
        rows = self._query.claim(tx, head, step.last, limit, terms) if limit > 0 else []
        verdict = screening.screen(tx, rows, token)
        return _Taken(
            rows, verdict, allowance, allowance.spend(len(rows) - len(verdict.put_aside)) if allowance else []
        )

    def _update_plan(self, step: Step, limit: int, taken: _Taken) -> None:
        rows, allowance, now = taken.rows, taken.allowance, time.monotonic()
        turn = max(rows)[0] if rows else step.head.turn
        if allowance and allowance.room is not None and len(rows) >= allowance.room:
            self._heads.note_full(step.head)
        elif len(rows) == limit or is_cut_short([line for _, line in rows]):
            self._plan.note_more(step, turn)
        elif allowance and len(rows) >= allowance.jobs:
            self._plan.note_more(step, turn, now + allowance.seconds_to_next)
        else:
            self._plan.note_done(step)
            if not rows and not step.is_suspect:  # another worker may have had them locked, and give them back
                self._heads.look_again_by(now + _SHORT_POLL)

    def _hand_over(self, step: Step, rows: list[tuple[int, bytes]], token: int, asked: float, taken: _Taken) -> None:
        tasks, now = self._tasks or {}, time.monotonic()
        waits = dict(taken.verdict.waits)
        for wait, (_, line) in zip(taken.waits, sorted(rows) if taken.waits else (), strict=True):
            waits[id_of_line(line)] = max(wait, waits.get(id_of_line(line), 0))
        received = now + max(waits.values(), default=0)
        claim = Claim(token, self._name, self._context.clock, received, asked + self._options.lease)
        claim.size = sum([len(line) for _, line in rows])
        claim.limited_queue = step.head.queue if taken.allowance and taken.allowance.room is not None else None
        if step.is_suspect:
            self._state.suspect_token = token
        # In order, because a slot may take the first before the rest are added.
        records = [(turn, decode_record(line)) for turn, line in sorted(rows)]
        jobs = [(turn, RunningJob(record, tasks[record.task], claim)) for turn, record in records]
        starts = {job_id: now + wait for job_id, wait in waits.items()}
        self._state.add(claim, jobs, starts, out_of_turn=self._plan_lacks_given_back_jobs and not starts)
        # Busy slots starve this thread of the interpreter. So after a whole batch they wait until the next claim
        # has been sent, and the database then works on that while they run.
        self._slots_sleep = True
        if len(rows) < BATCH or not self._plan.has_heads:
            self._wake_slots()

    def _on_idle(self) -> None:
        database, now = self._context.db, self._context.clock.micros()
        drained = self._options.drain and not database.probe(lambda tx: self._queries.any_left(tx, now))
        if drained or time.monotonic() - self._reported_at > _REPORT_INTERVAL:
            self._reported_at = time.monotonic()
            self._report_unrunnable()
        if drained:
            self._on_drained()

    def _report_unrunnable(self) -> None:
        for task, key_id in self._context.db.probe(self._queries.unrunnable):
            if (task, key_id) in self._reported:
                continue
            self._reported.add((task, key_id))
            lacks = f"have the encryption key {key_id!r}" if task in (self._tasks or ()) else "know that task"
            message = f"Jobs of {task} are left waiting, because worker {self._name} does not {lacks}."
            self._context.log.note(logging.WARNING, "worker", message)
