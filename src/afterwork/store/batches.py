"""Each batch's counters.

A running member adds to the total with a row in `batch_additions`, so that its open transaction holds up no other.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import func, select

from afterwork.model.ids import new_id
from afterwork.model.instants import SECOND
from afterwork.model.status import OpenBatches
from afterwork.store.dialects.base import Dialect
from afterwork.store.statements import Statement
from afterwork.store.tables import additions_by_batch, batch_additions, batches
from afterwork.store.transaction import Tx


class BatchRow(Struct):
    id: str
    name: str
    created_at: int
    total: int = 0
    completed: int = 0
    failed: int = 0
    cancelled_at: int | None = None
    finished_at: int | None = None
    outcome: str | None = None
    last_job_id: str | None = None  # a member that has ended; while that is kept, so is the batch

    @property
    def unfinished(self) -> int:
        return self.total - self.completed - self.failed

    def conclude(self, now: int) -> None:
        """Finishes the batch or opens it again, as its counters say."""
        if self.unfinished > 0:
            self.finished_at = self.outcome = None
        else:
            self.finished_at = now
            self.outcome = "cancelled" if self.cancelled_at else "failed" if self.failed else "completed"


COLUMNS = BatchRow.__struct_fields__
ADDITION_COLUMNS = ("id", "batch_id", "jobs")

_OPEN = batches.c.finished_at.is_(None)


def lock(tx: Tx, ids: Iterable[str]) -> list[BatchRow]:
    return [BatchRow(*row) for row in _lock(tx, ids)]


def save(tx: Tx, rows: Sequence[BatchRow]) -> None:
    if rows:
        tx.execute(tx.dialect.upsert(batches, replace=COLUMNS[3:]), [*map(asdict, rows)])


def take_additions(tx: Tx, rows: Sequence[BatchRow]) -> None:
    """Brings the totals of locked batches up to date."""
    tx.delete(batch_additions, _count_additions(tx, rows))


def add_members(tx: Tx, batch_ids: Sequence[str]) -> None:
    """One for each id, to those batches that are stored."""
    added = Counter(batch_ids)
    if rows := [(new_id(), batch_id, added[batch_id]) for batch_id in (existing(tx, added) if added else ())]:
        tx.insert(batch_additions, ADDITION_COLUMNS, rows)


def existing(tx: Tx, ids: Iterable[str]) -> set[str]:
    return set(tx.column(select(batches.c.id).where(tx.among(batches.c.id, ids))))


def cancelled(tx: Tx, ids: Iterable[str]) -> set[str]:
    return {batch_id for batch_id, at in _cancellations(tx, ids) if at}


def get(tx: Tx, batch_id: str) -> BatchRow | None:
    return next(iter(_read(tx, select(batches).where(batches.c.id == batch_id))), None)


def page(tx: Tx, limit: int, after: str | None, newest_first: bool, unfinished: bool = False) -> list[BatchRow]:
    key = batches.c.id
    query = (
        select(batches).where(*[_OPEN] if unfinished else []).order_by(key.desc() if newest_first else key).limit(limit)
    )
    return _read(tx, query.where(key < after if newest_first else key > after) if after else query)


def open_totals(tx: Tx, now: int) -> OpenBatches:
    sums = map(func.sum, (batches.c.total, batches.c.completed, batches.c.failed))
    query = select(func.count(), *sums, now - func.min(batches.c.created_at)).where(_OPEN)
    count, total, completed, failed, age = (int(value or 0) for value in tx.rows(query)[0])
    added = select(func.sum(batch_additions.c.jobs)).join(batches, batches.c.id == batch_additions.c.batch_id)
    total += int(tx.scalar(added.where(_OPEN)) or 0)
    return OpenBatches(count, completed, failed, total - completed - failed, max(age, 0) / SECOND)


def remove(tx: Tx, batch_id: str) -> None:
    tx.delete(batch_additions, [addition_id for addition_id, _, _ in _additions(tx, [batch_id])])
    tx.delete(batches, [batch_id])


def _read(tx: Tx, query: Any) -> list[BatchRow]:
    rows = [BatchRow(*row) for row in tx.rows(query)]
    _count_additions(tx, rows)
    return rows


def _count_additions(tx: Tx, rows: Sequence[BatchRow]) -> list[str]:
    additions, added = _additions(tx, [row.id for row in rows]), Counter[str]()
    for _, batch_id, jobs in additions:
        added[batch_id] += jobs
    for row in rows:
        row.total += added[row.id]
    return [addition_id for addition_id, _, _ in additions]


@Statement
def _lock(dialect: Dialect) -> Any:
    query = select(batches).where(dialect.among_listed(batches.c.id, "ids"))
    return dialect.by_id(query).order_by(batches.c.id).with_for_update()


@Statement
def _cancellations(dialect: Dialect) -> Any:
    return dialect.by_id(select(batches.c.id, batches.c.cancelled_at)).where(dialect.among_listed(batches.c.id, "ids"))


@Statement
def _additions(dialect: Dialect) -> Any:
    query = select(batch_additions).where(dialect.among_listed(batch_additions.c.batch_id, "ids"))
    return dialect.using(query, additions_by_batch)
