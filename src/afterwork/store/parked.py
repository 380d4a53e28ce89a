"""Jobs that may not start yet. They lie outside the part of the index that claims read."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import BigInteger, Integer, and_, bindparam, case, select, update

from afterwork.model.record import Record, decode_record
from afterwork.store import limit_keys
from afterwork.store.dialects.base import Dialect
from afterwork.store.heads import Head
from afterwork.store.jobs import COLUMNS, TIME_BITS, Row, to_row
from afterwork.store.session import Plan
from afterwork.store.statements import Statement
from afterwork.store.tables import State, jobs
from afterwork.store.transaction import Tx

Places = Mapping[str, tuple[int, str]]  # each job's turn and queue

_STATE, _DUE_AT = COLUMNS.index("state"), COLUMNS.index("due_at")
_NOW = bindparam("now", type_=BigInteger)
# The sum keeps the planner from reading every parked job through the index of states.
_IN_STATE = jobs.c.state + 0 == bindparam("in_state", type_=Integer)


def park(row: Row, state: State, arrives_at: int | None) -> Row:
    parked = list(row)
    parked[_STATE], parked[_DUE_AT] = int(state), arrives_at
    return tuple(parked)


def lock(tx: Tx, ids: Iterable[str], state: State) -> list[Record]:
    return [decode_record(line) for (line,) in _lock(tx, ids, in_state=int(state))]


def seen(tx: Tx, ids: Iterable[str]) -> list[str]:
    """Those that no worker is still to look at."""
    return [job_id for job_id, due_at in _due(tx, ids) if due_at is None]


def mark_awaited(tx: Tx, ids: Iterable[str]) -> set[str]:
    """Makes the ends of these jobs look for dependents. Returns those that were there and not locked."""
    found = dict(_lock_targets(tx, ids))
    _set_awaited(tx, [job_id for job_id, awaited in found.items() if not awaited])
    return set(found)


def look_again_at(tx: Tx, ids: Iterable[str], at: int | None) -> None:
    _set_due(tx, ids, at=at)


def block(tx: Tx, ids: Iterable[str]) -> None:
    _block(tx, ids)


def lock_blocked(tx: Tx, ids: Sequence[str]) -> tuple[Places, list[str]]:
    """Of those jobs that are blocked: the ones that it has locked, and the ones that somebody else has."""
    blocked = int(State.BLOCKED)
    locked = {job_id: (turn, queue) for job_id, turn, queue in _lock_free(tx, ids, in_state=blocked)}
    others = _in_state(tx, [job_id for job_id in ids if job_id not in locked], in_state=blocked)
    return locked, [job_id for (job_id,) in others]


def release(tx: Tx, places: Places, now: int) -> set[Head]:
    """Sends locked jobs to the back of their queues, so that keys take turns. Returns where to look for them."""
    if places:
        _release(tx, places, now=now)
        tx.dialect.notify(tx)
    levels = {(turn >> TIME_BITS, queue) for turn, queue in places.values()}
    return {Head(level << TIME_BITS, queue) for level, queue in levels}


def reschedule_plan(record: Record, now: int) -> Plan[None]:
    """Stores an unclaimed job's changed record and time. One that waits for others goes on waiting."""
    row = to_row(record, now)
    new = dict(zip(COLUMNS, park(row, State.BLOCKED, now) if record.limit_key else row, strict=True))
    yield _RESCHEDULE, {f"new_{name}": new[name] for name in ("id", "state", "due_at", "turn", "key_id", "record")}
    yield from limit_keys.move_plan([(record, record.run_at or record.created_at)])


def _rescheduling() -> Any:
    def new(name: str) -> Any:
        return bindparam(f"new_{name}", type_=jobs.c[name].type)

    waits = jobs.c.state == int(State.WAITING)
    kept = {name: case((waits, jobs.c[name]), else_=new(name)) for name in ("state", "due_at")}
    changed = {name: new(name) for name in ("turn", "key_id", "record")}
    return update(jobs).where(jobs.c.id == new("id")).values(**changed, **kept, waits_for=None)


# Built once, since a debounced enqueue would spend longer on that than on running it.
_RESCHEDULE = _rescheduling()


def _listed(dialect: Dialect, statement: Any) -> Any:
    return dialect.by_id(statement).where(dialect.among_listed(jobs.c.id, "ids"))


@Statement
def _lock(dialect: Dialect) -> Any:
    return _listed(dialect, select(jobs.c.record)).where(_IN_STATE).order_by(jobs.c.id).with_for_update()


@Statement
def _lock_free(dialect: Dialect) -> Any:
    query = _listed(dialect, select(jobs.c.id, jobs.c.turn, jobs.c.queue))
    return query.where(_IN_STATE).with_for_update(skip_locked=True)


@Statement
def _in_state(dialect: Dialect) -> Any:
    return _listed(dialect, select(jobs.c.id)).where(_IN_STATE)


@Statement
def _due(dialect: Dialect) -> Any:
    return _listed(dialect, select(jobs.c.id, jobs.c.due_at))


@Statement
def _lock_targets(dialect: Dialect) -> Any:
    return _listed(dialect, select(jobs.c.id, jobs.c.awaited)).with_for_update(skip_locked=True)


@Statement
def _set_awaited(dialect: Dialect) -> Any:
    return _listed(dialect, update(jobs)).values(awaited=1)


@Statement
def _set_due(dialect: Dialect) -> Any:
    return _listed(dialect, update(jobs)).values(due_at=bindparam("at", type_=BigInteger))


@Statement
def _block(dialect: Dialect) -> Any:
    return _listed(dialect, update(jobs)).values(state=int(State.BLOCKED), due_at=None, claim_token=None)


@Statement
def _release(dialect: Dialect) -> Any:
    turn = jobs.c.turn
    due = turn.op("&")((1 << TIME_BITS) - 1)
    later = and_(turn >= 0, due > _NOW)
    return _listed(dialect, update(jobs)).values(
        state=case((later, int(State.SCHEDULED)), else_=int(State.READY)),
        due_at=case((later, due)),
        turn=case((and_(turn >= 0, due < _NOW), turn - due + _NOW), else_=turn),
    )
