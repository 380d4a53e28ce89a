"""Statements about a list of ids, compiled once. Building one takes longer than the database needs to run it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from afterwork.store.dialects.base import Compiled, Dialect
from afterwork.store.transaction import Tx


class Statement:
    """Decorates a function that builds the statement, with its list in the parameter `ids`."""

    def __init__(self, build: Callable[[Dialect], Any]) -> None:
        self._build = build
        self._compiled: dict[str, Compiled] = {}

    def __call__(self, tx: Tx, ids: Iterable[str], **params: Any) -> Sequence[Any]:
        listed = list(ids)
        return self.run(tx, ids=tx.dialect.id_list(listed), **params) if listed else ()

    def run(self, tx: Tx, **params: Any) -> Sequence[Any]:
        dialect = tx.dialect
        if dialect.name not in self._compiled:
            self._compiled[dialect.name] = dialect.compile(self._build(dialect))
        cursor = dialect.change(tx, self._compiled[dialect.name], params)
        return cursor.fetchall() if cursor.description else ()
