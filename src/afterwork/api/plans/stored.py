"""What a plan's row holds, and how it reads."""

from datetime import datetime
from typing import Any, Literal
from uuid import UUID

import msgspec
from msgspec import Struct

from afterwork.model import reports
from afterwork.model.filter import TIMES, Filter
from afterwork.model.instants import MINUTE, SECOND, to_datetime
from afterwork.model.plan import RESULTS, Plan, Result
from afterwork.model.results import EraseResult
from afterwork.model.rules import Rules
from afterwork.store.plans import Phase, PlanRow

CONFIRMABLE = 60 * MINUTE
KEPT = 7 * 24 * 60 * MINUTE
LEASE = 20 * SECOND

_STOPPED = "The process that ran this has stopped. What it had done stays done, and the journal has it."
_FORGOTTEN = "The filter is no longer kept. Unless that was done since, run the erasure again with the same filter."


class Details(Struct, omit_defaults=True):
    """It holds no value that was searched for."""

    kind: str
    by: str
    started_at: int
    as_of: int  # when the plan was made
    outline: dict[str, Any]
    options: dict[str, Any]
    ids: list[str] | None = None  # where jobs were picked one by one
    has_values: bool = False  # whether its filter names anything that an erasure could be about
    # Set where the filter's values could not be stored safely: what the preview could not search.
    unsearched: dict[str, int] | None = None
    planned: int = 0
    by_status: dict[str, int] = {}
    examples: list[str] = []
    rules: Rules | None = None  # what kept other jobs from the preview of a purge
    finished_at: int | None = None
    result: Any = None
    left: dict[str, int] = {}
    error: str | None = None

    def __str__(self) -> str:
        return msgspec.json.encode(self).decode()

    def read_result(self) -> Result | None:
        return None if self.result is None else msgspec.convert(self.result, RESULTS[self.kind])


def details_of(row: PlanRow) -> Details:
    return msgspec.json.decode(row.details, type=Details)


def to_plan(row: PlanRow, wanted: Filter | None, now: int) -> Plan:
    details, at_work = details_of(row), row.phase in (Phase.PREVIEWING, Phase.RUNNING)
    result, error = details.read_result(), _STOPPED if at_work and row.alive_until <= now else details.error
    state: Literal["running", "completed", "failed"] = "failed" if error else "running" if at_work else "completed"
    jobs = reports.jobs_of(result) if result else row.done
    dry_run, usable = row.phase in (Phase.PREVIEWING, Phase.PREVIEWED), row.usable_until > now
    # An erasure that finds no job still rewrites old files, and records that it was carried out.
    worthwhile = result is not None and bool(jobs or reports.schedules_of(result) or details.kind == "erase")
    can_confirm = row.phase == Phase.PREVIEWED and usable and worthwhile and details.kind != "import"
    has_filter = usable and row.filter is not None and details.unsearched is None
    left = reports.left_by(result, details.left) if result else []
    is_undone = not result.complete if isinstance(result, EraseResult) else state == "failed"
    if details.kind == "erase" and is_undone and not (dry_run or has_filter):
        left.append(_FORGOTTEN)
    return Plan(
        id=UUID(row.id),
        kind=details.kind,
        by=details.by,
        dry_run=dry_run,
        started_at=to_datetime(details.started_at),
        state=state,
        done=row.done,
        total=row.total,
        finished_at=to_datetime(details.finished_at),
        result=result,
        error=error,
        summary=reports.summary_of(result) if result else _so_far(row, state),
        left=left,
        jobs=jobs,
        filter=wanted.as_keys() if wanted is not None and details.unsearched is None else _outline(details),
        options=details.options,
        by_status=details.by_status,
        example_ids=[*map(UUID, details.examples)],
        can_confirm=can_confirm,
        confirm_until=to_datetime(row.usable_until) if can_confirm else None,
        can_preview_again=state != "running" and has_filter,
    )


def _outline(details: Details) -> dict[str, Any]:
    """With its instants as the whole filter has them."""
    return {name: datetime.fromisoformat(part) if name in TIMES else part for name, part in details.outline.items()}


def _so_far(row: PlanRow, state: str) -> str:
    done = f"{row.done:,}" + (f" of {row.total:,}" if row.total else "")
    if state == "running":
        return f"{done} jobs so far."
    if row.phase in (Phase.PREVIEWING, Phase.PREVIEWED):
        return "The preview did not end. Nothing was changed."
    return f"It did not end; at least {done} jobs were done."
