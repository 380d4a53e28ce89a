"""Turns a batch of a source's rows into jobs. It needs no connection, so another process may do it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC
from typing import Any, NamedTuple

from msgspec import Raw

from afterwork.model.errors import InvalidInput
from afterwork.model.record import Record
from afterwork.store import finished
from afterwork.store.foreign.table import ForeignTable, Row
from afterwork.transfer import cells
from afterwork.transfer.foreign import ForeignParser, Rows
from afterwork.transfer.intake import alias_of
from afterwork.transfer.sources.kinds import Events

Children = dict[str, dict[str, list[Row]]]

UNSET = (None, 0, "", "[]", "{}", "null")


class Converted(NamedTuple):
    places: list[int]  # of each job among the rows
    jobs: list[finished.Row]
    aliases: list[str | None]
    refused: list[str]  # why, for each row that is left out


@dataclass(frozen=True)
class Converter:
    table: ForeignTable
    mapping: Mapping[str, tuple[str, ...]]
    parser: ForeignParser
    events: Events | None
    cutoff: int

    def __call__(self, read: tuple[list[Row], Children]) -> Converted:
        """A row that has gone back to work, or has just run again, is left out without a word."""
        converted = Converted([], [], [], [])
        if read[0]:
            self._add(converted, *read, start=0)
        return converted

    def _add(self, converted: Converted, rows: list[Row], children: Children, start: int) -> None:
        try:
            records, places = self._parse(rows, children)
        except InvalidInput as error:  # a bad row holds up no other
            if half := len(rows) // 2:
                self._add(converted, rows[:half], children, start)
                self._add(converted, rows[half:], children, start + half)
            else:
                own_id = rows[0][self.table.columns.index(self.mapping["id"][0])]
                converted.refused.append(f"id {own_id!r:.200}: {error}")
            return
        due = [at for at, record in enumerate(records) if (record.finished_at or 0) <= self.cutoff + 1000]
        records = [*map(records.__getitem__, due)]
        converted.places.extend([start + places[at] for at in due])
        converted.jobs.extend(finished.to_rows(records))
        converted.aliases.extend(map(alias_of, records))

    def _parse(self, rows: list[Row], children: Children) -> tuple[list[Record], Sequence[int]]:
        table, mapping = self.table, dict(self.mapping)
        columns: dict[str, Sequence[Any]] = dict(zip(table.columns, zip(*rows, strict=True), strict=False))
        mapped = {names[0] for names in mapping.values()}
        for name in table.columns:
            if name not in mapped and table.schema.form(name) == "json" and table.schema.dialect != "sqlite":
                columns[name] = [None if text in UNSET else Raw(text) for text in columns[name]]
        for name in mapping.get("errors", ()):
            columns[name] = [None if text in UNSET else cells.unwrap(text) for text in columns[name]]
        for name in table.columns if self.parser.zone is not UTC else ():
            if table.schema.dialect == "mysql" and table.schema.types[name] == "timestamp":  # which is read in UTC
                columns[name] = [text and f"{text}+00:00" for text in columns[name]]
        for name, child in table.children.items():
            each, fields = table.children_of(rows, name, children[name]), [*child.schema.types]
            columns[name] = [own and [dict(zip(fields, one, strict=True)) for one in own] for own in each]
        if not (events := self.events):
            return self.parser.parse(Rows(columns, mapping))
        timed = [[one for one in own or () if one[events.at]] for own in columns[events.table]]
        instants = iter(cells.times([one[events.at] for own in timed for one in own], events.at))
        lives = [[(one[events.column], next(instants)) for one in own] for own in timed]
        columns["created_at"] = [own[0][events.at] if own else None for own in timed]
        columns["finished_at"] = [
            next((one[events.at] for one in reversed(own) if one[events.column] in events.endings), None)
            for own in timed
        ]
        records, places = self.parser.parse(
            Rows(columns, mapping | {"created_at": ("created_at",), "finished_at": ("finished_at",)})
        )
        for record, at in zip(records, places, strict=True):
            events.attempts(record, lives[at])
        return records, places
