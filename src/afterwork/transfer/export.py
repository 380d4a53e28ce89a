"""Writes jobs to a JSON Lines, CSV or Parquet file."""

import csv
import errno
import hashlib
import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import msgspec

from afterwork.archive.format.columns import COLUMNS, flatten
from afterwork.archive.integrity.checkpoint import Manifest
from afterwork.archive.query.search import Search, in_batches
from afterwork.model.checkpoint import FilePath, manifest_path
from afterwork.model.errors import InvalidInput, needs_extra
from afterwork.model.instants import to_datetime
from afterwork.model.matching import plain_number
from afterwork.model.results import OnProgress
from afterwork.model.text import for_spreadsheet

_Batches = Iterable[list[dict[str, Any]]]

_encode = msgspec.json.Encoder().encode
_TIMES = [name for name, kind in COLUMNS.items() if kind == "time"]
_JSON = [name for name, kind in COLUMNS.items() if kind == "json"]


def export(search: Search, manifest: Manifest, destination: FilePath, on_progress: OnProgress | None) -> int:
    """The file gets its name only once it is whole, and its manifest just before. Encrypted jobs stay encrypted."""
    path, written = Path(destination), 0
    write = {".jsonl": _write_lines, ".csv": _write_csv, ".parquet": _write_parquet}.get(path.suffix.lower())
    if write is None:
        raise InvalidInput(f"An export's name must end in .jsonl, .csv or .parquet, unlike {path.name!r}.")

    def batches() -> Iterator[list[dict[str, Any]]]:
        nonlocal written
        for hits in in_batches(search):
            manifest.note(hits)
            yield [flatten(hit.record, hit.stamp) for hit in hits]
            written += len(hits)
            if on_progress:
                on_progress(written, 0)
        search.require_all_read()

    try:
        with _whole(path) as file:
            write(file, batches())
            file.seek(0)
            vouched = manifest.finish(path.name, hashlib.file_digest(file, "sha256").hexdigest())
            with _whole(manifest_path(path)) as beside:
                beside.write(str(vouched).encode())
    except OSError as error:
        raise InvalidInput(f"Cannot write {path}: {error.strerror or error}.") from None
    return written


@contextmanager
def _whole(path: Path) -> Iterator[io.BufferedRandom]:
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
    descriptor, unfinished = tempfile.mkstemp(".partial", ".afterwork-", path.parent)
    try:
        with open(descriptor, "w+b") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(unfinished, path)
    finally:
        Path(unfinished).unlink(missing_ok=True)


def _write_lines(file: IO[bytes], batches: _Batches) -> None:
    for rows in batches:
        for row in rows:
            _use_datetimes(row)
            for name in _JSON:
                row[name] = row[name] and msgspec.Raw(row[name])
        file.write(b"".join([_encode({name: row[name] for name in COLUMNS}) + b"\n" for row in rows]))


def _write_csv(file: IO[bytes], batches: _Batches) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    # The mark makes spreadsheets read the file as UTF-8.
    file.write((",".join(COLUMNS) + "\r\n").encode("utf-8-sig"))
    for rows in batches:
        writer.writerows(
            [_cell(row[name], kind) for name, kind in COLUMNS.items()] for row in map(_use_datetimes, rows)
        )
        file.write(text.getvalue().encode())
        text.seek(0)
        text.truncate()


def _write_parquet(file: IO[bytes], batches: _Batches) -> None:
    with needs_extra("parquet", "A Parquet export"):
        from afterwork.archive.format import parquet
    with parquet.open_writer(file) as writer:
        for rows in batches:
            parquet.write_row_group(writer, rows)


def _use_datetimes(row: dict[str, Any]) -> dict[str, Any]:
    for name in _TIMES:
        row[name] = to_datetime(row[name])
    for attempt in row["attempts"]:
        attempt["started_at"] = to_datetime(attempt["started_at"])
        attempt["finished_at"] = to_datetime(attempt["finished_at"])
        for line in attempt["logs"]:
            line["at"] = to_datetime(line["at"])
    return row


def _cell(value: Any, kind: str) -> object:
    if value is None or kind == "int" or (kind == "json" and plain_number(value)):
        return value
    return for_spreadsheet(value) if isinstance(value, str) else _encode(value).decode().strip('"')
