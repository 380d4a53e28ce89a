"""What stands in the way of deleting: holds, floors, and the epoch that changes with them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Select, or_, select, update

from afterwork.model.filter import Filter
from afterwork.model.ids import new_id
from afterwork.model.ledger import digest_of, new_salt
from afterwork.model.namesakes import ErasedTimes
from afterwork.store import ledger
from afterwork.store import meta as values
from afterwork.store.tables import erased, erased_times, floors, holds, meta
from afterwork.store.transaction import Tx

ALL_QUEUES = "*"

_PAGE = 5000
_EPOCH = select(meta.c.value).where(meta.c.name == "epoch")


class StoredHold(NamedTuple):
    id: str
    filter: Filter
    reason: str
    by: str
    created_at: int


class HoldRow(msgspec.Struct, frozen=True):
    """A hold with its filter as the text that is stored, which no release's way of writing it can change."""

    id: str
    filter: str
    reason: str
    actor: str
    created_at: int
    salt: str | None

    @property
    def digest(self) -> str:
        return digest_of(self.salt, self.id, self.filter, self.reason, self.actor, self.created_at)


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
    wanted = msgspec.json.encode(hold.filter).decode()
    put_hold(tx, HoldRow(hold.id, wanted, hold.reason, hold.by, hold.created_at, new_salt()))


def put_hold(tx: Tx, row: HoldRow) -> None:
    bump_epoch(tx)
    tx.execute(tx.dialect.upsert(holds, replace=HoldRow.__struct_fields__[1:]), msgspec.structs.asdict(row))
    ledger.pending(tx).entry.holds[row.id] = row.digest


def hold_rows(tx: Tx) -> list[HoldRow]:
    return [HoldRow(**row._mapping) for row in tx.rows(select(holds).order_by(holds.c.id))]


def salt_holds(tx: Tx) -> list[HoldRow]:
    for hold_id in tx.column(select(holds.c.id).where(holds.c.salt.is_(None))):
        tx.execute(update(holds).where(holds.c.id == hold_id).values(salt=new_salt()))
    return hold_rows(tx)


def remove_hold(tx: Tx, hold_id: str) -> bool:
    if removed := bool(tx.delete(holds, [hold_id])):
        ledger.pending(tx).entry.released.append(hold_id)
    return removed


def read_floors(tx: Tx) -> dict[str, int]:
    return dict(tx.rows(select(floors.c.queue, floors.c.keep_at_least)))


def set_floor(tx: Tx, queue: str, keep_at_least: int) -> None:
    pending = ledger.pending(tx)
    pending.entry.floors[queue] = keep_at_least
    pending.weakens |= weakens(read_floors(tx), {queue: keep_at_least})
    row = {"queue": queue, "keep_at_least": keep_at_least}
    tx.execute(tx.dialect.upsert(floors, replace=("keep_at_least",)), row)


def read_spared(tx: Tx) -> dict[str, bool]:
    return msgspec.json.decode(values.get(tx, "spared") or "{}", type=dict[str, bool])


def set_spared(tx: Tx, spared: dict[str, bool]) -> None:
    pending, before = ledger.pending(tx), read_spared(tx)
    pending.entry.spared |= dict(spared.items() - before.items())
    pending.weakens |= weakens(before, spared)
    values.put(tx, "spared", msgspec.json.encode(spared).decode())


def remember_erased(tx: Tx, ids: Iterable[str]) -> None:
    if rows := [{"id": job_id} for job_id in ids]:
        tx.execute(tx.dialect.upsert(erased), rows)
        ledger.pending(tx).entry.erased += [row["id"] for row in rows]


def remember_times(tx: Tx, kept: list[ErasedTimes]) -> None:
    if kept:
        rows = [one._asdict() | {"times": msgspec.json.encode(one.times).decode()} for one in kept]
        tx.execute(tx.dialect.upsert(erased_times, replace=("times",)), rows)
        ledger.pending(tx).entry.erased_times += kept


def times_of_erased(tx: Tx, ids: Iterable[str]) -> list[ErasedTimes]:
    return _times(tx, select(erased_times).where(tx.among(erased_times.c.id, ids)))


def all_erased_times(tx: Tx) -> Iterator[ErasedTimes]:
    own, job = erased_times.c.id, erased_times.c.job_id
    query = select(erased_times).order_by(own, job).limit(_PAGE)
    page = _times(tx, query)
    while page:
        yield from page
        page = _times(tx, query.where(own >= page[-1].id, or_(own > page[-1].id, job > page[-1].job_id)))


def _times(tx: Tx, query: Select[Any]) -> list[ErasedTimes]:
    return [ErasedTimes(row.id, row.job_id, tuple(msgspec.json.decode(row.times))) for row in tx.rows(query)]


def erased_ids(tx: Tx) -> Iterator[str]:
    query = select(erased.c.id).order_by(erased.c.id).limit(_PAGE)
    ids = tx.column(query)
    while ids:
        yield from ids
        ids = tx.column(query.where(erased.c.id > ids[-1]))


def weakens(before: Mapping[str, int], changes: Mapping[str, int]) -> bool:
    """Whether these floors, or these values of "never", keep less than before."""
    return any(value < before.get(queue, before.get(ALL_QUEUES, 0)) for queue, value in changes.items())
