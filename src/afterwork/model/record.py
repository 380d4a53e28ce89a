"""The stored form of a job: one line of JSON, the same in every table and segment."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from afterwork.model.ids import as_uuid, as_uuids
from afterwork.model.instants import to_datetime
from afterwork.model.job import Archived, Attempt, Job, LogLine, Outcome, Status, Wait
from afterwork.model.unknown_fields import decode_keeping, encode_keeping

NULL = Raw(b"null")
MAX_ATTEMPTS = 1000
# The outcome of a dependency that was deleted before anyone had noted how it ended.
DELETED = "deleted"
# In characters.
MAX_ERROR = 4_000
MAX_TRACEBACK = 16_000


class LogRecord(Struct, forbid_unknown_fields=True, gc=False):
    at: int
    level: str
    logger: str
    message: str


class AttemptRecord(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    number: int
    worker: str
    started_at: int
    finished_at: int | None
    outcome: str
    error: str | None = None
    traceback: str | None = None
    logs: tuple[LogRecord, ...] = ()
    result: str | None = None  # the job's result as JSON text, put here when the job is run again


class Record(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """`id` comes first, so that a line's id can be sliced out of it and lines sort by id.

    A line leaves defaults out, so they belong to the format, and must not follow a change of a task's defaults.
    """

    id: str
    queue: str
    task: str
    status: str
    created_at: int
    payload: Raw
    result: Raw = NULL
    finished_at: int | None = None
    attempts: tuple[AttemptRecord, ...] = ()
    run_at: int | None = None
    priority: int = 0
    max_attempts: int = 3
    spent: int = 0  # failed attempts that count against max_attempts
    revivals: int = 0
    tags: tuple[str, ...] = ()
    unique_key: str | None = None
    key_id: str | None = None
    trace: dict[str, str] | None = None
    replay: str | None = None  # names the bulk retry that last revived the job
    redacted: bool = False
    schedule: Raw = NULL  # the definition, where the record is that of a terminated schedule
    parent_id: str | None = None
    batch_id: str | None = None
    depends_on: tuple[str, ...] = ()  # jobs and batches
    starts_when: str = "completed"
    needs_approval: bool = False
    approved_by: str | None = None
    approved_at: int | None = None
    limit_key: str | None = None
    ordered: bool = False
    # Only where they differ from the segment's header.
    archived_at: int | None = None
    archived_by: str | None = None
    extra: str | None = None  # see unknown_fields
    # Never stored: the first is added by a reader, and the second is used up by the enqueue.
    waiting_for: tuple[Wait, ...] = ()
    debounce: int = 0

    def is_held_by(self, outcome: str | None) -> bool:
        """Whether the job goes on waiting for a dependency that has this outcome, or none yet."""
        if outcome in (None, "completed") or self.starts_when == "finished":
            return outcome is None
        return self.starts_when == "completed" or outcome == DELETED

    @property
    def lacks_approval(self) -> bool:
        return self.needs_approval and self.approved_by is None


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Record).decode
_decode_json = msgspec.json.Decoder().decode
_RESULT = re.compile(rb',"result":(?=(.*),"finished_at":[0-9]+,"attempts":\[)', re.DOTALL)


def encode_record(record: Record) -> bytes:
    return _encode(record) if record.extra is None else encode_keeping(record)


def decode_record(line: bytes) -> Record:
    try:
        return _decode(line)
    except msgspec.ValidationError:
        return decode_keeping(line, Record)
    except msgspec.DecodeError:
        # Release 0.1.0 stored a result that was a msgspec.Raw unchecked. One that is not JSON is read as text.
        for found in _RESULT.finditer(line):
            with suppress(msgspec.DecodeError):
                as_text = _encode(found[1].decode(errors="replace"))
                return _decode(line[: found.start(1)] + as_text + line[found.end(1) :])
        raise


def lines_of(body: bytes) -> list[bytes]:
    """Not `splitlines`, which would also split at a carriage return that release 0.1.0 stored as white space."""
    return body.split(b"\n")[:-1]


def may_be_encrypted(lines: bytes) -> bool:
    return b',"key_id":"' in lines


def id_of_line(line: bytes) -> str:
    return line[7:43].decode()


def redact(record: Record, keep_tags: Iterable[str] = ()) -> Record:
    """What remains once the job's contents are blanked: that it ran, when, and how it ended."""
    attempts = tuple(AttemptRecord(a.number, a.worker, a.started_at, a.finished_at, a.outcome) for a in record.attempts)
    kinds = tuple(f"{kind}:" for kind in keep_tags)
    tags = tuple(tag for tag in record.tags if f"{tag}:".startswith(kinds))
    blank: dict[str, Any] = dict.fromkeys(["unique_key", "limit_key", "key_id", "trace", "replay", "extra"])
    return msgspec.structs.replace(
        record, payload=Raw(b"{}"), result=NULL, attempts=attempts, tags=tags, redacted=True, **blank
    )


def to_job(record: Record, archived: Archived | None = None, *, encrypted: bool = False) -> Job:
    """A record that is still encrypted gives a locked job."""
    locked = record.key_id is not None
    created_at = to_datetime(record.created_at)
    return Job(
        as_uuid(record.id),
        record.task,
        record.queue,
        Status(record.status),
        None if locked else _decode_value(record.payload),
        None if locked or record.result is NULL else _decode_value(record.result),
        [_to_attempt(attempt, locked) for attempt in record.attempts],
        record.priority,
        record.max_attempts,
        list(record.tags),
        record.unique_key,
        created_at,
        created_at if record.run_at is None else to_datetime(record.run_at),
        to_datetime(record.finished_at),
        len(record.payload),
        encrypted or locked,
        locked,
        record.redacted,
        archived,
        as_uuid(record.parent_id) if record.parent_id else None,
        as_uuid(record.batch_id) if record.batch_id else None,
        as_uuids([*record.depends_on]) if record.depends_on else [],
        record.starts_when,
        record.needs_approval,
        record.approved_by,
        to_datetime(record.approved_at),
        record.limit_key,
        list(record.waiting_for),
    )


def _decode_value(data: Raw | str) -> Any:
    try:
        return _decode_json(data)
    except ValueError:  # release 0.1.0 let a msgspec.Raw bring bytes that are not UTF-8, and numbers such as 1e999
        text = data if isinstance(data, str) else str(data, "utf-8", "replace")
        return json.loads(text, parse_float=lambda number: number if math.isinf(float(number)) else float(number))


def _to_attempt(attempt: AttemptRecord, locked: bool) -> Attempt:
    return Attempt(
        attempt.number,
        attempt.worker,
        to_datetime(attempt.started_at),
        to_datetime(attempt.finished_at),
        Outcome(attempt.outcome),
        "[encrypted]" if locked and attempt.error else attempt.error,
        None if locked else attempt.traceback,
        [] if locked else [LogLine(to_datetime(x.at), x.level, x.logger, x.message) for x in attempt.logs],
        None if locked or attempt.result is None else _decode_value(attempt.result),
    )
