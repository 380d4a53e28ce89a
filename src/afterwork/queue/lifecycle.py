"""Decides what an attempt makes of a job, and ends jobs. Every job that ends goes through `end_jobs`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from afterwork.model.errors import DatabaseTimeout
from afterwork.model.instants import MINUTE, SECOND
from afterwork.model.record import AttemptRecord, Record
from afterwork.queue.unblocking import Unblocker, note_revived
from afterwork.store import attempted, claims, finished, jobs, limit_keys, parked, unique_keys
from afterwork.store.database import Database
from afterwork.store.heads import Head
from afterwork.store.tables import State
from afterwork.store.transaction import Tx

# Up to this many claims, deleting each one's jobs under its token beats reading the tokens first.
_FEW_CLAIMS = 4
# In seconds. After this, a worker goes on without the rows that somebody has locked.
SHORT_LOCK_WAIT = 1.0

# What a postponed job waits for, in words that follow "a worker that".
WAITS_FOR = {
    "arguments": "takes their arguments",
    "key": "has their encryption key",
    "process": "can start a process for them",
}
LONGEST_POSTPONEMENT = 5 * MINUTE


class Release(Struct, gc=False):
    """A job as its worker lets go of it: finished, or to be claimed again."""

    token: int
    record: Record
    kind: Literal["ran", "unstarted", "postponed", "suspect"] = "ran"
    waits_for: str | None = None


class Unwritten(NamedTuple):
    refused: Sequence[Release] = ()  # their claim is gone
    locked: Sequence[Release] = ()  # by somebody else, for now
    released: Collection[Head] = ()  # where the jobs are that these have let start


class _ClaimLost(Exception):
    pass


def add_attempt(record: Record, attempt: AttemptRecord, counts: bool = False, may_retry: bool = True) -> bool:
    """Returns whether the job is to run again. `counts` is whether the attempt goes against `max_attempts`."""
    record.attempts += (attempt,)
    record.spent += counts
    if attempt.outcome in ("completed", "cancelled"):
        record.status = attempt.outcome
    elif not may_retry:
        record.status = "failed"
    elif counts and record.spent >= record.max_attempts:
        record.status = "timed_out" if attempt.outcome == "timed_out" else "dead"
    else:
        return True
    record.finished_at = attempt.finished_at
    return False


class Ended:
    """Finished jobs, made ready to store before any lock is taken."""

    def __init__(self, records: Sequence[Record], ids: Mapping[int | None, list[str]] | None = None) -> None:
        self.ids = ids or {None: [record.id for record in records]}  # by claim token
        self.records = records
        self.is_linked = bool([r for r in records if r.batch_id or r.limit_key or r.revivals or r.depends_on])
        self.rows = finished.to_rows(records)
        self.attempted = attempted.among_ended(records)
        self.keys = [record.unique_key for record in records if record.unique_key]


def end_jobs(tx: Tx, ended: Ended, unblocker: Unblocker) -> set[Head]:
    """Moves jobs out of the queue, each under its claim's token, or with none under the caller's lock.

    It also ends the jobs that they make needless. Returns where the jobs are that they have let start.
    """
    while ended.rows:
        left = len(ended.rows) - jobs.finish(tx, ended.ids, ended.rows)
        if awaited := left > 0:
            if sum(jobs.remove(tx, ids, token) for token, ids in ended.ids.items()) != left:
                raise _ClaimLost
            finished.add_rows(tx, ended.rows)
        attempted.remove(tx, ended.attempted)
        unique_keys.free(tx, ended.keys)
        needless = unblocker.note_ended(ended.records, awaited) if awaited or ended.is_linked else []
        ended = Ended([_cancelled(record, unblocker.now) for record in needless])
    return unblocker.finish()


def end_claims(database: Database, batch: Sequence[Release], lock_wait: float = SHORT_LOCK_WAIT) -> Unwritten:
    """Writes a batch in one transaction. It raises DatabaseTimeout if what these jobs share with others is locked."""
    ids: dict[int | None, list[str]] = {}
    for token, group in groupby(batch, attrgetter("token")):
        ids.setdefault(token, []).extend([release.record.id for release in group])
    records, now = (
        [release.record for release in batch if release.record.finished_at is not None],
        database.clock.micros,
    )
    if len(ids) <= _FEW_CLAIMS and len(records) == len(batch):
        with suppress(_ClaimLost, DatabaseTimeout):
            ended = Ended(records, ids)
            return Unwritten(released=database.write(lambda tx: end_jobs(tx, ended, Unblocker(tx, now())), lock_wait))
    return database.write(lambda tx: end_claims_in(tx, batch, now()), lock_wait)


def end_claims_in(tx: Tx, batch: Sequence[Release], now: int) -> Unwritten:
    cancelling = claims.owners(tx, [release.record.id for release in batch], lock=True)
    missed, ended, released, changed = [], [], [], []
    postponed: dict[tuple[int, str | None], list[Record]] = {}
    for release in batch:
        record = release.record
        cancel = cancelling.get((record.id, release.token))
        if cancel is None:
            missed.append(release)
        elif record.finished_at is not None:
            ended.append(record)
        elif cancel:
            ended.append(_cancelled(record, now))
        elif release.kind == "unstarted":
            released.append(record.id)
        elif release.kind == "postponed":
            postponed.setdefault((now + _postponement(record, now), release.waits_for), []).append(record)
        else:
            changed.append((record, release.kind == "suspect"))
    claims.release(tx, released)
    claims.requeue(tx, changed, now)
    attempted.add(tx, [record for record, _ in changed])
    for (until, waits_for), records in postponed.items():
        claims.postpone(tx, [record.id for record in records], until, waits_for)
    due = [(record, until) for (until, _), records in postponed.items() for record in records]
    tx.run(limit_keys.move_plan([*due, *[(record, record.run_at or record.created_at) for record, _ in changed]]))
    unblocker = Unblocker(tx, now)
    unblocker.note_keys([release.record for release in batch if release.record.limit_key])
    heads = end_jobs(tx, Ended(ended), unblocker)
    held = claims.owners(tx, [release.record.id for release in missed]) if missed else {}
    locked = [release for release in missed if (release.record.id, release.token) in held]
    return Unwritten([release for release in missed if (release.record.id, release.token) not in held], locked, heads)


def cancel(tx: Tx, ids: Sequence[str], now: int) -> tuple[int, int]:
    """Returns how many waiting jobs ended at once, and how many running ones were asked to stop."""
    found = jobs.lock(tx, ids)
    waiting = [record for record, claimed in found if not claimed]
    cancel_waiting(tx, waiting, Unblocker(tx, now))
    jobs.request_cancel(tx, [record.id for record, claimed in found if claimed])
    return len(waiting), len(found) - len(waiting)


def cancel_waiting(tx: Tx, records: Sequence[Record], unblocker: Unblocker) -> set[Head]:
    """The caller holds their locks."""
    return end_jobs(tx, Ended([_cancelled(record, unblocker.now) for record in records]), unblocker)


def approve(tx: Tx, job_id: str, by: str, now: int) -> bool:
    """Returns whether the job was waiting for that."""
    records = [record for record in parked.lock(tx, [job_id], State.WAITING) if record.lacks_approval]
    for record in records:
        record.approved_by, record.approved_at = by, now
        jobs.replace_records(tx, records)
        unblocker = Unblocker(tx, now)
        cancel_waiting(tx, unblocker.review(records, {}), unblocker)
    return bool(records)


def correct_outcomes(tx: Tx, changes: Sequence[tuple[Record, str]], now: int) -> None:
    """For jobs that a restore from backup had taken back in time: each as it was found, and how it really ended."""
    note_revived(tx, [record for record, _ in changes if record.finished_at is not None], now)
    unblocker = Unblocker(tx, now)
    ended = [replace(record, status=status) for record, status in changes]
    # The next segment may have a member that its batch has not counted yet.
    cancel_waiting(tx, unblocker.note_ended(ended, awaited=True, counts_may_change=True), unblocker)


def _postponement(record: Record, now: int) -> int:
    """Short during a deploy, and long for a job that may wait for days."""
    waited = now - (record.run_at or record.created_at)
    return min(max(2, waited // (10 * SECOND)) * SECOND, LONGEST_POSTPONEMENT)


def _cancelled(record: Record, now: int) -> Record:
    return replace(record, status="cancelled", finished_at=now)
