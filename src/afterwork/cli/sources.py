"""`afterwork sources list|run`"""

from typing import Annotated, Any

from typer import Argument

from afterwork.app import App
from afterwork.cli.options import TABLE, By, DryRun, Format, RowsFormat, command, group
from afterwork.cli.output import complain, fail, listing, progress, report
from afterwork.model.durations import roughly
from afterwork.model.results import SourceResult
from afterwork.model.status import SourceInfo
from afterwork.model.text import counted

commands = group()

_SHOWN = ("name", "kind", "action", "backlog", "lag", "taken", "last_run_at")
_COLUMNS = (
    "name",
    "kind",
    "action",
    "database",
    "after_seconds",
    "backlog",
    "lag_seconds",
    "taken",
    "last_run_at",
    "error",
)


@command(commands, "list")
def list_(app: App, format: RowsFormat = TABLE) -> None:
    """Show each source with its backlog and lag. Exits with 1 if one has failed."""

    def row(one: SourceInfo) -> dict[str, Any]:
        return vars(one) | {"lag": roughly(one.lag_seconds) if one.lag_seconds else None}

    sources = app.sources.list()
    listing(format, sources, _COLUMNS, row=row, in_table=_SHOWN, empty="No source is set.")
    _end(sources)


@command(commands)
def run(
    app: App,
    name: Annotated[str | None, Argument(help="Only this source.")] = None,
    dry_run: DryRun = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Take the finished jobs that are due, as every pass does."""
    with progress("Taking") as on_progress:
        results = app.sources.run(name, dry_run=dry_run, by=by, on_progress=on_progress)
    report(format, results, *map(_summary, results))
    _end(results)


def _summary(result: SourceResult) -> str:
    counts = {
        "that ran again": result.updated,
        "already here": result.already_present,
        "erased or purged here": result.erased,
        "to delete there" if result.dry_run else "deleted there": result.deleted,
        "still needed there": result.left,
        "refused": result.refused,
    }
    rest = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    return f"{result.name}: {'would take' if result.dry_run else 'took'} {counted(result.taken)}{rest}."


def _end(sources: list[SourceInfo] | list[SourceResult]) -> None:
    for warning in [text for one in sources for text in one.warnings]:
        complain(f"Warning: {warning}")
    if errors := [one.error for one in sources if one.error]:
        fail(*errors)
