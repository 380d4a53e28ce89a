"""Settles whose history a database continues: its own, a lost or replaced one's, or, as a copy, none in the tiers."""

import secrets

from afterwork.archive.context import ArchiveContext
from afterwork.archive.retention.last_pass import forget_errors
from afterwork.archive.tiers import custody
from afterwork.archive.tiers.ledger_copy import LedgerCopy, ledger_sources
from afterwork.model.errors import Conflict, OutOfStep
from afterwork.model.job import LOCAL
from afterwork.model.results import ReconcileResult
from afterwork.store import catalog, garbage, journal, ledger, meta
from afterwork.store.ledger_opening import begin_again
from afterwork.store.transaction import Tx


def choose_source(context: ArchiveContext, source: str | None, forget_missing: bool) -> list[LedgerCopy]:
    """A database takes over another's objects only when told whose, as tiers may be shared."""
    database, tiers = context.db, list(context.tiers.remote())
    own, known = database.identity.name, database.read(custody.known_tiers)
    for tier in tiers:
        other = tier.name in known and known[tier.name].identity != tier.identify()
        if other and not forget_missing and custody.lacks_objects(database, tier):
            raise OutOfStep(
                f"Tier {tier.name} ({tier.label}) is not the one that this database knows, and has none of its "
                "jobs; mend its URL, or if that one is lost for good, reconcile with --forget-missing, "
                "and if this database is a copy, with --as-copy."
            )
    with_objects = {name for tier in tiers for name in tier.sources()}
    others = with_objects.union(*map(ledger_sources, tiers)) - {own}
    if source not in (None, own, *others) or (
        source is None and others and own not in with_objects and _in_step(context)
    ):
        raise Conflict(
            f"The tiers hold nothing of {source or 'this database'}; to take over the history of a lost one, "
            f"name it with --source: {', '.join(sorted(others)) or '(none found)'}."
        )
    if source and source != own:
        if own in with_objects:
            raise Conflict(f"This database already has objects in the tiers, as {own}, so it cannot become {source}.")

        def rename(tx: Tx) -> None:
            meta.put(tx, "name", source)
            meta.put(tx, "reconciling", "yes")

        database.write(rename)
        database.check_version()
    copies = [LedgerCopy(tier, database.identity.name) for tier in tiers]
    for copy in () if source else copies:
        custody.require_same_database(database, copy)
    return copies


def become_copy(context: ArchiveContext, by: str) -> ReconcileResult:
    """Gives the database a name and a ledger of its own. The jobs in the tiers stay the original's. No tier is used."""
    database, original = context.db, context.db.identity.name
    operation = context.operation("reconcile", by, copy_of=original)

    def work(tx: Tx) -> int:
        elsewhere = [one for headers in catalog.pages_in(tx) for one in headers if one.tier != LOCAL]
        catalog.discard(tx, elsewhere)
        garbage.forget(tx, [entry.id for entry in garbage.entries(tx) if entry.tier != LOCAL])
        meta.put(tx, "name", f"{original.rpartition('-')[0]}-{secrets.token_hex(4)}")
        meta.put(tx, "reconciling", "")
        custody.set_behind(tx, "")
        custody.set_known_tiers(tx, {})
        forget_errors(tx, custody.RECONCILE)
        journal.record(tx, operation)
        ledger.extend(tx, [], ledger.head(tx, lock=True)._replace(signer=""))  # it need not have the original's key
        begin_again(tx)
        return len(elsewhere)

    result = ReconcileResult(headers_dropped=database.write(work))
    database.check_version()
    return result


def _in_step(context: ArchiveContext) -> bool:
    """Whether there is nothing of its own to reconcile, so that the database is likely a new one."""
    database = context.db
    try:
        custody.require_not_reconciling(database)
        for tier in context.tiers.remote():
            custody.require_own(database, tier)
    except OutOfStep:
        return False
    return not database.read(lambda tx: catalog.totals(tx, with_schedules=True))
