"""Runs claimed jobs, so many at a time: async tasks on the event loop, sync ones on threads."""

import asyncio
import contextvars
import logging
import threading
import time
import types
from collections.abc import Coroutine, Generator, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from afterwork.context import Context
from afterwork.model.errors import AfterworkError
from afterwork.model.instants import MINUTE
from afterwork.model.job import Outcome
from afterwork.queue.lifecycle import Release
from afterwork.queue.task import Task
from afterwork.worker.attempts import Attempts, Ending
from afterwork.worker.executors.process import Child
from afterwork.worker.running_job import RunningJob
from afterwork.worker.state import WorkerState

# Only jobs quicker than this, in microseconds, earn their worker the right to claim ahead.
_QUICK = 50_000
# The longest that jobs which never await may keep the loop from its other work.
_TIME_SLICE = 0.001


class Slots:
    def __init__(
        self, context: Context, state: WorkerState, attempts: Attempts, tasks: Mapping[str, Task[..., Any]], size: int
    ) -> None:
        self.context = context
        self.state = state
        self.attempts = attempts
        self.tasks = tasks
        self.loop = asyncio.get_running_loop()
        self.variables = contextvars.copy_context()
        self.idle: list[_Slot] = []
        self._all: list[_Slot] = []
        self._size = size
        self._starting = False

    def wake(self) -> None:
        """May be called from any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.start_one)

    def start_one_soon(self) -> None:
        if not self._starting:
            self._starting = True
            self.loop.call_soon(self.start_one)

    def start_one(self) -> None:
        """Each slot that finds a job starts the next, so only as many run as the jobs keep busy."""
        self._starting = False
        if self.state.waiting:
            if not self.idle and len(self._all) < self._size:
                self._all.append(_Slot(self))
                self.idle.append(self._all[-1])
            if self.idle:
                self.idle.pop().start()

    def close(self) -> None:
        for slot in self._all:
            slot.close()

    def open(self, job: RunningJob) -> bool:
        """Decrypts a job. One that this key does not open waits, at no cost in attempts."""
        try:
            job.record = self.context.keyring.decrypt(job.stored)
        except AfterworkError as error:
            self.context.log.note(logging.ERROR, "job", f"{error} It waits.", job.stored.id)
            later = replace(job.stored, run_at=self.context.clock.micros() + MINUTE)
            self.state.finish(job, Release(job.claim.token, later, "requeued"))
            return False
        return True

    def conclude(self, job: RunningJob, ending: Ending, started_at: int) -> None:
        now = self.context.clock.micros()
        self.state.quick_finishes += now - started_at < _QUICK
        try:
            record = self.attempts.conclude(job, ending, started_at, now)
        except Exception as error:
            # Whatever a task did to cause this, its job must not stay claimed, nor its slot die.
            message = f"Job {job.id} could not be recorded ({type(error).__name__}), so its lease will lapse."
            self.context.log.note(logging.CRITICAL, "job", message, job.stored.id)
            self.state.abandon(job)
        else:
            self.state.finish(job, Release(job.claim.token, record))


class _Slot:
    """Runs one job after another. A task for each job would cost more than most short jobs do."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._child = Child(slots.attempts, slots.tasks, slots.context.clock)
        self._for_thread: SimpleQueue[RunningJob | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._current: RunningJob | None = None

    def start(self, job: RunningJob | None = None) -> None:
        self._task = self._slots.loop.create_task(self._run_async_jobs(job))

    def close(self) -> None:
        self._for_thread.put(None)

    async def _run_async_jobs(self, job: RunningJob | None) -> None:
        slots, loop, task = self._slots, self._slots.loop, self._task
        next_job, micros = slots.state.next_job, slots.context.clock.micros
        job = job or next_job()
        slots.start_one_soon()
        slice_ends = time.monotonic() + _TIME_SLICE
        while job and job.definition.is_async:
            if job.stored.key_id is None or slots.open(job):
                self._current, job.interrupt = job, self._interrupt
                timeout = job.definition.options.timeout
                timer = timeout and loop.call_later(timeout, job.stop, Outcome.TIMED_OUT)
                started_at = micros()
                ending = await _in_context(slots.variables.copy(), slots.attempts.acall(job))
                self._current = job.interrupt = None
                if timer:
                    timer.cancel()
                slots.conclude(job, ending, started_at)
            if task.cancelling() or time.monotonic() > slice_ends:
                # Starting over lets the loop run, and leaves a cancellation behind with the old task.
                job = None
                slots.start_one_soon()
            else:
                job = next_job()
        if job is None:
            slots.idle.append(self)
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_sync_jobs, name="afterwork-job", daemon=True)
            self._thread.start()
        self._for_thread.put(job)

    def _interrupt(self, job: RunningJob) -> None:
        self._slots.loop.call_soon_threadsafe(self._cancel, job)

    def _cancel(self, job: RunningJob) -> None:
        if self._current is job:
            self._task.cancel()

    def _run_sync_jobs(self) -> None:
        slots = self._slots
        while job := self._for_thread.get():
            while job and not job.definition.is_async:
                if job.stored.key_id is None or slots.open(job):
                    started_at = slots.context.clock.micros()
                    slots.conclude(job, self._call(job), started_at)
                job = slots.state.next_job()
            with suppress(RuntimeError):  # the loop has closed
                slots.loop.call_soon_threadsafe(self.start, job)
        self._child.kill()

    def _call(self, job: RunningJob) -> Ending:
        timeout = job.definition.options.timeout
        if timeout is None:
            return self._slots.variables.copy().run(self._slots.attempts.call, job)
        try:
            return self._child.call(job, timeout)
        except OSError as error:
            return Ending("failed", error=f"The task's process could not be started: {error}.")


@types.coroutine
def _in_context(context: contextvars.Context, call: Coroutine[Any, Any, Ending]) -> Generator[Any, Any, Ending]:
    """Awaits a call with context variables of its own, so that one job's never reach the next."""
    try:
        awaited = context.run(call.send, None)
        while True:
            try:
                sent = yield awaited
            except BaseException as error:
                thrown = error
            else:
                awaited = context.run(call.send, sent)
                continue
            awaited = context.run(call.throw, thrown)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
