"""The names that `afterwork` offers. Add a new one here."""

from afterwork.app import App
from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.model.checkpoint import Checkpoint, verify_export
from afterwork.model.errors import (
    AfterworkError,
    ConfigError,
    Conflict,
    DatabaseError,
    DatabaseUnavailable,
    InvalidArguments,
    InvalidInput,
    JobFailed,
    JobNotFound,
    MissingDependency,
    MissingKey,
    NotFound,
    NotMigrated,
    OutOfStep,
    PayloadTooLarge,
    SegmentDamaged,
    SegmentMissing,
    TierUnavailable,
    UnsupportedFormat,
    VerificationFailed,
)
from afterwork.model.gaps import Gaps
from afterwork.model.job import Archived, Attempt, Job, LogLine, Outcome, Reason, Status, Wait
from afterwork.model.plan import Plan
from afterwork.model.schedule import Schedule
from afterwork.model.status import Batch
from afterwork.queue.backoff import Backoff, Fail, Retry, Snooze
from afterwork.queue.limit import Limit
from afterwork.queue.task import Task
from afterwork.worker.running_job import RunningJob, current_job

__all__ = [
    "AfterworkError",
    "App",
    "ArchivalConfig",
    "ArchivalPolicy",
    "Archived",
    "Attempt",
    "Backoff",
    "Batch",
    "Checkpoint",
    "ConfigError",
    "Conflict",
    "DatabaseError",
    "DatabaseUnavailable",
    "Fail",
    "Gaps",
    "InvalidArguments",
    "InvalidInput",
    "Job",
    "JobFailed",
    "JobNotFound",
    "Limit",
    "LogLine",
    "MissingDependency",
    "MissingKey",
    "NotFound",
    "NotMigrated",
    "OutOfStep",
    "Outcome",
    "PayloadTooLarge",
    "Plan",
    "Reason",
    "Retry",
    "RunningJob",
    "Schedule",
    "SegmentDamaged",
    "SegmentMissing",
    "Snooze",
    "Status",
    "Task",
    "TierUnavailable",
    "UnsupportedFormat",
    "VerificationFailed",
    "Wait",
    "current_job",
    "verify_export",
]
