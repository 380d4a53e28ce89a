"""`afterwork archive run|list|stats|restore|purge|history`"""

from datetime import timedelta
from typing import Annotated

from typer import Argument, Option

from afterwork.app import App
from afterwork.cli import integrity, retention
from afterwork.cli.job_view import list_jobs
from afterwork.cli.jobs import change_each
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
    Queue,
    RowsFormat,
    Wanted,
    command,
    group,
    options_of,
    require_choice,
)
from afterwork.cli.output import fail, listing, progress, reasons_text, report, rows_to_read, say, table, text_of
from afterwork.cli.plans import preview
from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.model.durations import in_words, parse_duration
from afterwork.model.errors import InvalidInput
from afterwork.model.job import FINAL_STATUSES, Job
from afterwork.model.keys import keys_of
from afterwork.model.results import ArchiveResult
from afterwork.model.text import counted, size_text

commands = group()
commands.add_typer(retention.commands)
commands.add_typer(integrity.commands)

Days = Annotated[int | None, Option(min=0, max=365_000, help="Archive such jobs this many days after they finished.")]

_UNCONFIGURED = ArchivalPolicy(archive_after="30d", completed_after="7d")


@command(commands)
def run(
    app: App,
    *,
    queue: Queue = None,
    completed_after_days: Days = None,
    failed_after_days: Days = None,
    dead_after_days: Days = None,
    timed_out_after_days: Days = None,
    cancelled_after_days: Days = None,
    rules: Annotated[Given, options_of(ArchivalPolicy, *keys_of(ArchivalPolicy).keys() - {"delete_after", "enabled"})],
    config: Annotated[Given, options_of(ArchivalConfig)],
    reason: Annotated[str, Option(help="manual, compliance, maintenance or automatic.")] = "manual",
    archived_by: Annotated[str | None, Option("--archived-by", "--by", help="By default, your login name.")] = None,
    dry_run: DryRun = False,
    plan: AsPlan = False,
    format: Format = TABLE,
) -> None:
    """Archive finished jobs. With no policy and no flags: completed ones after 7 days, others after 30."""
    days = (completed_after_days, failed_after_days, dead_after_days, timed_out_after_days, cancelled_after_days)
    ages = {
        f"{status}_after": timedelta(days=n) for status, n in zip(FINAL_STATUSES, days, strict=True) if n is not None
    }
    rules |= ages
    default, policy = app.archive.get_policy(), ArchivalPolicy(**rules) if rules else None
    has_ages = app.context.policies.queues or any(f"{status}_after" in default.given for status in FINAL_STATUSES)
    if not has_ages and (rules or default.enabled):
        policy = ArchivalPolicy(**rules).over(_UNCONFIGURED)
    asked: Given = {"policy": policy, "config": ArchivalConfig(**config), "queue": queue, "reason": reason}
    if plan:
        require_choice(dry_run, False, plan)
        return preview(app, "archive", format, by=archived_by, **asked)
    with progress("Archiving") as on_progress:
        result = app.archive.run(by=archived_by, dry_run=dry_run, on_progress=on_progress, **asked)
    if format == "table":
        say("Jobs that finished up to these times are eligible:")
        rows = [[name, *(at or "never" for at in cutoffs.values())] for name, cutoffs in result.cutoffs.items()]
        table(("queue", *FINAL_STATUSES), rows)
    report(format, result, "", archived_text(result))


def archived_text(result: ArchiveResult) -> str:
    jobs = counted(result.jobs_archived)
    if result.dry_run:
        return f"Would archive {jobs} ({size_text(result.original_bytes)} before compression)."
    sizes = f"{size_text(result.original_bytes)} stored as {size_text(result.bytes_archived)}"
    measured = f": {sizes} ({result.compression_ratio:.1f}x)" if result.jobs_archived else ""
    return f"Archived {jobs} in {text_of(result.duration)}{measured}."


@command(commands, "list")
def list_(app: App, wanted: Wanted, limit: Limit = None, offset: Offset = 0, format: RowsFormat = TABLE) -> None:
    """List archived jobs, oldest first."""
    wanted["archived"] = True
    list_jobs(format, app.jobs.find(limit=limit, offset=offset, **wanted), limit, archive_view=True)


@command(commands)
def stats(app: App, queue: Queue = None, format: Format = TABLE) -> None:
    """Show how much is archived, by queue and by tier."""
    found = app.archive.stats(queue)
    last_run = f"last run {text_of(found.last_run_at)} UTC" if found.last_run_at else "no run yet"
    sizes = f"{size_text(found.original_bytes)} stored as {size_text(found.bytes_archived)}"
    report(
        format,
        found,
        f"{counted(found.jobs_archived)} archived: {sizes} ({found.compression_ratio:.1f}x); {last_run}.",
    )
    for kind, usages in (
        (("queue", found.by_queue), ("tier", found.by_tier)) if format == "table" and found.segments else ()
    ):
        say()
        rows = [
            (name, u.jobs_archived, u.segments, u.bytes_archived, u.compression_ratio) for name, u in usages.items()
        ]
        table((kind, "jobs", "segments", "bytes", "ratio"), rows)


@command(commands)
def restore(
    app: App, ids: Annotated[list[str], Argument(metavar="JOB_ID")], by: By = None, format: Format = TABLE
) -> None:
    """Make archived jobs pending again. They will run again."""

    def restore_one(job_id: str) -> tuple[Job, str]:
        job = app.archive.restore(job_id, by=by)
        return job, f"Restored {job.id} to queue {job.queue}; it will run again."

    change_each(format, ids, restore_one)


@command(commands)
def purge(
    app: App,
    older_than_days: Annotated[int | None, Option(min=0, max=365_000, help="Archived more days ago than this.")] = None,
    older_than: Annotated[str | None, Option(help="The same as a duration, such as 7y.")] = None,
    queue: Queue = None,
    status: Annotated[list[str] | None, Option(help="Only this status. May be repeated.")] = None,
    reason: Annotated[str | None, Option(help="Why, for the journal.")] = None,
    dry_run: DryRun = False,
    plan: AsPlan = False,
    confirm: Confirm = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Delete archived jobs for good, from every tier."""
    if (older_than_days is None) == (older_than is None):
        raise InvalidInput("Give either --older-than-days or --older-than.")
    require_choice(dry_run, confirm, plan)
    age = f"{older_than_days}d" if older_than is None else older_than
    asked: Given = {"older_than": age, "queue": queue, "status": status, "reason": reason, "by": by}
    if plan:
        return preview(app, "purge", format, **asked)
    with progress("Purging") as on_progress:
        result = app.archive.purge(dry_run=dry_run, on_progress=on_progress, **asked)
    lines = [
        f"{'Would purge' if dry_run else 'Purged'} {counted(result.jobs_purged)} ({size_text(result.bytes_freed)})."
    ]
    lines.append(f"That is of the jobs archived more than {in_words(parse_duration(age))} ago.")
    lines += [f"Another {size_text(result.bytes_left)} of them is still in a tier."] if result.bytes_left else []
    lines += [f"Kept {reasons_text(result.kept_because)}."] if result.jobs_kept else []
    report(format, result, *lines)
    if result.errors:
        fail(*result.errors)


@command(commands)
def history(
    app: App,
    action: Annotated[str | None, Option(help="Only this action, such as purge.")] = None,
    limit: Limit = None,
    offset: Offset = 0,
    format: RowsFormat = TABLE,
) -> None:
    """Show the journal of every archive, move, restore and deletion, newest first."""
    columns = ("at", "action", "jobs", "bytes", "queue", "by", "reason", "details", "left", "done_at")
    entries = app.archive.history(limit=rows_to_read(format, limit), offset=offset, action=action)
    listing(
        format, entries, ("operation_id", *columns), in_table=columns, empty="The journal is empty.", cut=limit is None
    )
