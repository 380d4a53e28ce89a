"""Decides what an attempt makes of a job, and ends jobs. Every job that ends goes through `end_jobs`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from afterwork.model.errors import DatabaseTimeout
from afterwork.model.instants import MINUTE, SECOND
from afterwork.model.record import AttemptRecord, Record
from afterwork.store import claims, finished, jobs, unique_keys
from afterwork.store.database import Database
from afterwork.store.transaction import Tx

# Up to this many claims, deleting each one's jobs under its token beats reading the tokens first.
_FEW_CLAIMS = 4
# In seconds. After this, a batch is written without the rows that somebody has locked.
_LOCK_WAIT = 1.0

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
        self.rows = finished.to_rows(records)
        self.keys = [record.unique_key for record in records if record.unique_key]


def end_jobs(tx: Tx, ended: Ended) -> None:
    """Moves jobs out of the queue, each under its claim's token, or with none under the caller's lock."""
    if sum(jobs.remove(tx, ids, token) for token, ids in ended.ids.items()) != len(ended.rows):
        raise _ClaimLost
    finished.add_rows(tx, ended.rows)
    unique_keys.free(tx, ended.keys)


def end_claims(database: Database, batch: Sequence[Release]) -> Unwritten:
    """Writes a batch in one transaction."""
    ids: dict[int | None, list[str]] = {}
    for token, group in groupby(batch, attrgetter("token")):
        ids.setdefault(token, []).extend([release.record.id for release in group])
    ended = [release.record for release in batch if release.record.finished_at is not None]
    if len(ids) <= _FEW_CLAIMS and len(ended) == len(batch):
        with suppress(_ClaimLost, DatabaseTimeout):
            database.write(partial(end_jobs, ended=Ended(ended, ids)), _LOCK_WAIT)
            return Unwritten()
    return database.write(lambda tx: end_claims_in(tx, batch, database.clock.micros()))


def end_claims_in(tx: Tx, batch: Sequence[Release], now: int) -> Unwritten:
    cancelling = claims.owners(tx, [release.record.id for release in batch], lock=True)
    missed, ended, released, changed = [], [], [], []
    postponed: dict[tuple[int, str | None], list[str]] = {}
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
            postponed.setdefault((_postponement(record, now), release.waits_for), []).append(record.id)
        else:
            changed.append((record, release.kind == "suspect"))
    end_jobs(tx, Ended(ended))
    claims.release(tx, released)
    claims.requeue(tx, changed, now)
    for (wait, waits_for), ids in postponed.items():
        claims.postpone(tx, ids, now + wait, waits_for)
    held = claims.owners(tx, [release.record.id for release in missed]) if missed else {}
    locked = [release for release in missed if (release.record.id, release.token) in held]
    return Unwritten([release for release in missed if (release.record.id, release.token) not in held], locked)


def cancel(tx: Tx, ids: Sequence[str], now: int) -> tuple[int, int]:
    """Returns how many waiting jobs ended at once, and how many running ones were asked to stop."""
    found = jobs.lock(tx, ids)
    waiting = [_cancelled(record, now) for record, claimed in found if not claimed]
    end_jobs(tx, Ended(waiting))
    jobs.request_cancel(tx, [record.id for record, claimed in found if claimed])
    return len(waiting), len(found) - len(waiting)


def _postponement(record: Record, now: int) -> int:
    """Short during a deploy, and long for a job that may wait for days."""
    waited = now - (record.run_at or record.created_at)
    return min(max(2, waited // (10 * SECOND)) * SECOND, LONGEST_POSTPONEMENT)


def _cancelled(record: Record, now: int) -> Record:
    return replace(record, status="cancelled", finished_at=now)
