"""A session that knows its database's dialect. Every query function takes one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Table

from afterwork.store.dialects.base import Dialect
from afterwork.store.session import Session


class Tx(Session):
    before_commit: "Callable[[Tx], None] | None" = None  # appends to the ledger
    signing_key = ""
    is_kept = False  # whoever set this returns the connection to the pool

    def __init__(self, connection: Connection, dialect: Dialect, pool: object = None) -> None:
        self._connection, self.pool = connection, pool
        self.dialect = dialect

    def insert(self, table: Table, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """The database's fastest way to add rows."""
        self.dialect.insert(self, table, tuple(columns), rows)

    def among(self, column: Column[Any], ids: Iterable[str]) -> ColumnElement[bool]:
        return self.dialect.among(column, list(ids))

    def delete(self, table: Table, ids: Iterable[str], **only: int | None) -> int:
        """Deletes by primary key, and of those rows `only` the ones that have these values."""
        listed = list(ids)
        return self.dialect.delete(self, table, listed, only) if listed else 0
