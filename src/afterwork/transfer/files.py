"""Reads a CSV, JSON Lines or Parquet file in chunks of rows, with the line on which each row starts."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from afterwork.archive.format.columns import COLUMNS
from afterwork.model.errors import InvalidInput, needs_extra
from afterwork.transfer import cells
from afterwork.transfer.columns import REQUIRED, Columns, Matched
from afterwork.transfer.foreign import Rows

MAX_LINE_CHARACTERS = 64 << 20

_BLOCK_CHARACTERS = 256 << 10
_LINES_ABOVE_HEADER = 50
_NO_LINE_ENDS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # to CSV and JSON, unlike to `splitlines`
_SEPARATORS = ",;\t|"

_Shapes = Mapping[tuple[str, ...], tuple[Sequence[int], Sequence[Iterable[Any]]]]


class Chunk(NamedTuple):
    """Rows that have the same columns."""

    rows: Rows
    numbers: Sequence[int]
    form: str  # "csv", "json" or "parquet"
    is_export: bool

    @property
    def unit(self) -> str:
        return "row" if self.form == "parquet" else "line"


class Lines(NamedTuple):
    """Of a JSON Lines file, which is cut into parts without being parsed."""

    text: str
    first: int


def read_parts(path: Path, columns: Columns) -> Iterator[Chunk | Lines]:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _parquet_chunks(path)
        elif suffix in (".jsonl", ".ndjson", ".json"):
            yield from _blocks(path)
        elif suffix in (".csv", ".tsv", ".txt"):
            yield from _csv_chunks(path, columns)
        else:
            raise InvalidInput("its name must end in .jsonl, .csv or .parquet.")
    except OSError as error:
        raise InvalidInput(f"it cannot be read: {error.strerror or error}.") from None


def _blocks(path: Path) -> Iterator[Lines]:
    """The file's lines, a few hundred at a time."""
    # Undecodable bytes become lone surrogates, so that the message can name their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        first = 1
        while text := file.read(min(_BLOCK_CHARACTERS, MAX_LINE_CHARACTERS)):
            text += file.readline(MAX_LINE_CHARACTERS + 1)
            if len(text) > MAX_LINE_CHARACTERS or not (text.isascii() or _is_utf8(text)):
                for number, line in enumerate(_split(text), first):
                    if len(line) > MAX_LINE_CHARACTERS:
                        raise InvalidInput(f"line {number} is over the limit of {MAX_LINE_CHARACTERS:,} characters.")
                    if not _is_utf8(line):
                        raise InvalidInput(f"line {number} is not UTF-8 text; save the file as UTF-8.")
            yield Lines(text, first)
            first += text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def _split(text: str) -> list[str]:
    if not any(map(text.__contains__, _NO_LINE_ENDS)):
        return text.splitlines(keepends=True)
    return io.StringIO(text, newline="").readlines()


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


class JsonReader:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._usual: _Shape | None = None

    @cached_property
    def _match(self) -> Callable[[tuple[str, ...]], Matched]:
        return lru_cache(256)(self._columns.match)

    def chunks(self, part: Lines) -> Iterator[Chunk]:
        lines, usual = _split(part.text), self._usual
        numbers = range(part.first, part.first + len(lines))
        for names, (own_numbers, rows) in ((usual and usual.read(lines, numbers)) or _by_shape(lines, numbers)).items():
            try:
                matched = self._match(names)
            except InvalidInput as error:
                raise InvalidInput(f"line {own_numbers[0]}: {error}") from None
            if missing := [name for name in self._columns.missing(matched) if name in REQUIRED[:3]]:
                raise InvalidInput(
                    f"line {own_numbers[0]} has no {', '.join(missing)}; --column names another key for one."
                )
            self._usual = _shape(names, matched.get("payload", ()))
            yield from _chunks(names, matched, rows, own_numbers, "json")


def _by_shape(lines: list[str], numbers: Sequence[int]) -> _Shapes:
    shapes: dict[tuple[str, ...], tuple[list[int], list[Iterable[Any]]]] = {}
    for number, line in zip(numbers, lines, strict=True):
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
        own_numbers, rows = shapes.get(names := tuple(given)) or shapes.setdefault(names, ([], []))
        own_numbers.append(number)
        rows.append(given.values())
    return shapes


class _Shape:
    """Reads lines that all have these keys, much faster. It leaves a payload that is an object as its text."""

    def __init__(self, names: tuple[str, ...], payload: tuple[str, ...]) -> None:
        self._names, self._payload = names, [*map(names.index, payload)]
        fields = {f"f{at}": name for at, name in enumerate(names)}
        kinds = [(field, Raw if name in payload else Any) for field, name in fields.items()]
        row = msgspec.defstruct("Row", kinds, rename=fields, forbid_unknown_fields=True, gc=False)
        self._decode = msgspec.json.Decoder(row, float_hook=cells.exact_number).decode

    def read(self, lines: list[str], numbers: Sequence[int]) -> _Shapes | None:
        try:
            rows = [*map(msgspec.structs.astuple, map(self._decode, lines))]
        except cells.NOT_JSON:
            return None
        if all(memoryview(row[at])[0] == ord("{") for at in self._payload for row in rows):
            return {self._names: (numbers, rows)}
        return None


@lru_cache(16)
def _shape(names: tuple[str, ...], payload: tuple[str, ...]) -> _Shape | None:
    try:
        return _Shape(names, payload)
    except ValueError:  # a key that would need an escape
        return None


def _csv_chunks(path: Path, columns: Columns) -> Iterator[Chunk]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    size = 0

    def counted(block: Lines) -> list[str]:
        nonlocal size
        size += len(block.text)
        return _split(block.text)

    lines = chain.from_iterable(map(counted, _blocks(path)))
    skipped, separator, first = _find_header(lines, columns)
    reader = csv.reader(chain([first], lines), delimiter=separator, strict=True, skipinitialspace=True)
    number = skipped + 1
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
                if size > _BLOCK_CHARACTERS:
                    yield from _chunks(names, matched, rows, numbers, "csv")
                    rows, numbers, size = [], [], 0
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
