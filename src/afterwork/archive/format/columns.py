"""A job as one flat row: the columns of Parquet tiers and of every export."""

from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import asdict

from afterwork.archive.format.segment import Stamp
from afterwork.model.errors import UnsupportedFormat
from afterwork.model.record import NULL, Record, decode_record, encode_record

COLUMNS_FORMAT = 2

# "json" is JSON text; "time" is microseconds here, and a timestamp or ISO 8601 text in a file.
COLUMNS = {
    "id": "text",
    "queue": "text",
    "task": "text",
    "status": "text",
    "created_at": "time",
    "run_at": "time",
    "finished_at": "time",
    "archived_at": "time",
    "archival_reason": "text",
    "archived_by": "text",
    "payload": "json",
    "result": "json",
    "error": "text",
    "attempts": "attempts",
    "tags": "texts",
    "priority": "int",
    "max_attempts": "int",
    "spent": "int",
    "revivals": "int",
    "unique_key": "text",
    "key_id": "text",
    "redacted": "bool",
    "replay": "text",
    "trace": "json",
    "schedule": "json",
    "afterwork_format": "int",
    "parent_id": "text",
    "batch_id": "text",
    "depends_on": "texts",
    "starts_when": "text",
    "needs_approval": "bool",
    "approved_by": "text",
    "approved_at": "time",
    "limit_key": "text",
    "ordered": "bool",
    "extra": "json",
}
_SAME_IN_RECORD = [name for name, kind in COLUMNS.items() if name in Record.__struct_fields__ and kind != "json"]


def flatten(record: Record, stamp: Stamp | None) -> dict[str, Any]:
    row = asdict(record)
    row["archived_at"], row["archival_reason"], row["archived_by"] = stamp or (None, None, None)
    row["payload"] = str(record.payload, "utf-8", "replace")
    row["result"] = None if record.result == NULL else str(record.result, "utf-8", "replace")
    row["schedule"] = None if record.schedule == NULL else str(record.schedule, "utf-8")
    row["trace"] = None if record.trace is None else msgspec.json.encode(record.trace).decode()
    row["error"] = record.attempts[-1].error if record.attempts else None
    row["attempts"] = [asdict(one) | {"logs": [asdict(line) for line in one.logs]} for one in record.attempts]
    row["afterwork_format"] = COLUMNS_FORMAT
    return row


def unflatten(row: dict[str, Any]) -> tuple[Record, Stamp | None]:
    check_format(row["afterwork_format"])
    values = {name: row[name] for name in _SAME_IN_RECORD if row.get(name) is not None}
    values |= {name: Raw(row[name].encode()) for name in ("payload", "result", "schedule") if row.get(name)}
    values["trace"] = msgspec.json.decode(row["trace"]) if row.get("trace") else None
    values["extra"] = row.get("extra")
    at, by = values.pop("archived_at", None), values.pop("archived_by", None)
    record = msgspec.convert(values, Record)
    if record.extra:  # this release may know what the one that wrote the row did not
        record = decode_record(encode_record(record))
    return record, None if at is None else Stamp(at, row["archival_reason"], by)


def check_format(version: int) -> None:
    if version > COLUMNS_FORMAT:
        raise UnsupportedFormat(
            f"The file has format {version}, but this release reads up to {COLUMNS_FORMAT}; upgrade Afterwork."
        )
