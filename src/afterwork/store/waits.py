"""Adds to an unfinished job's record what only its row and other tables know: who runs it, or what it waits for."""

from collections.abc import Iterable, Mapping

from sqlalchemy import select

from afterwork.model.ids import as_uuid
from afterwork.model.job import Outcome, Status, Wait
from afterwork.model.record import AttemptRecord, Record
from afterwork.store import batches, dependencies, limit_keys
from afterwork.store.dependencies import Target
from afterwork.store.tables import State, jobs
from afterwork.store.transaction import Tx


def waits_of(record: Record, targets: Mapping[str, Target]) -> tuple[Wait, ...]:
    """`targets` are those of its dependencies that have not completed."""
    waits = [
        Wait("batch" if target.is_batch else "job", as_uuid(target_id), target.outcome)
        for target_id, target in targets.items()
        if record.is_held_by(target.outcome)
    ]
    return (*waits, Wait("approval")) if record.lacks_approval else tuple(waits)


def describe_unfinished(tx: Tx, records: Iterable[Record]) -> None:
    by_id = {record.id: record for record in records}
    query = select(jobs.c.id, jobs.c.state, jobs.c.worker, jobs.c.claimed_at, jobs.c.due_at)
    rows = tx.rows(query.where(tx.among(jobs.c.id, by_id), jobs.c.state + 0 >= int(State.CLAIMED)))
    # A claim leaves the record as it is, so the attempt under way is made up from the row.
    for row in [row for row in rows if row.state == State.CLAIMED]:
        record = by_id[row.id]
        record.status = Status.RUNNING.value
        number = len(record.attempts) + 1
        record.attempts += (AttemptRecord(number, row.worker, row.claimed_at, None, Outcome.RUNNING.value),)
    _describe_waiting(tx, [by_id[row.id] for row in rows if row.state == State.WAITING])
    _describe_blocked(tx, [(by_id[row.id], row.due_at is not None) for row in rows if row.state == State.BLOCKED])


def _describe_waiting(tx: Tx, records: Iterable[Record]) -> None:
    by_id = {record.id: record for record in records}
    edges = dependencies.of_jobs(tx, by_id)
    batch_ids = batches.existing(tx, {edge.target_id for edge in edges}) if edges else set()
    targets: dict[str, dict[str, Target]] = {}
    for edge in sorted(edges, key=lambda edge: edge.target_id):
        targets.setdefault(edge.job_id, {})[edge.target_id] = Target(edge.outcome, edge.target_id in batch_ids)
    for record in by_id.values():
        record.waiting_for = waits_of(record, targets.get(record.id, {}))


def _describe_blocked(tx: Tx, records: list[tuple[Record, bool]]) -> None:
    """Each comes with whether it has just arrived. If it is then the first in its lane, it waits only for a worker."""
    fronts = limit_keys.fronts(tx, {limit_keys.lane_of(record) for record, arrived in records if arrived}, 1)
    for record, arrived in records:
        if not (arrived and fronts.get(limit_keys.lane_of(record)) == [record.id]):
            record.waiting_for = (Wait("key", key=record.limit_key),)
