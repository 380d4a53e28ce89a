"""What operations report. Field names are the keys of the JSON output."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, Literal
from uuid import UUID

from afterwork.model.job import Job

OnProgress = Callable[[int, int], object]

# Why jobs were left alone, in words that follow their number.
LEFT_BECAUSE = {
    "hold": "under a hold",
    "floor": "under keep_at_least",
    "never": 'in queues with delete_after = "never"',
    "redacted": "redacted",
    "unique_key": "whose unique key is held",
    "already_retried": "that this filter already ran again",
    "unreadable": "encrypted with a key that is not set",
    "unfinished": "not finished",
    "unreachable": "in a tier that cannot be reached",
    "unparsed": "whose arguments cannot be searched",
    "unplanned": "that the preview did not include",
    "changed": "that had changed since the preview, or could not be found",
    "not_asked_for": "whose status rules it out, or was not asked for by name",
    "already_present": "already here",
    "interrupted": "run that has not ended",
    "files": "file(s) still to be deleted from a tier",
    "no_task": "from another system, with no task of that name here",
    "arguments": "from another system, whose arguments are cut short or do not fit the task",
    "key": "from another system, and encrypted with a key that is not set",
    "erased_before": "erased here before",
}


def ratio(original_bytes: int, stored_bytes: int) -> float:
    return original_bytes / stored_bytes if stored_bytes else 1.0


@dataclass
class ArchiveResult:
    operation_id: UUID
    dry_run: bool
    jobs_archived: int = 0
    schedules_archived: int = 0
    segments: int = 0
    bytes_archived: int = 0  # as stored; a dry run compresses nothing, and leaves it at 0
    original_bytes: int = 0
    compression_ratio: float = 1.0
    duration: timedelta = timedelta()
    # By queue, with "*" for any other, and by status: jobs that finished up to then; None is never.
    cutoffs: dict[str, dict[str, datetime | None]] = field(default_factory=dict)


@dataclass
class ArchiveEvent:
    kind: Literal["started", "progress", "completed", "failed"]
    operation_id: UUID
    done: int
    total: int
    result: ArchiveResult | None = None
    error: str | None = None


@dataclass
class PurgeResult:
    operation_id: UUID
    dry_run: bool
    jobs_purged: int = 0
    schedules_purged: int = 0
    jobs_kept: int = 0
    kept_because: dict[str, int] = field(default_factory=dict)  # "hold", "floor" or "never"
    bytes_freed: int = 0
    bytes_left: int = 0  # of purged jobs, in objects that could not be deleted yet
    errors: list[str] = field(default_factory=list)

    def keep(self, why: str, jobs: int = 1) -> None:
        self.jobs_kept += jobs
        self.kept_because[why] = self.kept_because.get(why, 0) + jobs


@dataclass
class PassResult:
    jobs_archived: int = 0
    schedules_archived: int = 0
    jobs_moved: int = 0
    jobs_deleted: int = 0  # by action = "delete" or keep_at_most
    jobs_dropped: int = 0  # by on_unreachable = "delete"
    jobs_purged: int = 0
    jobs_kept: int = 0
    segments_merged: int = 0
    logs_deleted: int = 0
    duration: timedelta = timedelta()
    errors: list[str] = field(default_factory=list)
    jobs_redacted: int = 0
    jobs_taken: int = 0  # from sources

    @property
    def ok(self) -> bool:
        return not self.errors


@dataclass
class EraseResult:
    operation_id: UUID
    dry_run: bool
    redact: bool
    erased: int = 0
    kept: int = 0
    kept_because: dict[str, int] = field(default_factory=dict)
    unfinished: int = 0
    unreachable: int = 0  # jobs in segments that could not be searched or rewritten
    unreadable: int = 0  # encrypted with a key that is not set
    unparsed: int = 0  # may match, but their arguments are cut short, unnamed or cannot be parsed
    complete: bool = False
    errors: list[str] = field(default_factory=list)
    unplanned: int = 0  # match, but the confirmed preview did not include them
    old_files: int = 0  # wait to be rewritten or deleted, and may hold jobs that no search finds


@dataclass
class RetryResult:
    operation_id: UUID
    dry_run: bool
    retried: int = 0
    skipped: int = 0
    skipped_because: dict[str, int] = field(default_factory=dict)
    last_run_at: datetime | None = None

    def skip(self, why: str, jobs: int = 1) -> None:
        self.skipped += jobs
        self.skipped_because[why] = self.skipped_because.get(why, 0) + jobs


@dataclass
class CancelResult:
    dry_run: bool
    cancelled: int = 0
    stopping: int = 0  # running, and asked to stop


@dataclass
class Change:
    """What became of a request about one job."""

    job: Job
    changed: bool
    message: str


@dataclass
class ExportResult:
    exported: int = 0
    encrypted: int = 0  # of those, the jobs that are encrypted in the file too
    decrypted: int = 0


@dataclass
class ImportResult:
    dry_run: bool
    imported: int = 0
    already_present: int = 0
    erased: int = 0  # refused, because they were erased here
    unfinished: int = 0  # left out
    unparsed: int = 0  # rows of the file whose arguments are cut short or cannot be parsed
    updated: int = 0  # here already, and now with the attempts that they have had since


@dataclass
class SourceResult:
    name: str
    dry_run: bool
    taken: int = 0
    updated: int = 0  # here already, and now with what has happened to them since
    already_present: int = 0
    erased: int = 0  # not taken, because they were erased or purged here
    deleted: int = 0  # rows, at the source
    left: int = 0  # rows that a move has left there for now, as they are still needed or have changed
    refused: int = 0  # rows that cannot be taken, and stay there
    error: str | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.error is None


@dataclass
class SourcesReport:
    dry_run: bool
    items: list[SourceResult]
    errors: list[str]


@dataclass
class JournalEntry:
    operation_id: UUID
    at: datetime
    action: str
    by: str
    reason: str | None
    queue: str | None
    jobs: int
    bytes: int
    details: dict[str, Any]
    # What a deletion has left: jobs, by cause, and under "files" the old objects that are still in a tier.
    left: dict[str, int] = field(default_factory=dict)
    done_at: datetime | None = None  # when the last of those objects was deleted, if nothing else is left


@dataclass
class MoveResult:
    to: str  # the new database, without its password
    rows: dict[str, int]  # by table


@dataclass
class VerifyResult:
    segments: int = 0
    jobs: int = 0
    problems: list[str] = field(default_factory=list)
    entries: int = 0  # of the ledger
    signed: bool = False  # whether their signatures were checked
    notes: list[str] = field(default_factory=list)
    destroyed: list[JournalEntry] = field(default_factory=list)  # since the checkpoint
    revived: list[JournalEntry] = field(default_factory=list)  # taken out of the archive since, to run again

    @property
    def ok(self) -> bool:
        return not self.problems


@dataclass
class ReconcileResult:
    segments_added: int = 0
    jobs_added: int = 0
    duplicates_removed: int = 0
    headers_dropped: int = 0
    problems: list[str] = field(default_factory=list)
    entries_added: int = 0  # to the ledger, from the tiers
    holds_restored: int = 0
    # Jobs that had come back with the backup.
    jobs_erased: int = 0
    jobs_purged: int = 0


@dataclass
class Usage:
    jobs_archived: int = 0
    segments: int = 0
    bytes_archived: int = 0
    original_bytes: int = 0
    compression_ratio: float = 1.0


@dataclass
class ArchiveStats(Usage):
    last_run_at: datetime | None = None
    by_queue: dict[str, Usage] = field(default_factory=dict)
    by_tier: dict[str, Usage] = field(default_factory=dict)
    by_status: dict[str, Usage] = field(default_factory=dict)


@dataclass
class Hold:
    id: UUID
    filter: dict[str, Any]
    reason: str
    by: str
    created_at: datetime
    values_hidden: bool = False


@dataclass
class AddedHold:
    hold: Hold
    added: bool  # False if the same request had added it before
    jobs: int  # that it covers now
    counted_all: bool  # False if the count was given up, or a tier could not be searched
    message: str

    @property
    def is_idle(self) -> bool:
        """Whether its filter found no job, as a mistyped one would."""
        return not self.jobs and bool(self.hold.filter)


@dataclass
class Group:
    key: str
    count: int
    first_at: datetime
    last_at: datetime
    example_id: UUID


@dataclass
class Life:
    """What the configuration does with the jobs of one queue and status."""

    queue: str
    status: str
    steps: list[str]
