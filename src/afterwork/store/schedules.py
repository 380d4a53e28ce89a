"""Recurring schedules. A terminated one that was declared in code keeps its row, so that it stays so."""

from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import BigInteger, case, delete, func, literal, select, update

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


def lock_due(tx: Tx, now: int, after: str, limit: int) -> list[Row]:
    """Passes over those that another worker is firing."""
    query = _ROW.where(_ACTIVE, schedules.c.next_at <= now, schedules.c.name > after).order_by(schedules.c.name)
    return [_decode(*row) for row in tx.rows(query.limit(limit).with_for_update(skip_locked=True))]


def any_due(tx: Tx, now: int) -> bool:
    return bool(tx.rows(select(schedules.c.name).where(_ACTIVE, schedules.c.next_at <= now).limit(1)))


def fired_after(tx: Tx, instant: int) -> list[tuple[Row, int]]:
    """Each with the tick that it fired for."""
    query = _ROW.add_columns(schedules.c.last_tick).where(_ACTIVE, schedules.c.fired_at > instant)
    return [(_decode(*row[:-1]), row.last_tick) for row in tx.rows(query)]


def advance(tx: Tx, next_at: Mapping[str, int], now: int, *, fired: bool = True) -> None:
    if next_at:
        column = schedules.c
        following = case({name: literal(at, BigInteger) for name, at in next_at.items()}, value=column.name)
        # In this order, because MySQL lets each assignment see those before it.
        values = ("last_tick", column.next_at if fired else column.last_tick), ("next_at", following), ("fired_at", now)
        tx.execute(update(schedules).where(column.name.in_(next_at)).ordered_values(*values))


def remove(tx: Tx, name: str) -> None:
    tx.execute(delete(schedules).where(schedules.c.name == name))


def _decode(definition: bytes, next_at: int, terminated: str | None) -> Row:
    return Row(Definition.decode(definition), next_at, terminated)
