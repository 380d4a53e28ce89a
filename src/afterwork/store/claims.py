"""Claims, leases and their release. Every write about a claimed job is fenced by the claim's token."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, and_, bindparam, func, or_, select, update

from afterwork.model.record import Record, decode_record
from afterwork.store import queues as controls
from afterwork.store.dialects.base import Dialect
from afterwork.store.heads import CLAIMED, READY, Head
from afterwork.store.jobs import COLUMNS, SUSPECT_TURN, to_row
from afterwork.store.tables import State, jobs, jobs_by_due, jobs_by_turn, queues
from afterwork.store.transaction import Tx

PROMOTION_BATCH = 5000

Held = tuple[str, int]  # a job's id and its claim's token

_UNCLAIMED: dict[str, Any] = dict.fromkeys(
    ("claim_token", "claimed_at", "lease_until", "worker", "interrupted_at", "waits_for")
)


class Terms(NamedTuple):
    token: int
    worker: str
    at: int
    lease: int


class Lapsed(NamedTuple):
    record: Record
    token: int
    worker: str
    claimed_at: int
    interrupted_at: int | None  # by its worker's shutdown
    suspect: bool


class ClaimQuery:
    """Compiled once for the jobs that a worker can run."""

    def __init__(self, dialect: Dialect, runnable: ColumnElement[bool]) -> None:
        name = bindparam("in_queue", type_=queues.c.name.type)
        turns = jobs.c.turn.between(bindparam("first", type_=BigInteger), bindparam("last", type_=BigInteger))
        # The worker's reading of the controls may be old.
        overlooked = and_(
            bindparam("limited", type_=BigInteger) == 0, or_(controls.concurrency > 0, controls.rate != "")
        )
        closed = select(queues.c.name).where(queues.c.name == name, or_(queues.c.paused == 1, overlooked)).exists()
        self._take = dialect.taker(
            jobs_by_turn,
            and_(READY, jobs.c.queue == name, turns, runnable, ~closed),
            {
                "state": int(State.CLAIMED),
                "claim_token": bindparam("new_token"),
                "worker": bindparam("by_worker"),
                "claimed_at": bindparam("at"),
                "lease_until": dialect.now + bindparam("lease", type_=BigInteger),
            },
        )

    def claim(self, tx: Tx, head: Head, last: int, limit: int, terms: Terms) -> list[tuple[int, bytes]]:
        place = {"in_queue": head.queue, "first": head.turn, "last": last, "limit": limit, "limited": int(head.limited)}
        return self._take(tx, place | dict(zip(("new_token", "by_worker", "at", "lease"), terms, strict=True)))


def promote(tx: Tx, now: int) -> tuple[set[Head], list[str]]:
    """Makes scheduled jobs ready once they are due; until then they cost claims nothing.

    Returns their places, and the parked jobs that have arrived, which it leaves locked.
    """
    due = select(jobs.c.id, jobs.c.turn, jobs.c.queue, jobs.c.state).where(jobs.c.due_at <= now).order_by(jobs.c.due_at)
    rows = tx.rows(tx.dialect.using(due, jobs_by_due).limit(PROMOTION_BATCH).with_for_update(skip_locked=True))
    if scheduled := [row for row in rows if row.state == State.SCHEDULED]:
        _update(tx, [row.id for row in scheduled], state=int(State.READY), due_at=None)
        tx.dialect.notify(tx)
    return {Head(row.turn, row.queue) for row in scheduled}, [row.id for row in rows if row.state != State.SCHEDULED]


def claimed_in(tx: Tx, queue: str) -> int:
    return int(tx.scalar(select(func.count()).where(CLAIMED, jobs.c.queue == queue)))


def owners(tx: Tx, ids: Iterable[str], *, lock: bool = False) -> dict[Held, bool]:
    """Whether each claimed job is to be cancelled. With `lock` it passes over rows that another has locked."""
    query = select(jobs.c.id, jobs.c.claim_token, jobs.c.cancel_requested).where(tx.among(jobs.c.id, ids))
    query = tx.dialect.by_id(query)
    rows = tx.rows(query.with_for_update(skip_locked=True) if lock else query)
    return {(job_id, token): bool(cancel) for job_id, token, cancel in rows}


def renew(tx: Tx, held: Collection[Held], lease: int) -> set[Held]:
    """Returns those that it renewed. It passes over locked rows, so that one of them holds up no other."""
    return _update_held(tx, held, lease_until=tx.dialect.now + lease)


def mark_interrupted(tx: Tx, held: Collection[Held], now: int) -> None:
    for job_id, token in held:  # it waits for a row, which the heartbeat may have locked for a moment
        tx.execute(update(jobs).where(jobs.c.id == job_id, jobs.c.claim_token == token).values(interrupted_at=now))


def release(tx: Tx, ids: Sequence[str]) -> None:
    """Puts jobs back in their old places. The caller holds the locks, here and in the next two."""
    _update(tx, ids, state=int(State.READY), **_UNCLAIMED)
    if ids:
        tx.dialect.notify(tx)


def postpone(tx: Tx, ids: Sequence[str], until: int, waits_for: str | None = None) -> None:
    """Puts jobs aside. They keep their places, and their records do not change."""
    _update(tx, ids, state=int(State.SCHEDULED), due_at=until, **_UNCLAIMED | {"waits_for": waits_for})


def requeue(tx: Tx, records: Sequence[tuple[Record, bool]], now: int) -> None:
    """Stores changed records, each marked suspect or not, for another attempt."""
    if records:
        columns = dict(zip(COLUMNS, zip(*[to_row(record, now) for record, _ in records], strict=True), strict=True))
        turns = [SUSPECT_TURN if suspect else turn for (_, suspect), turn in zip(records, columns["turn"], strict=True)]
        changes = {name: columns[name] for name in ("state", "due_at", "key_id", "record")} | {"turn": turns}
        tx.dialect.update(tx, jobs, columns["id"], changes, _UNCLAIMED)
        tx.dialect.notify(tx)


def lapsed(tx: Tx, clock_offset: int, limit: int) -> Sequence[Held]:
    query = select(jobs.c.id, jobs.c.claim_token).where(_lapsed(tx, clock_offset)).limit(limit)
    return tx.rows(tx.dialect.using(query, jobs_by_turn))


def touch(tx: Tx, held: Collection[Held]) -> set[Held]:
    """Writes to leases without extending them. Where that works, their owners could have renewed them."""
    return _update_held(tx, held, lease_until=jobs.c.lease_until - 1)


def lock_lapsed(tx: Tx, ids: Iterable[str], clock_offset: int) -> list[Lapsed]:
    column = jobs.c
    query = select(
        column.record, column.claim_token, column.worker, column.claimed_at, column.interrupted_at, column.turn
    )
    query = tx.dialect.by_id(query.where(tx.among(column.id, ids), _lapsed(tx, clock_offset)))
    return [
        Lapsed(decode_record(record), token, worker, claimed_at, interrupted_at, turn == SUSPECT_TURN)
        for record, token, worker, claimed_at, interrupted_at, turn in tx.rows(query.with_for_update(skip_locked=True))
    ]


def _lapsed(tx: Tx, clock_offset: int) -> ColumnElement[bool]:
    return and_(CLAIMED, jobs.c.lease_until < tx.dialect.now + clock_offset)


def _update_held(tx: Tx, held: Collection[Held], **values: Any) -> set[Held]:
    ours = owners(tx, [job_id for job_id, _ in held], lock=True).keys() & held
    _update(tx, [job_id for job_id, _ in ours], **values)
    return ours


def _update(tx: Tx, ids: Sequence[str], **values: Any) -> None:
    if ids:
        tx.execute(tx.dialect.by_id(update(jobs)).where(tx.among(jobs.c.id, ids)).values(values))
