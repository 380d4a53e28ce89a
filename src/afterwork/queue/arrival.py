"""Finds where a decoded value differs from what was given, or from what was stored."""

from collections import deque
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

import msgspec

from afterwork.model import pydantic_values
from afterwork.model.contents import SCALARS, Path, field_names, fields_of
from afterwork.model.values import decode_exactly

_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_COLLECTIONS = _SEQUENCES + _SETS


class Change(NamedTuple):
    path: Path
    how: str


class Leeway(NamedTuple):
    """Which conversions the caller asked for, by giving one type where the task annotates another."""

    from_json: bool  # text for a date, a dictionary for a model, a tuple for a list
    to_json: bool  # a UUID for text, a set for a list; only a full annotation asks for that


_NONE = Leeway(False, False)


def first_change(given: Any, arrived: Any, leeway: Leeway, path: Path) -> Change | None:
    if type(given) in SCALARS and type(given) is type(arrived):
        return None if given == arrived else _changed(given, arrived, path)
    if isinstance(given, msgspec.Raw):
        arrived = decode_exactly(arrived) if isinstance(arrived, msgspec.Raw) else arrived
        return first_change(decode_exactly(given), arrived, Leeway(True, False), path)
    if (fields := fields_of(given)) is not None:
        return _in_object(given, fields, arrived, leeway, path)
    if leeway.from_json and pydantic_values.is_root(arrived):
        return None if is_json(given) else first_change(given, arrived.root, leeway, path)
    if isinstance(given, dict) and isinstance(arrived, dict):
        return _in_dict(given, arrived, leeway, path)
    if isinstance(given, _COLLECTIONS) and isinstance(arrived, _COLLECTIONS):
        return _in_collection(given, arrived, leeway, path)
    if _is_same(given, arrived):
        return None
    if leeway.from_json and isinstance(given, dict) and (fields := fields_of(arrived)) is not None:
        keys = _accepted_keys(arrived.__class__) or {}
        rich = [(keys.get(key) or key, item) for key, item in given.items() if not is_json(item)]
        return _first([(name, item, fields.get(name)) for name, item in rich], leeway, path)
    return None if _is_converted(given, arrived, leeway) else _changed(given, arrived, path)


def first_dropped(stored: Any, arrived: Any, path: Path) -> Path | None:
    """A key in the stored JSON for which the decoded value has no field."""
    inner: Any = ()
    if pydantic_values.is_root(arrived):
        return first_dropped(stored, arrived.root, path)
    if type(stored) is list:
        if isinstance(arrived, msgspec.Struct):  # array_like
            tagged = arrived.__struct_config__.tag is not None
            stored, arrived = stored[tagged:], msgspec.structs.astuple(arrived)
            if len(stored) > len(arrived):
                return *path, len(arrived)
        if isinstance(arrived, _SEQUENCES):
            inner = zip(range(len(stored)), stored, arrived, strict=False)
    elif isinstance(arrived, dict) and type(stored) is dict:
        if len(arrived) < len(stored):  # a TypedDict
            return *path, next(key for key in stored if key not in arrived)
        values = map(arrived.get, stored) if stored.keys() <= arrived.keys() else arrived.values()
        inner = zip(stored, stored.values(), values, strict=False)
    elif type(stored) is dict and (keys := _accepted_keys(arrived.__class__)) is not None:
        if unknown := stored.keys() - keys.keys():
            return *path, min(unknown)
        inner = [(key, item, getattr(arrived, keys[key], None)) for key, item in stored.items() if keys[key]]
    for key, item, decoded in inner:
        if type(item) in (dict, list) and (dropped := first_dropped(item, decoded, (*path, key))):
            return dropped
    return None


@lru_cache(maxsize=1024)
def _accepted_keys(kind: Any) -> dict[str, str] | None:
    names = field_names(kind)
    if names is None:
        return None
    if pydantic_values.owns(kind) and hasattr(kind, "__pydantic_decorators__"):
        return pydantic_values.accepted_keys(kind, names)
    keys = dict(zip(getattr(kind, "__struct_encode_fields__", names), names, strict=True))
    if issubclass(kind, msgspec.Struct) and kind.__struct_config__.tag_field:
        keys[kind.__struct_config__.tag_field] = ""
    return keys


def _first(triples: Any, leeway: Leeway, path: Path) -> Change | None:
    for key, given, arrived in triples:
        if change := first_change(given, arrived, leeway, (*path, key)):
            return change
    return None


def _changed(given: Any, arrived: Any, path: Path) -> Change:
    before, after = type(given).__name__, type(arrived).__name__
    return Change(path, "with another value" if before == after else f"from {before} to {after}")


def _in_object(given: Any, fields: dict[str, Any], arrived: Any, leeway: Leeway, path: Path) -> Change | None:
    # Box[int](...) and Box(...) are two classes to pydantic, and equal all the same.
    origins = [getattr(one, "__pydantic_generic_metadata__", {}).get("origin") or type(one) for one in (given, arrived)]
    if origins[0] is not origins[1]:
        return _changed(given, arrived, path)
    if pydantic_values.owns(type(given)) or not leeway.to_json:
        leeway = _NONE
    change = _in_dict(fields, fields_of(arrived) or {}, leeway, path)
    if change or not pydantic_values.is_model(given):
        return change
    if given.model_fields_set != arrived.model_fields_set:
        return Change(path, "with other fields set")
    return first_change(given.__pydantic_private__, arrived.__pydantic_private__, _NONE, path)


def _in_dict(given: dict[Any, Any], arrived: dict[Any, Any], leeway: Leeway, path: Path) -> Change | None:
    if given.keys() == arrived.keys():
        return _first(((key, item, arrived[key]) for key, item in given.items()), leeway, path)
    if len(given) != len(arrived) or _first(zip(given, given, arrived, strict=True), leeway, path):
        return Change(path, "with other keys")
    return _first(zip(given, given.values(), arrived.values(), strict=True), leeway, path)


def _in_collection(given: Any, arrived: Any, leeway: Leeway, path: Path) -> Change | None:
    if isinstance(arrived, _SETS):
        if not leeway.from_json and not (isinstance(given, _SETS) and len(given) == len(arrived)):
            return _changed(given, arrived, path)
        members = {member: member for member in arrived}
        rich = [item for item in given if not (leeway.from_json and is_json(item))]
        return _first((("*", item, members.get(item)) for item in rich), leeway, path)
    alike = any(isinstance(given, kind) and isinstance(arrived, kind) for kind in _SEQUENCES)
    if len(given) != len(arrived) or not (alike or (leeway.to_json if isinstance(given, _SETS) else leeway.from_json)):
        return _changed(given, arrived, path)
    return _first(zip(range(len(given)), given, arrived, strict=True), leeway, path)


def _is_same(given: Any, arrived: Any) -> bool:
    if isinstance(given, datetime | time) and isinstance(arrived, datetime | time):
        # Not ==, which is false across zones in the hour that clocks repeat, and blind to which of the two is meant.
        if given.tzinfo is None:
            return given == arrived and given.fold == arrived.fold
        same_clock = given.replace(tzinfo=None) == arrived.replace(tzinfo=None)
        return same_clock and arrived.tzinfo is not None and given.utcoffset() == arrived.utcoffset()
    if isinstance(given, Decimal) and isinstance(arrived, Decimal):
        return given.as_tuple() == arrived.as_tuple()
    if pydantic_values.is_secret(given) and pydantic_values.is_secret(arrived):
        return first_change(given.get_secret_value(), arrived.get_secret_value(), _NONE, ()) is None
    return bool(given == arrived)


def _is_converted(given: Any, arrived: Any, leeway: Leeway) -> bool:
    if isinstance(given, int | float) and isinstance(arrived, int | float | str):
        return False  # an integer that a float cannot hold, or a key that has become text
    if is_json(given):
        return leeway.from_json
    if leeway.from_json and pydantic_values.is_secret(arrived):
        return _is_same(given, arrived.get_secret_value())
    if leeway.to_json and isinstance(given, Enum):
        return _is_same(given.value, arrived)
    return leeway.to_json and isinstance(given, UUID | PurePath | Decimal | date | time) and isinstance(arrived, str)


def is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_json(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(is_json, value))
    return value is None or isinstance(value, str | int | float)
