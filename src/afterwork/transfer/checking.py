"""Checks the parts of a file, each alone, and turns them into rows of the finished table."""

import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from afterwork.archive.format.segment import Stamp
from afterwork.model.errors import InvalidInput
from afterwork.model.instants import SECOND
from afterwork.model.matching import is_partly_unread
from afterwork.model.namesakes import old_id
from afterwork.model.needles import UNREAD_MARKS, may_be_unread
from afterwork.model.record import Record
from afterwork.store import finished
from afterwork.transfer import cells
from afterwork.transfer.columns import FOREIGN, Columns
from afterwork.transfer.exported import ExportParser
from afterwork.transfer.files import Chunk, JsonReader, Lines
from afterwork.transfer.foreign import ForeignParser, Rows
from afterwork.transfer.intake import alias_in_export, alias_of

_UNREAD_HINTS = [mark.rstrip(b'":') for mark in UNREAD_MARKS]  # which are quicker to look for


class Batch(NamedTuple):
    rows: list[tuple[Any, ...]]  # of the finished table, each beginning with its id and ending with its line
    stamps: list[Stamp | None]
    aliases: list[str | None]


class Repeats:
    """Finds two rows for one run of one job that differ. It keeps 24 bytes of each row."""

    _AT_ONCE = 1_000_000

    def __init__(self, runs: Iterable[int] = (), lines: Iterable[int] = (), numbers: Iterable[int] = ()) -> None:
        self._runs, self._lines, self._numbers = array("q", runs), array("q", lines), array("q", numbers)

    def __len__(self) -> int:
        return len(self._runs)

    def extend(self, more: "Repeats") -> None:
        self._runs += more._runs
        self._lines += more._lines
        self._numbers += more._numbers

    def first_conflict(self) -> tuple[int, int] | None:
        """The numbers of the later row and of the earlier one."""
        conflicts, parts = [], len(self._runs) // self._AT_ONCE + 1
        for part in range(parts):
            own = self._runs if parts == 1 else array("q", [run for run in self._runs if run % parts == part])
            if len(set(own)) == len(own):
                continue
            seen: dict[int, tuple[int, int]] = {}
            for run, line, number in zip(self._runs, self._lines, self._numbers, strict=True):
                if run % parts == part and seen.setdefault(run, (line, number))[0] != line:
                    conflicts.append((max(number, seen[run][1]), min(number, seen[run][1])))
        return min(conflicts, default=None)


class Checked(NamedTuple):
    batch: bytes  # packed
    repeats: Repeats
    unit: str
    unfinished: int
    unparsed: int
    undated: list[tuple[str, str]]  # the id and the old id of each job whose row does not say when it was made
    undated_queues: set[str]
    tasks_in_the_clear: set[str]


class _Parsed(NamedTuple):
    records: list[Record]
    stamps: list[Stamp | None]
    places: Sequence[int]


class Checker:
    def __init__(self, columns: Columns, foreign: ForeignParser) -> None:
        self._json, self._foreign = JsonReader(columns), foreign

    def __call__(self, part: Chunk | Lines) -> list[Checked]:
        return [*map(self._check, self._json.chunks(part) if isinstance(part, Lines) else [part])]

    def _check(self, chunk: Chunk) -> Checked:
        records, stamps, places = self._parse_or_name(chunk)
        rows, unparsed = finished.to_rows(records), 0
        lines = [row[-1] for row in rows]
        if any(map(b"".join([record.payload for record in records]).__contains__, _UNREAD_HINTS)):
            doubtful = (record for record, line in zip(records, lines, strict=True) if may_be_unread(line))
            unparsed = sum(is_partly_unread(record) for record in doubtful if not record.key_id)
        is_dated = chunk.is_export or "created_at" in chunk.rows.mapping
        alias = alias_in_export if chunk.is_export else alias_of
        aliases = [alias(record) if is_dated else None for record in records]
        undated = [] if is_dated else records
        return Checked(
            msgspec.msgpack.encode(Batch(rows, stamps, aliases)),
            Repeats(_runs(records, chunk.is_export), map(zlib.crc32, lines), map(chunk.numbers.__getitem__, places)),
            chunk.unit,
            len(chunk.numbers) - len(records),
            unparsed,
            [(record.id, old_id(record)) for record in undated],
            {record.queue for record in undated},
            {record.task for record in records if not (record.key_id or record.redacted)},
        )

    def _parse_or_name(self, chunk: Chunk) -> _Parsed:
        try:
            return self._parse(chunk, chunk.rows)
        except InvalidInput:
            for at, number in enumerate(chunk.numbers):
                try:
                    self._parse(chunk, chunk.rows.pick([at]))
                except InvalidInput as error:
                    raise InvalidInput(f"{chunk.unit} {number}: {error}") from None
            raise

    def _parse(self, chunk: Chunk, rows: Rows) -> _Parsed:
        if chunk.is_export:
            ours = Rows({name: rows.columns[theirs[0]] for name, theirs in rows.mapping.items()}, {})
            return _Parsed(*ExportParser(chunk.form, self._foreign.max_size, self._foreign.order).parse(ours))
        columns: dict[str, Sequence[Any]] = {name: cells.filled(column) for name, column in rows.columns.items()}
        mapping = {ours: theirs for ours, theirs in rows.mapping.items() if ours in FOREIGN}
        for name in [mapping[one][0] for one in ("payload", "args", "result") if one in mapping]:
            columns[name] = cells.binary(columns[name])
        records, places = self._foreign.parse(Rows(columns, mapping))
        return _Parsed(records, [None] * len(records), places)


def _runs(records: list[Record], is_export: bool) -> Iterator[int]:
    """Numbers, unlike texts, hash alike in every process."""
    for record in records:
        yield hash((int(record.id.replace("-", ""), 16), 0 if is_export else (record.finished_at or 0) // SECOND))
