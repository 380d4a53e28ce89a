"""A bulk change as users see it, from its preview to its result."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal
from uuid import UUID

from afterwork.model.results import ArchiveResult, CancelResult, EraseResult, PurgeResult, RetryResult, SourcesReport

Result = ArchiveResult | PurgeResult | RetryResult | CancelResult | EraseResult | SourcesReport

RESULTS: dict[str, type[Result]] = {
    "archive": ArchiveResult,
    "purge": PurgeResult,
    "retry": RetryResult,
    "cancel": CancelResult,
    "erase": EraseResult,
    "import": SourcesReport,  # its rows lie elsewhere and cannot be fixed, so its preview cannot be confirmed
}


@dataclass
class Plan:
    """`dry_run` is true until it is confirmed. `by`, the times, the state and the result are of its latest step."""

    id: UUID
    kind: str
    by: str
    dry_run: bool
    started_at: datetime
    state: Literal["running", "completed", "failed"]  # failed also in part, or when its process stopped
    done: int
    total: int  # 0 while it is unknown
    finished_at: datetime | None
    result: Result | None
    error: str | None
    summary: str  # what happened, or would
    left: list[str]  # what was, or would be, left alone
    jobs: int  # taken, or to be taken
    filter: dict[str, Any]  # without its values once they are forgotten, or for a caller who may not see them
    options: dict[str, Any]
    by_status: dict[str, int]  # of the previewed jobs
    example_ids: list[UUID]
    can_confirm: bool
    confirm_until: datetime | None
    can_preview_again: bool
