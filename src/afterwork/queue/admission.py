"""A worker's first look at parked jobs.

An enqueue only adds rows, so a caller's open transaction holds up nothing, and sees whatever its snapshot shows. What a
job really waits for is settled here, once it has committed.
"""

from collections.abc import Collection, Sequence
from functools import partial

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.get import get_jobs
from afterwork.model.errors import DatabaseTimeout
from afterwork.model.instants import MINUTE, SECOND
from afterwork.model.record import DELETED, Record
from afterwork.model.segment import Segment
from afterwork.queue.lifecycle import SHORT_LOCK_WAIT, cancel_waiting
from afterwork.queue.unblocking import Unblocker, in_chunks
from afterwork.store import batches, claims, dependencies, parked
from afterwork.store.heads import Head
from afterwork.store.tables import State
from afterwork.store.transaction import Tx

# In microseconds: when to look again at a job whose dependency was locked.
_LOCKED_PAUSE = 20_000


def admit_due(context: ArchiveContext) -> tuple[bool, set[Head]]:
    """Deals with the jobs whose time has come. Returns whether there were any, and where the ready ones are."""
    try:
        return context.db.write(partial(_admit, context, with_arrivals=True), SHORT_LOCK_WAIT)
    except DatabaseTimeout:  # a locked key must not hold up delayed jobs
        return context.db.write(partial(_admit, context, with_arrivals=False))


def _admit(context: ArchiveContext, tx: Tx, with_arrivals: bool) -> tuple[bool, set[Head]]:
    now = context.clock.micros()
    promoted, arrived = claims.promote(tx, now)
    parked.look_again_at(tx, arrived, None if with_arrivals else now + SECOND)
    unblocker, needless = Unblocker(tx, now), []
    for ids in in_chunks(arrived if with_arrivals else []):
        unblocker.note_keys(parked.lock(tx, ids, State.BLOCKED))
        waiting = parked.lock(tx, ids, State.WAITING)
        cancelled = batches.cancelled(tx, {record.batch_id for record in waiting if record.batch_id})
        needless += [record for record in waiting if record.batch_id in cancelled]
        if waiting := [record for record in waiting if record.batch_id not in cancelled]:
            needless += _review(context, tx, unblocker, waiting)
    return bool(promoted or arrived), promoted | cancel_waiting(tx, needless, unblocker)


def _review(context: ArchiveContext, tx: Tx, unblocker: Unblocker, records: Sequence[Record]) -> list[Record]:
    edges = dependencies.of_jobs(tx, [record.id for record in records])
    targets = {edge.target_id for edge in edges}
    outcomes: dict[str, str | None] = dict.fromkeys(parked.mark_awaited(tx, targets))
    outcomes |= dependencies.lock_ended(tx, targets - outcomes.keys())
    locked = tx.run(dependencies.find_plan(tx.dialect, targets - outcomes.keys()))
    # An edge that has an outcome knew of its target's end when it was made.
    elsewhere = {edge.target_id for edge in edges if edge.outcome is None} - outcomes.keys() - locked.keys()
    archived = _archived_outcomes(context, elsewhere)
    unsure = dict.fromkeys(locked, _LOCKED_PAUSE) | dict.fromkeys(elsewhere - archived.keys(), MINUTE)
    for pause in sorted(set(unsure.values()), reverse=True):
        again = {edge.job_id for edge in edges if unsure.get(edge.target_id) == pause}
        parked.look_again_at(tx, again, unblocker.now + pause)
    return unblocker.review(records, outcomes | archived | dict.fromkeys(locked), edges)


def _archived_outcomes(context: ArchiveContext, ids: Collection[str]) -> dict[str, str]:
    """Leaves out a job that may lie in a tier which is down, or that has just been made pending again."""
    unread: list[Segment] = []
    hits = get_jobs(context, sorted(ids), lambda segment, _: unread.append(segment)) if ids else {}
    ended = {job_id: hit.record.status for job_id, hit in hits.items() if hit.record.finished_at is not None}
    return ended | dict.fromkeys([] if unread else set(ids) - hits.keys(), DELETED)
