"""A session that knows its database's dialect. Every query function takes one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sqlalchemy import Column, ColumnElement, Connection, Table

from afterwork.store.dialects.base import Dialect
from afterwork.store.session import Session


class Tx(Session):
    before_commit: "Callable[[Tx], None] | None" = None  # appends to the ledger
    signing_key = ""

    def __init__(self, connection: Connection, dialect: Dialect) -> None:
        self.connection = connection
        self.dialect = dialect

    def insert(self, table: Table, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        """The database's fastest way to add rows."""
        self.dialect.insert(self, table, tuple(columns), rows)

    def among(self, column: Column[Any], ids: Iterable[str]) -> ColumnElement[bool]:
        return self.dialect.among(column, list(ids))

    def delete(self, table: Table, ids: Iterable[str], token: int | None = None) -> int:
        """Deletes by primary key, and with a token only the rows that still carry it."""
        listed = list(ids)
        return self.dialect.delete(self, table, listed, token) if listed else 0
