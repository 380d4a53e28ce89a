"""`afterwork batches ...` and `afterwork limits list`"""

from dataclasses import asdict, fields
from typing import Annotated

from typer import Option

from afterwork.app import App
from afterwork.cli.options import TABLE, By, Format, Limit, RowsFormat, command, group
from afterwork.cli.output import listing, report, rows_to_read, say, table, text_of
from afterwork.model.reports import left_by, summary_of
from afterwork.model.status import Batch, Failure

batches, limits = group(), group()


@command(batches, "list")
def list_batches(
    app: App,
    unfinished: Annotated[bool, Option("--unfinished", help="Only those with a member that has not ended.")] = False,
    limit: Limit = None,
    format: RowsFormat = TABLE,
) -> None:
    """List batches, newest first."""
    found = app.batches.list(limit=rows_to_read(format, limit), unfinished=unfinished)
    listing(format, found, [field.name for field in fields(Batch)], empty="No batches.", cut=limit is None)


@command(batches)
def show(
    app: App,
    batch_id: str,
    limit: Annotated[int, Option(min=0, help="At most this many failures.")] = 20,
    format: Format = TABLE,
) -> None:
    """Show how far a batch has got, and the members that ended without completing."""
    batch, failures = app.batches.get(batch_id), [*map(Failure.of, app.batches.failures(batch_id, limit=limit))]
    facts = [f"{name:<14}{text_of(value)}" for name, value in asdict(batch).items() if value is not None]
    report(format, asdict(batch) | {"failures": failures}, *facts)
    if format == "table" and failures:
        say()
        table(("id", "task", "status", "error"), [(one.id, one.task, one.status, one.error) for one in failures])
        if len(failures) < batch.failed:
            say(f"\nThese are {len(failures):,} of {batch.failed:,}; see `afterwork jobs list --batch {batch.id}`.")


@command(batches)
def cancel(app: App, batch_id: str, by: By = None, format: Format = TABLE) -> None:
    """Cancel a batch's unfinished members, and let it take no more."""
    result = app.batches.cancel(batch_id, by=by)
    report(format, result, summary_of(result), *left_by(result, {}))


@command(limits, "list")
def list_keys(
    app: App, limit: Annotated[int, Option(help="At most this many, up to 1,000.")] = 20, format: RowsFormat = TABLE
) -> None:
    """List the keys with the most unfinished jobs."""
    listing(format, app.limits.list(limit=limit), ("key", "waiting", "running"), empty="No key has unfinished jobs.")
