"""How release 0.1.0 wrote a record, which is what the checksum of its Parquet segments covers. It must never change."""

from collections.abc import Iterable
from typing import Any

from msgspec import Raw
from msgspec.json import encode

from afterwork.model.segment import Segment

# Each key in its place, with the value at which it was left out; `...` where it never was.
_ATTEMPT: dict[str, Any] = dict.fromkeys(("number", "worker", "started_at", "finished_at", "outcome"), ...) | {
    "error": None, "traceback": None, "logs": [], "result": None
}  # fmt: skip
_RECORD: dict[str, Any] = dict.fromkeys(("id", "queue", "task", "status", "created_at", "payload"), ...) | {
    "result": None, "finished_at": None, "attempts": [], "run_at": None, "priority": 0, "max_attempts": 3, "spent": 0,
    "revivals": 0, "tags": [], "unique_key": None, "key_id": None, "trace": None, "replay": None, "redacted": False,
    "schedule": None,
}  # fmt: skip


def body_of(header: Segment, rows: Iterable[dict[str, Any]]) -> bytes:
    keys, lines = _RECORD | {"archived_at": header.archived_at, "archived_by": header.archived_by}, []
    for row in rows:
        line = {key: row[key] for key, default in keys.items() if row[key] != default}
        line |= {key: Raw(line[key]) for key in ("payload", "result", "trace", "schedule") if key in line}
        if attempts := line.get("attempts"):
            line["attempts"] = [{k: one[k] for k, default in _ATTEMPT.items() if one[k] != default} for one in attempts]
        lines.append(encode(line) + b"\n")
    return b"".join(lines)
