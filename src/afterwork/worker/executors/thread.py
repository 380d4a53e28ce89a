"""Runs sync jobs on threads. A thread that gets a job with a timeout hands it to a child process, and watches that."""

import asyncio
import contextvars
import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from afterwork.model.clock import Clock
from afterwork.worker.attempts import Attempts, Ending, postponed, stopped
from afterwork.worker.executors.loop import Finish, PassOn
from afterwork.worker.executors.process import Child
from afterwork.worker.running_job import RunningJob

_TIME_TO_EXIT = 5.0


class Stopped(BaseException):
    """Raised in a job's thread, at its next line of Python, when the job must not go on."""


class ThreadExecutor:
    def __init__(
        self,
        attempts: Attempts,
        variables: contextvars.Context,
        clock: Clock,
        finish: Finish,
        pass_on: PassOn,
        new_child: Callable[[], Child],
    ) -> None:
        self.attempts, self.variables, self.clock, self.finish = attempts, variables, clock, finish
        self.new_child, self._pass_on = new_child, pass_on
        self._loop = asyncio.get_running_loop()
        self._idle: list[_JobThread] = []
        self._all: list[_JobThread] = []

    def start(self, job: RunningJob) -> None:
        if not self._idle:
            try:
                self._all.append(_JobThread(self))
            except RuntimeError:  # the system allows no more threads
                self._loop.call_soon(self._pass_on, self.finish(job, postponed("process"), 0))
                return
            self._idle.append(self._all[-1])
        self._idle.pop().inbox.put(job)

    def give_up_slot(self, thread: "_JobThread", job: RunningJob | None) -> None:
        self._idle.append(thread)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._pass_on, job)

    def close(self) -> None:
        """Waits for idle children to leave their lifespans."""
        idle, deadline = self._idle.copy(), time.monotonic() + _TIME_TO_EXIT
        for thread in self._all:
            thread.inbox.put(None)
        for thread in idle:
            thread.join(max(0, deadline - time.monotonic()))


class _JobThread(threading.Thread):
    def __init__(self, executor: ThreadExecutor) -> None:
        super().__init__(name="afterwork-job", daemon=True)
        self._executor = executor
        self._child = executor.new_child()
        self._job: RunningJob | None = None
        self._forcing = threading.Lock()
        self._forced = False
        self._force = self._raise_in_job
        self.inbox: SimpleQueue[RunningJob | None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        executor, micros = self._executor, self._executor.clock.micros
        followers = self._child.followers
        while job := self._wait_for_job():
            while job and not job.definition.is_async:
                started_at = followers.current_since or micros()
                if job.definition.needs_process:
                    ending = executor.variables.copy().run(self._child.call, job)
                    job = executor.finish(job, ending, ending.started_at or started_at, followers.after(job, ending))
                else:
                    job = executor.finish(job, executor.variables.copy().run(self._call, job), started_at)
            executor.give_up_slot(self, job)
        self._child.close(_TIME_TO_EXIT)

    def _wait_for_job(self) -> RunningJob | None:
        while True:
            with suppress(Empty):
                return self.inbox.get(timeout=self._child.tend())

    def _call(self, job: RunningJob) -> Ending:
        ending = None
        try:
            self._job, job.force = job, self._force
            ending = self._executor.attempts.call(job)
            self._job = None
            if self._forced:
                with self._forcing:  # after this, nothing more is on its way to this thread
                    _raise_in(self.ident, None)
        except Stopped:
            self._job = None
        self._forced = False
        return ending or stopped(job)

    def _raise_in_job(self, job: RunningJob) -> None:
        with self._forcing:
            # The mark comes first: a job that ends meanwhile then waits for this, and takes the exception back.
            once, job.force, self._forced = job.force, None, True
            if once and self._job is job:
                _raise_in(self.ident, Stopped)


def _raise_in(thread: int | None, kind: type[BaseException] | None) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread or 0), ctypes.py_object(kind) if kind else None)
