"""Lets a stored struct keep the fields that a newer release wrote, so that both can work on one database.

The struct forbids unknown fields and has one named `extra`. That holds them as JSON text, nested as they were.
"""

from itertools import zip_longest
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Raw, Struct
from msgspec.json import decode, encode

_S = TypeVar("_S", bound=Struct)


def decode_keeping(data: bytes, kind: type[_S]) -> _S:
    return decode(encode(_split(kind, data)[0]), type=kind)


def encode_keeping(value: Any) -> bytes:
    known = encode(msgspec.structs.replace(value, extra=None))
    return encode(_merge(known, value.extra.encode())) if value.extra else known


def _split(kind: Any, data: Any) -> tuple[Any, Any]:
    """The part of some JSON that a type declares, and the rest, if no `extra` has taken it."""
    if get_args(kind)[1:] == (...,):
        pairs = [_split(get_args(kind)[0], member) for member in decode(data, type=list[Raw])]
        return [known for known, _ in pairs], any(rest for _, rest in pairs) and [rest or {} for _, rest in pairs]
    if not hasattr(kind, "__struct_fields__"):
        return data, None
    known, extra, kinds = {}, {}, kind.__annotations__
    for name, value in decode(data, type=dict[str, Raw]).items():
        if name in kinds:
            known[name], value = _split(kinds[name], value)
        if value:
            extra[name] = value
    return (known | {"extra": encode(extra).decode()}, None) if extra and "extra" in kinds else (known, extra)


def _merge(known: Any, extra: Any) -> Any:
    ours = decode(known, type=dict[str, Raw] | list[Raw])
    if isinstance(ours, list):
        return [
            _merge(one, more) if more else one for one, more in zip_longest(ours, decode(extra, type=list[Raw])) if one
        ]
    theirs = decode(extra, type=dict[str, Raw])
    return ours | {name: _merge(ours[name], more) if name in ours else more for name, more in theirs.items()}
