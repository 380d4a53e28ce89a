"""Objects that are to be deleted from a tier. Nothing else is ever deleted from one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import delete, insert, select, update

from afterwork.model.ids import new_id
from afterwork.model.segment import Segment
from afterwork.store import ledger
from afterwork.store.tables import garbage
from afterwork.store.transaction import Tx

# The writer of a condemned object may still be at work, so its name is swept again for this many seconds.
SLOW_WRITER = 3600

_CONDEMNED = "{}"


class Entry(NamedTuple):
    id: str
    tier: str
    object: str
    # While an object is being written: the version of each segment that it is to replace; empty once condemned.
    replaces: dict[str, int] | None
    operation: str | None  # the purge or erasure that waits for it to go


def record(tx: Tx, objects: Iterable[tuple[str, str]]) -> None:
    if rows := [(new_id(), tier, name) for tier, name in objects]:
        tx.insert(garbage, ("id", "tier", "object"), rows)
        ledger.pending(tx).garbage += [entry_id for entry_id, *_ in rows]


def charge_to(tx: Tx, operation_id: str) -> None:
    """Notes that the operation is not done until the garbage of this transaction is gone."""
    if ids := ledger.pending(tx).garbage:
        tx.execute(tx.dialect.by_id(update(garbage)).where(tx.among(garbage.c.id, ids)).values(operation=operation_id))


def charged(tx: Tx) -> dict[str, int]:
    """How many objects each operation still waits for."""
    query = select(garbage.c.operation, garbage.c.tier, garbage.c.object).where(garbage.c.operation.is_not(None))
    return Counter(operation for operation, *_ in tx.rows(query.distinct()))


def is_charged(tx: Tx, operation_id: str) -> bool:
    return bool(tx.rows(select(garbage.c.id).where(garbage.c.operation == operation_id).limit(1)))


def announce(tx: Tx, entry_id: str, tier: str, name: str, sources: Sequence[Segment]) -> None:
    """Notes an object before it is written, so that a crash cannot leave it behind unknown."""
    replaces = msgspec.json.encode({source.id: source.version for source in sources}).decode()
    tx.execute(insert(garbage).values(id=entry_id, tier=tier, object=name, replaces=replaces))


def condemn(tx: Tx, entry_id: str) -> bool:
    """Rules out that an announced object is ever adopted. False if it already was."""
    return bool(tx.execute(update(garbage).where(garbage.c.id == entry_id).values(replaces=_CONDEMNED)).rowcount)


def adopt(tx: Tx, entry_id: str) -> bool:
    """Withdraws an announcement. False if it was condemned first."""
    announced = garbage.c.id == entry_id, garbage.c.replaces != _CONDEMNED
    return bool(tx.execute(delete(garbage).where(*announced)).rowcount)


def take_over(tx: Tx, tier: str, name: str) -> bool:
    """Takes an object from whoever announced it. False if it is garbage."""
    same = garbage.c.tier == tier, garbage.c.object == name
    tx.execute(delete(garbage).where(*same, garbage.c.replaces != _CONDEMNED))
    return not lists(tx, tier, name)


def lists(tx: Tx, tier: str, name: str) -> bool:
    return bool(tx.rows(select(garbage.c.id).where(garbage.c.tier == tier, garbage.c.object == name).limit(1)))


def forget(tx: Tx, entry_ids: Iterable[str]) -> int:
    return tx.delete(garbage, entry_ids)


def entries(tx: Tx) -> list[Entry]:
    return [
        Entry(row.id, row.tier, row.object, row.replaces and msgspec.json.decode(row.replaces), row.operation)
        for row in tx.rows(select(garbage).order_by(garbage.c.id))
    ]
