"""Finds the first job of each queue that one worker could run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, and_, bindparam, case, func, null, or_, select, true, union_all

from afterwork.store import queues as controls
from afterwork.store.dialects.base import Dialect
from afterwork.store.jobs import FOR_RATE, SUSPECT_TURN, TIME_BITS
from afterwork.store.tables import ID, State, jobs, jobs_by_due, jobs_by_turn, limit_keys, meta, queues
from afterwork.store.transaction import Tx

READY = jobs.c.state == int(State.READY)
CLAIMED = jobs.c.state == int(State.CLAIMED)

_NEWEST = 300
_NEXT_DUE = select(jobs.c.due_at).where(jobs.c.due_at.is_not(None)).order_by(jobs.c.due_at).limit(1)


class Head(NamedTuple):
    turn: int
    queue: str
    limited: bool = False

    @property
    def level(self) -> int:
        """Its priority, where lower goes first."""
        return self.turn >> TIME_BITS

    def from_level_start(self) -> "Head":
        return self._replace(turn=max(self.level << TIME_BITS, SUSPECT_TURN))


class Reading(NamedTuple):
    heads: list[tuple[Head, int]]  # each with the microseconds until its rate lets a job start
    full: list[Head]  # of the queues that are at their concurrency limit
    next_due: int | None  # of a scheduled job
    controls_stamp: str | None


class HeadQueries:
    """Compiled once for a worker's queues, tasks and keys."""

    def __init__(self, dialect: Dialect, served: Sequence[str], tasks: Sequence[str], key_ids: Sequence[str]) -> None:
        self._served = jobs.c.queue.in_(served) if served else true()
        has_key = or_(jobs.c.key_id.is_(None), *[jobs.c.key_id == key_id for key_id in key_ids])
        self.runnable = and_(jobs.c.task.in_(tasks), has_key)
        self._names = dialect.listed_names(served) if served else dialect.queue_names(jobs_by_turn, READY)
        names, wanted = self._names.table, (READY, jobs.c.turn >= bindparam("first", type_=BigInteger), self.runnable)
        first = dialect.first_in(select(jobs.c.turn).where(*wanted, jobs.c.queue == names.c.name), jobs_by_turn)
        self._all = dialect.compile(_with_controls(dialect, names, first.correlate(names).scalar_subquery()))
        newest = select(jobs.c.queue, case((and_(*wanted, self._served), jobs.c.turn)).label("turn"))
        newest = newest.where(jobs.c.id > bindparam("since", type_=ID)).order_by(jobs.c.id.desc()).limit(_NEWEST)
        rows = dialect.by_id(newest).subquery()
        firsts = (
            select(rows.c.queue.label("name"), func.min(rows.c.turn).label("turn")).group_by(rows.c.queue).subquery()
        )
        self._newest = dialect.compile(_with_controls(dialect, firsts, firsts.c.turn))

    def read_all(self, tx: Tx, with_suspects: bool, clock_offset: int) -> Reading:
        params = {"first": SUSPECT_TURN if with_suspects else 0, **self._names.params(tx)}
        return _reading(tx.dialect.fetch(tx, self._all, params), clock_offset)

    def read_newest(self, tx: Tx, since_id: str, clock_offset: int) -> Reading:
        """Only the queues of the newest jobs, at a cost that grows with nothing. Older jobs may stand before them."""
        return _reading(tx.dialect.fetch(tx, self._newest, {"first": 0, "since": since_id}), clock_offset)

    def any_left(self, tx: Tx, now: int) -> bool:
        """Whether a job that this worker could run is due or running, here or elsewhere."""
        paused = select(queues.c.name).where(queues.c.paused == 1)
        ours = select(jobs.c.turn).where(self._served, self.runnable, jobs.c.queue.not_in(paused))
        last_start = select(func.max(limit_keys.c.due_at)).scalar_subquery()
        paced = and_(jobs.c.due_at <= last_start, jobs.c.waits_for == FOR_RATE)
        places = [
            (jobs.c.due_at <= now, jobs_by_due),
            (paced, jobs_by_due),
            (CLAIMED, jobs_by_turn),
            (READY, jobs_by_turn),
        ]
        # One statement, so that a job cannot slip from one state to another between two looks.
        first = [
            tx.dialect.using(ours.where(state), index).order_by(*index.columns).limit(1) for state, index in places
        ]
        return any(turn is not None for turn in tx.rows(select(*[query.scalar_subquery() for query in first]))[0])

    def unrunnable(self, tx: Tx) -> Sequence[tuple[str, str | None]]:
        """The task and key of each kind of due job that this worker must leave for another."""
        kinds = select(jobs.c.task, jobs.c.key_id).where(READY, self._served, self.runnable.is_not(true()))
        return tx.rows(tx.dialect.using(kinds.distinct(), jobs_by_turn))


def next_due(tx: Tx) -> int | None:
    return tx.scalar(_NEXT_DUE)  # type: ignore[no-any-return]


def _with_controls(dialect: Dialect, names: Any, turn: Any) -> Any:
    running = select(func.count()).select_from(jobs).where(CLAIMED, jobs.c.queue == names.c.name).correlate(names)
    room = case((controls.concurrency.is_not(None), controls.concurrency - running.scalar_subquery()))
    wait = case((controls.rate.is_not(None), func.coalesce(queues.c.next_start, 0) - dialect.now))
    heads = select(turn, names.c.name, room, wait, null()).select_from(
        names.outerjoin(queues, queues.c.name == names.c.name)
    )
    stamp = select(meta.c.value).where(meta.c.name == controls.STAMP).scalar_subquery()
    rest = select(dialect.using(_NEXT_DUE, jobs_by_due).scalar_subquery(), null(), null(), null(), stamp)
    return union_all(heads.where(func.coalesce(queues.c.paused, 0) == 0), rest)


def _reading(rows: Sequence[Any], clock_offset: int) -> Reading:
    heads, full, rest = [], [], (None, None)
    for turn, queue, room, wait, stamp in rows:
        if queue is None:
            rest = turn, stamp
        elif turn is not None and room is not None and room <= 0:
            full.append(Head(turn, queue, True))
        elif turn is not None:
            heads.append((Head(turn, queue, (room, wait) != (None, None)), 0 if wait is None else wait - clock_offset))
    return Reading(heads, full, *rest)
