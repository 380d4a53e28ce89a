"""Encodes payloads and results, refusing whatever JSON would lose or change."""

import math
from pathlib import PurePath
from typing import Any

import msgspec

from afterwork.model.errors import InvalidArguments, InvalidInput, PayloadTooLarge

DEFAULT_MAX_SIZE = 1 << 20
MAX_DEPTH = 100

_NEWLINE = ord("\n")  # looking for a number is several times faster than looking for bytes


def _to_plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump(mode="json", by_alias=True)
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"{type(value).__name__} objects are not JSON")


def from_plain(kind: type, value: Any) -> Any:
    """Builds the annotated types that msgspec does not know."""
    if hasattr(kind, "model_validate"):
        return kind.model_validate(value)
    if issubclass(kind, PurePath):
        return kind(value)
    return value


_encode = msgspec.json.Encoder(enc_hook=_to_plain).encode


def encode_value(value: object, what: str, max_size: int) -> bytes:
    try:
        data = _encode(value)
        if len(data) > max_size:
            raise PayloadTooLarge(f"{what}: {len(data):,} bytes is over the limit of {max_size:,} (max_payload_size).")
        if _NEWLINE in data:  # only a msgspec.Raw can bring one, and it would split the record's line
            data = _encode(msgspec.json.decode(data))
        # msgspec writes NaN as null. The bytes show when a walk cannot find anything.
        if data.find(b"null") >= 0 or (len(data) > 2 * MAX_DEPTH and data.count(b"[") + data.count(b"{") > MAX_DEPTH):
            _check_nesting_and_floats(msgspec.to_builtins(value, enc_hook=_to_plain))
    except PayloadTooLarge:
        raise
    except RecursionError:
        raise InvalidArguments(f"{what}: nested deeper than {MAX_DEPTH} levels.") from None
    except UnicodeEncodeError:
        raise InvalidArguments(f"{what}: text with a lone surrogate is not valid JSON.") from None
    except (TypeError, ValueError, OverflowError, msgspec.MsgspecError) as error:
        raise InvalidArguments(f"{what}: {error}.") from None
    return data


def parse_payload(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f'The payload must be a JSON object, such as \'{{"to": "ada"}}\': {error}.') from None


def _check_nesting_and_floats(value: object) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        deeper: list[Any] = []
        for item in level:
            kind = type(item)
            if kind is dict:
                deeper += item.values()
            elif kind is list or kind is tuple:
                deeper += item
            elif kind is float and not math.isfinite(item):
                raise ValueError("NaN and infinity are not JSON")
        if not deeper:
            return
        level = deeper
    raise RecursionError
