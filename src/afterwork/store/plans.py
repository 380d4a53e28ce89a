"""Plans, and the jobs that each has fixed."""

from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import delete, insert, select, update

from afterwork.store.tables import plan_jobs, plans
from afterwork.store.transaction import Tx


class Phase(StrEnum):
    PREVIEWING = "previewing"
    PREVIEWED = "previewed"
    RUNNING = "running"
    ENDED = "ended"


class PlanRow(NamedTuple):
    id: str
    phase: str
    done: int
    total: int
    alive_until: int  # renewed by the process that is at work on it
    usable_until: int  # until when it keeps its filter and its jobs; 0 once they are gone
    expires_at: int
    details: str
    filter: bytes | None


def add(tx: Tx, row: PlanRow) -> None:
    tx.execute(insert(plans), row._asdict())


def get(tx: Tx, plan_id: str, *, lock: bool = False) -> PlanRow | None:
    query = select(plans).where(plans.c.id == plan_id)
    return next((PlanRow(*row) for row in tx.rows(query.with_for_update() if lock else query)), None)


def latest(tx: Tx, now: int, limit: int, *, at_work: bool) -> list[PlanRow]:
    query = select(plans).where((plans.c.alive_until if at_work else plans.c.expires_at) > now)
    return [PlanRow(*row) for row in tx.rows(query.order_by(plans.c.id.desc()).limit(limit))]


def usable(tx: Tx) -> list[PlanRow]:
    return [PlanRow(*row) for row in tx.rows(select(plans).where(plans.c.usable_until > 0))]


def change(tx: Tx, plan_id: str, **values: Any) -> None:
    tx.execute(update(plans).where(plans.c.id == plan_id).values(values))


def forget(tx: Tx, plan_id: str) -> None:
    """Leaves only the counts."""
    change(tx, plan_id, filter=None, usable_until=0)
    drop_members(tx, plan_id)


def prune(tx: Tx, now: int) -> None:
    for plan_id in tx.column(select(plans.c.id).where(plans.c.usable_until.between(1, now)).order_by(plans.c.id)):
        # Looked at again, because a confirmation may just have taken it. Running work still reads its jobs.
        if (row := get(tx, plan_id, lock=True)) and max(row.usable_until, row.alive_until) <= now:
            forget(tx, plan_id)
    for plan_id in tx.column(select(plans.c.id).where(plans.c.expires_at <= now).order_by(plans.c.id)):
        tx.delete(plans, [plan_id])
        drop_members(tx, plan_id)


def add_members(tx: Tx, plan_id: str, high_id: str, members: bytes) -> None:
    tx.execute(insert(plan_jobs), {"plan_id": plan_id, "high_id": high_id, "members": members})


def members_after(tx: Tx, plan_id: str, job_id: str) -> tuple[str, bytes] | None:
    """The next batch of members, and its highest id."""
    query = select(plan_jobs.c.high_id, plan_jobs.c.members).where(plan_jobs.c.plan_id == plan_id)
    found = tx.rows(query.where(plan_jobs.c.high_id > job_id).order_by(plan_jobs.c.high_id).limit(1))
    return next(((high_id, bytes(members)) for high_id, members in found), None)


def drop_members(tx: Tx, plan_id: str) -> None:
    tx.execute(delete(plan_jobs).where(plan_jobs.c.plan_id == plan_id))
