"""Reads a CSV, JSON Lines or Parquet file in chunks of rows, with the line on which each row starts."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from afterwork.archive.format.columns import COLUMNS
from afterwork.model.errors import InvalidInput, needs_extra
from afterwork.model.segment import BATCH_BYTES
from afterwork.transfer import cells
from afterwork.transfer.columns import REQUIRED, Columns, Matched
from afterwork.transfer.foreign import Rows

MAX_LINE_CHARACTERS = 64 << 20

_CHUNK_ROWS = 2000
_LINES_ABOVE_HEADER = 50
_SEPARATORS = ",;\t|"


class Chunk(NamedTuple):
    """Rows that have the same columns."""

    rows: Rows
    numbers: Sequence[int]
    form: str  # "csv", "json" or "parquet"
    is_export: bool

    @property
    def unit(self) -> str:
        return "row" if self.form == "parquet" else "line"


def read_chunks(path: Path, columns: Columns) -> Iterator[Chunk]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _parquet_chunks(path)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            yield from _json_chunks(path, columns)
        elif suffix in (".csv", ".tsv", ".txt"):
            yield from _csv_chunks(path, columns)
        else:
            raise InvalidInput("its name must end in .jsonl, .csv or .parquet.")
    except OSError as error:
        raise InvalidInput(f"it cannot be read: {error.strerror or error}.") from None


class _Lines:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.read = 0  # characters

    def __iter__(self) -> Iterator[str]:
        # Undecodable bytes become lone surrogates, so that the message can name their line.
        with self._path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS + 1), ""), 1):
                self.read += (size := len(line))
                if size > MAX_LINE_CHARACTERS:
                    raise InvalidInput(f"line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
                try:
                    _ = line.isascii() or line.encode()
                except UnicodeEncodeError:
                    raise InvalidInput(f"line {number} is not UTF-8 text; save the file as UTF-8.") from None
                yield line


def _json_chunks(path: Path, columns: Columns) -> Iterator[Chunk]:
    match, source, end, count = lru_cache(256)(columns.match), _Lines(path), BATCH_BYTES, 0
    shapes: dict[tuple[str, ...], tuple[list[int], list[Iterable[Any]]]] = {}

    def chunks() -> Iterator[Chunk]:
        for names, (numbers, rows) in shapes.items():
            try:
                matched = match(names)
            except InvalidInput as error:
                raise InvalidInput(f"line {numbers[0]}: {error}") from None
            if missing := [name for name in columns.missing(matched) if name in REQUIRED[:3]]:
                raise InvalidInput(
                    f"line {numbers[0]} has no {', '.join(missing)}; --column names another key for one."
                )
            yield from _chunks(names, matched, rows, numbers, "json")

    for number, line in enumerate(source, 1):
        try:
            given = cells.decode(line)
            if type(given) is not dict:
                raise ValueError("it is another kind of value")
        except cells.NOT_JSON as error:
            if line.isspace():
                continue
            raise InvalidInput(f"line {number} is not one whole JSON object ({error}).") from None
        if "model" in given and isinstance(given.get("fields"), dict):  # Django's dumpdata
            given = given["fields"] | ({"id": given["pk"]} if isinstance(given.get("pk"), str) else {})
        numbers, rows = shapes.get(names := tuple(given)) or shapes.setdefault(names, ([], []))
        numbers.append(number)
        rows.append(given.values())
        if (count := count + 1) == _CHUNK_ROWS or source.read >= end:
            yield from chunks()
            shapes, end, count = {}, source.read + BATCH_BYTES, 0
    yield from chunks()


def _csv_chunks(path: Path, columns: Columns) -> Iterator[Chunk]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    source = _Lines(path)
    lines = iter(source)
    skipped, separator, first = _find_header(lines, columns)
    reader = csv.reader(chain([first], lines), delimiter=separator, strict=True, skipinitialspace=True)
    number, end = skipped + 1, BATCH_BYTES
    rows: list[list[str]] = []
    numbers: list[int] = []
    try:
        header = next(reader)
        matched = columns.match(header)
        width = max(at for at, name in enumerate(header, 1) if name.strip())
        names = [name if header.count(name) == 1 else f"{name} ({at})" for at, name in enumerate(header, 1)]
        number = skipped + reader.line_num + 1
        for row in reader:
            if row and (row[0].strip() or any(cell.strip() for cell in row)) and row != header:
                if len(row) != len(header):
                    if len(row) < width or any(cell.strip() for cell in row[len(header) :]):
                        raise InvalidInput(f"line {number} has {len(row)} values, but the header has {width}.")
                    row = [*row, *[""] * len(header)][: len(header)]
                rows.append(row)
                numbers.append(number)
                if len(rows) == _CHUNK_ROWS or source.read >= end:
                    yield from _chunks(names, matched, rows, numbers, "csv")
                    rows, numbers, end = [], [], source.read + BATCH_BYTES
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"line {number} is not valid CSV ({error}).") from None
    yield from _chunks(names, matched, rows, numbers, "csv") if rows else ()


def _find_header(lines: Iterator[str], columns: Columns) -> tuple[int, str, str]:
    """The header is the first line that, split at some separator, names the required columns."""
    fewest = list(REQUIRED)
    for skipped, line in enumerate(islice(lines, _LINES_ABOVE_HEADER)):
        for separator in _SEPARATORS:
            missing = columns.missing(columns.match(line[:100_000].split(separator)))
            if not missing:
                return skipped, separator, line
            fewest = min(missing, fewest, key=len) if len(missing) < len(REQUIRED) else fewest
    raise InvalidInput(f"no header line has the column(s) {', '.join(fewest)}; --column names another for one.")


def _parquet_chunks(path: Path) -> Iterator[Chunk]:
    with needs_extra("parquet", "A Parquet import"):
        from afterwork.archive.format import parquet
    read = 0
    for rows in parquet.read_file(path):
        matched: Matched = {name: (name,) for name in COLUMNS if rows and name in rows[0]}
        numbers = range(read + 1, (read := read + len(rows)) + 1)
        yield from _chunks([*rows[0]], matched, [row.values() for row in rows], numbers, "parquet") if rows else ()


def _chunks(
    names: Sequence[str], matched: Matched, rows: Sequence[Iterable[Any]], numbers: Sequence[int], form: str
) -> Iterator[Chunk]:
    """An export's rows name their format, which sets them apart from any others in the file."""
    whole = Rows(dict(zip(names, zip(*rows, strict=True), strict=True)), matched)
    formats = whole.columns[matched["afterwork_format"][0]] if "afterwork_format" in matched else ()
    if all(formats) or not any(formats):
        yield Chunk(whole, numbers, form, any(formats))
        return
    for is_export in (True, False):
        places = [at for at, one in enumerate(formats) if bool(one) is is_export]
        yield Chunk(whole.pick(places), [numbers[at] for at in places], form, is_export)
