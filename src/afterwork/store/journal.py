"""The journal: one row for each operation of a person or a pass. It is never pruned."""

from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

import msgspec
from sqlalchemy import func, select

from afterwork.model.ids import new_id
from afterwork.model.instants import to_datetime
from afterwork.model.results import JournalEntry
from afterwork.store.tables import journal
from afterwork.store.transaction import Tx

ACTIONS = (
    *("archive", "move", "restore", "retry", "import", "rekey", "reconcile"),
    *("purge", "delete", "drop", "erase", "redact", "forget", "hold", "release", "floor", "spare"),
    *("enqueue", "run_now", "cancel", "pause", "resume", "limit", "schedule", "unschedule", "migrate"),
)


@dataclass(frozen=True)
class Operation:
    action: str
    by: str
    at: int
    queue: str | None = None
    reason: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    id: str = field(default_factory=new_id)


def record(tx: Tx, operation: Operation, jobs: int = 0, size: int = 0) -> None:
    """Adds a batch to its operation's row, in the batch's own transaction."""
    row = {
        "id": operation.id,
        "at": operation.at,
        "action": operation.action,
        "actor": operation.by,
        "queue": operation.queue,
        "reason": operation.reason,
        "details": msgspec.json.encode(operation.details).decode(),
        "jobs": jobs,
        "bytes": size,
    }
    tx.execute(tx.dialect.upsert(journal, add=("jobs", "bytes")), row)


def latest(tx: Tx, limit: int | None, offset: int, action: str | None) -> list[JournalEntry]:
    query = select(journal).order_by(journal.c.id.desc()).limit(limit).offset(offset)
    return [
        JournalEntry(
            UUID(row.id),
            to_datetime(row.at),
            row.action,
            row.actor,
            row.reason,
            row.queue,
            row.jobs,
            row.bytes,
            msgspec.json.decode(row.details),
        )
        for row in tx.rows(query.where(journal.c.action == action) if action else query)
    ]


def last_at(tx: Tx, action: str) -> int | None:
    return tx.scalar(select(func.max(journal.c.at)).where(journal.c.action == action))  # type: ignore[no-any-return]
