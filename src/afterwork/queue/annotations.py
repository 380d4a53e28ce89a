"""Reads a function's parameters, and what each annotation asks of a decoder."""

import inspect
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from inspect import Parameter
from types import UnionType
from typing import Any
from uuid import UUID

import msgspec

from afterwork.model import pydantic_values
from afterwork.model.contents import SCALARS, field_names

_LOOSE = (Any, object, dict, list, tuple, set, frozenset)
_FLAT = (*SCALARS, float, datetime, date, UUID, Decimal, typing.Union, UnionType)


class Annotation:
    """Raises TypeError or NameError if neither msgspec nor pydantic can decode the type."""

    def __init__(self, kind: Any) -> None:
        parts = list(_parts(kind, set()))
        classes = [part for part in parts if isinstance(part, type)]
        pydantics = [part for part in classes if pydantic_values.owns(part)]
        self.adapter = _adapter(kind, pydantics, bytes in classes or bytearray in classes)
        self.for_msgspec = Any if self.adapter else kind
        self.is_full = not any(part in _LOOSE or isinstance(part, typing.TypeVar) for part in parts)
        self.has_pydantic = bool(pydantics)
        self.has_fields = any(field_names(part) is not None or hasattr(part, "__total__") for part in classes)
        self.is_flat = all(part in _FLAT for part in parts)
        self.has_datetime = datetime in classes
        # Here == would overlook some changes, such as the fold of a datetime in a list.
        hidden = time in classes or msgspec.Raw in classes or (self.has_datetime and not self.is_flat)
        self.needs_walk = self.has_fields or self.has_pydantic or hidden


def parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    if isinstance(function, partial):  # update_wrapper may have given it the signature of the whole function
        function = partial(function.func, *function.args, **function.keywords)
    return list(inspect.signature(function).parameters.values())


def annotation_of(function: Callable[..., Any], parameter: Parameter) -> Annotation:
    kind = _resolve(function, parameter.annotation)
    if parameter.kind is Parameter.VAR_POSITIONAL:
        kind = list[kind]  # type: ignore[valid-type]
    elif parameter.default is None and kind is not Any:
        kind = typing.Optional[kind]  # noqa: UP045
    try:
        return Annotation(kind)
    except (TypeError, NameError):
        if parameter.default is Parameter.empty:
            raise
        return Annotation(Any)  # such as a client that a partial binds, which no job passes


def _resolve(function: Callable[..., Any], annotation: Any) -> Any:
    if annotation is Parameter.empty or annotation is object:
        return Any
    holder = type("Holder", (), {"__annotations__": {"value": annotation}})
    try:
        return typing.get_type_hints(holder, _namespace(function), include_extras=True)["value"]
    except NameError:  # imported only for type checkers; the value must then be plain JSON
        return Any


def _namespace(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _namespace(function.func)
    if not inspect.isroutine(function):
        function = inspect.unwrap(getattr(function, "__init__" if isinstance(function, type) else "__call__"))
    return getattr(function, "__globals__", {})


def _adapter(kind: Any, pydantics: list[type], has_bytes: bool) -> Any:
    """Pydantic's adapter for the whole annotation, or None if msgspec decodes it and hands over each model."""
    try:
        msgspec.json.Decoder(kind)
    except TypeError as error:  # such as a union of models
        if pydantics:
            with suppress(TypeError):
                return pydantic_values.new_adapter(kind)
        raise error
    # msgspec would not validate a pydantic dataclass. But the two spell bytes differently, and stored ones must open.
    if not has_bytes and not all(hasattr(part, "model_fields") for part in pydantics):
        with suppress(TypeError):
            return pydantic_values.new_adapter(kind)
    return None


def _parts(kind: Any, seen: set[type]) -> Iterator[Any]:
    """Every type within an annotation, down to pydantic's models."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return
    inner = getattr(kind, "__supertype__", None) or getattr(kind, "__value__", None)  # NewType, `type X = ...`
    if inner and (origin or kind) not in seen:
        seen.add(origin or kind)
        yield from _parts(inner, seen)
    for argument in arguments[:1] if origin is typing.Annotated else arguments:
        yield from _parts(argument, seen)
    named = origin or kind
    yield kind if arguments and named in _LOOSE else named
    if isinstance(named, type) and named not in seen and not hasattr(named, "model_fields"):
        seen.add(named)
        if field_names(named) is not None or issubclass(named, dict | tuple):
            for hint in _hints(named):
                yield from _parts(hint, seen)


def _hints(kind: type) -> list[Any]:
    try:
        return [hint for hint in typing.get_type_hints(kind).values() if typing.get_origin(hint) is not typing.ClassVar]
    except NameError:  # the decoder that needs the name says so
        return [Any]
