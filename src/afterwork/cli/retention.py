"""`afterwork archive pass|explain|floor`"""

from typing import Annotated

from typer import Argument, Option

from afterwork.app import App
from afterwork.archive.retention.explain import policy_in_words
from afterwork.cli.options import TABLE, By, Confirm, Format, Queue, command, group
from afterwork.cli.output import fail, listing, report, text_of
from afterwork.model.durations import format_duration, parse_duration
from afterwork.model.errors import InvalidInput

commands = group()


@command(commands, "pass")
def pass_(app: App, by: By = None, format: Format = TABLE) -> None:
    """Run one scheduled pass: archive, move between tiers, then delete as configured."""
    result = app.archive.run_scheduled_pass(by=by)
    counts = {
        "Archived": result.jobs_archived,
        **({"taken from sources": result.jobs_taken} if app.settings.sources else {}),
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
