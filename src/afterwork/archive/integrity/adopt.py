"""Takes a segment that lies in a tier into the catalog. Of two copies of a job, the one that got further is kept."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.format.segment import index_for
from afterwork.archive.integrity.catch_up import CaughtUp
from afterwork.archive.query.get import Hit, get_jobs
from afterwork.model.errors import Conflict, SegmentMissing
from afterwork.model.job import LOCAL
from afterwork.model.ledger import listed, new_salt
from afterwork.model.record import Record, decode_record, lines_of
from afterwork.model.results import ReconcileResult
from afterwork.model.segment import Segment
from afterwork.store import attempted, batches, catalog, jobs, journal, ledger, meta, presence
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx

_T = TypeVar("_T")
_RETRIES = 10

# Tells the batches, dependents and keys of some jobs how these really ended.
Correct = Callable[[Tx, Sequence[tuple[Record, str]], int], None]


class _JobsChanged(Conflict):
    pass


def adopt(
    context: ArchiveContext,
    header: Segment,
    state: CaughtUp,
    operation: Operation,
    result: ReconcileResult,
    correct: Correct,
) -> bool:
    """Returns whether every job of the segment was taken."""
    digest = state.replay.digests.get(header.id)
    # The tiers' copies of version 1 headers have no salt, so nothing can be held against them.
    if digest and header.salt and listed(header).digest != digest:
        raise removal.unlisted(header)
    plain = context.tiers.plain(header)
    found = [Hit(decode_record(line), line, header) for line in lines_of(plain)]
    ids = [hit.record.id for hit in found]

    def work(tx: Tx) -> tuple[int, int]:
        meta.lock_for_adding_history(tx)
        if catalog.versions(tx, [header.id]):  # a move that was under way has just listed it
            return len(found), 0
        missing: list[Segment] = []

        def note_missing(segment: Segment, error: Exception) -> None:
            pass_over_missing(segment, error)
            missing.append(segment)

        existing = get_jobs(context, ids, note_missing)
        kept = [
            hit.record.id
            for hit in found
            if not was_erased(hit, state) and _supersedes(hit, existing.get(hit.record.id), state)
        ]
        older = [existing[job_id] for job_id in kept if job_id in existing]
        take_out(tx, older)
        was = {hit.record.id: hit.record for hit in older}
        ended = [(was[hit.record.id], hit.record.status) for hit in found if hit.record.id in was]
        unknown = set(kept) - existing.keys()
        added = _added_members([hit.record for hit in found if hit.record.id in unknown], missing)
        batches.add_members(tx, [str(record.batch_id) for record in added])
        ended += [(replace(record, status="pending", finished_at=None), record.status) for record in added]
        correct(tx, [(record, status) for record, status in ended if record.status != status], operation.at)
        if kept:
            removed = tuple(sorted(set(ids).difference(kept)))
            entered = replace(header, jobs=len(kept), removed=removed, salt=header.salt or new_salt())
            catalog.discard_remains(tx, header.id)
            catalog.add(tx, [(entered, index_for(header, plain))])
            presence.note_set_apart(tx, (hit.record for hit in found))
            journal.record(tx, operation, len(kept), header.stored_bytes)
            ledger.pending(tx).entry.unproved = listed(header).digest != digest
        return len(kept), len(older)

    added, superseded = write_steadily(context, work)
    state.entered.update([header.id] if added else [])
    result.segments_added += bool(added)
    result.jobs_added += added - superseded
    result.duplicates_removed += superseded + len(found) - added
    return added == len(found)


def _added_members(unknown: Sequence[Record], missing: Sequence[Segment]) -> list[Record]:
    """Those that joined a batch after the backup. One that the backup had in a segment now gone was counted then."""
    return [
        record
        for record in unknown
        if record.batch_id
        and record.parent_id
        and not any(one.created_min <= record.created_at <= one.created_max for one in missing)
    ]


def was_erased(hit: Hit, state: CaughtUp) -> bool:
    wholly = state.replay.erased.get(hit.record.id)
    return wholly is not None and (wholly or not hit.record.redacted)


def take_out(tx: Tx, hits: list[Hit]) -> None:
    ended = [hit for hit in hits if hit.record.finished_at is not None]
    unfinished = [hit.record.id for hit in hits if hit.record.finished_at is None]
    attempted.remove(tx, unfinished)
    if len(removal.take(tx, ended)) + jobs.remove(tx, unfinished) != len(hits):
        raise _JobsChanged("Jobs keep changing during the reconciliation; stop the workers and run it again.")


def write_steadily(context: ArchiveContext, work: Callable[[Tx], _T]) -> _T:
    """For work that reads jobs and then calls `take_out`, while workers may be ending them."""
    for _ in range(_RETRIES):
        with suppress(_JobsChanged):
            return context.db.write(work)
    return context.db.write(work)


def pass_over_missing(_: Segment, error: Exception) -> None:
    if not isinstance(error, SegmentMissing):
        raise error


def _supersedes(found: Hit, existing: Hit | None, state: CaughtUp) -> bool:
    if existing is None or found.recency > existing.recency:
        return True
    # Between equals, the tier's copy has the true archived_at; one in the database came back with a backup.
    segment = existing.segment
    return found.recency == existing.recency and (
        not segment or segment.tier == LOCAL or segment.id in state.replay.returned
    )
