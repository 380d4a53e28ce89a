"""The result of a bulk change in words: what happened, and what is left."""

from collections.abc import Mapping

from afterwork.model.errors import Conflict
from afterwork.model.job import Job, Status
from afterwork.model.plan import Result
from afterwork.model.results import (
    LEFT_BECAUSE,
    ArchiveResult,
    CancelResult,
    Change,
    EraseResult,
    PurgeResult,
    RetryResult,
    SourcesReport,
)
from afterwork.model.text import counted, size_text

MAY_STILL_COMPLETE = "A job that finishes before it can be stopped still completes."

_ADVICE = {
    "unfinished": " (cancel them, and any schedule that makes them, or let them finish)",
    "unreadable": " (set AFTERWORK_KEYS)",
}


def jobs_of(result: Result) -> int:
    match result:
        case ArchiveResult():
            return result.jobs_archived
        case PurgeResult():
            return result.jobs_purged
        case RetryResult():
            return result.retried
        case CancelResult():
            return result.cancelled + result.stopping
        case SourcesReport():
            return sum(one.taken for one in result.items)
    return result.erased


def schedules_of(result: Result) -> int:
    if isinstance(result, ArchiveResult):
        return result.schedules_archived
    return result.schedules_purged if isinstance(result, PurgeResult) else 0


def is_incomplete(result: Result | None) -> bool:
    """Of all changes, only an erasure promises to leave nothing."""
    return isinstance(result, EraseResult) and not result.complete


def summary_of(result: Result) -> str:
    would = "would be " if result.dry_run else ""
    if isinstance(result, CancelResult):
        stopping = f", and {counted(result.stopping, 'running job')} {would}asked to stop" if result.stopping else ""
        return f"{counted(result.cancelled)} {would}cancelled{stopping}."
    taken = counted(jobs_of(result))
    if isinstance(result, EraseResult):
        verdict = f"{'would be' if would else 'is'} {'complete' if result.complete else 'incomplete'}"
        return f"{taken} {would}{'redacted' if result.redact else 'erased'}. The erasure {verdict}."
    if schedules := schedules_of(result):
        taken += f" and {counted(schedules, 'terminated schedule')}"
    done = {ArchiveResult: "archived", PurgeResult: "purged", RetryResult: "retried", SourcesReport: "imported"}
    return f"{taken} {would}{done[type(result)]}."


def left_by(result: Result, more: Mapping[str, int]) -> list[str]:
    """`more` counts, by cause, the jobs that the change itself never saw."""
    causes, notes = dict(more), []
    match result:
        case RetryResult():
            causes = result.skipped_because | causes
        case CancelResult() if result.stopping:
            notes.append(MAY_STILL_COMPLETE)
        case PurgeResult():
            causes = result.kept_because | causes
            if result.bytes_left:
                notes.append(f"{size_text(result.bytes_left)} of the purged jobs is still in a tier.")
        case EraseResult():
            own = ("unfinished", "unreachable", "unreadable", "unparsed", "unplanned")
            causes = result.kept_because | causes | {why: getattr(result, why) for why in own}
            if result.old_files:
                fate = "will be rewritten or deleted" if result.dry_run else "could not be rewritten or deleted"
                notes.append(f"{counted(result.old_files, 'old file')}, which may hold erased jobs, {fate}.")
    left = [f"Left alone: {n:,} {LEFT_BECAUSE[why]}{_ADVICE.get(why, '')}." for why, n in causes.items() if n]
    return left + notes


def unless_too_late(cancel: Change) -> Job:
    if not cancel.changed and cancel.job.status.is_final and cancel.job.status != Status.CANCELLED:
        raise Conflict(cancel.message)
    return cancel.job
