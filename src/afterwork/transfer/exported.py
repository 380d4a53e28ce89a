"""Turns the rows of one of our own exports into records, a column at a time. It trusts nothing in them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Raw

from afterwork.archive.format.columns import COLUMNS, check_format
from afterwork.archive.format.segment import Stamp
from afterwork.model.errors import InvalidInput
from afterwork.model.ids import parse_id, parse_ids
from afterwork.model.instants import DateOrder, to_datetime
from afterwork.model.job import MAX_PRIORITY, Outcome, Reason
from afterwork.model.record import MAX_ATTEMPTS, Record, decode_record, encode_record
from afterwork.model.text import between, check_choice, check_int, check_name, check_queue
from afterwork.transfer import cells, plain_json
from afterwork.transfer.foreign import Rows

_FIELDS = msgspec.structs.fields(Record)
_OUTCOMES = {outcome.value for outcome in Outcome}
_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "queue": check_queue,
    "task": lambda value, _: check_name(value, "A task name"),
    "tags": lambda tags, _: tuple(check_name(tag, "A tag") for tag in tags),
    "priority": between(-MAX_PRIORITY, MAX_PRIORITY),
    "max_attempts": between(1, MAX_ATTEMPTS),
    "spent": between(0, MAX_ATTEMPTS),
    "revivals": between(0, 10**9),
    "unique_key": lambda value, name: check_name(value, name, 1000),
    "key_id": lambda value, name: check_name(value, name, 32),
    "parent_id": lambda value, _: parse_id(value),
    "batch_id": lambda value, _: parse_id(value, "batch"),
    "depends_on": lambda ids, _: tuple(map(parse_id, ids)),
}


@dataclass(frozen=True)
class ExportParser:
    form: str  # "csv", "json" or "parquet"
    max_size: int
    order: DateOrder | None

    def parse(self, rows: Rows) -> tuple[list[Record], list[Stamp | None], Sequence[int]]:
        """The finished jobs, the stamp of each, and its place among the rows."""
        for version in set(map(str, rows.columns["afterwork_format"])):
            check_format(_whole_number(version, "afterwork_format"))
        statuses = [*map(cells.status_of, map(str, rows.columns["status"]))]
        places = [at for at, status in enumerate(statuses) if status in cells.FINAL]
        if not places:
            return [], [], []
        if len(places) < len(statuses):
            rows, statuses = rows.pick(places), [statuses[at] for at in places]
        nothing = [None] * len(places)
        given = {name: self._typed(rows.columns.get(name, nothing), name) for name in COLUMNS if name != "error"}
        if None in given["finished_at"]:
            raise InvalidInput("A finished job needs its finished_at.")
        stamps = _stamps(given)
        given |= {"status": statuses, "id": parse_ids(given["id"]), "archived_at": nothing, "archived_by": nothing}
        records = [*map(Record, *(self._field(field, given.get(field.name, nothing)) for field in _FIELDS))]
        for at, record in enumerate(records):
            if bytes(record.payload)[:1] != (b'"' if record.key_id else b"{"):
                raise InvalidInput("payload must be a JSON object, or encrypted text.")
            for attempt in record.attempts:
                if attempt.result is not None:
                    _decode(attempt.result, "An attempt's result")
                if not 0 < attempt.number <= 10**9 or attempt.outcome not in _OUTCOMES:
                    check_int(attempt.number, "An attempt's number", 1, 10**9)
                    attempt.outcome = check_choice(attempt.outcome, "outcome", Outcome).value
            if record.extra:  # this release may know what the one that wrote the row did not
                records[at] = _with_extra_read(record)
        return records, stamps, places

    def _typed(self, column: Sequence[Any], name: str) -> Sequence[Any]:
        kind = COLUMNS[name]
        if self.form == "csv" and any(column):
            column = [value.strip().removeprefix("'") or None for value in column]  # the guard against formulas
        elif self.form == "csv":
            column = [None] * len(column)
        if kind == "text" or name == "payload" or column.count(None) == len(column):
            return column
        if kind == "time":
            return self._times(column, name)
        if kind == "int":
            if {*map(type, column)} == {int}:
                return column
            return [one if type(one) is int or one is None else _whole_number(one, name) for one in column]
        if self.form != "json":
            column = [_decode(v.lower() if kind == "bool" else v, name) if type(v) is str else v for v in column]
        if kind == "attempts":
            attempts = self._with_times([one for one in column if one is not None], "started_at", "finished_at")
            self._with_times([one["logs"] for one in attempts if one.get("logs")], "at")
        return column

    def _with_times(self, lists: list[Any], *names: str) -> list[dict[str, Any]]:
        entries = [entry for one in lists if type(one) is list for entry in one]
        if {*map(type, lists)} - {list} or {*map(type, entries)} - {dict}:
            raise InvalidInput("attempts and their logs must be lists of objects.")
        for name in names:
            for entry, at in zip(entries, self._times([one.get(name) for one in entries], name), strict=True):
                entry[name] = at
        return entries

    def _times(self, column: Sequence[Any], name: str) -> Sequence[Any]:
        if self.form != "parquet":
            return cells.times(column, name, self.order)
        known = [at for at in column if at is not None]
        try:
            cells.times([to_datetime(at) for at in (min(known, default=None), max(known, default=None))], name)
        except OverflowError:
            raise InvalidInput(f"{name} is out of range.") from None
        return column

    def _json(self, value: Any, ready: bytes | None, name: str, limit: int) -> bytes:
        if ready and len(ready) <= limit and (type(value) is Raw or (self.form != "json" and value[0] == "{")):
            return ready
        is_text = type(value) is Raw or (name == "payload" and self.form != "json")
        return cells.to_json(_decode(value, name) if is_text else value, name, limit)

    def _field(self, field: msgspec.structs.FieldInfo, column: Sequence[Any]) -> Sequence[Any]:
        name, absent = field.name, column.count(None)
        if absent and field.required:
            raise InvalidInput(f"A job needs its {name}.")
        if absent == len(column):
            return [field.default] * absent
        if field.type is Raw or name == "extra":
            limit, kind = self.max_size * 4 // 3 + 100, Raw if field.type is Raw else bytes.decode  # once encrypted
            ready = plain_json.objects(column) if name == "payload" else [None] * len(column)
            return [
                field.default if one is None else kind(self._json(one, text, name, limit))
                for one, text in zip(column, ready, strict=True)
            ]
        try:
            given = [field.default if one is None else one for one in column] if absent else column
            typed = msgspec.convert(given, list[field.type])  # type: ignore[name-defined]
        except msgspec.ValidationError as error:
            raise InvalidInput(f"{name}: {str(error).replace('$[0]', name).removesuffix(f' - at `{name}`')}.") from None
        if check := _CHECKS.get(name):
            checked = {one: None if one is None else check(one, name) for one in set(typed)}
            return [*map(checked.__getitem__, typed)]
        return typed


def _stamps(given: Mapping[str, Sequence[Any]]) -> list[Stamp | None]:
    if not any(given["archived_at"]):
        return [None] * len(given["archived_at"])
    written = [*zip(given["archived_at"], map(str, given["archival_reason"]), given["archived_by"], strict=True)]
    checked = {
        (at, why, by): Stamp(at, check_choice(why, "reason", Reason).value, check_name(by, "archived_by"))
        for at, why, by in {one if type(one[2]) is str else (*one[:2], None) for one in written}
        if at is not None
    }
    return [None if one[0] is None else checked[one] for one in written]


def _with_extra_read(record: Record) -> Record:
    try:
        return decode_record(encode_record(record))
    except msgspec.DecodeError as error:
        raise InvalidInput(f"{error}.") from None


def _decode(text: str | Raw, name: str) -> Any:
    try:
        return cells.decode(text)
    except cells.NOT_JSON as error:
        raise InvalidInput(f"{name} is not valid JSON ({error}).") from None


def _whole_number(value: Any, name: str) -> int:
    with suppress(ValueError):
        if (number := float(str(value).replace(",", "."))).is_integer():
            return int(number)
    raise InvalidInput(f"{name} must be a whole number, not {value!r:.60}.")
