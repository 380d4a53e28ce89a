"""Decides what an attempt makes of a job, and ends jobs. Every job that ends goes through `end_jobs`."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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


def add_attempt(
    record: Record, attempt: AttemptRecord, *, counts: bool, may_retry: bool = True, next_run: Callable[[], int | None]
) -> None:
    """`counts` is whether it goes against `max_attempts`. `next_run` is asked only if the job is to run again."""
    record.attempts += (attempt,)
    record.spent += counts
    if attempt.outcome in ("completed", "cancelled"):
        record.status = attempt.outcome
    elif not may_retry:
        record.status = "failed"
    elif counts and record.spent >= record.max_attempts:
        record.status = "timed_out" if attempt.outcome == "timed_out" else "dead"
    else:
        record.run_at = next_run()
        return
    record.finished_at = attempt.finished_at


def end_jobs(tx: Tx, by_token: Mapping[int | None, Sequence[Record]]) -> None:
    """Moves finished jobs out of the queue: each under its claim's token, or with None under the caller's lock."""
    for token, records in by_token.items():
        if jobs.remove(tx, [record.id for record in records], token) != len(records):
            raise _ClaimLost
    finished.add(tx, [record for records in by_token.values() for record in records])


def end_claims(database: Database, batch: Sequence[Release]) -> Sequence[Release]:
    """Writes a batch in one transaction. Returns those that were refused, because their claim is gone."""
    by_token: dict[int | None, list[Record]] = {release.token: [] for release in batch}
    if len(by_token) <= _FEW_CLAIMS and all(release.record.finished_at for release in batch):
        for release in batch:
            by_token[release.token].append(release.record)
        with suppress(_ClaimLost):
            database.write(lambda tx: end_jobs(tx, by_token))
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
    end_jobs(tx, {None: ended})
    claims.release(tx, released)
    claims.requeue(tx, changed, now)
    return refused


def cancel(tx: Tx, ids: Sequence[str], now: int) -> tuple[int, int]:
    """Returns how many waiting jobs ended at once, and how many running ones were asked to stop."""
    found = jobs.lock(tx, ids)
    waiting = [_cancelled(record, now) for record, claimed in found if not claimed]
    end_jobs(tx, {None: waiting})
    jobs.request_cancel(tx, [record.id for record, claimed in found if claimed])
    return len(waiting), len(found) - len(waiting)


def _cancelled(record: Record, now: int) -> Record:
    return replace(record, status="cancelled", finished_at=now)
