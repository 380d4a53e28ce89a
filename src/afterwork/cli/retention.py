"""`afterwork archive pass|explain|verify|reconcile|floor`"""

from typing import Annotated

from typer import Argument, Option

from afterwork.app import App
from afterwork.archive.retention.explain import policy_in_words
from afterwork.cli.options import TABLE, By, Confirm, Format, Queue, command, group, require_database
from afterwork.cli.output import fail, listing, progress, report, text_of
from afterwork.model.durations import format_duration, parse_duration
from afterwork.model.errors import InvalidInput
from afterwork.model.text import counted

commands = group()


@command(commands, "pass")
def pass_(app: App, by: By = None, format: Format = TABLE) -> None:
    """Run one scheduled pass: archive, move between tiers, then delete as configured."""
    result = app.archive.run_scheduled_pass(by=by)
    counts = {
        "Archived": result.jobs_archived,
        "moved": result.jobs_moved,
        "deleted": result.jobs_deleted + result.jobs_dropped,
        "redacted": result.jobs_redacted,
        "purged": result.jobs_purged,
        "kept": result.jobs_kept,
    }
    summary = ", ".join(f"{verb} {count:,}" for verb, count in counts.items())
    off = [] if app.archive.get_policy().enabled else ["Archiving is off by default here: enabled = false."]
    report(format, result, f"{summary} in {text_of(result.duration)}.", *off)
    if result.errors:
        fail(*result.errors)


@command(commands)
def explain(app: App, queue: Queue = None, format: Format = TABLE) -> None:
    """Show the life of a job under this configuration, by queue and status."""
    lives = app.archive.explain(queue)
    lines: list[str] = []
    for name, by_steps in policy_in_words(lives).items():
        lines.append(f"Queue {name}" if name != "*" else "Every other queue" if lines else "Every queue")
        for steps, statuses in by_steps.items():
            lines += [f"  {', '.join(statuses)}", *(f"    - {step}" for step in steps)]
    report(format, lives, *lines)


@command(commands)
def verify(app: App, format: Format = TABLE) -> None:
    """Read every segment in every tier, and check it against its checksum."""
    require_database(app)
    with progress("Verifying") as on_progress:
        result = app.archive.verify(on_progress)
    report(format, result, f"{result.segments:,} segment(s) with {counted(result.jobs)} are intact.")
    if result.problems:
        fail(*result.problems)


@command(commands)
def reconcile(
    app: App,
    source: Annotated[str | None, Option(help="The name of the lost database that this one replaces.")] = None,
    forget_missing: Annotated[bool, Option("--forget-missing", help="Drop headers whose bodies no tier has.")] = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Rebuild the catalog from the tiers, after the database was lost or restored from a backup."""
    result = app.archive.reconcile(source=source, forget_missing=forget_missing, by=by)
    added = f"Added {counted(result.jobs_added)} in {result.segments_added:,} segment(s)"
    removed = f"{result.duplicates_removed:,} duplicate(s) and {result.headers_dropped:,} stale header(s)"
    report(format, result, f"{added}, and removed {removed}.")
    if result.problems:
        fail(*result.problems)


@command(commands)
def floor(
    app: App,
    keep_at_least: Annotated[str | None, Argument(help="The new floor, such as 7y; 0s lifts it.")] = None,
    queue: Queue = None,
    reason: Annotated[str | None, Option(help="Why, for the journal.")] = None,
    confirm: Confirm = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Show the keep_at_least floors, or set one. Lowering one needs --confirm."""
    if keep_at_least is not None:
        floors = app.archive.floors()
        current = floors.get(queue or "*", floors.get("*"))
        if current and parse_duration(keep_at_least, "The floor") < current and not confirm:
            raise InvalidInput(f"That lowers the floor from {format_duration(current)}; add --confirm.")
        app.archive.set_floor(keep_at_least, queue, by=by, reason=reason)
    rows = [{"queue": name, "keep_at_least": format_duration(age)} for name, age in app.archive.floors().items()]
    listing(format, rows, ("queue", "keep_at_least"), row=dict, empty="No floor is set.")
