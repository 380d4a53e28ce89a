"""Per-queue controls that hold across workers: pause, a concurrency limit and a rate limit.

An operator's limit stands over the configured one until it is lifted.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import func, select, update

from afterwork.model.ids import new_id
from afterwork.store import meta
from afterwork.store.tables import queues
from afterwork.store.transaction import Tx

LIMITS = ("concurrency", "rate")
concurrency, rate = (func.coalesce(queues.c[name], queues.c[f"configured_{name}"]).label(name) for name in LIMITS)
# The row of `meta` that changes with any control, so that workers need not read them all to notice.
STAMP = "queue_controls"

_IN_FORCE = select(queues.c.name, queues.c.paused, concurrency, rate, queues.c.next_start)


def read_all(tx: Tx) -> Sequence[Any]:
    return tx.rows(_IN_FORCE)


def put(tx: Tx, name: str, values: Mapping[str, Any]) -> None:
    meta.put(tx, STAMP, new_id())
    before = tx.scalar(select(rate).where(queues.c.name == name))
    tx.execute(tx.dialect.upsert(queues, replace=tuple(values)), {"name": name, **values})
    if tx.scalar(select(rate).where(queues.c.name == name)) != before:
        set_next_start(tx, name, None)  # the old rate has no say in when the next job starts
    tx.dialect.notify(tx)


def configure(tx: Tx, configured: Mapping[str, Mapping[str, Any]]) -> None:
    stored = {row.name: row._mapping for row in tx.rows(select(queues).where(queues.c.name.in_(configured)))}
    for name, limits in configured.items():
        row, changes = stored.get(name, {}), {}
        for key, value in limits.items():
            if row.get(f"configured_{key}") != value:
                changes[f"configured_{key}"] = value
                # Version 1 kept both kinds in one column.
                changes |= {key: None} if row.get(f"configured_{key}") is None and row.get(key) == value else {}
        if changes:
            put(tx, name, changes)


def try_lock(tx: Tx, name: str) -> Any:
    """The queue's controls and the database's time, or None while another worker claims from it."""
    query = _IN_FORCE.add_columns(tx.dialect.now.label("now")).where(queues.c.name == name)
    return tx.execute(query.with_for_update(skip_locked=True)).first()


def set_next_start(tx: Tx, name: str, at: int | None) -> None:
    tx.execute(update(queues).where(queues.c.name == name).values(next_start=at))
