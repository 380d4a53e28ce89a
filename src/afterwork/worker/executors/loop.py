"""Runs async jobs on the event loop. Each is an asyncio task of its own, since libraries scope their state by that."""

import asyncio
import contextvars
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol

from afterwork.context.current import current
from afterwork.model.clock import Clock
from afterwork.model.job import Outcome
from afterwork.worker.attempts import Attempts, Ending, stopped
from afterwork.worker.running_job import RunningJob

_TIME_TO_UNWIND = 10.0  # in seconds

PassOn = Callable[[RunningJob | None], None]


class Finish(Protocol):
    def __call__(
        self, job: RunningJob, ending: Ending, started_at: int, follower: RunningJob | None = None
    ) -> RunningJob | None: ...


class SubtaskExit(Exception):
    """Stands for a SystemExit in a job's sub-task, which asyncio would let stop the whole loop."""


class LoopExecutor:
    def __init__(
        self, attempts: Attempts, variables: contextvars.Context, clock: Clock, finish: Finish, pass_on: PassOn
    ) -> None:
        self._attempts, self._variables, self._clock = attempts, variables, clock
        self._finish, self._pass_on = finish, pass_on
        self._loop = asyncio.get_running_loop()
        self._workers_task = asyncio.current_task()
        self._hosts_factory: Any = self._loop.get_task_factory()
        self._interrupt = self._cancel_soon
        self._loop.set_task_factory(self._make_task)

    def start(self, job: RunningJob) -> None:
        if self._hosts_factory:
            job.runner = self._variables.copy().run(self._hosts_factory, self._loop, self._run(job))
        else:
            job.runner = asyncio.Task(self._run(job), loop=self._loop, context=self._variables.copy())
        job.interrupt = job.force = self._interrupt
        if job.stop_reason:
            self._interrupt(job)

    def close(self) -> None:
        if self._loop.get_task_factory() == self._make_task:
            self._loop.set_task_factory(self._hosts_factory)

    async def _run(self, job: RunningJob) -> None:
        timeout = job.definition.options.timeout
        timer = timeout and self._loop.call_later(timeout, self._time_out, job)
        started_at = self._clock.micros()
        ending = await self._attempts.acall(job)
        if timer:
            timer.cancel()
        if ending.outcome == "failed" and _is_cancelled(job.runner) and _is_cancelled(self._workers_task):
            ending = stopped(job)  # the host cancels every task, as `asyncio.run` does at its end
        job.runner = None
        current.set(None)  # what the worker logs from here on is not the job's
        following = self._finish(job, ending, started_at)
        # An eager task factory would run job inside job, until the stack is full.
        self._loop.call_soon(self._pass_on, following) if self._hosts_factory else self._pass_on(following)

    def _time_out(self, job: RunningJob) -> None:
        """It cancels again and again, because a job may swallow that, or hang in its cleanup."""
        if job.runner:
            job.runner.cancel() if job.stop_reason else job.stop(Outcome.TIMED_OUT)
            self._loop.call_later(_TIME_TO_UNWIND, self._time_out, job)

    def _cancel_soon(self, job: RunningJob) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(lambda: job.runner and job.runner.cancel())

    def _make_task(self, loop: asyncio.AbstractEventLoop, call: Any, **options: Any) -> "asyncio.Task[Any]":
        guarded = _without_exit(call) if current.get(None) and asyncio.iscoroutine(call) else call
        factory = self._hosts_factory
        task: asyncio.Task[Any] = (
            factory(loop, guarded, **options) if factory else asyncio.Task(guarded, loop=loop, **options)
        )
        if guarded is not call:
            task.add_done_callback(lambda _: call.close())  # if it was cancelled before it began
        return task


def _is_cancelled(task: "asyncio.Task[Any] | None") -> bool:
    return bool(task and task.cancelling())


async def _without_exit(call: Coroutine[Any, Any, Any]) -> Any:
    try:
        return await call
    except SystemExit as error:
        raise SubtaskExit(f"A sub-task called sys.exit({error.code!r}).") from error
