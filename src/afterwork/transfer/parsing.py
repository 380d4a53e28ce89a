"""Turns a file's row into a record: one of our own exports, or one of another system's history."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from afterwork.archive.format.columns import COLUMNS, check_format, unflatten
from afterwork.archive.format.segment import Stamp
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.model.ids import derived_id, parse_id
from afterwork.model.instants import SECOND, DateOrder, to_datetime, to_micros
from afterwork.model.job import MAX_PRIORITY, Outcome, Reason, Status
from afterwork.model.matching import SOURCE_TAG, import_seed
from afterwork.model.record import MAX_ATTEMPTS, MAX_ERROR, MAX_TRACEBACK, NULL, AttemptRecord, LogRecord, Record
from afterwork.model.reprs import UNREAD, read_repr
from afterwork.model.text import as_word, check_choice, check_int, check_name, check_queue, check_tags, storable
from afterwork.model.values import encode_value
from afterwork.transfer.files import Row

_STATUSES = {status.value: status.value for status in Status} | {
    word: status
    for status, words in {
        "completed": "success succeeded successful complete done finished ok",
        "failed": "failure error errored rejected",
        "dead": "discarded",
        "timed_out": "timeout timedout",
        "cancelled": "canceled revoked aborted ignored",
        "pending": "retry retrying retryable received scheduled queued ready available waiting",
        "running": "started executing progress",
    }.items()
    for word in words.split()
}
_EMPTY = ("", "NULL", "null", "\\N", "None")
_UNIX_TIME = re.compile(r"([0-9]{9,10})(?:\.([0-9]+)|([0-9]{3}|[0-9]{6}))?")


@dataclass(frozen=True)
class ImportOptions:
    queue: str | None  # for rows that name none
    columns: Mapping[str, str]
    date_order: DateOrder | None


class Parser:
    def __init__(self, options: ImportOptions, max_size: int) -> None:
        self._queue = check_queue(options.queue or "imported")
        self._order = options.date_order and check_choice(options.date_order, "date order", ("dmy", "mdy"))
        self._max_size = max_size

    def parse(self, row: Row) -> tuple[Record, Stamp | None] | None:
        """None for a job that has not finished."""
        status = as_word(row.values["status"])
        if status not in _STATUSES:
            raise InvalidInput(unknown_name("status", row.values["status"], _STATUSES))
        ours = row.values.get("afterwork_format") not in (None, "")
        if ours:
            check_format(_whole_number(row.values["afterwork_format"], "afterwork_format"))
        if not Status(_STATUSES[status]).is_final:
            return None
        record, stamp = (
            self._exported(row, _STATUSES[status]) if ours else (self._foreign(row, _STATUSES[status]), None)
        )
        if record.finished_at is None:
            raise InvalidInput("A finished job needs its finished_at.")
        record.queue, record.task = check_queue(record.queue), check_name(record.task, "A task name")
        record.tags = tuple(check_name(tag, "A tag") for tag in record.tags)
        return record, stamp

    def _exported(self, row: Row, status: str) -> tuple[Record, Stamp | None]:
        values = dict.fromkeys(COLUMNS) | {
            name: self._typed(value, name, row.form)
            for name, value in row.values.items()
            if value is not None and name in COLUMNS
        }
        try:
            record, stamp = unflatten(values | {"status": status, "id": parse_id(values["id"])})
        except msgspec.DecodeError as error:
            raise InvalidInput(f"{error}.") from None
        if not bytes(record.payload).startswith(b'"' if record.key_id else b"{"):
            raise InvalidInput("payload must be a JSON object, or encrypted text.")
        check_int(record.priority, "priority", -MAX_PRIORITY, MAX_PRIORITY)
        check_int(record.max_attempts, "max_attempts", 1, MAX_ATTEMPTS)
        check_int(record.spent, "spent", 0, MAX_ATTEMPTS)
        check_int(record.revivals, "revivals", 0, 10**9)
        if record.unique_key is not None:
            check_name(record.unique_key, "unique_key", 1000)
        record.parent_id = record.parent_id and parse_id(record.parent_id)
        record.batch_id = record.batch_id and parse_id(record.batch_id, "batch")
        record.depends_on = tuple(map(parse_id, record.depends_on))
        if record.key_id is not None:
            check_name(record.key_id, "key_id", 32)
        for attempt in record.attempts:
            if attempt.result is not None:
                _decode(attempt.result, "An attempt's result")
            check_int(attempt.number, "An attempt's number", 1, 10**9)
            attempt.outcome = check_choice(attempt.outcome, "outcome", Outcome).value
        if stamp:
            stamp = Stamp(
                stamp.at, check_choice(stamp.reason, "reason", Reason).value, check_name(stamp.by, "archived_by")
            )
        return record, stamp

    def _typed(self, value: Any, name: str, form: str) -> Any:
        kind = COLUMNS[name]
        if form == "csv":
            value = value.strip().removeprefix("'") or None  # the guard against formulas
        if value is None or kind == "text":
            return value
        if kind in ("json", "attempts", "texts", "bool") and isinstance(value, str) and form != "json":
            value = _decode(value.lower() if kind == "bool" else value, name)
        match kind:
            case "json":
                # Encryption makes a value a third longer.
                return encode_value(value, name, self._max_size * 4 // 3 + 100).decode()
            case "time":
                return self._time(value, name, form)
            case "int":
                return _whole_number(value, name)
            case "attempts":
                return self._with_times(value, form)
        return value

    def _with_times(self, entries: Any, form: str) -> Any:
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            raise InvalidInput("attempts and their logs must be lists of objects.")
        for entry in entries:
            for name in entry.keys() & {"at", "started_at", "finished_at"}:
                entry[name] = self._time(entry[name], name, form)
            if "number" in entry and "logs" in entry:
                self._with_times(entry["logs"], form)
        return entries

    def _time(self, value: Any, name: str, form: str) -> int | None:
        if value is None:
            return None
        try:
            if form == "parquet":
                value = to_datetime(value)
            elif unix := _UNIX_TIME.fullmatch(str(value).strip()):
                value = to_datetime(int(unix[1]) * SECOND + int((unix[2] or unix[3] or "").ljust(6, "0")[:6]))
            return to_micros(value, name, self._order)  # type: ignore[arg-type]
        except OverflowError:
            raise InvalidInput(f"{name} is out of range.") from None
        except InvalidInput as error:
            raise InvalidInput(str(error).replace("YYYY-MM-DD", "YYYY-MM-DD, or give --date-order")) from None

    def _foreign(self, row: Row, status: str) -> Record:
        given = _filled(row.values)
        del given["status"]
        source_id = check_name(str(given.pop("id", "")), "id", 180)
        source_id = re.sub(r"^([0-9]+)\.0+$", r"\1", source_id)  # as a spreadsheet or pandas writes a whole number
        if re.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+", source_id):
            raise InvalidInput(f"The id {source_id} was rounded by a spreadsheet; export that column as text.")
        finished, started, created = (
            self._time(given.pop(name, None), name, row.form) for name in ("finished_at", "started_at", "created_at")
        )
        if finished is None:
            raise InvalidInput("A finished job needs its finished_at.")
        task, result = str(given.pop("task", "unknown")), _unwrap(given.pop("result", None), literals=False)
        error, trace = given.pop("error", None), given.pop("traceback", None)
        if status != "completed" and isinstance(result, dict) and "exc_type" in result:  # how Celery stores an error
            message = result.get("exc_message")
            error = (
                error
                or f"{result['exc_type']}: {', '.join(map(str, message)) if isinstance(message, list) else message}"
            )
        attempt = AttemptRecord(
            1,
            storable(str(given.pop("worker", "unknown")), 200),
            started or created or finished,
            finished,
            "failed" if status == "dead" else status,
            None if error is None else storable(str(error), MAX_ERROR),
            None if trace is None else storable(str(trace), MAX_TRACEBACK),
        )
        tags = _unwrap(given.pop("tags", []))
        record = Record(
            # To the second, because two exports of one table may differ in their precision.
            derived_id(max(finished // SECOND * SECOND, 0), import_seed(task, source_id)),
            str(given.pop("queue", self._queue)),
            task,
            status,
            created or started or finished,
            Raw(encode_value(_payload(given.pop("payload", None), given.pop("args", None)), "payload", self._max_size)),
            NULL if result is None else Raw(encode_value(result, "result", self._max_size)),
            finished,
            (attempt,),
            tags=check_tags(
                [
                    SOURCE_TAG + source_id,
                    *(str(tag).strip() for tag in (tags if isinstance(tags, list) else str(tags).split(","))),
                ]
            ),
        )
        others = {as_word(name): value for name, value in (given | _filled(row.others)).items()}
        if others:
            kept = encode_value(dict(sorted(others.items())), "The other columns", self._max_size).decode()
            attempt.logs = (LogRecord(finished, "info", "afterwork.import", kept),)
        return record


def _filled(values: dict[str, Any]) -> dict[str, Any]:
    stripped = {name: value.strip() if isinstance(value, str) else value for name, value in values.items()}
    return {name: value for name, value in stripped.items() if value is not None and value not in _EMPTY}


def _payload(named: Any, positional: Any) -> dict[str, Any]:
    named, positional = _unwrap(named), _unwrap(positional)
    if named is None and isinstance(positional, dict):
        return positional
    payload = named if isinstance(named, dict) else {} if named is None else {"payload": named}
    if positional in (None, [], ()):
        return payload
    return {"args": positional, "kwargs": payload} if "args" in payload else {"args": positional} | payload


def _unwrap(value: Any, *, literals: bool = True) -> Any:
    """Celery stores arguments as JSON that holds Python's repr of them. Other text stays text."""
    if isinstance(value, str):
        with suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(value)
    if literals and isinstance(value, str) and value.startswith(("{", "[", "(")):
        read = read_repr(value)
        return value if isinstance(read, dict) and read.keys() == {UNREAD} else read
    return value


def _decode(text: str, name: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidInput(f"{name} is not valid JSON ({error}).") from None


def _whole_number(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    with suppress(ValueError):
        if (number := float(str(value).replace(",", "."))).is_integer():
            return int(number)
    raise InvalidInput(f"{name} must be a whole number, not {value!r:.60}.")
