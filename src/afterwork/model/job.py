"""Jobs and attempts as users see them."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal
from uuid import UUID

LOCAL = "local"
MAX_PRIORITY = 1000


class Status(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    DEAD = "dead"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self in FINAL_STATUSES

    def __repr__(self) -> str:
        return repr(self.value)


FINAL_STATUSES = (Status.COMPLETED, Status.FAILED, Status.DEAD, Status.TIMED_OUT, Status.CANCELLED)
FAILED_STATUSES = (Status.FAILED, Status.DEAD, Status.TIMED_OUT)


class Outcome(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    SNOOZED = "snoozed"
    INTERRUPTED = "interrupted"  # by its worker's shutdown
    LOST = "lost"  # its worker's lease lapsed

    def __repr__(self) -> str:
        return repr(self.value)


FAILURES = (Outcome.FAILED, Outcome.TIMED_OUT, Outcome.LOST)


class Reason(StrEnum):
    AUTOMATIC = "automatic"
    MANUAL = "manual"
    COMPLIANCE = "compliance"
    MAINTENANCE = "maintenance"


@dataclass(slots=True)
class LogLine:
    at: datetime
    level: str
    logger: str
    message: str


@dataclass(slots=True)
class Attempt:
    number: int
    worker: str
    started_at: datetime
    finished_at: datetime | None
    outcome: Outcome
    error: str | None
    traceback: str | None
    logs: list[LogLine]
    result: Any = None  # only where the job was run again since; else see `job.result`


@dataclass(slots=True)
class Archived:
    tier: str
    at: datetime
    reason: str
    by: str
    compressed: bool


@dataclass(frozen=True, slots=True)
class Wait:
    """One thing that keeps a pending job from starting."""

    kind: Literal["job", "batch", "approval", "key"]
    id: UUID | None = None  # of the job or batch
    outcome: str | None = None  # if that has ended without completing; "deleted" if it is no longer known how
    key: str | None = None

    def __str__(self) -> str:
        what = {"approval": "approval", "key": f"its turn in key {self.key}"}.get(self.kind, f"{self.kind} {self.id}")
        return f"{what} ({self.outcome})" if self.outcome else what


@dataclass
class JobSummary:
    """One flat row for a listing, without the payload."""

    id: UUID
    queue: str
    task: str
    status: Status
    created_at: datetime
    finished_at: datetime | None
    archived_at: datetime | None = None
    archival_reason: str | None = None
    archived_by: str | None = None
    tier: str | None = None
    original_payload_size: int = 0
    payload_compressed: bool = False


@dataclass(slots=True)
class Job:
    """A job as it stood when it was read. Archiving changes only `archived`, which `==` ignores."""

    id: UUID
    task: str
    queue: str
    status: Status
    payload: Any
    result: Any
    attempts: list[Attempt]
    priority: int
    max_attempts: int
    tags: list[str]
    unique_key: str | None
    created_at: datetime
    run_at: datetime
    finished_at: datetime | None
    payload_size: int
    encrypted: bool = False
    locked: bool = False  # encrypted and read without its key, so its contents are withheld
    redacted: bool = False
    archived: Archived | None = field(default=None, compare=False)
    parent_id: UUID | None = None  # the job that enqueued this one
    batch_id: UUID | None = None
    depends_on: list[UUID] = field(default_factory=list)  # the jobs and batches given as `after`
    starts_when: str = "completed"
    needs_approval: bool = False
    approved_by: str | None = None
    approved_at: datetime | None = None
    limit_key: str | None = None
    waiting_for: list[Wait] = field(default_factory=list)
    stop_requested: bool = False  # it is running, and was cancelled; only `jobs.get` and `jobs.cancel` tell

    @property
    def error(self) -> str | None:
        """The last attempt's error."""
        return self.attempts[-1].error if self.attempts else None

    @property
    def archived_at(self) -> datetime | None:
        return self.archived.at if self.archived else None

    def summary(self) -> dict[str, Any]:
        row = JobSummary(self.id, self.queue, self.task, self.status, self.created_at, self.finished_at)
        if at := self.archived:
            row.archived_at, row.archival_reason, row.archived_by, row.tier = at.at, at.reason, at.by, at.tier
        row.original_payload_size, row.payload_compressed = self.payload_size, bool(at and at.compressed)
        return {name: getattr(row, name) for name in JobSummary.__annotations__}
