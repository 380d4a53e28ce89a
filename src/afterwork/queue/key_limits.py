"""Holds the jobs of each key to its limit, in two steps.

Only the first few jobs of each lane are let into their queue, so a key with a million jobs costs other keys nothing.
The limit itself is checked when a job is claimed, under the key's lock and with the numbers of the worker's own code.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from afterwork.model.errors import DatabaseTimeout
from afterwork.model.instants import SECOND
from afterwork.model.record import Record
from afterwork.queue.limit import Limit
from afterwork.store import claims, limit_keys, parked
from afterwork.store.database import Database
from afterwork.store.heads import Head
from afterwork.store.jobs import FOR_RATE
from afterwork.store.limit_keys import KeyRow, Window, key_of, lane_of
from afterwork.store.transaction import Tx

_LARGEST_WINDOW = 1000
_SWEEP_BATCH = 1000
_SWEEP_LOCK_WAIT = 0.2
# One job is let in, whatever else of its key is running. Its claim tells how wide the lane is.
_UNKNOWN = Window(1, counts_running=False)


class Verdict(NamedTuple):
    put_aside: set[str]
    waits: dict[str, float]  # the seconds after which a rate lets each start
    let_in: set[Head]


class LockedKeys:
    """The keys of some jobs, locked until the transaction ends."""

    def __init__(self, tx: Tx, records: Sequence[Record], key_ids: Collection[str] = (), token: int = -1) -> None:
        """`token` is that of the claim which is being made, whose jobs do not count as running yet."""
        self._tx = tx
        self._keys = limit_keys.lock(tx, {*key_ids, *map(key_of, records)})
        self._running = limit_keys.running(tx, token)
        for record in records:
            key, lane = self._keys[key_of(record)], lane_of(record)
            if lane not in key.lanes:
                window = Window() if record.ordered else _UNKNOWN
                key.name, key.lanes[lane], key.changed = record.limit_key, window, True

    def check_claimed(self, jobs: Sequence[tuple[Record, Limit | None]], now: int, lead: int) -> Verdict:
        """Puts back the jobs that may not start within `lead` microseconds. They come in the order of their turns."""
        over, waits, to_refill, too_early = [], {}, {}, Counter[str]()
        later: dict[int, list[str]] = {}
        for record, limit in jobs:
            key, lane, window = self._keys[key_of(record)], lane_of(record), _window(record, limit, lead)
            running = self._running.setdefault(key.id, set())
            if not window.counts_running or key.lanes[lane] != window:
                _doubt_narrower_lanes(key, window)
                key.lanes[lane], key.changed, to_refill[key.id] = window, True, key
            if window.counts_running and len(running) >= window.jobs:
                over.append(record.id)
                continue
            if limit and limit.rate:
                start = max(key.next_start or 0, now)
                if start > now + lead:
                    behind = too_early[key.id] * limit.rate.interval
                    later.setdefault(start - lead + behind - behind % max(lead, 1), []).append(record.id)
                    too_early[key.id] += 1
                    continue
                key.next_start = key.due_at = start + limit.rate.interval
                waits[record.id], key.changed = (start - now) / SECOND, True
            running.add(record.id)
        parked.block(self._tx, over)
        for until, ids in later.items():
            claims.postpone(self._tx, ids, until, FOR_RATE)
        let_in = self._refill(to_refill.values(), now)
        return Verdict(set(over).union(*later.values()), waits, let_in)

    def refill(self, now: int) -> set[Head]:
        """Lets in as many jobs as there is room for, and removes the keys that have none left."""
        return self._refill(self._keys.values(), now)

    def _refill(self, keys: Collection[KeyRow], now: int) -> set[Head]:
        next_jobs = self._next_jobs(keys)
        places, locked_by_others = parked.lock_blocked(self._tx, list(next_jobs))
        missed = {next_jobs[job_id] for job_id in locked_by_others}
        for key in keys:
            due_at = now if key.id in missed else key.next_start if (key.next_start or 0) > now else None
            key.due_at, key.changed = due_at, key.changed or due_at != key.due_at
        idle = {key.id for key in keys if not key.lanes and key.due_at is None}
        limit_keys.remove(self._tx, idle)
        limit_keys.save(self._tx, [key for key in self._keys.values() if key.changed and key.id not in idle])
        return parked.release(self._tx, places, now)

    def _next_jobs(self, keys: Collection[KeyRow]) -> dict[str, str]:
        """The jobs in each lane's window, with their keys. It drops the lanes that are empty."""
        by_depth: dict[int, list[tuple[KeyRow, str, int]]] = {}
        for key in keys:
            busy = len(self._running.get(key.id, ()))
            for lane, window in key.lanes.items():
                jobs = window.jobs
                depth, room = (jobs, jobs - busy) if window.counts_running else (jobs + busy, jobs)
                by_depth.setdefault(depth, []).append((key, lane, max(room, 0)))
        next_jobs = {}
        for depth, lanes in by_depth.items():
            fronts = limit_keys.fronts(self._tx, [lane for _, lane, _ in lanes], depth)
            for key, lane, room in lanes:
                if lane not in fronts:
                    del key.lanes[lane]
                    key.changed = True
                running = self._running.get(key.id, ())
                for job_id in [job_id for job_id in fronts.get(lane, ()) if job_id not in running][:room]:
                    next_jobs[job_id] = key.id
        return next_jobs


def sweep_keys(database: Database) -> None:
    """Looks at the keys whose rate has run out, and at those whose next job somebody had locked."""
    now = database.clock.micros()
    while ids := database.probe(lambda tx: limit_keys.due(tx, now - 1, _SWEEP_BATCH)):
        with suppress(DatabaseTimeout):  # the next sweep finds them again
            database.write(lambda tx: LockedKeys(tx, (), ids).refill(now), _SWEEP_LOCK_WAIT)
            if len(ids) == _SWEEP_BATCH:
                continue
        return


def _doubt_narrower_lanes(key: KeyRow, window: Window) -> None:
    """Their limit may have been raised too, and they would never learn it while this lane keeps the key busy."""
    for lane, other in key.lanes.items():
        is_ordered = lane == key.id
        if window.counts_running and other.counts_running and other.jobs < window.jobs and not is_ordered:
            key.lanes[lane] = _UNKNOWN


def _window(record: Record, limit: Limit | None, lead: int) -> Window:
    if record.ordered:
        return Window(1)
    if limit and limit.concurrency:
        return Window(limit.concurrency)
    paced = 2 * lead // limit.rate.interval + 1 if limit and limit.rate else _LARGEST_WINDOW
    return Window(min(paced, _LARGEST_WINDOW), counts_running=False)
