"""The journal: one row for each operation of a person or a pass. It is never pruned."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any
from uuid import UUID

import msgspec
from sqlalchemy import func, select, update

from afterwork.model.ids import new_id
from afterwork.model.instants import to_datetime
from afterwork.model.ledger import Ending, Line
from afterwork.model.results import JournalEntry
from afterwork.store import garbage, ledger
from afterwork.store.dialects.base import Compiled, Dialect
from afterwork.store.tables import journal
from afterwork.store.transaction import Tx

_PAGE = 1000
_ROWS = select(journal.c.ending, *[journal.c[name] for name in Line.__struct_fields__])

ACTIONS = (
    *("archive", "move", "restore", "retry", "import", "export", "rekey", "reconcile"),
    *("purge", "delete", "drop", "erase", "redact", "forget", "hold", "release", "floor", "spare"),
    *("enqueue", "run_now", "approve", "cancel", "pause", "resume", "limit", "schedule", "unschedule", "migrate"),
    *("relocate", "cancel_move"),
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

    def line(self, jobs: int = 0, size: int = 0) -> Line:
        details = msgspec.json.encode(self.details).decode()
        return Line(self.id, self.at, self.action, self.by, jobs, size, details, self.queue, self.reason)


def record(tx: Tx, operation: Operation, jobs: int = 0, size: int = 0) -> None:
    """Adds a batch to its operation's row, in the batch's own transaction."""
    line = operation.line(jobs, size)
    tx.dialect.change(tx, _add_line(tx.dialect), msgspec.structs.asdict(line))
    ledger.pending(tx).entry.lines.append(line)


@lru_cache(16)
def _add_line(dialect: Dialect) -> Compiled:
    return dialect.compile(dialect.upsert(journal, add=("jobs", "bytes")), Line.__struct_fields__)


def lock_ending(tx: Tx, operation_id: str) -> Ending:
    return (
        _ending(tx.scalar(select(journal.c.ending).where(journal.c.id == operation_id).with_for_update())) or Ending()
    )


def set_ending(tx: Tx, operation_id: str, ending: Ending) -> None:
    text = msgspec.json.encode(ending).decode()
    if tx.execute(update(journal).where(journal.c.id == operation_id).values(ending=text)).rowcount:
        ledger.pending(tx).entry.endings[operation_id] = ending


def note_left(tx: Tx, operation_id: str, left: dict[str, int]) -> None:
    """Notes the jobs that an operation should have destroyed and did not, by cause."""
    ending = lock_ending(tx, operation_id)
    if (left := {why: jobs for why, jobs in left.items() if jobs}) != ending.left:
        set_ending(tx, operation_id, Ending(left, ending.done_at))


def rows(tx: Tx) -> Iterator[tuple[Line, Ending | None]]:
    query = _ROWS.order_by(journal.c.id).limit(_PAGE)
    found = tx.rows(query)
    while found:
        yield from ((Line(*line), _ending(ending)) for ending, *line in found)
        found = tx.rows(query.where(journal.c.id > found[-1].id))


def put(tx: Tx, line: Line, ending: Ending | None) -> None:
    """Makes a row what the ledger says that it is."""
    row = msgspec.structs.asdict(line) | {"ending": ending and msgspec.json.encode(ending).decode()}
    tx.execute(tx.dialect.upsert(journal, replace=tuple(row)[1:]), row)


def latest(tx: Tx, limit: int | None, offset: int, action: str | None) -> list[JournalEntry]:
    query = _ROWS.order_by(journal.c.id.desc()).limit(limit).offset(offset)
    found = tx.rows(query.where(journal.c.action == action) if action else query)
    files = garbage.charged(tx)
    return [to_entry(Line(*line), _ending(ending), files.get(line[0], 0)) for ending, *line in found]


def to_entry(line: Line, ending: Ending | None = None, files: int = 0) -> JournalEntry:
    ending = ending or Ending()
    return JournalEntry(
        UUID(line.id),
        to_datetime(line.at),
        line.action,
        line.actor,
        line.reason,
        line.queue,
        line.jobs,
        line.bytes,
        msgspec.json.decode(line.details),
        ending.left | ({"files": files} if files else {}),
        None if files or ending.left else to_datetime(ending.done_at),
    )


def last_at(tx: Tx, action: str) -> int | None:
    return tx.scalar(select(func.max(journal.c.at)).where(journal.c.action == action))  # type: ignore[no-any-return]


def _ending(text: str | None) -> Ending | None:
    return msgspec.json.decode(text, type=Ending) if text else None
