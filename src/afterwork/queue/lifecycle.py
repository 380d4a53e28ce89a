"""Decides what an attempt makes of a job, and ends jobs. Every job that ends goes through `end_jobs`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from afterwork.model.record import AttemptRecord, Record
from afterwork.store import claims, finished, jobs
from afterwork.store.database import Database
from afterwork.store.transaction import Tx

# Up to this many claims, deleting each one's jobs under its token beats reading the tokens first.
_FEW_CLAIMS = 4


class Release(Struct, gc=False):
    """A job as its worker lets go of it: finished, or to be claimed again."""

    token: int
    record: Record
    kind: Literal["ran", "unstarted", "requeued", "suspect"] = "ran"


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


def end_jobs(tx: Tx, ended: Ended) -> None:
    """Moves jobs out of the queue, each under its claim's token, or with none under the caller's lock."""
    if sum(jobs.remove(tx, ids, token) for token, ids in ended.ids.items()) != len(ended.rows):
        raise _ClaimLost
    finished.add_rows(tx, ended.rows)


def end_claims(database: Database, batch: Sequence[Release]) -> Sequence[Release]:
    """Writes a batch in one transaction. Returns those that were refused, because their claim is gone."""
    ids: dict[int | None, list[str]] = {}
    for token, group in groupby(batch, attrgetter("token")):
        ids.setdefault(token, []).extend([release.record.id for release in group])
    ended = [release.record for release in batch if release.record.finished_at is not None]
    if len(ids) <= _FEW_CLAIMS and len(ended) == len(batch):
        with suppress(_ClaimLost):
            database.write(partial(end_jobs, ended=Ended(ended, ids)))
            return ()
    return database.write(lambda tx: end_claims_in(tx, batch, database.clock.micros()))


def end_claims_in(tx: Tx, batch: Sequence[Release], now: int) -> list[Release]:
    cancelling = claims.owners(tx, [release.record.id for release in batch], lock=True)
    refused, ended, released, changed = [], [], [], []
    for release in batch:
        record = release.record
        cancel = cancelling.get((record.id, release.token))
        if cancel is None:
            refused.append(release)
        elif record.finished_at is not None:
            ended.append(record)
        elif cancel:
            ended.append(_cancelled(record, now))
        elif release.kind == "unstarted":
            released.append(record.id)
        else:
            changed.append((record, release.kind == "suspect"))
    end_jobs(tx, Ended(ended))
    claims.release(tx, released)
    claims.requeue(tx, changed, now)
    return refused


def cancel(tx: Tx, ids: Sequence[str], now: int) -> tuple[int, int]:
    """Returns how many waiting jobs ended at once, and how many running ones were asked to stop."""
    found = jobs.lock(tx, ids)
    waiting = [_cancelled(record, now) for record, claimed in found if not claimed]
    end_jobs(tx, Ended(waiting))
    jobs.request_cancel(tx, [record.id for record, claimed in found if claimed])
    return len(waiting), len(found) - len(waiting)


def _cancelled(record: Record, now: int) -> Record:
    return replace(record, status="cancelled", finished_at=now)
