"""How things stand, as monitoring shows it. Field names are the keys of the JSON output."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal
from uuid import UUID

from afterwork.model.job import Job, Status, Wait


@dataclass
class SourceInfo:
    name: str
    kind: str
    action: str
    after_seconds: float
    database: str | None = None  # without its password
    backlog: int | None = None  # jobs that are due and not taken; None if the source was not asked, or is down
    # How long the oldest of them has been due. With no backlog known, the time since a run last took them all.
    lag_seconds: float | None = None
    taken: int = 0  # ever
    last_run_at: datetime | None = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)


@dataclass
class LogEntry:
    at: datetime
    level: str
    source: str
    message: str
    job_id: UUID | None
    id: UUID


QUEUE_STATES = ("ready", "scheduled", "waiting", "blocked", "running")


@dataclass
class QueueInfo:
    name: str
    ready: int = 0
    scheduled: int = 0
    running: int = 0
    oldest_wait_seconds: float = 0
    paused: bool = False
    concurrency: int | None = None
    rate: str | None = None
    waiting: int = 0  # for other jobs, or for approval
    blocked: int = 0  # behind other jobs of their keys


@dataclass
class Batch:
    id: UUID
    name: str
    total: int
    completed: int
    failed: int  # ended in any other way
    unfinished: int
    created_at: datetime
    finished_at: datetime | None
    cancelled_at: datetime | None


@dataclass
class OpenBatches:
    """All the unfinished batches together, and their members."""

    batches: int
    completed: int
    failed: int
    unfinished: int
    oldest_seconds: float


@dataclass
class Failure:
    """A member of a batch that ended without completing."""

    id: UUID
    task: str
    status: Status
    error: str | None

    @classmethod
    def of(cls, job: Job) -> "Failure":
        return cls(job.id, job.task, job.status, job.error)


@dataclass
class AwaitedFailure:
    """A job or batch that did not complete, with the jobs that wait until it does."""

    target: Wait
    jobs: int
    counted_all: bool  # False if there may be more
    example_id: UUID
    example_task: str


@dataclass
class KeyInfo:
    key: str
    waiting: int
    running: int


@dataclass
class WorkerInfo:
    name: str
    role: str
    queues: list[str]
    concurrency: int
    running: int
    schedules: list[str]
    started_at: datetime
    seen_at: datetime
    schema_version: int = 1
    tasks: list[str] = field(default_factory=list)
    key_ids: list[str] = field(default_factory=list)
    # A silent worker has missed two check-ins. A lost one has let its lease lapse, and did not check out.
    state: Literal["alive", "silent", "lost"] = "alive"
    # The jobs that a silent or lost worker held, and the ids of the first 50.
    jobs_left: int = 0
    job_ids: list[UUID] = field(default_factory=list)


@dataclass
class TierState:
    name: str
    state: Literal["up", "down", "unknown"]  # unknown where this process is not set up to ask
    problem: str | None  # also of a tier that is up, if the database is behind it


@dataclass
class LastVerification:
    at: datetime
    jobs: int
    problems: int
    first_problem: str | None


@dataclass
class Lag:
    """The most overdue piece of one step of retention."""

    step: Literal["archive", "move", "purge", "delete", "redact"]  # the last two for keep_at_most and redact_after
    queue: str
    tier: str
    seconds: float
    oldest_at: datetime  # when the oldest overdue job finished, or was archived
    job_id: UUID | None = None


@dataclass
class DeadlineState:
    """A configured `keep_at_most` or `redact_after`, and how it is being met."""

    queue: str  # "*" for every queue that is not listed by name
    step: Literal["delete", "redact"]
    after: timedelta
    held: int  # jobs that holds keep past it
    lag: Lag | None
    obstacle: str | None  # why no pass acts on it


@dataclass
class LastPass:
    at: datetime
    errors: list[str]
    last_good_at: datetime | None


@dataclass
class SystemStatus:
    healthy: bool
    problems: list[str]
    warnings: list[str]
    queues: list[QueueInfo]
    workers: list[WorkerInfo]
    lag: list[Lag]
    last_pass: LastPass | None
    # By queue and then "delete" or "redact": the jobs that holds keep past that deadline, as the last pass counted.
    held_past_deadline: dict[str, dict[str, int]] = field(default_factory=dict)
    lost_workers: list[WorkerInfo] = field(default_factory=list)  # in the last day, the latest first
    tiers: list[TierState] = field(default_factory=list)
    last_verification: LastVerification | None = None
    deadlines: list[DeadlineState] = field(default_factory=list)
    sources: list[SourceInfo] = field(default_factory=list)  # as their last runs found them
    awaited_failures: list[AwaitedFailure] = field(default_factory=list)


@dataclass
class TaskStats:
    """The attempts of one task that have ended since an instant."""

    task: str
    since: datetime
    completed: int
    failed: int  # also those that timed out or were lost
    per_minute: float  # completed or failed
    failure_rate: float  # from 0 to 1
    p50_seconds: float | None
    p95_seconds: float | None


@dataclass
class ActivityPoint:
    at: datetime
    outcome: str
    attempts: int


@dataclass
class DurationBucket:
    queue: str
    outcome: str
    up_to_seconds: float
    attempts: int
    seconds: float
