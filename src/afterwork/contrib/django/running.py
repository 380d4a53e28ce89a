"""Makes the function that a worker calls for a Django task."""

import inspect
import traceback
from collections.abc import Callable
from datetime import datetime
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.utils.module_loading import import_string

from afterwork.contrib.django.connections import around_async_job
from afterwork.contrib.django.discovery import declared
from afterwork.contrib.django.payloads import payload_signature
from afterwork.contrib.django.results import as_enqueued, to_result
from afterwork.contrib.django.tasks_api import TaskContext, TaskResult, normalize_json, signals
from afterwork.model.instants import to_datetime
from afterwork.model.job import Attempt, Outcome, Status
from afterwork.queue.backoff import Fail, Snooze
from afterwork.worker.running_job import current_job


def runner_of(name: str, alias: str) -> Callable[..., Any]:
    """It ignores its own arguments, which have the defaults filled in, and repeats the call as it was enqueued."""
    sender = import_string(settings.TASKS[alias]["BACKEND"])

    def run(*_args: Any, **_kwargs: Any) -> Any:
        attempt = _Attempt(name, alias, sender)
        attempt.start()
        try:
            value = _plain(attempt.call())
        except BaseException as error:
            attempt.fail(error)
            raise
        attempt.succeed(value)
        return value

    async def arun(*_args: Any, **_kwargs: Any) -> Any:
        attempt = _Attempt(name, alias, sender)
        async with around_async_job():
            try:
                await sync_to_async(attempt.start)()
                value = _plain(await attempt.call())
            except BaseException as error:
                await sync_to_async(attempt.fail)(error)
                raise
            await sync_to_async(attempt.succeed)(value)
        return value

    runner: Any = arun if inspect.iscoroutinefunction(declared[name].func) else run
    runner.__signature__ = payload_signature(declared[name])
    return runner  # type: ignore[no-any-return]


class _Attempt:
    """Calls the task and sends Django's signals. A receiver that raises is logged, and changes no outcome."""

    def __init__(self, name: str, alias: str, sender: type) -> None:
        self._alias, self._sender = alias, sender
        self._running = current_job()
        self._job = job = self._running.snapshot()
        self._task = as_enqueued(declared[name], job, alias)
        worker = self._running.worker
        job.status = Status.RUNNING
        job.attempts.append(Attempt(self._running.attempt, worker, self._now(), None, Outcome.RUNNING, None, None, []))
        self._started = self._result()

    def start(self) -> None:
        signals.task_started.send_robust(self._sender, task_result=self._started)

    def call(self) -> Any:
        context = [TaskContext(task_result=self._started)] if self._task.takes_context else []
        return self._task.func(*context, *self._started.args, **self._started.kwargs)

    def succeed(self, value: Any) -> None:
        self._job.result = value
        self._finish(Status.COMPLETED)

    def fail(self, error: BaseException) -> None:
        if not self._runs_again(error):
            attempt = self._job.attempts[-1]
            attempt.outcome = self._running.stop_reason or Outcome.FAILED
            attempt.error, attempt.traceback = type(error).__name__, "".join(traceback.format_exception(error))
            self._finish(Status.FAILED)

    def _runs_again(self, error: BaseException) -> bool:
        job = self._running
        if isinstance(error, Snooze) and not job.should_stop:
            return True
        if job.stop_reason not in (None, Outcome.TIMED_OUT):
            return job.stop_reason != Outcome.CANCELLED
        return (job.is_retryable(error) or job.should_stop) and not job.is_last_attempt

    def _finish(self, status: Status) -> None:
        self._job.status, self._job.finished_at = status, self._now()
        signals.task_finished.send_robust(self._sender, task_result=self._result())

    def _result(self) -> TaskResult:
        return to_result(self._job, self._task, self._alias)

    def _now(self) -> datetime:
        return to_datetime(self._running.claim.clock.micros())


def _plain(value: Any) -> Any:
    try:
        return normalize_json(value)
    except (TypeError, ValueError) as error:
        # The work was done, so another attempt would do it twice.
        raise Fail(f"The result cannot be stored: {error}.") from error
