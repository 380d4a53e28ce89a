"""Calls a task, and writes what came of it into the job's record."""

import asyncio
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any, NoReturn

from msgspec import Raw, Struct
from msgspec.structs import replace

from afterwork.context import Context
from afterwork.context.current import current
from afterwork.context.oplog import logger
from afterwork.model.durations import parse_duration
from afterwork.model.errors import OtherSignature
from afterwork.model.instants import span, to_micros
from afterwork.model.job import Outcome
from afterwork.model.record import MAX_ERROR, MAX_TRACEBACK, AttemptRecord, Record
from afterwork.model.text import storable
from afterwork.model.values import encode_value
from afterwork.queue import tracing
from afterwork.queue.backoff import Backoff, Retry, Snooze
from afterwork.queue.lifecycle import add_attempt
from afterwork.worker.executors.fork_server import flush_output
from afterwork.worker.hooks import Hook, Manager, aenter, enter
from afterwork.worker.running_job import RunningJob
from afterwork.worker.tracebacks import format_error

# Past this many characters of history, a further attempt keeps only a short error, so records stay bounded.
MAX_HISTORY = 500_000
_SHORT_ERROR = 300
# Past this many attempts, a snooze takes the place of the one before it.
_MOST_SNOOZES = 100


class Ending(Struct, frozen=True, array_like=True, gc=False):
    outcome: str
    result: bytes | None = None
    error: str | None = None
    traceback: str | None = None
    retry: bool = True
    run_at: int | None = None  # of the next attempt, if the task chose it
    started_at: int = 0  # only from a child, like the next
    finished_at: int = 0


class _CannotBind(Exception):
    pass


def postponed(waits_for: str) -> Ending:
    """The job did not start, and is to wait for another worker."""
    return Ending("postponed", error=waits_for)


_COMPLETED = Ending("completed")
STOPPED = {
    Outcome.CANCELLED: "The job was cancelled while it ran.",
    Outcome.INTERRUPTED: "The worker shut down before the job finished.",
    Outcome.LOST: "The worker lost its lease.",
}


def stopped(job: RunningJob) -> Ending:
    reason = job.stop_reason or Outcome.INTERRUPTED
    return Ending(reason.value, error=STOPPED.get(reason) or f"Timed out after {job.definition.options.timeout:g}s.")


class Attempts:
    def __init__(self, context: Context, hooks: Sequence[Hook], loop: asyncio.AbstractEventLoop | None = None) -> None:
        """`loop` is where async hooks run around a sync task."""
        self._context = context
        self._hooks = hooks
        self._loop = loop
        self._pid = os.getpid()
        self._max_size = context.settings.max_payload_size

    def call(self, job: RunningJob) -> Ending:
        """The caller gives each call a context of its own."""
        current.set(job)
        try:
            if self._hooks or job.record.trace:
                with enter(self._managers(job), self._loop):
                    value = _awaited(_invoke(job))
            elif (value := _invoke(job)) is not None:
                value = _awaited(value)
        except BaseException as error:
            return self._failure(job, error)
        return self._success(job, value)

    async def acall(self, job: RunningJob) -> Ending:
        current.set(job)
        try:
            if self._hooks or job.record.trace:
                async with await aenter(self._managers(job)):
                    value = await _invoke(job)
            else:
                value = await _invoke(job)
        except BaseException as error:
            return self._failure(job, error)
        return self._success(job, value)

    def conclude(self, job: RunningJob, ending: Ending, started_at: int, now: int) -> Record:
        """The record to store: finished, or pending again."""
        record, outcome = job.record, ending.outcome
        if outcome == "snoozed" and len(record.attempts) >= _MOST_SNOOZES and record.attempts[-1].outcome == outcome:
            record.attempts = record.attempts[:-1]
        number, counts = len(record.attempts) + 1, outcome in ("failed", "timed_out")
        attempt = AttemptRecord(number, job.claim.worker, started_at, now, outcome, ending.error, ending.traceback)
        if job.logs:
            attempt.logs = tuple(job.logs)
        if ending.result:
            record.result = Raw(ending.result)
        if add_attempt(record, attempt, counts, ending.retry):
            if counts or ending.run_at is not None:
                record.run_at = now + _backoff(job) if ending.run_at is None else ending.run_at
            if _history_size(record) > MAX_HISTORY:
                attempt.error, attempt.traceback, attempt.logs = (
                    ending.error and storable(ending.error, _SHORT_ERROR),
                    None,
                    (),
                )
        return self._context.keyring.encrypt(record) if job.stored.key_id else record

    def _managers(self, job: RunningJob) -> Iterator[Manager]:
        yield tracing.attempt_span(job.record)
        for hook in self._hooks:
            yield hook(job)

    def _success(self, job: RunningJob, value: object) -> Ending:
        if os.getpid() != self._pid:
            _end_fork(SystemExit())
        if value is None:
            return _COMPLETED
        try:
            result = encode_value(value, "The result cannot be stored", self._max_size, bool(job.stored.key_id))
            return Ending("completed", result)
        except Exception as error:
            # The work was done, so another attempt would do it twice.
            return Ending("failed", error=describe(error).partition(": ")[2], retry=False)

    def _failure(self, job: RunningJob, error: BaseException) -> Ending:
        if os.getpid() != self._pid:
            _end_fork(error)
        try:
            return self._examine(job, error)
        except Exception:  # the error's own methods are the task's code too
            return Ending("failed", error=describe(error))

    def _examine(self, job: RunningJob, error: BaseException) -> Ending:
        if isinstance(error, _CannotBind):
            return postponed("arguments")
        if isinstance(error, Snooze) and job.stop_reason is None:
            return Ending("snoozed", run_at=self._instant(error.after))
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals.get("__name__", "").startswith("afterwork."):
            frames = frames.tb_next
        trace = storable(format_error(error, frames), MAX_TRACEBACK)
        if job.stop_reason is not None:
            return replace(stopped(job), traceback=trace)
        after = self._instant(error.after) if isinstance(error, Retry) and error.after is not None else None
        return Ending("failed", None, describe(error), trace, job.is_retryable(error), after)

    def _instant(self, after: timedelta | datetime) -> int:
        now = self._context.clock.micros()
        return now + span(after) if isinstance(after, timedelta) else max(now, to_micros(after))


def _end_fork(error: BaseException) -> NoReturn:
    """A process that the task forked must not go on as a second copy of the worker."""
    code = (error.code or 0) if isinstance(error, SystemExit) else "".join(traceback.format_exception(error))
    try:
        if not isinstance(code, int):
            print(code, file=sys.stderr)
        flush_output()
    finally:
        os._exit(code if isinstance(code, int) else 1)


def _invoke(job: RunningJob) -> Any:
    task = job.definition
    try:
        args, kwargs = task.arguments.bind(job.record.payload)
    except OtherSignature as error:
        raise _CannotBind(str(error)) from None
    return task.function(*args, **kwargs)


def _awaited(value: Any) -> Any:
    # A sync decorator around an async function hides it; the job must still really run.
    return asyncio.run(value) if inspect.iscoroutine(value) else value


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its text could not be read)"
    return storable(f"{type(error).__name__}: {text}" if text else type(error).__name__, MAX_ERROR)


def _backoff(job: RunningJob) -> int:
    try:
        return span(parse_duration(job.definition.options.backoff(job.record.spent), "backoff"))
    except Exception as error:
        logger.error("The backoff of %s failed, so the default is used: %s", job.task, describe(error))
        return span(parse_duration(Backoff.exponential()(job.record.spent)))


def _history_size(record: Record) -> int:
    return sum(
        len(attempt.error or "") + len(attempt.traceback or "") + sum(len(line.message) for line in attempt.logs)
        for attempt in record.attempts
    )
