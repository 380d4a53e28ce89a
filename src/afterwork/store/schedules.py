"""Recurring schedules. A terminated one that was declared in code keeps its row, so that it stays so."""

from typing import NamedTuple

from sqlalchemy import delete, func, select, update

from afterwork.model.schedule import Definition
from afterwork.store.tables import schedules
from afterwork.store.transaction import Tx


class Row(NamedTuple):
    definition: Definition
    next_at: int
    terminated: str | None


_ROW = select(schedules.c.definition, schedules.c.next_at, schedules.c.terminated)
_ACTIVE = schedules.c.terminated.is_(None)


def active(tx: Tx, due_by: int | None = None) -> list[Row]:
    query = _ROW.where(_ACTIVE) if due_by is None else _ROW.where(_ACTIVE, schedules.c.next_at <= due_by)
    return [_decode(*row) for row in tx.rows(query.order_by(schedules.c.name))]


def removed(tx: Tx) -> list[str]:
    return tx.column(select(schedules.c.name).where(schedules.c.terminated == "removed"))


def next_due(tx: Tx, after: int) -> int | None:
    return tx.scalar(select(func.min(schedules.c.next_at)).where(_ACTIVE, schedules.c.next_at > after))  # type: ignore[no-any-return]


def lock(tx: Tx, name: str) -> Row | None:
    rows = tx.rows(_ROW.where(schedules.c.name == name).with_for_update())
    return _decode(*rows[0]) if rows else None


def put(tx: Tx, row: Row, *, replace: bool = True) -> None:
    values = {"definition": row.definition.encode(), "next_at": row.next_at, "terminated": row.terminated}
    statement = tx.dialect.upsert(schedules, replace=tuple(values) if replace else ())
    tx.execute(statement, {"name": row.definition.name, **values})


def advance(tx: Tx, name: str, next_at: int) -> None:
    tx.execute(update(schedules).where(schedules.c.name == name).values(next_at=next_at))


def remove(tx: Tx, name: str) -> None:
    tx.execute(delete(schedules).where(schedules.c.name == name))


def _decode(definition: bytes, next_at: int, terminated: str | None) -> Row:
    return Row(Definition.decode(definition), next_at, terminated)
