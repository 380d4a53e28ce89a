"""`afterwork archive checkpoint|verify|verify-export|reconcile`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from afterwork.app import App
from afterwork.cli.options import TABLE, By, Format, command, group, require_database
from afterwork.cli.output import complain, fail, progress, report, say, table
from afterwork.model import checkpoint as proof
from afterwork.model.results import JournalEntry
from afterwork.model.text import counted

commands = group()

PublicKeys = Annotated[list[str] | None, Option(help="Trust only this signing key. May be repeated.")]


@command(commands)
def checkpoint(app: App, format: Format = TABLE) -> None:
    """Print a few lines that pin the history as it is now, for an auditor to keep elsewhere."""
    require_database(app)
    made = app.archive.checkpoint()
    report(format, made, *str(made).splitlines())


@command(commands)
def verify(
    app: App,
    against: Annotated[Path | None, Option(help="A checkpoint, or the manifest of an export.")] = None,
    public_key: PublicKeys = None,
    format: Format = TABLE,
) -> None:
    """Check the ledger, the catalog, the journal and every segment in every tier against each other."""
    require_database(app)
    with progress("Verifying") as on_progress:
        result = app.archive.verify(on_progress, against=against, public_key=public_key)
    counts = f"{result.segments:,} segment(s) with {counted(result.jobs)}"
    lines = [f"{counts} are intact." if result.ok else f"Read {counts}, and found {len(result.problems):,} problem(s)."]
    if against and result.ok:
        how = "signed" if result.signed else "in the ledger, though without a key anyone could have put it there"
        lines.append(f"The history continues the checkpoint, and every change to it since is {how}.")
        lines += [] if result.destroyed else ["Nothing was destroyed since."]
    report(format, result, *lines)
    if format == "table":
        _list("Destroyed since the checkpoint:", result.destroyed)
        _list("Taken out of the archive to run again, and not covered until they are archived again:", result.revived)
        for note in result.notes:
            say(note)
    if result.problems:
        fail(*result.problems)


def _list(heading: str, operations: list[JournalEntry]) -> None:
    if operations:
        say(heading)
        rows = [(one.at, one.action, one.jobs, one.queue, one.by, one.reason) for one in operations]
        table(("at", "action", "jobs", "queue", "by", "reason"), rows)


@command(commands, "verify-export")
def verify_export(
    file: Annotated[Path, Argument(help="An exported file.")],
    manifest: Annotated[Path | None, Option(help="By default, FILE.manifest.")] = None,
    public_key: PublicKeys = None,
    format: Format = TABLE,
) -> None:
    """Check an export against its manifest. This needs no database."""
    found = proof.verify_export(file, manifest=manifest, public_key=public_key)
    report(
        format,
        found,
        f"{file} is as {found.by} exported it from {found.database} at {found.at}.",
        f"It has {counted(found.jobs)}, {found.archived or 0:,} of them archived, for the filter {found.filter}.",
    )
    if not public_key:
        signed = f"signed with {found.public_key}; check that with --public-key" if found.signature else "not signed"
        complain(f"Warning: the manifest is {signed}.")


@command(commands)
def reconcile(
    app: App,
    source: Annotated[str | None, Option(help="The name of the lost or old database that this one replaces.")] = None,
    as_copy: Annotated[
        bool, Option("--as-copy", help="Make this copy a queue of its own, without the jobs in the original's tiers.")
    ] = False,
    forget_missing: Annotated[bool, Option("--forget-missing", help="Give up segments that no tier has.")] = False,
    new_ledger: Annotated[
        bool, Option("--new-ledger", help="Accept the history as it stands. Earlier checkpoints then fail.")
    ] = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Bring the database into step with its tiers, after it was restored, lost, moved or copied."""
    result = app.archive.reconcile(
        source=source, as_copy=as_copy, forget_missing=forget_missing, new_ledger=new_ledger, by=by
    )
    segments, stale = counted(result.segments_added, "segment"), counted(result.headers_dropped, "stale header")
    lines = [
        f"Took in {segments}, with {counted(result.jobs_added)} that this database lacked.",
        f"Dropped {result.duplicates_removed:,} outdated or second copies of jobs, and {stale}.",
    ]
    if result.entries_added:
        lines.append(
            f"Took back {result.holds_restored:,} hold(s), erased {counted(result.jobs_erased)} again, "
            f"and purged {result.jobs_purged:,}."
        )
    if as_copy:
        name = app.context.db.identity.name
        lines = [f"This database is now {name}, and has left {result.headers_dropped:,} segment(s) to the original."]
    report(format, result, *lines)
    if result.problems:
        fail(*result.problems)
