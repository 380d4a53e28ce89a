"""Turns a call's arguments into a payload, and a payload into the types that the task annotates."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

import msgspec
from msgspec.structs import asdict

from afterwork.model.errors import InvalidArguments, OtherSignature
from afterwork.model.values import encode_value, from_plain


class Arguments:
    def __init__(self, task_name: str, function: Callable[..., Any], encrypted: bool = False) -> None:
        self._encrypted = encrypted
        self._what = f"Arguments of {task_name}"
        parameters = list(inspect.signature(function).parameters.values())
        self._positional = [p.name for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in parameters if p.kind is Parameter.VAR_POSITIONAL), None)
        self._by_position = self._rest or any(p.kind is Parameter.POSITIONAL_ONLY for p in parameters)
        types = {p.name: _annotation(function, p) for p in parameters}
        extra_type = next((types[p.name] for p in parameters if p.kind is Parameter.VAR_KEYWORD), None)
        fields = [_field(p, types[p.name]) for p in parameters if p.kind is not Parameter.VAR_KEYWORD]
        self._exact = {field[0] for field in fields if not _is_loose(field[1])}
        self._all_exact = len(self._exact) == len(parameters)
        try:
            shape = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=extra_type is None)
            self._decode = msgspec.json.Decoder(shape, dec_hook=from_plain).decode
            extras: Any = dict[str, extra_type]  # type: ignore[valid-type]
            self._decode_extra = msgspec.json.Decoder(extras, dec_hook=from_plain).decode if extra_type else None
        except (TypeError, NameError) as error:
            raise InvalidArguments(f"The annotations of {task_name} do not fit JSON: {error}.") from None

    def by_name(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False))
        if surplus := args[len(named) :]:
            if self._rest is None:
                raise InvalidArguments(f"{self._what}: it takes {len(named)} by position, not {len(args)}.")
            named[self._rest] = surplus
        if twice := named.keys() & kwargs:
            raise InvalidArguments(f"{self._what}: `{min(twice)}` is given twice.")
        return named | kwargs

    def encode(self, named: Mapping[str, Any], max_size: int) -> bytes:
        """Decodes the payload as a worker will, so that what would fail there fails here."""
        payload = encode_value(named, self._what, max_size)
        if self._all_exact:
            self._parse(payload)
            return payload
        arrived = self.decode(payload)
        for name, value in named.items():
            if name not in self._exact and not _survives(value, arrived.get(name)):
                raise InvalidArguments(
                    f"{self._what}: `{name}` is not plain JSON, so it would arrive changed; "
                    "annotate the parameter with its full type."
                )
        return payload

    def decode(self, payload: bytes | msgspec.Raw) -> dict[str, Any]:
        named = asdict(self._parse(payload))
        if self._decode_extra:
            extra = {key: value for key, value in msgspec.json.decode(payload).items() if key not in named}
            named |= self._parse(msgspec.json.encode(extra), self._decode_extra)
        return named

    def _parse(self, payload: bytes | msgspec.Raw, decode: Callable[[Any], Any] | None = None) -> Any:
        try:
            return (decode or self._decode)(payload)
        except msgspec.DecodeError as error:
            other = str(error).startswith(("Object contains unknown field", "Object missing required field"))
            refusal = OtherSignature if other else InvalidArguments
            raise refusal(f"{self._what}: {' '.join(str(error).split())}.") from None

    def bind(self, payload: bytes | msgspec.Raw) -> tuple[Sequence[Any], dict[str, Any]]:
        """What to call the function with. Raises OtherSignature if another version of it might take the payload."""
        named = self.decode(payload)
        if not self._by_position:
            return (), named
        args = [named.pop(name) for name in self._positional]
        return [*args, *(named.pop(self._rest) if self._rest else ())], named


def _annotation(function: Callable[..., Any], parameter: Parameter) -> Any:
    if parameter.annotation is Parameter.empty or parameter.annotation is object:
        return Any
    holder = type("Holder", (), {"__annotations__": {"value": parameter.annotation}})
    try:
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, namespace, include_extras=True)["value"]
    except NameError:  # imported only for type checkers; the value must then be plain JSON
        return Any


def _field(parameter: Parameter, kind: Any) -> Any:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return parameter.name, list[kind], []
    if parameter.default is Parameter.empty:
        return parameter.name, kind
    if parameter.default is None and kind is not Any:
        kind = typing.Optional[kind]  # noqa: UP045
    return parameter.name, kind, msgspec.field(default_factory=lambda: parameter.default)


def _is_loose(kind: Any) -> bool:
    return kind in (Any, dict, list, tuple, set) or any(map(_is_loose, typing.get_args(kind)))


def _survives(given: Any, arrived: Any) -> bool:
    if given == arrived:
        return True
    if isinstance(given, dict) and isinstance(arrived, dict):
        return given.keys() == arrived.keys() and all(_survives(given[key], arrived[key]) for key in given)
    if isinstance(given, list | tuple) and isinstance(arrived, list | tuple):
        return all(map(_survives, given, arrived))
    return False
