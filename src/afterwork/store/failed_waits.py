"""The jobs and batches that ended without completing, and that other jobs still wait for."""

from sqlalchemy import select

from afterwork.model.ids import LOWEST_ID, as_uuid
from afterwork.model.job import FAILED_STATUSES, Status, Wait
from afterwork.model.record import DELETED, Record, decode_record
from afterwork.model.status import AwaitedFailure
from afterwork.store import batches
from afterwork.store.tables import dependencies, dependencies_by_outcome, jobs
from afterwork.store.transaction import Tx

_OUTCOMES = (*(status.value for status in (*FAILED_STATUSES, Status.CANCELLED)), DELETED)
# For each outcome. However many jobs wait for one target, they take up one page.
_PAGE, _PAGES = 100, 3


def awaited_failures(tx: Tx) -> list[AwaitedFailure]:
    """The one that holds up most jobs comes first."""
    found = [failure for outcome in _OUTCOMES for failure in _with_outcome(tx, outcome)]
    return sorted(found, key=lambda failure: -failure.jobs)


def _with_outcome(tx: Tx, outcome: str) -> list[AwaitedFailure]:
    edge, after = dependencies.c, LOWEST_ID
    query = tx.dialect.using(select(edge.target_id, edge.job_id), dependencies_by_outcome)
    query = query.where(edge.outcome == outcome).order_by(edge.target_id).limit(_PAGE)
    found: list[AwaitedFailure] = []
    content: set[str] = set()  # jobs that this outcome does not hold
    for _ in range(_PAGES):
        rest = query.where(edge.target_id > after, *[~tx.among(edge.job_id, content)] if content else [])
        if not (edges := tx.rows(rest)):
            break
        tasks = _tasks_of_held(tx, {job_id for _, job_id in edges}, outcome)
        content.update(job_id for _, job_id in edges if job_id not in tasks)
        held: dict[str, list[str]] = {}
        for target_id, job_id in edges:
            if job_id in tasks:
                held.setdefault(target_id, []).append(job_id)
        after, batch_ids = edges[-1].target_id, batches.existing(tx, held)
        for target_id, ids in held.items():
            wait = Wait("batch" if target_id in batch_ids else "job", as_uuid(target_id), outcome)
            counted_all = len(edges) < _PAGE or target_id != after
            found.append(AwaitedFailure(wait, len(ids), counted_all, as_uuid(min(ids)), tasks[min(ids)]))
        if len(edges) < _PAGE:
            break
    return found


def _tasks_of_held(tx: Tx, job_ids: set[str], outcome: str) -> dict[str, str]:
    records: map[Record] = map(decode_record, tx.column(select(jobs.c.record).where(tx.among(jobs.c.id, job_ids))))
    return {record.id: record.task for record in records if record.is_held_by(outcome)}
