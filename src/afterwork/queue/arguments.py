"""Turns a call's arguments into a payload, and a payload into the types that the task annotates."""

import typing
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec.structs import asdict

from afterwork.model import pydantic_values
from afterwork.model.contents import SCALARS, Contents, dotted
from afterwork.model.errors import InvalidArguments, OtherSignature
from afterwork.model.pydantic_values import Rejected, Spelling
from afterwork.model.values import NOT_JSON, check_secrets, check_size, is_shallow, refusal, write
from afterwork.queue.annotations import Annotation, annotation_of, parameters_of
from afterwork.queue.arrival import Leeway, first_change, first_dropped, is_json

# Lists, for each pydantic model, the fields that nobody set. Their values are stored like the rest, since a default
# may be made by uuid4, or be another in the worker's release.
UNSET = "@unset"
_UNSET_FIELD = "afterwork_unset_"

# Tried in turn. Names are for aliases that only serialise; leaving out is for defaults that would not validate.
_SPELLINGS = [Spelling(by_alias, leave_out, True) for leave_out in (False, True) for by_alias in (True, False)]
_OTHER_FIELDS = ("Object contains unknown field", "Object missing required field")

_Encoded = tuple[bytes, dict[str, Any]]  # a payload, and the arguments as they arrive

_encode = msgspec.json.Encoder().encode
_decode_plain = msgspec.json.Decoder(float_hook=float).decode


class Arguments:
    def __init__(self, task_name: str, function: Callable[..., Any], encrypted: bool = False) -> None:
        self._what, self._encrypted = f"Arguments of {task_name}", encrypted
        parameters = parameters_of(function)
        self._positional = [p.name for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in parameters if p.kind is Parameter.VAR_POSITIONAL), None)
        self._by_position = self._rest or any(p.kind is Parameter.POSITIONAL_ONLY for p in parameters)
        try:
            self._annotations = {p.name: annotation_of(function, p) for p in parameters}
        except (TypeError, NameError) as error:
            raise InvalidArguments(f"The annotations of {task_name} do not fit JSON: {error}.") from None
        every = list(self._annotations.values())
        self._has_pydantic = any(one.has_pydantic for one in every)
        self._needs_walk = any(one.needs_walk for one in every)
        self._is_flat = all(one.is_flat for one in every)
        self._has_datetime = any(one.has_datetime for one in every)
        self._extra: Annotation | None = None
        if parameters and parameters[-1].kind is Parameter.VAR_KEYWORD:
            self._extra = self._annotations.pop(parameters.pop().name)
            extras: Any = dict[str, self._extra.for_msgspec]  # type: ignore[name-defined]
            self._decode_extra = msgspec.json.Decoder(extras, dec_hook=self._build).decode
        self._one_step = not (self._extra or self._has_pydantic or any(one.has_fields for one in every))
        fields = [_field(p, self._annotations[p.name].for_msgspec) for p in parameters]
        if not self._one_step:
            fields.append((_UNSET_FIELD, dict[str, list[str]], msgspec.field(default_factory=dict, name=UNSET)))
        shape = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=not self._extra)
        self._decode = msgspec.json.Decoder(shape, dec_hook=self._build).decode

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
        return self.encode_and_read(named, max_size)[0]

    def encode_and_read(self, named: Mapping[str, Any], max_size: int) -> _Encoded:
        """Decodes the payload as a worker will, so that what would fail or change there is refused here."""
        if not self._needs_walk:
            try:
                payload = _encode(named)
                arrived = asdict(self._decode(payload)) if self._one_step else self.decode(payload)
                if (
                    (arrived == named or named.items() <= arrived.items())
                    and len(payload) <= max_size
                    and (self._is_flat or is_shallow(payload))
                    and not (self._has_datetime and any(getattr(value, "fold", 0) for value in named.values()))
                ):
                    return payload, arrived
            except NOT_JSON:
                pass  # the long way says why
        return self._encode_carefully(named, max_size)

    def decode(self, payload: bytes | msgspec.Raw) -> dict[str, Any]:
        """Raises OtherSignature if the payload has fields that the task lacks, or lacks some that it needs."""
        try:
            named = asdict(self._decode(payload))
            return named if self._one_step else self._complete(named, _decode_plain(payload))
        except msgspec.DecodeError as error:
            other = str(error).startswith(_OTHER_FIELDS) or getattr(error.__cause__, "other_fields", False)
            raise self._refusal(str(error), other) from None

    def bind(self, payload: bytes | msgspec.Raw) -> tuple[Sequence[Any], dict[str, Any]]:
        """What to call the function with."""
        named = self.decode(payload)
        if not self._by_position:
            return (), named
        args = [named.pop(name) for name in self._positional]
        return [*args, *(named.pop(self._rest) if self._rest else ())], named

    def _encode_carefully(self, named: Mapping[str, Any], max_size: int) -> _Encoded:
        try:
            contents = Contents(named)
            check_secrets(contents, self._encrypted)
        except NOT_JSON as error:
            raise refusal(self._what, error) from None
        refusals = []
        for spelling in _SPELLINGS if self._has_pydantic else _SPELLINGS[:1]:
            if spelling.exclude_unset and any(map(pydantic_values.has_made_default, contents.models.values())):
                break
            try:
                return self._encode_as(spelling, named, contents, max_size)
            except NOT_JSON as error:
                refusals.append(refusal(self._what, error))
        raise type(refusals[0])(pydantic_values.masked(str(refusals[0]), contents.secrets.values()))

    def _encode_as(self, spelling: Spelling, named: Mapping[str, Any], contents: Contents, max_size: int) -> _Encoded:
        if UNSET in named and not self._has_pydantic:
            raise ValueError(f"the name `{UNSET}` is reserved")
        stored = dict(named)
        for name, value in named.items():
            annotation = self._annotation(name)
            if annotation and annotation.adapter and not (isinstance(value, msgspec.Raw) or is_json(value)):
                value = list(value) if name == self._rest else value
                stored[name] = pydantic_values.dump(annotation.adapter, value, spelling, bool(contents.secrets))
        if self._has_pydantic and not spelling.exclude_unset and (unset := _unset_fields(contents)):
            stored[UNSET] = unset
        payload = check_size(write(stored, contents, spelling), self._what, max_size)
        arrived = self.decode(payload)
        for name, value in named.items():
            annotation = self._annotation(name)
            if annotation and (change := first_change(value, arrived[name], Leeway(True, annotation.is_full), (name,))):
                advice = "" if annotation.is_full else "; annotate it with its full type"
                raise ValueError(f"`{dotted(change.path)}` would arrive changed, {change.how}{advice}")
        if self._has_pydantic and not self._encrypted:  # plain text may have been given for a secret
            check_secrets(Contents({name: arrived.get(name) for name in named}), False)
        return payload, arrived

    def _complete(self, named: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
        unset = named.pop(_UNSET_FIELD)
        stored.pop(UNSET, None)
        if self._extra:
            named |= self._decode_extra(_encode({name: item for name, item in stored.items() if name not in named}))
        for name, item in stored.items():
            annotation = self._annotation(name)
            if annotation and annotation.adapter:
                try:
                    named[name] = pydantic_values.validate(annotation.adapter, item, self._encrypted)
                except Rejected as error:
                    raise self._refusal(f"{error} - at `$.{name}`", error.other_fields) from None
            if annotation and annotation.has_fields and (dropped := first_dropped(item, named[name], (name,))):
                raise self._refusal(f"unknown field `{dotted(dropped)}`", True)
        if unset:
            for path, model in Contents({name: named[name] for name in stored}).models.items():
                model.model_fields_set.difference_update(unset.get(dotted(path), ()))
        return named

    def _annotation(self, name: str) -> Annotation | None:
        return None if name == UNSET else self._annotations.get(name, self._extra)

    def _refusal(self, cause: str, other_signature: bool) -> InvalidArguments:
        return (OtherSignature if other_signature else InvalidArguments)(f"{self._what}: {' '.join(cause.split())}.")

    def _build(self, kind: Any, value: Any) -> Any:
        """Builds the annotated types that msgspec does not know."""
        if pydantic_values.owns(typing.get_origin(kind) or kind):
            return pydantic_values.validate(pydantic_values.adapter_of(kind), value, self._encrypted)
        return kind(value) if isinstance(kind, type) and issubclass(kind, PurePath) else value


def _field(parameter: Parameter, kind: Any) -> Any:
    if parameter.kind is Parameter.VAR_POSITIONAL:
        return parameter.name, kind, []
    if parameter.default is Parameter.empty:
        return parameter.name, kind
    if type(parameter.default) in SCALARS:
        return parameter.name, kind, parameter.default
    return parameter.name, kind, msgspec.field(default_factory=lambda: parameter.default)


def _unset_fields(contents: Contents) -> dict[str, list[str]]:
    unset = {}
    for path, model in contents.models.items():
        names = [name for name in type(model).model_fields if name not in model.model_fields_set]
        if names and tuple not in map(type, path):  # a set's members have no place to name them by
            unset[dotted(path)] = names
    return unset
