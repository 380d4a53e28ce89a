"""Flat rows as Parquet."""

import io
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from afterwork.archive.format.columns import COLUMNS, check_format
from afterwork.model.errors import InvalidInput


def _schema(time: Any) -> Any:
    text = pa.string()
    line = pa.struct({"at": time, "level": text, "logger": text, "message": text})
    attempt = pa.struct(
        {"number": pa.int32(), "worker": text, "started_at": time, "finished_at": time}
        | {"outcome": text, "error": text, "traceback": text, "logs": pa.list_(line), "result": text}
    )
    kinds = {"text": text, "json": text, "time": time, "int": pa.int32(), "bool": pa.bool_()}
    kinds |= {"texts": pa.list_(text), "attempts": pa.list_(attempt)}
    return pa.schema({name: kinds[kind] for name, kind in COLUMNS.items()})


SCHEMA = _schema(pa.timestamp("us", "UTC"))
_IN_MICROSECONDS = _schema(pa.int64())


def open_writer(file: Any) -> Any:
    return pq.ParquetWriter(
        file,
        SCHEMA,
        compression="zstd",
        write_page_checksum=True,
        # Statistics would copy payloads into the footer, which every reader has to load.
        write_statistics=["id", "queue", "task", "status", "created_at", "finished_at", "archived_at"],
    )


def schema_file() -> IO[bytes]:
    """A file with no rows. Its `queue` has the type that pyarrow gives a folder's `queue=`, or the two would clash."""
    file, queue = io.BytesIO(), pa.field("queue", pa.dictionary(pa.int32(), pa.string()))
    pq.write_table(SCHEMA.set(SCHEMA.get_field_index("queue"), queue).empty_table(), file)
    return io.BytesIO(file.getvalue())


def write_row_group(writer: Any, rows: Sequence[dict[str, Any]]) -> None:
    writer.write_table(pa.Table.from_pylist(rows, SCHEMA), row_group_size=len(rows))


def read_file(path: Path) -> Iterator[list[dict[str, Any]]]:
    """The rows of each row group."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            for part in range(file.num_row_groups):
                table = file.read_row_group(part)
                check_format(max(table["afterwork_format"].to_pylist(), default=0))
                yield to_rows(table)
    except (KeyError, TypeError, pa.ArrowException) as error:
        raise InvalidInput(f"it is not a whole Parquet export of Afterwork ({error}).") from None


def to_rows(table: Any) -> list[dict[str, Any]]:
    """A file of an earlier version lacks the last columns."""
    kinds = pa.schema([column for column in _IN_MICROSECONDS if column.name in table.column_names])
    return table.select(kinds.names).cast(kinds).to_pylist()  # type: ignore[no-any-return]


def paths_of(schema: Any) -> list[str]:
    """What to ask a file for. The format's number is left out, as it describes the file and not its jobs."""
    paths = [name for name in schema.names if name not in ("attempts", "afterwork_format")]
    fields = schema.field("attempts").type.value_type if "attempts" in schema.names else ()
    return [*paths, *(f"attempts.list.element.{field.name}" for field in fields)]


def checked_bytes(rows: Sequence[dict[str, Any]], names: Iterable[str] = COLUMNS) -> bytes:
    """What a row group's checksum covers: its values, so that it does not depend on how a record is encoded."""
    return msgspec.json.encode([*map(itemgetter(*names), rows)])
