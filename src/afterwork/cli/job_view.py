"""How jobs look on the command line."""

from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import Any

from afterwork.cli.output import listing, say, text_of, to_json
from afterwork.model.durations import roughly
from afterwork.model.job import Attempt, Job, JobSummary

_FEW = 10


def list_jobs(format: str, jobs: Iterator[Job], limit: int | None, *, archive_view: bool = False) -> None:
    def in_full(job: Job) -> dict[str, Any]:
        return job.summary() | {name: getattr(job, name) for name in Job.__slots__}

    times = ("archived_at", "archival_reason") if archive_view else ("created_at", "finished_at")
    listing(
        format,
        jobs,
        list(JobSummary.__annotations__),
        row=Job.summary,
        in_table=("id", "queue", "task", "status", *times, "tier"),
        as_json=Job.summary if archive_view else in_full,
        empty="No jobs found.",
        cut=limit is None,
    )


def show_job(job: Job) -> None:
    archived, withheld = job.archived, "(encrypted; its key is not set)"
    has_result = job.status == "completed" or job.result is not None  # an imported job may fail with one
    facts = {
        "Job": job.id,
        "Task": job.task,
        "Queue": job.queue,
        "Status": job.status + (", redacted" if job.redacted else ""),
        "Priority": job.priority or None,
        "Tags": job.tags or None,
        "Unique key": job.unique_key,
        "Limit key": job.limit_key,
        "Parent": job.parent_id,
        "Batch": job.batch_id,
        "After": f"{first_few(job.depends_on)} (when {job.starts_when})" if job.depends_on else None,
        "Approved": job.approved_by and f"{text_of(job.approved_at)} UTC by {job.approved_by}",
        "Waits for": first_few(job.waiting_for) or None,
        "Created": f"{text_of(job.created_at)} UTC",
        "Runs at": f"{text_of(job.run_at)} UTC" if job.status == "pending" else None,
        "Finished": job.finished_at and f"{text_of(job.finished_at)} UTC",
        "Archived": archived and f"{text_of(archived.at)} UTC by {archived.by} ({archived.reason}), in {archived.tier}",
        "Payload": withheld if job.locked else to_json(job.payload),
        "Result": None if not has_result else withheld if job.locked else to_json(job.result),
    }
    for name, value in facts.items():
        if value is not None:
            say(f"{name:<11}{text_of(value)}")
    for attempt in job.attempts:
        _show_attempt(attempt)


def first_few(things: Sequence[object]) -> str:
    more = f", and {len(things) - _FEW:,} more" if len(things) > _FEW else ""
    return ", ".join(map(str, things[:_FEW])) + more


def _show_attempt(attempt: Attempt) -> None:
    started, finished = attempt.started_at, attempt.finished_at
    took = f" after {roughly((finished - started).total_seconds())}" if finished else ""
    say(f"\nAttempt {attempt.number}: {attempt.outcome}{took}, {text_of(started)} UTC on {attempt.worker}")
    lines = [f"{line.at:%H:%M:%S} {line.level.upper()} {line.message}" for line in attempt.logs]
    lines += [] if attempt.result is None else [f"Result: {to_json(attempt.result)}"]
    trace, error = attempt.traceback or "", attempt.error or ""
    for text in filter(None, [*lines, trace, "" if error in trace else error]):
        say(indent(text.rstrip(), "  "))
