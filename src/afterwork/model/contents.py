"""Looks through a value for whatever an encoder would pass over in silence."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from afterwork.model.pydantic_values import is_model, is_secret

MAX_DEPTH = 100
SCALARS = frozenset({str, int, bool, type(None)})

Path = tuple[object, ...]


@lru_cache(maxsize=1024)
def field_names(kind: Any) -> tuple[str, ...] | None:
    """The fields of a Struct, dataclass, attrs class or pydantic model; None for any other type."""
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if hasattr(kind, "__pydantic_fields_set__"):
        return tuple(kind.model_fields)
    if hasattr(kind, "__dataclass_fields__"):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return None


def fields_of(value: Any) -> dict[str, Any] | None:
    names = field_names(value.__class__)
    if names is None:
        return None
    if is_model(value):
        return {name: value.__dict__.get(name, msgspec.UNSET) for name in names} | (value.model_extra or {})
    return {name: getattr(value, name, msgspec.UNSET) for name in names}


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Contents:
    """Raises ValueError for what is not JSON, and RecursionError past MAX_DEPTH."""

    def __init__(self, value: object) -> None:
        self.secrets: dict[Path, Any] = {}
        self.models: dict[Path, Any] = {}
        self.raws: list[msgspec.Raw] = []
        self._visit(value, ())

    def _visit(self, value: Any, path: Path) -> None:
        children: Iterable[tuple[object, Any]]
        if isinstance(value, dict):
            children = value.items()
            self._check_keys(value, path)
        elif isinstance(value, list | tuple | deque):
            children = enumerate(value)
        elif isinstance(value, set | frozenset):
            children = (((place,), item) for place, item in enumerate(value))  # a tuple marks a place that may change
        elif (fields := fields_of(value)) is not None:
            children = fields.items()
            if is_model(value):
                self.models[path] = value
                declared = type(value).model_fields
                children = [item for item in children if not getattr(declared.get(item[0]), "exclude", False)]
        else:
            return self._note(value, path)
        if len(path) >= MAX_DEPTH:
            raise RecursionError
        for key, child in children:
            if type(child) not in SCALARS:
                self._visit(child, (*path, key))

    def _note(self, value: Any, path: Path) -> None:
        if isinstance(value, float):
            if not math.isfinite(value):  # msgspec would write null
                raise ValueError("NaN and infinity are not JSON")
        elif isinstance(value, msgspec.Raw):
            self.raws.append(value)
        elif is_secret(value):
            self.secrets[path] = value

    def _check_keys(self, value: dict[Any, Any], path: Path) -> None:
        others = [key for key in value if type(key) is not str]
        for key in others:
            self._note(key, (*path, key))
        if 0 < len(others) < len(value):
            texts = msgspec.to_builtins(dict.fromkeys(others), str_keys=True, enc_hook=str)
            if any(text in value for text in texts.keys() - others):
                raise ValueError("two keys of a dictionary are the same in JSON")
