"""Calls a task, and writes what came of it into the job's record."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

from msgspec import Raw

from afterwork.context import Context
from afterwork.context.oplog import logger
from afterwork.model.durations import parse_duration
from afterwork.model.instants import span
from afterwork.model.job import Outcome
from afterwork.model.record import MAX_ERROR, MAX_TRACEBACK, AttemptRecord, Record
from afterwork.model.text import storable
from afterwork.model.values import encode_value
from afterwork.queue import tracing
from afterwork.queue.backoff import Backoff, Retry
from afterwork.queue.lifecycle import add_attempt
from afterwork.worker.running_job import RunningJob, current

Hook = Callable[[RunningJob], AbstractContextManager[Any]]

# Past this many characters of history, a further attempt keeps only a short error, so records stay bounded.
MAX_HISTORY = 500_000
_SHORT_ERROR = 300


class Ending(NamedTuple):
    outcome: str
    result: bytes | None = None
    error: str | None = None
    traceback: str | None = None
    retry: bool = True
    retry_after: int | None = None


_COMPLETED = Ending("completed")
_STOPPED = {
    Outcome.CANCELLED: "The job was cancelled while it ran.",
    Outcome.INTERRUPTED: "The worker shut down before the job finished.",
    Outcome.LOST: "The worker lost its lease.",
}


def stopped(job: RunningJob) -> Ending:
    reason = job.stop_reason or Outcome.INTERRUPTED
    return Ending(reason.value, error=_STOPPED.get(reason) or f"Timed out after {job.definition.options.timeout:g}s.")


class Attempts:
    def __init__(self, context: Context, hooks: Sequence[Hook]) -> None:
        self._context = context
        self._hooks = hooks
        self._max_size = context.settings.max_payload_size

    def call(self, job: RunningJob) -> Ending:
        """The caller gives each call a context of its own."""
        current.set(job)
        task, record = job.definition, job.record
        try:
            if self._hooks or record.trace:
                with self._around(job):
                    value = _awaited(task.arguments.call(task.function, record.payload))
            else:
                value = task.arguments.call(task.function, record.payload)
                value = value if value is None else _awaited(value)
        except BaseException as error:
            return self._failure(job, error)
        return _COMPLETED if value is None else self._success(value)

    async def acall(self, job: RunningJob) -> Ending:
        current.set(job)
        task, record = job.definition, job.record
        try:
            if self._hooks or record.trace:
                with self._around(job):
                    value = await task.arguments.call(task.function, record.payload)
            else:
                value = await task.arguments.call(task.function, record.payload)
        except BaseException as error:
            return self._failure(job, error)
        return _COMPLETED if value is None else self._success(value)

    def conclude(self, job: RunningJob, ending: Ending, started_at: int, now: int) -> Record:
        """The record to store: finished, or pending again."""
        record, outcome = job.record, ending.outcome
        number, counts = len(record.attempts) + 1, outcome in ("failed", "timed_out")
        attempt = AttemptRecord(number, job.claim.worker, started_at, now, outcome, ending.error, ending.traceback)
        if job.logs:
            attempt.logs = tuple(job.logs)
        if ending.result:
            record.result = Raw(ending.result)
        if add_attempt(record, attempt, counts, ending.retry):
            if counts:
                record.run_at = now + (_backoff(job) if ending.retry_after is None else ending.retry_after)
            if _history_size(record) > MAX_HISTORY:
                attempt.error, attempt.traceback, attempt.logs = storable(ending.error or "", _SHORT_ERROR), None, ()
        return self._context.keyring.encrypt(record) if job.stored.key_id else record

    def _around(self, job: RunningJob) -> ExitStack:
        with ExitStack() as stack:
            for manager in (tracing.attempt_span(job.record), *[hook(job) for hook in self._hooks]):
                manager.__enter__()
                # Its answer is dropped: a hook may watch an error, but not turn it into a success.
                stack.push(lambda *error, manager=manager: manager.__exit__(*error) and False)
            return stack.pop_all()

    def _success(self, value: object) -> Ending:
        try:
            return Ending("completed", encode_value(value, "The result cannot be stored", self._max_size))
        except Exception as error:
            # The work was done, so another attempt would do it twice.
            return Ending("failed", error=_describe(error).partition(": ")[2], retry=False)

    def _failure(self, job: RunningJob, error: BaseException) -> Ending:
        try:
            return self._examine(job, error)
        except Exception:  # the error's own methods are the task's code too
            return Ending("failed", error=_describe(error))

    def _examine(self, job: RunningJob, error: BaseException) -> Ending:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("afterwork."):
            frames = frames.tb_next
        trace = storable("".join(traceback.format_exception(type(error), error, frames)), MAX_TRACEBACK)
        if job.stop_reason is not None:
            return stopped(job)._replace(traceback=trace)
        after = span(error.after) if isinstance(error, Retry) and error.after is not None else None
        return Ending("failed", None, _describe(error), trace, job.is_retryable(error), after)


def _awaited(value: Any) -> Any:
    # A sync decorator around an async function hides it; the job must still really run.
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def _describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its text could not be read)"
    return storable(f"{type(error).__name__}: {text}" if text else type(error).__name__, MAX_ERROR)


def _backoff(job: RunningJob) -> int:
    try:
        return span(parse_duration(job.definition.options.backoff(job.record.spent), "backoff"))
    except Exception as error:
        logger.error("The backoff of %s failed, so the default is used: %s", job.task, _describe(error))
        return span(parse_duration(Backoff.exponential()(job.record.spent)))


def _history_size(record: Record) -> int:
    return sum(
        len(attempt.error or "") + len(attempt.traceback or "") + sum(len(line.message) for line in attempt.logs)
        for attempt in record.attempts
    )
