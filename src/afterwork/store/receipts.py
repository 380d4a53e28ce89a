"""What was taken from each source. A receipt outlives its jobs, so that a job which was purged is not taken again."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sqlalchemy import func, select

from afterwork.model.ledger import RECEIPT_SIZE, Receipt
from afterwork.store import ledger
from afterwork.store.tables import receipts
from afterwork.store.transaction import Tx

_COLUMNS = ("id", "source", "hour", "jobs", "weight", "digests")


class Total(NamedTuple):
    jobs: int
    weight: int


def add(tx: Tx, added: Sequence[Receipt]) -> None:
    _insert(tx, added)
    if entered := [one for one in added if one.segment]:
        ledger.pending(tx).entry.receipts += entered


def restore(tx: Tx, kept: Sequence[Receipt], void: Iterable[Receipt]) -> None:
    present = set(tx.column(select(receipts.c.id).where(tx.among(receipts.c.id, [one.id for one in kept]))))
    _insert(tx, [one for one in kept if one.id not in present])
    tx.delete(receipts, [one.id for one in void])


def by_hour(tx: Tx, source: str, first_hour: int) -> dict[int, Total]:
    query = select(receipts.c.hour, func.sum(receipts.c.jobs), func.sum(receipts.c.weight)).group_by(receipts.c.hour)
    rows = tx.rows(query.where(receipts.c.source == source, receipts.c.hour >= first_hour))
    return {hour: Total(int(jobs), int(weight)) for hour, jobs, weight in rows}


def digests(tx: Tx, source: str, hour: int) -> set[bytes]:
    found = b"".join(tx.column(select(receipts.c.digests).where(receipts.c.source == source, receipts.c.hour == hour)))
    return {found[at : at + RECEIPT_SIZE] for at in range(0, len(found), RECEIPT_SIZE)}


def _insert(tx: Tx, added: Sequence[Receipt]) -> None:
    rows = [(one.id, one.source, one.hour, len(one.digests) // RECEIPT_SIZE, one.weight, one.digests) for one in added]
    if rows:
        tx.insert(receipts, _COLUMNS, rows)
