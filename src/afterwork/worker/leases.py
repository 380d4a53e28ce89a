"""Keeps this worker's leases alive, and acts on the time when the database cannot be asked."""

import time

from afterwork.context import Context
from afterwork.model.instants import SECOND
from afterwork.model.job import Outcome
from afterwork.store import claims
from afterwork.worker.state import WorkerState

# In seconds. A job that has waited this long for a slot goes back, for a worker that can start it.
_LONGEST_WAIT = 0.2
_TICK = 0.1
_CANCEL_CHECK = 0.5
_TIME_TO_NOTICE = 0.5


class Heartbeat:
    """On a thread of its own, so that a job that blocks the event loop keeps its lease."""

    def __init__(self, context: Context, state: WorkerState, lease: float) -> None:
        self._context = context
        self._state = state
        self._lease = lease
        self._checked_at = 0.0

    def run_once(self) -> float:
        now = time.monotonic()
        older = [claim for claim in list(self._state.claims.values()) if claim.received < now - _TICK]
        jobs = {(job_id, claim.token): job for claim in older for job_id, job in claim.jobs.copy().items()}
        renew = any(job.lease_ends - now < self._lease * 2 / 3 for job in jobs.values())
        if not jobs or (not renew and now - self._checked_at < _CANCEL_CHECK):
            return _TICK
        self._checked_at = now
        database, lease = self._context.db, int(self._lease * SECOND) + self._context.clock.offset
        for held in database.write(lambda tx: claims.renew(tx, jobs.keys(), lease)) if renew else ():
            jobs[held].lease_ends = now + self._lease
        owned = database.probe(lambda tx: claims.owners(tx, [job_id for job_id, _ in jobs]))
        for held, job in jobs.items():
            if held not in owned:
                job.lease_ends = min(job.lease_ends, now)
                job.stop(Outcome.LOST)
            elif owned[held]:
                job.stop(Outcome.CANCELLED)
        return _TICK


class Timekeeper:
    """It never touches the database, so it goes on while the worker is cut off."""

    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._ticked_at = 0.0

    def run_once(self) -> float:
        state, now = self._state, time.monotonic()
        next_start = state.admit_paced(now)
        if now - self._ticked_at >= _TICK:
            self._ticked_at = now
            state.give_back_waiting(now - _LONGEST_WAIT)
            for job in state.running.copy():
                if job.lease_ends <= now and job.must_run_alone:
                    job.stop(Outcome.LOST)
                    if (force := job.force) and now - job.lease_ends > _TIME_TO_NOTICE:
                        force(job)
        if state.waiting:
            state.on_jobs()
        return min(_TICK, next_start - now)
