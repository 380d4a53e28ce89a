"""Records how claimed jobs ended, and cancels unfinished ones."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from afterwork.model.record import Record
from afterwork.store import claims, finished, jobs
from afterwork.store.database import Database
from afterwork.store.transaction import Tx

# Up to this many claims, deleting each one's jobs under its token beats reading the tokens first.
_FEW_CLAIMS = 4


class Release(Struct, gc=False):
    token: int
    record: Record
    kind: Literal["ran", "unstarted", "requeued", "suspect"] = "ran"


class _ClaimLost(Exception):
    pass


def end_claims(database: Database, batch: Sequence[Release]) -> Sequence[Release]:
    """Writes a batch in one transaction. Returns those that were refused, because their claim is gone."""
    by_token: dict[int, list[str]] = {}
    for token, group in groupby(batch, attrgetter("token")):
        by_token.setdefault(token, []).extend([release.record.id for release in group])
    ended = [release.record for release in batch if release.record.finished_at is not None]
    if len(by_token) <= _FEW_CLAIMS and len(ended) == len(batch):
        rows = finished.to_rows(ended)  # before any lock is taken

        def finish_all(tx: Tx) -> None:
            if sum(jobs.remove(tx, ids, token) for token, ids in by_token.items()) != len(batch):
                raise _ClaimLost
            finished.add_rows(tx, rows)

        with suppress(_ClaimLost):
            database.write(finish_all)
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
    _finish(tx, ended)
    claims.release(tx, released)
    claims.requeue(tx, changed, now)
    return refused


def cancel(tx: Tx, ids: Sequence[str], now: int) -> tuple[int, int]:
    """Returns how many waiting jobs ended at once, and how many running ones were asked to stop."""
    found = jobs.lock(tx, ids)
    waiting = [_cancelled(record, now) for record, claimed in found if not claimed]
    _finish(tx, waiting)
    jobs.request_cancel(tx, [record.id for record, claimed in found if claimed])
    return len(waiting), len(found) - len(waiting)


def _cancelled(record: Record, now: int) -> Record:
    return replace(record, status="cancelled", finished_at=now)


def _finish(tx: Tx, records: list[Record]) -> None:
    jobs.remove(tx, [record.id for record in records])
    finished.add(tx, records)
