"""Reads the values of another system's rows, a whole column at a time where that is quicker."""

import base64
import csv
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from functools import lru_cache
from itertools import repeat
from operator import itemgetter, sub
from typing import Any
from uuid import UUID

import msgspec
from msgspec import Raw

from afterwork.model.contents import MAX_DEPTH
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.model.instants import SECOND, DateOrder, to_datetime, to_micros
from afterwork.model.job import Status
from afterwork.model.reprs import UNREAD, read_repr
from afterwork.model.text import as_word
from afterwork.model.values import check_size, is_shallow
from afterwork.transfer import plain_json

STATUSES = {status.value: status.value for status in Status} | {
    word: status
    for status, words in {
        "completed": "success succeeded successful complete done finished ok t true",
        "failed": "failure error errored rejected f false",
        "dead": "discarded",
        "timed_out": "timeout timedout",
        "cancelled": "canceled revoked aborted ignored",
        "pending": "retry retrying retryable received scheduled queued ready available waiting created todo suspended",
        "running": "started executing progress active doing aborting",
    }.items()
    for word in words.split()
}
FINAL = frozenset(status.value for status in Status if status.is_final)

_EMPTY = frozenset(("", "NULL", "null", "\\N", "None"))
_UNIX_TIME = re.compile(r"([0-9]{9,10})(?:\.([0-9]+)|([0-9]{3}|[0-9]{6})(?:\.0)?)?")
_HEXADECIMAL = re.compile(r"\\x(?:[0-9a-f]{2})+")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EARLIEST, _LATEST = to_micros("0002-01-02"), to_micros("9998-12-30")
_EXACT_DIGITS = 15
_PICKLE = b"\x80"


def exact_number(text: str) -> float | Decimal:
    if len(text) <= _EXACT_DIGITS and "e" not in text and "E" not in text:
        return float(text)
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)


decode = msgspec.json.Decoder(float_hook=exact_number).decode
encode = msgspec.json.Encoder(decimal_format="number", enc_hook=str).encode
NOT_JSON = (ValueError, RecursionError, ArithmeticError, msgspec.DecodeError)


@lru_cache(256)
def status_of(word: str) -> str:
    """Some queues store the word as JSON, in quotes."""
    if status := STATUSES.get(as_word(word).strip('"')):
        return status
    raise InvalidInput(unknown_name("status", word, STATUSES))


def filled(values: Sequence[Any]) -> list[Any]:
    """A file's text without its padding, and None for every way to write nothing."""
    with suppress(TypeError):
        stripped = [*map(str.strip, values)]
        return stripped if _EMPTY.isdisjoint(stripped) else [None if text in _EMPTY else text for text in stripped]
    return [(None if (text := v.strip()) in _EMPTY else text) if type(v) is str else v for v in values]


def binary(values: Sequence[Any]) -> Sequence[Any]:
    """Bytes for what PostgreSQL has dumped as hexadecimal."""
    return [
        bytes.fromhex(v[2:]) if type(v) is str and v[:1] == "\\" and _HEXADECIMAL.fullmatch(v) else v for v in values
    ]


def times(values: Sequence[Any], name: str, order: DateOrder | None = None, zone: tzinfo = UTC) -> list[Any]:
    """Microseconds, or None."""
    known = [value for value in values if value is not None] if None in values else values
    if not known:
        return [*values]
    with suppress(TypeError, ValueError, LookupError):
        if {*map(itemgetter(4), known)} == {"-"}:
            moments = [*map(datetime.fromisoformat, known)]
            epoch = _EPOCH.replace(tzinfo=None) if moments[0].tzinfo is None and zone is UTC else _EPOCH
            read = [(d.days * 86_400 + d.seconds) * SECOND + d.microseconds for d in map(sub, moments, repeat(epoch))]
            if min(read) > _EARLIEST and max(read) < _LATEST:
                remaining = iter(read)
                return read if known is values else [None if value is None else next(remaining) for value in values]
    return [None if value is None else time(value, name, order, zone) for value in values]


def time(value: Any, name: str, order: DateOrder | None = None, zone: tzinfo = UTC) -> int:
    try:
        if unix := _UNIX_TIME.fullmatch(str(value).strip()):
            value = to_datetime(int(unix[1]) * SECOND + int((unix[2] or unix[3] or "").ljust(6, "0")[:6]))
        elif zone is not UTC:
            with suppress(TypeError, ValueError):
                moment = datetime.fromisoformat(value)
                value = moment.replace(tzinfo=moment.tzinfo or zone)
        return to_micros(value, name, order)
    except OverflowError:
        raise InvalidInput(f"{name} is out of range.") from None
    except InvalidInput as error:
        raise InvalidInput(str(error).replace("YYYY-MM-DD", "YYYY-MM-DD, or give --date-order")) from None


def unwrap(value: Any) -> Any:
    """The JSON that a text holds. Other text stays text, and a pickle is never opened."""
    if type(value) is Raw:
        try:
            return _untyped(decode(value)) if b'"__type__"' in bytes(value) else decode(value)
        except NOT_JSON as error:
            raise InvalidInput(f"payload is not valid JSON ({error}).") from None
    if type(value) is bytes:
        try:
            return _untyped(decode(value)) if b'"__type__"' in value else decode(value)
        except NOT_JSON:
            return {"pickle" if value.startswith(_PICKLE) else "base64": base64.b64encode(value).decode()}
    if type(value) is str:
        try:
            return _untyped(decode(value)) if '"__type__"' in value else decode(value)
        except NOT_JSON:
            return value
    return value


def arguments(value: Any, by_celery: bool = False) -> Any:
    """Celery stores arguments as JSON that holds Python's repr of them."""
    if type(value) is dict:
        with suppress(RecursionError):  # such a depth is refused later
            return _untyped(value)
    read = unwrap(value)
    if type(read) is str and read.startswith(("{", "[", "(")):
        with suppress(*NOT_JSON):
            return decode(plain_json.from_repr(read))
        fields = read_repr(read, by_celery and read != value)
        return read if type(fields) is dict and len(fields) == 1 and UNREAD in fields else fields
    if type(value) is bytes and value.startswith(_PICKLE):
        return {UNREAD: read["pickle"]}
    return read


def members(value: Any) -> list[Any]:
    """Those of a JSON list, of PostgreSQL's text for an array, or of a text with commas."""
    read = unwrap(value)
    if isinstance(read, list):
        return read
    text = str(value)
    if text.startswith("{") and text.endswith("}"):
        try:
            return [one for one in next(csv.reader([text[1:-1]], escapechar="\\", doublequote=False)) if one != "NULL"]
        except csv.Error:
            raise InvalidInput(f"{text!r:.60} is not a list that can be read.") from None
    return [] if read is None else str(read).split(",")


def to_json(value: Any, what: str, max_size: int) -> bytes:
    try:
        data = encode(value)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{what} is not valid JSON ({error}).") from None
    if not is_shallow(data) and _depth_exceeds(value, MAX_DEPTH):
        raise InvalidInput(f"{what}: nested deeper than {MAX_DEPTH} levels.")
    return data if len(data) <= max_size else check_size(data, what, max_size)


def _depth_exceeds(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return not levels or any(_depth_exceeds(one, levels - 1) for one in inner)


def _untyped(value: Any) -> Any:
    """Celery's JSON wraps a decimal, time or UUID in an object, where a search for its text would miss it."""
    if isinstance(value, list):
        return [*map(_untyped, value)]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__type__", "__value__"}:
        kind, inner = value["__type__"], value["__value__"]
        if kind == "uuid" and isinstance(inner, dict) and isinstance(inner.get("hex"), str):
            with suppress(ValueError):
                return str(UUID(inner["hex"]))
        if kind in ("decimal", "date", "time", "datetime") and isinstance(inner, str):
            return re.sub(r"\+00:00$", "Z", inner)
    return {key: _untyped(inner) for key, inner in value.items()}
