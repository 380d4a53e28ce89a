"""`afterwork jobs ...`"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from afterwork.app import App
from afterwork.cli.job_view import first_few, list_jobs, show_job
from afterwork.cli.options import (
    TABLE,
    AsPlan,
    By,
    Confirm,
    DryRun,
    Format,
    Given,
    Limit,
    Offset,
    RowsFormat,
    Wanted,
    command,
    group,
    options_of,
    require_choice,
)
from afterwork.cli.output import complain, fail, listing, progress, reasons_text, report, text_of
from afterwork.cli.plans import preview
from afterwork.model.checkpoint import manifest_path
from afterwork.model.errors import AfterworkError, InvalidInput
from afterwork.model.ids import parse_id
from afterwork.model.job import Job
from afterwork.model.reports import left_by, unless_too_late
from afterwork.model.text import counted
from afterwork.model.values import parse_payload
from afterwork.queue.options import EnqueueOptions

commands = group()

Ids = Annotated[list[str] | None, Argument(metavar="JOB_ID", help="These jobs, instead of a filter.")]


@command(commands, "list")
def list_(
    app: App,
    wanted: Wanted,
    group_by: Annotated[str | None, Option(help="Count by error, task, queue or status.")] = None,
    limit: Limit = None,
    offset: Offset = 0,
    oldest_first: Annotated[bool, Option("--oldest-first", help="Instead of newest first.")] = False,
    format: RowsFormat = TABLE,
) -> None:
    """List matching jobs, live and archived."""
    if group_by:
        groups = app.jobs.group(group_by, **wanted)[offset:][:limit]
        listing(
            format,
            groups,
            ("count", "key", "first_at", "last_at", "example_id"),
            in_table=("count", "last_at", "example_id", "key"),
        )
    else:
        list_jobs(format, app.jobs.find(limit=limit, offset=offset, newest_first=not oldest_first, **wanted), limit)


@command(commands)
def show(app: App, job_id: str, format: Format = TABLE) -> None:
    """Show one job with all its attempts, wherever it is."""
    job = app.jobs.get(job_id)
    report(format, job) if format == "json" else show_job(job)


@command(commands)
def enqueue(
    app: App,
    task: Annotated[str, Argument(help="The task's name.")],
    payload: Annotated[str, Argument(help="Its arguments by name, as a JSON object.")] = "{}",
    *,
    options: Annotated[Given, options_of(EnqueueOptions)],
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Enqueue one job. It needs your app, to check the arguments."""
    change = app.jobs.try_enqueue(task, parse_payload(payload), by=by, **options)
    report(format, change.job, change.message, *_still_waits(change.job))
    if format == "json" and not change.changed:
        complain(change.message)


@command(commands)
def cancel(
    app: App,
    wanted: Wanted,
    ids: Ids = None,
    dry_run: DryRun = False,
    plan: AsPlan = False,
    confirm: Confirm = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Cancel unfinished jobs, by id or by filter. A filter needs --dry-run, --plan or --confirm."""

    def cancel_one(job_id: str) -> tuple[Job, str]:
        change = app.jobs.try_cancel(job_id, by=by)
        return unless_too_late(change), change.message

    if ids:
        _require_only_ids(wanted, dry_run or plan)
        return change_each(format, ids, cancel_one)
    require_choice(dry_run, confirm, plan)
    if plan:
        return preview(app, "cancel", format, by=by, **wanted)
    result = app.jobs.cancel_matching(dry_run=dry_run, by=by, **wanted)
    running = f", and {'ask' if dry_run else 'asked'} {result.stopping:,} running to stop" if result.stopping else ""
    verb = "Would cancel" if dry_run else "Cancelled"
    report(format, result, f"{verb} {counted(result.cancelled)}{running}.", *left_by(result, {}))


@command(commands)
def run_now(app: App, job_id: str, by: By = None, format: Format = TABLE) -> None:
    """Make a delayed or backing-off job due."""
    job = app.jobs.run_now(job_id, by=by)
    report(format, job, f"Job {job.id} is due.", *_still_waits(job))


@command(commands)
def approve(app: App, job_id: str, by: By = None, format: Format = TABLE) -> None:
    """Let a job that needs approval start. It keeps the approver's name."""
    job = app.jobs.approve(job_id, by=by)
    report(format, job, f"Approved {job.id} as {job.approved_by}.", *_still_waits(job))


@command(commands)
def retry(
    app: App,
    wanted: Wanted,
    ids: Ids = None,
    rate: Annotated[str | None, Option(help="Spread the jobs out, such as 5/s or 100/m.")] = None,
    dry_run: DryRun = False,
    plan: AsPlan = False,
    confirm: Confirm = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Run finished jobs again, live or archived. Completed and cancelled ones only if --status names them."""
    if ids:
        _require_only_ids(wanted, dry_run or plan or bool(rate))
        return change_each(format, ids, lambda one: (app.jobs.retry(one, by=by), f"Job {one} will run again."))
    require_choice(dry_run, confirm, plan)
    if plan:
        return preview(app, "retry", format, rate=rate, by=by, **wanted)
    with progress("Retrying") as on_progress:
        result = app.jobs.retry_matching(rate=rate, dry_run=dry_run, by=by, on_progress=on_progress, **wanted)
    until = f", the last at {text_of(result.last_run_at)} UTC" if rate and result.retried else ""
    lines = [f"{counted(result.retried)} {'would' if dry_run else 'will'} run again{until}."]
    lines += [f"Skipped {reasons_text(result.skipped_because)}."] if result.skipped else []
    report(format, result, *lines)
    if "unreadable" in result.skipped_because:
        fail("Some encrypted jobs could not be searched; set AFTERWORK_KEYS.")


@command(commands)
def export(
    app: App,
    wanted: Wanted,
    file: Annotated[Path, Argument(help="A .jsonl, .csv or .parquet file.")],
    plain_text: Annotated[bool, Option("--plain-text", help="Decrypt encrypted jobs.")] = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Write matching jobs to a file, whole. Encrypted jobs stay encrypted, unless you give --plain-text."""
    replacing = ", replacing what it held" if file.exists() else ""
    with progress("Exporting") as on_progress:
        result = app.jobs.write_export(file, plain_text=plain_text, by=by, on_progress=on_progress, **wanted)
    report(
        format,
        {"exported": result.exported, "file": str(file)},
        f"Exported {counted(result.exported)} to {file}{replacing}.",
        f"Its manifest is {manifest_path(file)}.",
    )
    if result.encrypted:
        complain(f"Note: the contents of {counted(result.encrypted)} are encrypted there; --plain-text decrypts them.")


@command(commands, "import")
def import_(
    app: App,
    file: Annotated[Path, Argument(help="An export, or another system's history as CSV or JSON Lines.")],
    queue: Annotated[str | None, Option("--queue", "--queue-name", "-q", help="For rows that name none.")] = None,
    column: Annotated[list[str] | None, Option(help="OURS=THEIRS, such as finished_at=ended.")] = None,
    date_order: Annotated[str | None, Option(help="dmy or mdy, for dates such as 01/02/2025.")] = None,
    dry_run: DryRun = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Add finished jobs from a file. Doing it twice adds nothing."""
    if not all("=" in pair for pair in column or ()):
        raise InvalidInput("--column looks like finished_at=ended: our name, then the file's.")
    options: Any = {"columns": dict(pair.split("=", 1) for pair in column or ()), "date_order": date_order}
    with progress("Importing") as on_progress:
        result = app.jobs.import_file(file, queue=queue, dry_run=dry_run, by=by, on_progress=on_progress, **options)
    counts = {
        "already_present": result.already_present,
        "erased_before": result.erased,
        "unfinished": result.unfinished,
    }
    left_out = {why: count for why, count in counts.items() if count}
    lines = [
        f"{'Would import' if dry_run else 'Imported'} {counted(result.imported)}; times with no zone are read as UTC."
    ]
    if result.updated:
        lines.append(f"{'Would add' if dry_run else 'Added'} new attempts to {counted(result.updated)} already here.")
    if result.unparsed:
        lines.append(f"Not all of the arguments of {counted(result.unparsed)} could be read, or can be searched.")
    report(format, result, *lines, *([f"Left out {reasons_text(left_out)}."] if left_out else []))


def change_each(format: str, ids: list[str], change: Callable[[str], tuple[Job, str]]) -> None:
    """`change` returns the job and a sentence. One that fails stops no other, and all that were made are reported."""
    jobs, lines, problems = [], [], []
    try:
        for job_id in dict.fromkeys(map(parse_id, ids)):
            try:
                job, line = change(job_id)
            except AfterworkError as error:
                if len(ids) == 1:
                    raise
                problems.append(str(error))
            else:
                jobs.append(job)
                lines.append(line)
    finally:  # also after Ctrl-C
        if jobs:
            report(format, jobs[0] if len(ids) == 1 else jobs, *lines)
    if problems:
        fail(*dict.fromkeys(problems))


def _still_waits(job: Job) -> list[str]:
    return [f"It waits for {first_few(job.waiting_for)}."] if job.waiting_for else []


def _require_only_ids(wanted: Wanted, filter_options: bool) -> None:
    if wanted or filter_options:
        raise InvalidInput("Give job ids or a filter, not both; --dry-run, --plan and --rate go with a filter.")
