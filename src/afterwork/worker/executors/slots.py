"""Runs claimed jobs, so many at a time, each where its task needs to run."""

import asyncio
import contextvars
import logging
from contextlib import suppress

from afterwork.context import Context
from afterwork.model.errors import AfterworkError
from afterwork.queue.lifecycle import WAITS_FOR, Release
from afterwork.worker.attempts import Attempts, Ending
from afterwork.worker.executors.child import TOO_LATE
from afterwork.worker.executors.followers import Followers
from afterwork.worker.executors.fork_server import ForkServer
from afterwork.worker.executors.loop import LoopExecutor
from afterwork.worker.executors.process import Child
from afterwork.worker.executors.thread import ThreadExecutor
from afterwork.worker.running_job import RunningJob
from afterwork.worker.state import WorkerState

# Only jobs quicker than this, in microseconds, earn their worker the right to claim ahead.
_QUICK = 50_000
# Smaller outcomes are bounded well enough by their number.
_BULKY = 8192


class Slots:
    """A slot passes from job to job, on the loop or on a thread, and is free only when no job waits."""

    def __init__(self, context: Context, state: WorkerState, attempts: Attempts, forks: ForkServer, size: int) -> None:
        self._context = context
        self._state = state
        self._attempts = attempts
        self._free = size
        self._reported: set[tuple[str, str]] = set()
        self.loop, variables = asyncio.get_running_loop(), contextvars.copy_context()
        self._on_loop = LoopExecutor(attempts, variables, context.clock, self._finish, self._pass_on)
        quick_tasks: set[str] = set()

        def new_child() -> Child:
            return Child(forks, Followers(state, size, quick_tasks))

        self._on_threads = ThreadExecutor(attempts, variables, context.clock, self._finish, self._pass_on, new_child)

    def wake(self) -> None:
        """May be called from any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self._fill)

    def close(self) -> None:
        self._on_loop.close()
        self._on_threads.close()

    def _fill(self) -> None:
        while self._free and (job := self._next()):
            self._free -= 1
            self._pass_on(job)

    def _pass_on(self, job: RunningJob | None) -> None:
        """On the loop: gives a slot to the next job, or frees it."""
        if job is None:
            self._free += 1
            if self._state.waiting:
                self._fill()
        else:
            (self._on_loop if job.definition.is_async else self._on_threads).start(job)

    def _next(self) -> RunningJob | None:
        while (job := self._state.next_job()) and job.stored.key_id:
            try:
                job.record = self._context.keyring.decrypt(job.stored)
                break
            except AfterworkError as error:
                self._postpone(job, "key", f" {error}")
        return job

    def _finish(
        self, job: RunningJob, ending: Ending, started_at: int, follower: RunningJob | None = None
    ) -> RunningJob | None:
        """Returns the job that gets the slot."""
        if ending is TOO_LATE:  # it has been put back
            return self._next()
        state, now = self._state, self._context.clock.micros()
        if ending.finished_at and ending.finished_at - started_at < _QUICK:  # it may have waited its turn to be read
            now = ending.finished_at
        if ending.outcome == "postponed":
            self._postpone(job, ending.error or "")
            return follower or self._next()
        state.quick_finishes += now - started_at < _QUICK
        if (size := len(ending.result or ending.traceback or "") + job.log_size) > _BULKY:
            state.note_bulky(job, size)
        try:
            state.finish(job, Release(job.claim.token, self._attempts.conclude(job, ending, started_at, now)))
        except Exception as error:
            # Whatever a task did to cause this, its job must not stay claimed, nor its slot die.
            message = f"Job {job.id} could not be recorded ({type(error).__name__}), so its lease will lapse."
            self._context.log.note(logging.CRITICAL, "job", message, job.stored.id)
            state.running.discard(job)
            state.forget(job.claim.token, job.stored.id)
        return follower or self._next()

    def _postpone(self, job: RunningJob, reason: str, detail: str = "") -> None:
        if (job.task, reason) not in self._reported:
            self._reported.add((job.task, reason))
            message = f"Jobs of {job.task}, such as {job.id}, wait for a worker that {WAITS_FOR[reason]}.{detail}"
            self._context.log.note(logging.ERROR if detail else logging.WARNING, "job", message, job.stored.id)
        self._state.finish(job, Release(job.claim.token, job.stored, "postponed", reason))
