"""Rescues the jobs of workers whose leases lapsed."""

import logging
from collections import Counter

from afterwork.context import Context
from afterwork.model.errors import DatabaseError
from afterwork.model.job import Outcome
from afterwork.model.record import AttemptRecord, Record
from afterwork.queue.lifecycle import Release, add_attempt, end_claims_in
from afterwork.store import activity, claims, workers
from afterwork.store.claims import Lapsed
from afterwork.store.transaction import Tx
from afterwork.worker.attempts import STOPPED

_MOST_SEEN = 5000
_BATCH = 200
# Together these outlast a service's longest pause after an error.
_SIGHTINGS = 12
_BETWEEN_SIGHTINGS = 0.25


class Rescuer:
    """A lease lapses only while its worker could have renewed it.

    So a claim is rescued only after it has stayed lapsed through several writes to its own rows. Whatever stalls its
    worker's renewals stalls these too, and however long that lasts, it counts as one.
    """

    def __init__(self, context: Context, lease: float) -> None:
        self._context = context
        self._lease = lease
        self._sightings: Counter[int] = Counter()  # by token
        self._outage = False

    def run_once(self) -> float:
        if self._outage:
            # The other workers may take longer to find their way back.
            self._context.db.now()
            self._outage = False
            return self._lease / 3
        try:
            return self._look()
        except DatabaseError:
            self._outage, self._sightings = True, Counter()
            raise

    def _look(self) -> float:
        database, offset = self._context.db, self._context.clock.offset
        lapsed = database.probe(lambda tx: claims.lapsed(tx, offset, _MOST_SEEN))
        samples = {token: (job_id, token) for job_id, token in lapsed}
        self._sightings = Counter({token: self._sightings[token] for token in samples})
        if not lapsed:
            return min(self._lease / 4, 5)
        sure = [job_id for job_id, token in lapsed if self._sightings[token] >= _SIGHTINGS][:_BATCH]
        rescued = database.write(lambda tx: self._rescue(tx, sure)) if sure else 0
        if rescued:
            return 0
        self._sightings.update(token for _, token in database.write(lambda tx: claims.touch(tx, [*samples.values()])))
        return _BETWEEN_SIGHTINGS

    def _rescue(self, tx: Tx, ids: list[str]) -> int:
        context, tally = self._context, activity.Tally()
        now = context.clock.micros()
        batch = [_lose(lapsed, now) for lapsed in claims.lock_lapsed(tx, ids, context.clock.offset)]
        if batch:
            end_claims_in(tx, batch, now)
            tally.count(release.record for release in batch)
            activity.add(tx, tally, now)
            workers.note_rescued(tx, (release.record for release in batch))
            context.log.add_in(tx, "job", [_log_line(release.record) for release in batch])
        return len(batch)


def _lose(lapsed: Lapsed, now: int) -> Release:
    """Any job of a lost worker may be the cause, so only a suspect, which ran apart from the others, pays an attempt.

    It takes two losses in a row to become one: after an ordinary crash, jobs must not run one at a time.
    """
    record, lost = lapsed.record, lapsed.interrupted_at is None
    lost_before = bool(record.attempts) and record.attempts[-1].outcome == "lost"
    error = "The worker's lease lapsed: it crashed, hung or lost its database." if lost else None
    outcome, ended_at = "lost" if lost else "interrupted", lapsed.interrupted_at or now
    attempt = AttemptRecord(len(record.attempts) + 1, lapsed.worker, lapsed.claimed_at, ended_at, outcome)
    # This worker may lack the job's key, and only a lost attempt's fixed text is stored in the clear.
    attempt.error = error or (None if record.key_id else STOPPED[Outcome.INTERRUPTED])
    add_attempt(record, attempt, counts=lost and lapsed.suspect)
    record.run_at = record.run_at and min(record.run_at, now)
    return Release(lapsed.token, record, "suspect" if lost and lost_before else "ran")


def _log_line(record: Record) -> tuple[int, str, str]:
    attempt = record.attempts[-1]
    message = f"Job {record.id} ({record.task}) was {attempt.outcome} by {attempt.worker}; now {record.status}."
    return logging.ERROR if record.finished_at else logging.WARNING, message, record.id
