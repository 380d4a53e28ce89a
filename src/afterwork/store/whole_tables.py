"""Reads and writes any of Afterwork's tables whole, in the order of its key, and stops others from changing it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from sqlalchemy import ColumnElement, LargeBinary, Table, Text, and_, delete, func, literal, or_, select, text, true

from afterwork.model.segment import BATCH_BYTES
from afterwork.store import tables
from afterwork.store.transaction import Tx

Key = tuple[Any, ...]  # empty before the first row
Row = tuple[Any, ...]

_PAGE = 5000
_FROZEN = "'This Afterwork queue is being moved, or has moved, to another database.'"
_CHANGES = ("insert", "update", "delete")


def portable() -> list[Table]:
    """All but `meta`, and the rows that serve only as locks, which each kind of database keeps in its own way."""
    return [table for table in tables.metadata.sorted_tables if table not in (tables.meta, tables.unique_keys)]


def count(tx: Tx, table: Table) -> int:
    return int(tx.scalar(select(func.count()).select_from(table)))


def count_until(tx: Tx, table: Table, last: Key) -> int:
    return int(tx.scalar(select(func.count()).select_from(table).where(~_after(table, last)))) if last else 0


def last_key(tx: Tx, table: Table) -> Key:
    query = select(*table.primary_key).order_by(*[column.desc() for column in table.primary_key]).limit(1)
    return next(map(tuple, tx.rows(query)), ())


def key_of(table: Table, row: Row) -> Key:
    return tuple(row[table.c.keys().index(column.name)] for column in table.primary_key)


def page_after(tx: Tx, table: Table, after: Key) -> list[Row]:
    """The next rows, up to the one that crosses BATCH_BYTES."""

    def first(limit: int, *columns: Any) -> Sequence[Any]:
        query = select(*columns).select_from(table).where(_after(table, after)).order_by(*table.primary_key)
        return tx.rows(tx.dialect.by_id(query).limit(limit))

    limit = _PAGE
    if sizes := [func.coalesce(func.length(one), 0) for one in table.c if isinstance(one.type, LargeBinary | Text)]:
        totals = accumulate(size for (size,) in first(_PAGE, sum(sizes, literal(0))))
        limit = next((rows for rows, total in enumerate(totals, 1) if total >= BATCH_BYTES), _PAGE)
    return [*map(tuple, first(limit, *table.c))]


def add(tx: Tx, table: Table, rows: list[Row]) -> None:
    tx.insert(table, table.c.keys(), rows)


def empty(tx: Tx, table: Table) -> None:
    tx.execute(delete(table))


def freeze(tx: Tx, table: Table) -> None:
    """The database itself then refuses every change. This waits for the transactions that have made one."""
    name = table.name
    if tx.dialect.name == "postgresql":
        body = f"BEGIN RAISE {_FROZEN}; END"
        tx.execute(text(f"CREATE OR REPLACE FUNCTION afterwork_moved() RETURNS trigger LANGUAGE plpgsql AS $${body}$$"))
        thaw(tx, table)  # PostgreSQL 13 cannot replace a trigger
        when = f"BEFORE {' OR '.join(_CHANGES)} ON {name}"
        tx.execute(text(f"CREATE TRIGGER afterwork_moved {when} EXECUTE FUNCTION afterwork_moved()"))
        return
    for change in _CHANGES:
        trigger = f"{name}_moved_{change}"
        when = f"{trigger} BEFORE {change} ON {name} FOR EACH ROW"
        if tx.dialect.name == "sqlite":
            tx.execute(text(f"CREATE TRIGGER IF NOT EXISTS {when} BEGIN SELECT RAISE(ABORT, {_FROZEN}); END"))
            continue
        if trigger not in _mysql_triggers(tx, table):
            tx.execute(text(f"CREATE TRIGGER {when} SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = {_FROZEN}"))


def thaw(tx: Tx, table: Table) -> None:
    triggers = [f"{table.name}_moved_{change}" for change in _CHANGES]
    if tx.dialect.name == "mysql":  # with a binary log, even dropping one that is not there needs SUPER
        triggers = sorted(_mysql_triggers(tx, table).intersection(triggers))
    for trigger in [f"afterwork_moved ON {table.name}"] if tx.dialect.name == "postgresql" else triggers:
        tx.execute(text(f"DROP TRIGGER IF EXISTS {trigger}"))


def _mysql_triggers(tx: Tx, table: Table) -> set[str]:
    ours = f"trigger_schema = DATABASE() AND event_object_table = '{table.name}'"
    return {name for (name,) in tx.rows(text(f"SELECT trigger_name FROM information_schema.triggers WHERE {ours}"))}


def _after(table: Table, key: Key) -> ColumnElement[bool]:
    """Spelt out, because MariaDB uses no index to compare rows."""
    if not key:
        return true()
    *leading, (last, value) = zip(table.primary_key, key, strict=True)
    condition: ColumnElement[bool] = last > value
    for column, value in reversed(leading):
        condition = and_(column >= value, or_(column > value, condition))
    return condition
