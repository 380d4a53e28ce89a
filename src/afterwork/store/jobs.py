"""Adds unfinished jobs, and cancels them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sqlalchemy import and_, bindparam, case, delete, func, select, update

from afterwork.model.job import MAX_PRIORITY
from afterwork.model.record import Record, decode_record, encode_record
from afterwork.store import finished, tables, unique_keys
from afterwork.store.session import Plan
from afterwork.store.tables import State, jobs, jobs_by_due, jobs_by_turn
from afterwork.store.transaction import Tx

# A job's turn orders its queue: priority in the high bits, and the time it became due in the rest.
TIME_BITS = 52
LAST_TURN = (1 << 63) - 1
SUSPECT_TURN = -1
FOR_RATE = "rate"  # as `waits_for`, where the job was put aside by its key's rate

COLUMNS = ("id", "turn", "created_at", "state", "queue", "task", "due_at", "key_id", "unique_key", "record")
Row = tuple[Any, ...]

_READY, _SCHEDULED = int(State.READY), int(State.SCHEDULED)
_LATEST = (1 << TIME_BITS) - 1
_FRONT = 10_000


def to_row(record: Record, now: int, place: int = 0) -> Row:
    """`place` keeps the jobs of one batch in their order."""
    due_at = record.run_at or record.created_at
    later, since = due_at > now, due_at + place
    return (
        record.id,
        (MAX_PRIORITY - record.priority) << TIME_BITS | (since if 0 <= since <= _LATEST else _LATEST * later),
        record.created_at,
        _SCHEDULED if later else _READY,
        record.queue,
        record.task,
        due_at if later else None,
        record.key_id,
        record.unique_key and unique_keys.digest(record.unique_key),
        encode_record(record),
    )


def first_turn(record: Record) -> int:
    """Of the job's priority."""
    return (MAX_PRIORITY - record.priority) << TIME_BITS


def lock(tx: Tx, ids: Iterable[str]) -> list[tuple[Record, bool]]:
    """Locks unfinished jobs, and says of each whether it is claimed."""
    query = select(jobs.c.record, jobs.c.state).where(tx.among(jobs.c.id, ids)).order_by(jobs.c.id)
    rows = tx.rows(tx.dialect.by_id(query).with_for_update())
    return [(decode_record(record), state == State.CLAIMED) for record, state in rows]


def request_cancel(tx: Tx, ids: Sequence[str]) -> None:
    if ids:
        tx.execute(tx.dialect.by_id(update(jobs)).where(tx.among(jobs.c.id, ids)).values(cancel_requested=1))


def cancel_requested(tx: Tx, job_id: str) -> bool:
    query = select(jobs.c.cancel_requested).where(jobs.c.id == job_id, jobs.c.state == int(State.CLAIMED))
    return bool(tx.scalar(query))


def remove(tx: Tx, ids: Iterable[str], token: int | None = None) -> int:
    return tx.delete(jobs, ids, **_under(token))


def finish(tx: Tx, ids: Mapping[int | None, list[str]], rows: Sequence[finished.Row]) -> int:
    """Removes and counts those that no job awaits, each under its token. Only if that is all does it add the rows."""
    picks = [(some, _under(token) | {"awaited": None}) for token, some in ids.items()]
    return tx.dialect.move(tx, jobs, picks, tables.finished, finished.COLUMNS, rows)


def _under(token: int | None) -> dict[str, int | None]:
    return {} if token is None else {"claim_token": token}


def get_plan(job_id: str) -> Plan[Record | None]:
    rows = yield select(jobs.c.record).where(jobs.c.id == job_id), None
    return decode_record(bytes(rows[0][0])) if rows else None


def remove_plan(ids: Sequence[str]) -> Plan[None]:
    if ids:
        yield delete(jobs).where(jobs.c.id == bindparam("job_id")), [{"job_id": one} for one in ids]


def replace_records(tx: Tx, records: Iterable[Record]) -> None:
    for record in records:
        values = {"record": encode_record(record), "key_id": record.key_id}
        tx.execute(update(jobs).where(jobs.c.id == record.id).values(values))


def depths(tx: Tx, queue: str | None = None) -> list[tuple[str, State, int, int]]:
    """For each queue and state: how many jobs, and when the longest-waiting one became due."""
    due = func.min(func.nullif(jobs.c.turn, SUSPECT_TURN).op("&")(_LATEST))
    query = select(jobs.c.queue, jobs.c.state, func.count(), due).group_by(jobs.c.state, jobs.c.queue)
    if queue:  # with every state named, the index leads to this queue's jobs alone
        query = query.where(jobs.c.state.in_([*map(int, State)]), jobs.c.queue == queue)
    rows = tx.rows(tx.dialect.using(query, jobs_by_turn))
    return [(name, State(state), count, since) for name, state, count, since in rows]


def waiting_since(tx: Tx, queue: str) -> Sequence[tuple[str, str | None, int]]:
    """The tasks and key ids at the front of a queue, each with when its longest-waiting job became due."""
    front = select(jobs.c.task, jobs.c.key_id, jobs.c.turn)
    front = front.where(jobs.c.state == _READY, jobs.c.queue == queue, jobs.c.turn >= 0)
    rows = tx.dialect.using(front, jobs_by_turn).order_by(jobs.c.turn).limit(_FRONT).subquery()
    kind = rows.c.task, rows.c.key_id
    return tx.rows(select(*kind, func.min(rows.c.turn.op("&")(_LATEST))).group_by(*kind))


def unseen(tx: Tx, until: int) -> Sequence[tuple[str, int, str, str | None, int]]:
    """Jobs that any worker would have moved on by then: their queue, state, task and key id, and since when."""
    overdue = select(jobs.c.queue, jobs.c.state, jobs.c.task, jobs.c.key_id, jobs.c.due_at, jobs.c.turn)
    overdue = tx.dialect.using(overdue.where(jobs.c.due_at <= until), jobs_by_due).order_by(jobs.c.due_at)
    rows = overdue.limit(_FRONT).subquery()
    kind, due = (rows.c.queue, rows.c.state, rows.c.task, rows.c.key_id), rows.c.turn.op("&")(_LATEST)
    since = case((and_(rows.c.turn >= 0, due > rows.c.due_at), due), else_=rows.c.due_at)  # a parked job may be delayed
    return tx.rows(select(*kind, func.min(since)).group_by(*kind))


def postponed(tx: Tx, until: int) -> Sequence[tuple[str, str, int]]:
    """The task, the reason and the earliest due time of jobs that workers have put back."""
    query = select(jobs.c.task, jobs.c.waits_for, func.min(jobs.c.turn.op("&")(_LATEST)))
    query = query.where(jobs.c.due_at <= until, jobs.c.waits_for != FOR_RATE, jobs.c.turn >= 0)
    return tx.rows(tx.dialect.using(query, jobs_by_due).group_by(jobs.c.task, jobs.c.waits_for))
