"""Encrypts stored jobs again with the current key, so that older keys can be retired."""

from collections.abc import Sequence

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.query.get import Hit
from afterwork.archive.query.search import Search, in_batches
from afterwork.archive.retention.garbage import collect_garbage
from afterwork.model.errors import Conflict
from afterwork.model.filter import Filter
from afterwork.model.record import Record
from afterwork.store import jobs, journal, schedules
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


def rekey(context: ArchiveContext, by: str) -> int:
    """Returns how many jobs it changed. Raises if any is left on an older key."""
    context.db.require_queue("encrypt jobs again")
    keyring, current = context.keyring, context.keyring.current
    operation = Operation("rekey", by, context.db.now(), details={"key_id": current})
    changed = running = 0

    def stale(record: Record) -> bool:
        return record.key_id not in (None, current)

    def renewed(record: Record) -> Record:
        return keyring.encrypt(keyring.decrypt(record))

    def renew_batch(hits: Sequence[Hit]) -> list[Hit]:
        nonlocal changed, running

        def work(tx: Tx) -> tuple[set[str], int]:
            unfinished = jobs.lock(tx, [hit.record.id for hit in hits if hit.record.finished_at is None])
            waiting = [renewed(record) for record, claimed in unfinished if not claimed]
            jobs.replace_records(tx, waiting)
            taken = removal.take(tx, [hit for hit in hits if hit.record.finished_at is not None])
            removal.put_back(tx, [(hit, renewed(hit.record)) for hit in taken], context.archival)
            journal.record(tx, operation, len(waiting) + len(taken))
            seen = {record.id for record, _ in unfinished} | {hit.record.id for hit in taken}
            return seen, len(unfinished) - len(waiting)

        seen, claimed = context.db.write(work)
        changed, running = changed + len(seen) - claimed, running + claimed
        return [hit for hit in hits if hit.record.id not in seen]

    def renew_schedules(tx: Tx) -> None:
        for listed in schedules.active(tx):
            row = schedules.lock(tx, listed.definition.name)
            if row and stale(row.definition.template):
                row.definition.template = renewed(row.definition.template)
                schedules.put(tx, row)

    context.db.write(renew_schedules)
    everything = Search(context, Filter(), with_schedules=True)
    for batch in in_batches(hit for hit in everything if stale(hit.record)):
        removal.until_taken(context, batch, renew_batch, lambda hit: stale(hit.record))
    problems = collect_garbage(context).errors + ([f"{running} job(s) were running."] if running else [])
    if problems:
        raise Conflict(f"{changed:,} job(s) have the new key, but the old one is still needed: {problems[0]}")
    return changed
