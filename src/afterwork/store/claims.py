"""Claims, leases and their release. Every write about a claimed job is fenced by the claim's token."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, ColumnElement, and_, bindparam, func, null, or_, select, true, union_all, update

from afterwork.model.record import Record, decode_record
from afterwork.store.dialects.base import Dialect
from afterwork.store.jobs import COLUMNS, SUSPECT_TURN, to_row
from afterwork.store.tables import State, jobs, jobs_by_due, jobs_by_turn, queues
from afterwork.store.transaction import Tx

PROMOTION_BATCH = 5000

_UNCLAIMED: dict[str, Any] = dict.fromkeys(("claim_token", "claimed_at", "lease_until", "worker"))
_READY = jobs.c.state == int(State.READY)
_CLAIMED = jobs.c.state == int(State.CLAIMED)
_NEXT_DUE = select(jobs.c.due_at).where(jobs.c.due_at.is_not(None)).order_by(jobs.c.due_at).limit(1)


class Head(NamedTuple):
    """The first job of a queue that a worker could run."""

    turn: int
    queue: str
    limited: bool


class Lapsed(NamedTuple):
    record: Record
    token: int
    worker: str
    claimed_at: int
    suspect: bool


class ClaimQueries:
    """The hot statements of one worker, compiled once for its queues, tasks and keys."""

    def __init__(self, dialect: Dialect, served: Sequence[str], tasks: Sequence[str], key_ids: Sequence[str]) -> None:
        self._served = jobs.c.queue.in_(served) if served else true()
        has_key = or_(jobs.c.key_id.is_(None), *[jobs.c.key_id == key_id for key_id in key_ids])
        self._runnable = and_(jobs.c.task.in_(tasks), has_key)
        self._names = dialect.queue_names(jobs_by_turn, _READY)
        self._heads = dialect.compile(self._heads_query(dialect, served))
        turns = jobs.c.turn.between(bindparam("first", type_=BigInteger), bindparam("last", type_=BigInteger))
        self._take = dialect.taker(
            jobs_by_turn,
            and_(_READY, jobs.c.queue == bindparam("in_queue"), turns, self._runnable),
            {
                "state": int(State.CLAIMED),
                "claim_token": bindparam("new_token"),
                "worker": bindparam("by_worker"),
                "claimed_at": bindparam("at"),
                "lease_until": dialect.now + bindparam("lease", type_=BigInteger),
            },
        )

    def _heads_query(self, dialect: Dialect, served: Sequence[str]) -> Any:
        names = self._names.table
        head = select(jobs.c.turn).where(
            _READY, jobs.c.queue == names.c.name, jobs.c.turn >= bindparam("first", type_=BigInteger), self._runnable
        )
        head = dialect.first_in(head, jobs_by_turn).correlate(names)
        heads = (
            select(head.scalar_subquery(), names.c.name, queues.c.concurrency, queues.c.rate)
            .select_from(names.outerjoin(queues, queues.c.name == names.c.name))
            .where(func.coalesce(queues.c.paused, 0) == 0, names.c.name.in_(served) if served else true())
        )
        return union_all(heads, select(dialect.using(_NEXT_DUE, jobs_by_due).scalar_subquery(), null(), null(), null()))

    def read_heads(self, tx: Tx, with_suspects: bool) -> tuple[list[Head], int | None]:
        """The head of each queue that has work, and when the next scheduled job is due."""
        heads, next_due = [], None
        params = {"first": SUSPECT_TURN if with_suspects else 0, **self._names.params(tx)}
        for turn, queue, concurrency, rate in tx.dialect.fetch(tx, self._heads, params):
            if queue is None:
                next_due = turn
            elif turn is not None:
                heads.append(Head(turn, queue, bool(concurrency or rate)))
        return heads, next_due

    def claim(
        self, tx: Tx, queue: str, turns: tuple[int, int], limit: int, *, token: int, worker: str, at: int, lease: int
    ) -> list[tuple[int, bytes]]:
        place = {"in_queue": queue, "first": turns[0], "last": turns[1], "limit": limit}
        return self._take(tx, place | {"new_token": token, "by_worker": worker, "at": at, "lease": lease})

    def any_left(self, tx: Tx, now: int) -> bool:
        """Whether a job that this worker could run is due or running, here or elsewhere."""
        paused = select(queues.c.name).where(queues.c.paused == 1)
        ours = select(jobs.c.turn).where(self._served, self._runnable, jobs.c.queue.not_in(paused))
        places = [(jobs.c.due_at <= now, jobs_by_due), (_CLAIMED, jobs_by_turn), (_READY, jobs_by_turn)]
        # One statement, so that a job cannot slip from one state to another between two looks.
        first = [
            tx.dialect.using(ours.where(state), index).order_by(*index.columns).limit(1) for state, index in places
        ]
        return any(turn is not None for turn in tx.rows(select(*[query.scalar_subquery() for query in first]))[0])

    def unrunnable(self, tx: Tx) -> Sequence[tuple[str, str | None]]:
        """The task and key of each kind of due job that this worker must leave for another."""
        kinds = select(jobs.c.task, jobs.c.key_id).where(_READY, self._served, self._runnable.is_not(true()))
        return tx.rows(tx.dialect.using(kinds.distinct(), jobs_by_turn))


def next_due(tx: Tx) -> int | None:
    return tx.scalar(_NEXT_DUE)  # type: ignore[no-any-return]


def promote(tx: Tx, now: int) -> int:
    """Makes scheduled jobs ready once they are due. Until then they cost a claim nothing."""
    due = select(jobs.c.id).where(jobs.c.due_at <= now).order_by(jobs.c.due_at).limit(PROMOTION_BATCH)
    ids = tx.column(tx.dialect.using(due, jobs_by_due).with_for_update(skip_locked=True))
    if ids:
        _update(tx, ids, state=int(State.READY), due_at=None)
        tx.dialect.notify(tx)
    return len(ids)


def claimed_in(tx: Tx, queue: str) -> int:
    return int(tx.scalar(select(func.count()).where(_CLAIMED, jobs.c.queue == queue)))


def owners(tx: Tx, ids: Iterable[str], *, lock: bool = False) -> dict[tuple[str, int], bool]:
    """Maps each claimed job's id and token to whether it is to be cancelled."""
    query = select(jobs.c.id, jobs.c.claim_token, jobs.c.cancel_requested).where(tx.among(jobs.c.id, ids))
    query = tx.dialect.by_id(query).order_by(jobs.c.id)
    rows = tx.rows(query.with_for_update() if lock else query)
    return {(job_id, token): bool(cancel) for job_id, token, cancel in rows}


def renew(tx: Tx, claimed: Collection[tuple[str, int]], lease: int) -> None:
    """Passes over locked rows, which no rescuer can take either, so that one of them holds up no other."""
    query = select(jobs.c.id, jobs.c.claim_token).where(tx.among(jobs.c.id, [job_id for job_id, _ in claimed]))
    rows = tx.rows(tx.dialect.by_id(query).with_for_update(skip_locked=True))
    _update(tx, [job_id for job_id, token in rows if (job_id, token) in claimed], lease_until=tx.dialect.now + lease)


def release(tx: Tx, ids: Sequence[str]) -> None:
    """Puts jobs back in their old places. The caller holds the locks."""
    _update(tx, ids, state=int(State.READY), **_UNCLAIMED)
    if ids:
        tx.dialect.notify(tx)


def requeue(tx: Tx, records: Sequence[tuple[Record, bool]], now: int) -> None:
    """Stores changed records, each marked suspect or not, for another attempt. The caller holds the locks."""
    changes = []
    for record, suspect in records:
        row = dict(zip(COLUMNS, to_row(record, now), strict=True))
        change = {name: row[name] for name in ("turn", "state", "due_at", "key_id", "record")}
        changes.append(change | {"job_id": record.id} | ({"turn": SUSPECT_TURN} if suspect else {}))
    if changes:
        tx.execute(update(jobs).where(jobs.c.id == bindparam("job_id")).values(_UNCLAIMED), changes)
        tx.dialect.notify(tx)


def lapsed_ids(tx: Tx, clock_offset: int, limit: int) -> list[str]:
    query = select(jobs.c.id).where(_lapsed(tx, clock_offset)).limit(limit)
    return tx.column(tx.dialect.using(query, jobs_by_turn))


def lock_lapsed(tx: Tx, ids: Iterable[str], clock_offset: int) -> list[Lapsed]:
    query = select(jobs.c.record, jobs.c.claim_token, jobs.c.worker, jobs.c.claimed_at, jobs.c.turn)
    query = tx.dialect.by_id(query.where(tx.among(jobs.c.id, ids), _lapsed(tx, clock_offset)))
    return [
        Lapsed(decode_record(record), token, worker, claimed_at, turn == SUSPECT_TURN)
        for record, token, worker, claimed_at, turn in tx.rows(query.with_for_update(skip_locked=True))
    ]


def _lapsed(tx: Tx, clock_offset: int) -> ColumnElement[bool]:
    return and_(_CLAIMED, jobs.c.lease_until < tx.dialect.now + clock_offset)


def _update(tx: Tx, ids: Sequence[str], **values: Any) -> None:
    if ids:
        tx.execute(tx.dialect.by_id(update(jobs)).where(tx.among(jobs.c.id, ids)).values(values))
