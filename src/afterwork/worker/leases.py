"""Keeps this worker's leases alive, and rescues the jobs of workers whose leases lapsed."""

import logging
import time
from collections.abc import Callable

from afterwork.context import Context
from afterwork.model.errors import DatabaseError
from afterwork.model.instants import SECOND
from afterwork.model.job import Outcome
from afterwork.model.record import AttemptRecord
from afterwork.queue.lifecycle import Release, add_attempt, end_claims_in
from afterwork.store import claims
from afterwork.store.claims import Lapsed
from afterwork.store.transaction import Tx
from afterwork.worker.state import WorkerState

# A job that has waited this long for a slot goes back, for a worker that can start it.
_LONGEST_WAIT = 0.2
_TICK = 0.1
_CANCEL_CHECK = 0.5
_RESCUE_BATCH = 200


class Heartbeat:
    """On a thread of its own, so that a job that blocks the event loop keeps its lease."""

    def __init__(self, context: Context, state: WorkerState, lease: float, on_jobs: Callable[[], None]) -> None:
        self._context = context
        self._state = state
        self._lease = lease
        self._on_jobs = on_jobs
        self._checked_at = 0.0

    def run_once(self) -> float:
        now = time.monotonic()
        if self._state.waiting:
            self._state.give_back_waiting(now - _LONGEST_WAIT)
            self._on_jobs()
        held = [claim for claim in list(self._state.claims.values()) if claim.received < now - _TICK]
        renew = any(claim.lease_ends - now < self._lease * 2 / 3 for claim in held)
        if not held or (not renew and now - self._checked_at < _CANCEL_CHECK):
            return _TICK
        self._checked_at = now
        jobs = {(job_id, claim.token): job for claim in held for job_id, job in claim.jobs.copy().items()}
        database, lease = self._context.db, int(self._lease * SECOND) + self._context.clock.offset

        owned = database.probe(lambda tx: claims.owners(tx, [job_id for job_id, _ in jobs]))
        for key, job in jobs.items():
            if key not in owned:
                job.stop(Outcome.LOST)
            elif owned[key]:
                job.stop(Outcome.CANCELLED)
        if renew:
            database.write(lambda tx: claims.renew(tx, jobs.keys(), lease))
            for claim in held:
                claim.lease_ends = now + self._lease
        return _TICK


class Rescuer:
    def __init__(self, context: Context, lease: float) -> None:
        self._context = context
        self._lease = lease
        self._outage = False

    def run_once(self) -> float:
        if self._outage:
            # The other workers could not renew either; they get the time to do so first.
            self._context.db.now()
            self._outage = False
            return self._lease / 3 + 2
        try:
            rescued = self._rescue()
        except DatabaseError:
            self._outage = True
            raise
        return 0 if rescued == _RESCUE_BATCH else min(self._lease / 4, 5)

    def _rescue(self) -> int:
        database, clock = self._context.db, self._context.clock
        ids = database.probe(lambda tx: claims.lapsed_ids(tx, clock.offset, _RESCUE_BATCH))

        def work(tx: Tx) -> list[Release]:
            now = clock.micros()
            batch = [_lose(lapsed, now) for lapsed in claims.lock_lapsed(tx, ids, clock.offset)]
            end_claims_in(tx, batch, now)
            return batch

        batch = database.write(work) if ids else []
        for record in [release.record for release in batch]:
            message = f"Job {record.id} ({record.task}) was lost by {record.attempts[-1].worker}; now {record.status}."
            self._context.log.note(logging.ERROR if record.finished_at else logging.WARNING, "job", message, record.id)
        return len(batch)


def _lose(lapsed: Lapsed, now: int) -> Release:
    """Any job of a lost worker may be the cause, so only a suspect, which ran apart from the others, pays an attempt.

    It takes two losses in a row to become one: after an ordinary crash, jobs must not run one at a time.
    """
    record = lapsed.record
    lost_before = bool(record.attempts) and record.attempts[-1].outcome == "lost"
    error = "The worker's lease lapsed: it crashed, hung or lost its database."
    attempt = AttemptRecord(len(record.attempts) + 1, lapsed.worker, lapsed.claimed_at, now, "lost", error)
    add_attempt(record, attempt, counts=lapsed.suspect)
    record.run_at = record.run_at and min(record.run_at, now)
    return Release(lapsed.token, record, "suspect" if lost_before else "requeued")
