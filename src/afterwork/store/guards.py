"""What stands in the way of deleting: holds, floors, and the epoch that changes with them."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from sqlalchemy import insert, select, update

from afterwork.model.filter import Filter
from afterwork.model.ids import new_id
from afterwork.store import meta as values
from afterwork.store.tables import erased, floors, holds, meta
from afterwork.store.transaction import Tx

ALL_QUEUES = "*"

_EPOCH = select(meta.c.value).where(meta.c.name == "epoch")


class StoredHold(NamedTuple):
    id: str
    filter: Filter
    reason: str
    by: str
    created_at: int


def epoch(tx: Tx, *, pin: bool = False) -> str:
    """With `pin`, no hold or floor can change until the transaction ends."""
    return str(tx.scalar(_EPOCH.with_for_update(read=True) if pin else _EPOCH))


def bump_epoch(tx: Tx) -> None:
    tx.execute(update(meta).where(meta.c.name == "epoch").values(value=new_id()))


def read_holds(tx: Tx) -> list[StoredHold]:
    """A filter key from a newer release is left out, which can only make a hold cover more."""
    return [
        StoredHold(row.id, msgspec.json.decode(row.filter, type=Filter), row.reason, row.actor, row.created_at)
        for row in tx.rows(select(holds).order_by(holds.c.id))
    ]


def add_hold(tx: Tx, hold: StoredHold) -> None:
    bump_epoch(tx)
    wanted = msgspec.json.encode(hold.filter).decode()
    row = {"id": hold.id, "filter": wanted, "reason": hold.reason, "actor": hold.by, "created_at": hold.created_at}
    tx.execute(insert(holds), row)


def remove_hold(tx: Tx, hold_id: str) -> bool:
    return bool(tx.delete(holds, [hold_id]))


def read_floors(tx: Tx) -> dict[str, int]:
    return dict(tx.rows(select(floors.c.queue, floors.c.keep_at_least)))


def set_floor(tx: Tx, queue: str, keep_at_least: int) -> None:
    row = {"queue": queue, "keep_at_least": keep_at_least}
    tx.execute(tx.dialect.upsert(floors, replace=("keep_at_least",)), row)


def read_spared(tx: Tx) -> dict[str, bool]:
    return msgspec.json.decode(values.get(tx, "spared") or "{}", type=dict[str, bool])


def set_spared(tx: Tx, spared: dict[str, bool]) -> None:
    values.put(tx, "spared", msgspec.json.encode(spared).decode())


def remember_erased(tx: Tx, ids: Iterable[str]) -> None:
    if rows := [{"id": job_id} for job_id in ids]:
        tx.execute(tx.dialect.upsert(erased), rows)
