"""The one reader behind every kind of source. It refuses a table that is not as its kind declares."""

import threading
from collections.abc import Sequence
from datetime import UTC, tzinfo
from functools import partial
from typing import Any, Self
from zoneinfo import ZoneInfo

from afterwork.config.sources import SourceSettings
from afterwork.model.errors import ConfigError, SourceError
from afterwork.store.foreign.database import ForeignDatabase
from afterwork.store.foreign.schema import Schema, read_schema, session_zone
from afterwork.store.foreign.table import Child, Ending, ForeignTable, Row, read_column
from afterwork.store.transaction import Tx
from afterwork.transfer.foreign import ForeignParser
from afterwork.transfer.layouts import Layout
from afterwork.transfer.sources.converting import UNSET, Children, Converter
from afterwork.transfer.sources.kinds import KINDS, Kind

# How far below the highest id a referring row may commit late.
_OVERTAKEN = 2000


def kind_of(source: SourceSettings) -> Kind:
    keys = source.keys
    if keys.kind != "table":
        return KINDS[keys.kind]
    return Kind("", Layout({}))


class Reader:
    def __init__(self, source: SourceSettings, max_size: int) -> None:
        if isinstance(source.url, ConfigError):
            raise SourceError(str(source.url).partition("] ")[2])
        self._keys, self._kind = source.keys, kind_of(source)
        self._new_parser = partial(ForeignParser, source.queue, max_size, None, statuses=self._keys.statuses or {})
        self._needed: set[str] = set()
        self._noting = threading.Lock()
        self._referrers_read: dict[str, set[int]] = {}  # by table, the latest ids
        self.database = ForeignDatabase(source.plain_url)

    def __enter__(self) -> Self:
        try:
            self.database.snapshot(self._recognise)
        except BaseException:
            self.database.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.database.close()

    def _recognise(self, tx: Tx) -> None:
        keys, kind = self._keys, self._kind
        name = keys.table or kind.table
        schema = self._schema(tx, name)
        self.zone = keys.timezone or (self._zone_of(tx) if kind.sends_zone else UTC)
        self.parser = self._new_parser(self.zone)
        own = {column: column for column in schema.types}
        named = [one for theirs in (keys.columns or {}).values() for one in theirs]
        self._require(schema, [*kind.layout.lacks(own), *named, *kind.needed_if, *(keys.keep_if or ())])
        self.mapping = kind.layout.mapping(own) | (keys.columns or {})
        beside = name[: name.rfind(".") + 1]  # its other tables are in the same schema
        children = {}
        for table, tie in {**kind.children, **(keys.children or {})}.items():
            column, _, parent_column = tie.partition("=")
            child = self._schema(tx, table if "." in table else beside + table)
            children[table] = Child(child, column.strip(), parent_column.strip() or self.mapping["id"][0])
            self._require(child, [children[table].column])
            self._require(schema, [children[table].parent_column])
        finished: tuple[str, ...] | Ending = self.mapping.get("finished_at", ())
        if events := kind.events:
            self._require(children[events.table].schema, [events.at, events.column])
            finished = Ending(children[events.table], events.at, events.column, events.endings)
        self._referrers = []
        if keys.action == "move":
            for referrer in kind.referrers:
                table = keys.groups_table if keys.kind == "celery" and keys.groups_table else beside + referrer.table
                self._referrers.append((referrer, self._schema(tx, table)))
                self._require(self._referrers[-1][1], ["id", referrer.column])
            self._require_deletable(schema, [*children.values()])
        status = self.mapping.get("status", (None,))[0]
        self.table = ForeignTable(schema, schema.key or self.mapping["id"], status, finished, children)

    def _zone_of(self, tx: Tx) -> tzinfo:
        if tx.dialect.name != "postgresql" or (name := session_zone(tx)) in ("UTC", "Etc/UTC", "GMT"):
            return UTC
        try:
            return ZoneInfo(name)
        except (LookupError, ValueError, OSError):
            raise SourceError(f"The server's time zone {name} is not known here; give the source a timezone.") from None

    def _schema(self, tx: Tx, name: str) -> Schema:
        if not (schema := read_schema(tx, name)).types:
            raise SourceError(f"{self.database.label} has no table {name}.")
        return schema

    def _require(self, schema: Schema, columns: Sequence[str]) -> None:
        if missing := [name for name in columns if name not in schema.types]:
            raise SourceError(f"The table {schema.name} is not recognised: it has no column {', '.join(missing)}.")

    def _require_deletable(self, schema: Schema, children: Sequence[Child]) -> None:
        if not schema.key:
            raise SourceError(f'The table {schema.name} has no primary key, so it allows only action = "copy".')
        if any(child.schema.bare_name == schema.bare_name for child in children):
            raise SourceError(f"The table {schema.name} cannot be its own child: a move would delete other jobs.")
        known = {(one.bare_name, referrer.column) for referrer, one in self._referrers}
        known |= {(child.schema.bare_name, child.column) for child in children}
        for table in (schema, *(child.schema for child in children)):
            for other, columns in table.referrers:
                if table is not schema or known.isdisjoint((other, column) for column in columns):
                    nameable = table is schema and other not in (schema.bare_name, *(name for name, _ in known))
                    raise SourceError(
                        f"The table {other} refers to {table.name} by {', '.join(columns)}, and a move could lose its "
                        f'rows; {"name it under children, or " if nameable else ""}use action = "copy".'
                    )

    def read(self, keys: Sequence[Row]) -> tuple[list[Row], Children]:
        def work(tx: Tx) -> tuple[list[Row], Children]:
            rows = self.table.read(tx, keys)
            return rows, self.table.read_children(tx, rows) if rows else {}

        return self.database.snapshot(work)

    def converter(self, cutoff: int) -> Converter:
        return Converter(self.table, self.mapping, self.parser, self._kind.events, cutoff)

    def free_to_go(self, rows: list[Row]) -> list[Row]:
        """Those that the other queue no longer needs."""
        self.note_needed()
        if self._needed:
            place = self.table.columns.index(self.mapping["id"][0])
            rows = [row for row in rows if str(row[place]) not in self._needed]
        tests = {**dict.fromkeys(self._keys.keep_if or (), _is_set), **self._kind.needed_if}
        for column, is_needed in tests.items():
            place = self.table.columns.index(column)
            rows = [row for row in rows if not is_needed(row[place])]
        return rows

    def note_needed(self) -> set[str]:
        """Reads the referring rows that are new since the last call."""
        with self._noting:
            for referrer, schema in self._referrers:
                seen = self._referrers_read.setdefault(schema.name, set())
                read = partial(read_column, schema=schema, column=referrer.column, without=seen)
                after = max(seen, default=0) - _OVERTAKEN
                while page := self.database.snapshot(partial(read, after=after)):
                    self._needed.update(one for _, value in page if value is not None for one in referrer.ids_in(value))
                    seen.update(number for number, _ in page)
                    after, lowest = page[-1][0], max(seen) - _OVERTAKEN
                    seen -= {number for number in seen if number <= lowest}
        return self._needed


def _is_set(value: Any) -> bool:
    return value not in UNSET
