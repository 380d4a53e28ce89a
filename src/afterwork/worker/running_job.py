"""A job that this worker has claimed, which is also what `current_job()` returns."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any
from uuid import UUID

import msgspec

from afterwork.context.current import current
from afterwork.model.clock import Clock
from afterwork.model.errors import Conflict
from afterwork.model.ids import as_uuid
from afterwork.model.instants import to_datetime
from afterwork.model.job import Job, Outcome
from afterwork.model.record import LogRecord, Record, to_job
from afterwork.model.text import storable
from afterwork.queue.backoff import Fail, Retry
from afterwork.queue.task import Task

MAX_LOG_CHARACTERS = 64_000
_MAX_LINE = 8_000
_LINE_OVERHEAD = 50


@dataclass(eq=False, slots=True)
class Claim:
    token: int
    worker: str
    clock: Clock
    received: float = 0  # on the monotonic clock, like the next
    lease_ends: float = 0  # at first; each job's is then renewed by itself
    size: int = 0  # of its records, in bytes
    limited_queue: str | None = None  # if its jobs count against a concurrency limit
    jobs: dict[str, "RunningJob"] = field(default_factory=dict)  # whose outcomes are not written yet


class RunningJob:
    """The job of the attempt under way."""

    # Defaults on the class, because a worker makes tens of thousands of these a second.
    stop_reason: Outcome | None = None
    interrupt: Callable[["RunningJob"], object] | None = None
    force: Callable[["RunningJob"], object] | None = None  # for a job that `interrupt` only asks
    runner: Any = None  # its asyncio task
    logs: list[LogRecord] | None = None
    log_size = 0
    logged_at: int | None = None  # when its child wrote the line that is being passed on

    def __init__(self, record: Record, definition: Task[..., Any], claim: Claim) -> None:
        self.stored = self.record = record  # `record` is decrypted before the attempt
        self.definition = definition
        self.claim = claim
        self.lease_ends = claim.lease_ends

    @property
    def id(self) -> UUID:
        return as_uuid(self.record.id)

    @property
    def task(self) -> str:
        return self.record.task

    @property
    def queue(self) -> str:
        return self.record.queue

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""
        return len(self.record.attempts) + 1

    @property
    def worker(self) -> str:
        return self.claim.worker

    @property
    def max_attempts(self) -> int:
        return self.record.max_attempts

    @property
    def is_last_attempt(self) -> bool:
        return self.record.spent + 1 >= self.record.max_attempts

    @property
    def tags(self) -> list[str]:
        return list(self.record.tags)

    @property
    def parent_id(self) -> UUID | None:
        return as_uuid(self.record.parent_id) if self.record.parent_id else None

    @property
    def batch_id(self) -> UUID | None:
        return as_uuid(self.record.batch_id) if self.record.batch_id else None

    @property
    def payload(self) -> Any:
        return msgspec.json.decode(self.record.payload)

    @property
    def run_at(self) -> datetime:
        """When the job became due; on a schedule's first attempt, the tick."""
        return to_datetime(self.record.run_at or self.record.created_at)

    @property
    def should_stop(self) -> bool:
        """True once the job was cancelled, its lease was lost, or its worker must exit."""
        return self.stop_reason is not None

    @property
    def must_run_alone(self) -> bool:
        return bool(self.stored.unique_key or self.stored.limit_key or self.claim.limited_queue)

    def snapshot(self) -> Job:
        """The job as it was before this attempt."""
        return to_job(self.record, encrypted=self.stored.key_id is not None)

    def is_retryable(self, error: BaseException) -> bool:
        """Whether this error would get another attempt, if one is left."""
        return not isinstance(error, Fail) and isinstance(error, (Retry, *self.definition.options.retry_on))

    def stop(self, reason: Outcome) -> None:
        if self.stop_reason is None:
            self.stop_reason = reason
            if interrupt := self.interrupt:
                interrupt(self)

    def keep_log(self, line: LogRecord) -> None:
        if self.log_size > MAX_LOG_CHARACTERS:
            return
        self.log_size += len(line.message) + _LINE_OVERHEAD
        if self.log_size > MAX_LOG_CHARACTERS:
            line = LogRecord(line.at, "warning", "afterwork", "Further lines are over the limit, and left out.")
        if self.logs is None:
            self.logs = []
        self.logs.append(line)


def current_job() -> RunningJob:
    try:
        return current.get()  # type: ignore[no-any-return]
    except LookupError:
        raise Conflict("current_job() works only inside a task that a worker runs.") from None


class _AttemptHandler(logging.Handler):
    def handle(self, entry: logging.LogRecord) -> bool:
        if self.filters:
            return super().handle(entry)
        self.emit(entry)  # the usual way would double the cost of a line
        return True

    def emit(self, entry: logging.LogRecord) -> None:
        if (job := current.get(None)) is None:
            return
        try:
            has_more = self.formatter or entry.exc_info or entry.exc_text or entry.stack_info
            message = storable(self.format(entry) if has_more else entry.getMessage(), _MAX_LINE)
            with self.lock:  # type: ignore[union-attr]
                at = job.logged_at or job.claim.clock.micros()
                job.keep_log(LogRecord(at, *_origin(entry.levelname, entry.name), message))
        except Exception:
            self.handleError(entry)


@lru_cache(256)
def _origin(level: str, logger: str) -> tuple[str, str]:
    return level.lower(), storable(logger, 200)


_handler = _AttemptHandler()


def outside_encrypted_jobs(_: logging.LogRecord) -> bool:
    """A filter for the console handlers that Afterwork sets up, which would print such a job's logs in the clear."""
    job = current.get(None)
    return job is None or not (job.stored.key_id or job.definition.options.encrypt)


def capture_logs() -> None:
    """Keeps what tasks log. Where logging is not set up, that is from INFO up, and warnings still print."""
    root = logging.getLogger()
    if not root.handlers:
        console = logging.StreamHandler()
        console.setLevel(logging.WARNING)
        console.addFilter(outside_encrypted_jobs)
        logging.basicConfig(level=min(root.level, logging.INFO), handlers=[console])
    root.addHandler(_handler)
