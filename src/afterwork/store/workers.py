"""Which workers are alive, and which went away without checking out."""

from collections.abc import Iterable, Sequence
from uuid import UUID

import msgspec
from sqlalchemy import delete, select, update

from afterwork.model.instants import DAY
from afterwork.model.record import Record
from afterwork.model.status import WorkerInfo
from afterwork.store.tables import State, jobs, jobs_by_turn, workers
from afterwork.store.transaction import Tx

_LOST_KEPT = DAY
# A crash loop leaves a row for each start.
_MOST_LOST = 100
_MOST_JOB_IDS = 50


def check_in(tx: Tx, worker: WorkerInfo, valid_for: int) -> None:
    row = {"name": worker.name, "details": _encode(worker)}
    statement = tx.dialect.upsert(workers, replace=("expires_at", "details"))
    tx.execute(statement.values(expires_at=tx.dialect.now + valid_for), row)  # type: ignore[attr-defined]


def check_out(tx: Tx, name: str) -> None:
    tx.execute(delete(workers).where(workers.c.name == name))
    prune(tx)


def prune(tx: Tx) -> None:
    tx.execute(delete(workers).where(workers.c.expires_at < tx.dialect.now - _LOST_KEPT))


def alive(tx: Tx) -> list[WorkerInfo]:
    query = select(workers.c.details).where(workers.c.expires_at >= tx.dialect.now).order_by(workers.c.name)
    return [*map(_decode, tx.column(query))]


def lost(tx: Tx) -> list[WorkerInfo]:
    """The latest first."""
    recent = workers.c.expires_at < tx.dialect.now, workers.c.expires_at >= tx.dialect.now - _LOST_KEPT
    query = select(workers.c.details).where(*recent).order_by(workers.c.expires_at.desc()).limit(_MOST_LOST)
    return [*map(_decode, tx.column(query))]


def note_rescued(tx: Tx, records: Iterable[Record]) -> None:
    """Keeps each job with the worker that lost it, until that worker checks in again."""
    by_worker: dict[str, list[str]] = {}
    for record in records:
        by_worker.setdefault(record.attempts[-1].worker, []).append(record.id)
    query = select(workers.c.details).where(workers.c.name.in_(by_worker)).order_by(workers.c.name)
    for worker in map(_decode, tx.column(query.with_for_update())):
        _add_jobs(worker, by_worker[worker.name])
        tx.execute(update(workers).where(workers.c.name == worker.name).values(details=_encode(worker)))


def add_claimed(tx: Tx, absent: Sequence[WorkerInfo]) -> None:
    """Adds to each of these workers the jobs that are still claimed in its name."""
    claimed: dict[str, list[str]] = {worker.name: [] for worker in absent}
    query = select(jobs.c.worker, jobs.c.id).where(jobs.c.state == int(State.CLAIMED), jobs.c.worker.in_(claimed))
    for name, job_id in tx.rows(tx.dialect.using(query, jobs_by_turn)) if absent else ():
        claimed[name].append(job_id)
    for worker in absent:
        _add_jobs(worker, claimed[worker.name])


def _add_jobs(worker: WorkerInfo, ids: list[str]) -> None:
    worker.jobs_left += len(ids)
    worker.job_ids = sorted({*worker.job_ids, *map(UUID, ids)})[:_MOST_JOB_IDS]


def _encode(worker: WorkerInfo) -> str:
    return msgspec.json.encode(worker).decode()


def _decode(details: str) -> WorkerInfo:
    return msgspec.json.decode(details, type=WorkerInfo)
