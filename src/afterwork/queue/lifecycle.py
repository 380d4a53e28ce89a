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


class Settlement(Struct, gc=False):
    token: int
    record: Record
    kind: Literal["ran", "unstarted", "requeued", "suspect"] = "ran"


class _ClaimLost(Exception):
    pass


def settle(database: Database, batch: Sequence[Settlement]) -> Sequence[Settlement]:
    """Writes a batch in one transaction. Returns those that were refused, because their claim is gone."""
    by_token: dict[int, list[str]] = {}
    for token, group in groupby(batch, attrgetter("token")):
        by_token.setdefault(token, []).extend([settlement.record.id for settlement in group])
    ended = [settlement.record for settlement in batch if settlement.record.finished_at is not None]
    if len(by_token) <= _FEW_CLAIMS and len(ended) == len(batch):
        rows = finished.to_rows(ended)  # before any lock is taken

        def finish_all(tx: Tx) -> None:
            if sum(jobs.remove(tx, ids, token) for token, ids in by_token.items()) != len(batch):
                raise _ClaimLost
            finished.add_rows(tx, rows)

        with suppress(_ClaimLost):
            database.write(finish_all)
            return ()
    return database.write(lambda tx: settle_in(tx, batch, database.clock.micros()))


def settle_in(tx: Tx, batch: Sequence[Settlement], now: int) -> list[Settlement]:
    cancelling = claims.owners(tx, [settlement.record.id for settlement in batch], lock=True)
    refused, ended, released, changed = [], [], [], []
    for settlement in batch:
        record = settlement.record
        cancel = cancelling.get((record.id, settlement.token))
        if cancel is None:
            refused.append(settlement)
        elif record.finished_at is not None:
            ended.append(record)
        elif cancel:
            ended.append(_cancelled(record, now))
        elif settlement.kind == "unstarted":
            released.append(record.id)
        else:
            changed.append((record, settlement.kind == "suspect"))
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
