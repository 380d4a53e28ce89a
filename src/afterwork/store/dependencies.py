"""What jobs wait for: one row for each job or batch, until that has completed or the job is released.

A job's rows are changed under that job's lock, so two of its targets that end at once cannot miss each other.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Index, bindparam, func, literal, null, select, union_all, update

from afterwork.model.record import Record, decode_record
from afterwork.store.dialects.base import Dialect
from afterwork.store.session import Plan
from afterwork.store.statements import Statement
from afterwork.store.tables import (
    WORD,
    batches,
    dependencies,
    dependencies_by_job,
    dependencies_by_target,
    finished,
    jobs,
)
from afterwork.store.transaction import Tx


class Edge(NamedTuple):
    id: str
    job_id: str
    target_id: str
    outcome: str | None  # None while the target is unfinished


class Target(NamedTuple):
    outcome: str | None
    is_batch: bool = False


def find_plan(dialect: Dialect, ids: Collection[str]) -> Plan[dict[str, Target]]:
    """The batches and live jobs among these. One statement, so that a job that ends meanwhile is still seen."""
    places = (finished, finished.c.status), (batches, batches.c.outcome), (jobs, null())
    queries = [
        select(table.c.id, outcome, literal(int(table is batches))).where(dialect.among(table.c.id, list(ids)))
        for table, outcome in places
    ]
    rows = (yield union_all(*queries), None) if ids else ()
    return {str(found): Target(outcome, bool(is_batch)) for found, outcome, is_batch in rows}


def find_uncommitted(tx: Tx, ids: Collection[str]) -> dict[str, Target]:
    """For MySQL: the jobs and batches that a caller has just added."""
    tx.dialect.run(tx, "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")  # for one statement
    return {one: target._replace(outcome=None) for one, target in tx.run(find_plan(tx.dialect, ids)).items()}


def lock_ended(tx: Tx, ids: Collection[str]) -> dict[str, str | None]:
    """The outcomes of finished jobs and of batches, which then cannot change. It passes over locked ones."""
    return dict([*_lock_finished(tx, ids), *_lock_batches(tx, ids)])


def of_jobs(tx: Tx, job_ids: Iterable[str]) -> list[Edge]:
    return [Edge(*row) for row in _of_jobs(tx, job_ids)]


def on_targets(tx: Tx, target_ids: Iterable[str]) -> list[Edge]:
    return [Edge(*row) for row in _on_targets(tx, target_ids)]


def has_more_unfinished(tx: Tx, job_id: str, than: int) -> bool:
    return len(_unfinished.run(tx, job_id=job_id, limit=than + 1)) > than


def some_on_target(tx: Tx, target_id: str, limit: int) -> list[str]:
    """The ids of some jobs that come after it, and are not released yet."""
    query = select(dependencies.c.job_id).where(dependencies.c.target_id == target_id).limit(limit)
    return tx.column(tx.dialect.using(query, dependencies_by_target))


def some_dependents(tx: Tx, target_ids: Collection[str], limit: int) -> list[Record]:
    query = select(dependencies.c.job_id).where(tx.among(dependencies.c.target_id, target_ids)).limit(limit)
    ids = set(tx.column(tx.dialect.using(query, dependencies_by_target)))
    return [*map(decode_record, tx.column(select(jobs.c.record).where(tx.among(jobs.c.id, ids))))] if ids else []


def set_outcomes(tx: Tx, edges: Sequence[Edge]) -> None:
    """Stores each edge's outcome. A target that has completed needs no row."""
    for outcome in {edge.outcome for edge in edges}:
        ids = [edge.id for edge in edges if edge.outcome == outcome]
        tx.delete(dependencies, ids) if outcome == "completed" else _set_outcome(tx, ids, ended_as=outcome)


def remove(tx: Tx, edges: Iterable[Edge]) -> None:
    tx.delete(dependencies, [edge.id for edge in edges])


@Statement
def _unfinished(dialect: Dialect) -> Any:
    # Not `IS NULL`, for which the planner might read the index of outcomes.
    query = select(dependencies.c.id).where(func.coalesce(dependencies.c.outcome, "") == "")
    query = query.where(dependencies.c.job_id == bindparam("job_id")).limit(bindparam("limit"))
    return dialect.using(query, dependencies_by_job)


@Statement
def _set_outcome(dialect: Dialect) -> Any:
    statement = dialect.by_id(update(dependencies)).where(dialect.among_listed(dependencies.c.id, "ids"))
    return statement.values(outcome=bindparam("ended_as", type_=WORD))


def _edges_in(index: Index) -> Statement:
    def build(dialect: Dialect) -> Any:
        return dialect.using(select(dependencies).where(dialect.among_listed(index.columns[0], "ids")), index)

    return Statement(build)


def _locking(outcome: Any) -> Statement:
    def build(dialect: Dialect) -> Any:
        query = select(outcome.table.c.id, outcome).where(dialect.among_listed(outcome.table.c.id, "ids"))
        return dialect.by_id(query).with_for_update(skip_locked=True)

    return Statement(build)


_of_jobs, _on_targets = _edges_in(dependencies_by_job), _edges_in(dependencies_by_target)
_lock_finished, _lock_batches = _locking(finished.c.status), _locking(batches.c.outcome)
