"""`afterwork holds`, `afterwork erase` and `afterwork keys`"""

from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option

from afterwork.app import App
from afterwork.cli.options import (
    TABLE,
    AsPlan,
    By,
    Confirm,
    DryRun,
    Format,
    RowsFormat,
    Wanted,
    command,
    group,
    require_choice,
    require_database,
)
from afterwork.cli.output import complain, fail, listing, progress, reasons_text, report, say
from afterwork.cli.plans import preview
from afterwork.model.errors import ConfigError, InvalidInput
from afterwork.model.keyring import new_key
from afterwork.model.signing import Signer, new_signing_key, signer_for
from afterwork.model.text import counted

holds, keys = group(), group()


@command(holds)
def add(
    app: App,
    wanted: Wanted,
    reason: Annotated[str, Option(help="Why, for the journal.")],
    by: By = None,
    format: Format = TABLE,
) -> None:
    """Hold every job that the filter matches, now or later. With no filter, every job."""
    made = app.holds.try_add(reason=reason, by=by, **wanted)
    report(format, vars(made.hold) | {"jobs": made.jobs}, made.message)
    if made.is_idle:
        complain("Warning: no job matches it yet.")


@command(holds, "list")
def list_(app: App, format: RowsFormat = TABLE) -> None:
    """List the holds in force."""
    listing(format, app.holds.list(), ("id", "created_at", "by", "reason", "filter"), empty="No holds.")


@command(holds)
def release(app: App, hold_id: str, by: By = None, format: Format = TABLE) -> None:
    """Release a hold. Its jobs can then be deleted again."""
    hold = app.holds.release(hold_id, by=by)
    report(format, hold, f"Released hold {hold.id}.")


@command()
def erase(
    app: App,
    wanted: Wanted,
    redact: Annotated[
        bool, Option("--redact", help="Blank the contents, and keep the record that the job ran.")
    ] = False,
    reason: Annotated[str | None, Option(help="Why, for the journal. Leave personal data out of it.")] = None,
    dry_run: DryRun = False,
    plan: AsPlan = False,
    confirm: Confirm = False,
    by: By = None,
    format: Format = TABLE,
) -> None:
    require_choice(dry_run, confirm, plan)
    require_database(app)
    if plan:
        return preview(app, "erase", format, redact=redact, reason=reason, by=by, **wanted)
    with progress("Erasing") as on_progress:
        result = app.jobs.erase(redact=redact, dry_run=dry_run, by=by, reason=reason, on_progress=on_progress, **wanted)
    verb = ("Would redact" if redact else "Would erase") if dry_run else ("Redacted" if redact else "Erased")
    report(
        format,
        result,
        f"{verb} {counted(result.erased)}.",
        f"Kept: {reasons_text(result.kept_because) or 0}",
        f"Unfinished: {result.unfinished:,}" + (" (cancel them or let them finish)" if result.unfinished else ""),
        f"Unreachable: {result.unreachable:,}",
        f"Unreadable: {result.unreadable:,}" + (" (encrypted; set AFTERWORK_KEYS)" if result.unreadable else ""),
        f"Unparsed: {result.unparsed:,}",
    )
    if not result.complete:
        fail(*result.errors, f"The erasure {'would be' if dry_run else 'is'} incomplete.")


@command(keys)
def new(
    key_id: Annotated[str | None, Argument(help="A short name. By default, today's date.")] = None,
    signing: Annotated[bool, Option("--signing", help="Make a key for AFTERWORK_SIGNING_KEY instead.")] = False,
) -> None:
    """Print a new key, to be put first in AFTERWORK_KEYS. It is stored nowhere."""
    if not signing:
        return say(new_key(key_id or f"{datetime.now(UTC):%Y-%m-%d}"))
    if key_id:
        raise InvalidInput("A signing key has no name; its public half names it.")
    public_key = Signer(private_key := new_signing_key()).public_key
    say(private_key)
    complain(f"Put that in AFTERWORK_SIGNING_KEY, and give your auditor its public half: {public_key}")


@command(keys)
def public(app: App) -> None:
    """Print the public half of the signing key."""
    if not (signer := signer_for(app.settings.signing_key)):
        raise ConfigError("No signing key is set; `afterwork keys new --signing` makes one for AFTERWORK_SIGNING_KEY.")
    say(signer.public_key)


@command(keys)
def rotate(app: App, by: By = None, format: Format = TABLE) -> None:
    """Encrypt all stored jobs again with the first key, so that the others can be retired."""
    changed = app.archive.rekey(by=by)
    report(format, {"jobs_rekeyed": changed}, f"Encrypted {counted(changed)} again; no stored job needs an older key.")
