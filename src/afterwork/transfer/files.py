"""Reads the rows of a CSV, JSON Lines or Parquet file, each with the line on which it starts."""

import csv
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from afterwork.model.errors import InvalidInput, needs_extra
from afterwork.transfer.columns import REQUIRED, Columns

MAX_LINE_CHARACTERS = 64 << 20

_LINES_ABOVE_HEADER = 50
_SEPARATORS = ",;\t|"


class Row(NamedTuple):
    place: str
    values: dict[str, Any]  # by our column names
    others: dict[str, Any]
    form: str  # "csv", "json" or "parquet"


def read_rows(path: Path, columns: Columns) -> Iterator[Row]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            yield from _json_rows(path, columns)
        elif suffix in (".csv", ".tsv", ".txt"):
            yield from _csv_rows(path, columns)
        else:
            raise InvalidInput("its name must end in .jsonl, .csv or .parquet.")
    except OSError as error:
        raise InvalidInput(f"it cannot be read: {error.strerror or error}.") from None


def _lines(path: Path) -> Iterator[str]:
    # Undecodable bytes become lone surrogates, so that the message can name their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InvalidInput(f"line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
            try:
                line.encode()
            except UnicodeEncodeError:
                raise InvalidInput(f"line {number} is not UTF-8 text; save the file as UTF-8.") from None
            yield line


def _json_rows(path: Path, columns: Columns) -> Iterator[Row]:
    match = lru_cache(32)(columns.match)
    for number, line in enumerate(_lines(path), 1):
        if not line.strip():
            continue
        try:
            given = msgspec.json.decode(line, type=dict[str, Any])
            if given.keys() >= {"model", "fields"} and isinstance(given["fields"], dict):  # Django's dumpdata
                given = given["fields"]
            matched = match(tuple(given))
        except InvalidInput as error:
            raise InvalidInput(f"line {number}: {error}") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidInput(f"line {number} is not one whole JSON object ({error}).") from None
        if missing := [name for name in columns.missing(matched) if name in REQUIRED[:3]]:
            raise InvalidInput(f"line {number} has no {', '.join(missing)}; --column names another key for one.")
        yield _row(number, given, matched, "json")


def _csv_rows(path: Path, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = _lines(path)
    skipped, separator, first = _find_header(lines, columns)
    reader = csv.reader(chain([first], lines), delimiter=separator, strict=True, skipinitialspace=True)
    number = skipped + 1
    try:
        header = next(reader)
        matched = columns.match(header)
        names = [
            name if name in matched or header.count(name) == 1 else f"{name} ({at})"
            for at, name in enumerate(header, 1)
        ]
        width = max(at for at, name in enumerate(header, 1) if name.strip())
        number = skipped + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells) and cells != header:
                if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                    raise InvalidInput(f"line {number} has {len(cells)} values, but the header has {width}.")
                yield _row(number, dict(zip(names, cells, strict=False)), matched, "csv")
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(f"line {number} is not valid CSV ({error}).") from None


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


def _parquet_rows(path: Path) -> Iterator[Row]:
    with needs_extra("parquet", "A Parquet import"):
        from afterwork.archive.format import parquet
    for number, values in enumerate(parquet.read_file(path), 1):
        yield Row(f"row {number}", values, {}, "parquet")


def _row(number: int, given: dict[str, Any], matched: dict[str, str], form: str) -> Row:
    others = {name: value for name, value in given.items() if name not in matched and value not in (None, "")}
    return Row(f"line {number}", {ours: given[theirs] for theirs, ours in matched.items()}, others, form)
