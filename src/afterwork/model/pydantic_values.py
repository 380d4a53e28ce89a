"""Lets pydantic serialise and validate its own types. It is imported here only after the user has imported it."""

import inspect
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

MASK = "**********"

_OTHER_FIELDS = {"missing", "missing_argument", "extra_forbidden", "unexpected_keyword_argument"}
_OWN_WORDS = {"value_error", "assertion_error"}


class Spelling(NamedTuple):
    """Options of pydantic's serialiser."""

    by_alias: bool = True
    exclude_unset: bool = False
    round_trip: bool = False


class Rejected(ValueError):
    """A failed validation, without the input that pydantic's own error quotes."""

    def __init__(self, problems: list[Any], quiet: bool) -> None:
        self.other_fields = any(problem["type"] in _OTHER_FIELDS for problem in problems)
        sentences = []
        for problem in problems[:3]:
            text = "A validator refused it" if quiet and problem["type"] in _OWN_WORDS else problem["msg"]
            sentences.append(f"{text} (`{'.'.join(map(str, problem['loc']))}`)" if problem["loc"] else text)
        super().__init__("; ".join(sentences))


def is_model(value: object) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__")


def is_root(value: object) -> bool:
    return getattr(type(value), "__pydantic_root_model__", False)


def is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value") and owns(type(value))


def owns(kind: Any) -> bool:
    known = hasattr(kind, "__get_pydantic_core_schema__") or hasattr(kind, "__pydantic_validator__")
    return known and "pydantic" in sys.modules


@lru_cache(maxsize=1024)
def adapter_of(kind: Any) -> Any:
    return new_adapter(kind)


def new_adapter(kind: Any) -> Any:
    """Raises TypeError or NameError if pydantic cannot take the type."""
    import pydantic

    try:
        return pydantic.TypeAdapter(kind)
    except pydantic.PydanticUserError as error:
        raise TypeError(error.message) from None


def dump(adapter: Any, value: Any, spelling: Spelling, has_secrets: bool) -> Any:
    """Plain JSON, with secrets in clear."""
    options = {**spelling._asdict(), "warnings": False}
    plain = adapter.dump_python(value, mode="json", **options)
    # Only the dump for Python keeps the secrets, in the places where the one for JSON has masks.
    return _unmask(plain, adapter.dump_python(value, **options)) if has_secrets else plain


def reveal(secret: Any) -> Any:
    import pydantic_core

    try:
        return pydantic_core.to_jsonable_python(secret.get_secret_value())
    except ValueError:
        raise ValueError("a secret is neither JSON nor UTF-8") from None


def masked(text: str, secrets: Iterable[Any]) -> str:
    for secret in secrets:
        with suppress(ValueError):
            clear = str(reveal(secret))
            for spelt in filter(None, (clear, repr(clear)[1:-1], " ".join(clear.split()))):
                text = re.sub(rf"(?<!\w){re.escape(spelt)}(?!\w)", MASK, text)
    return text


def has_made_default(model: Any) -> bool:
    """Whether a field that nobody set has a value that its factory might not make again."""
    unset = (field for name, field in type(model).model_fields.items() if name not in model.model_fields_set)
    return any(field.default_factory not in (None, list, dict, set, tuple, frozenset) for field in unset)


def validate(adapter: Any, plain: Any, quiet: bool) -> Any:
    """Validates as JSON, which strict models need. `quiet` drops a validator's words, which may quote a secret."""
    import pydantic_core

    try:
        return adapter.validate_json(msgspec.json.encode(plain), **_names_too())
    except pydantic_core.ValidationError as error:
        problems = error.errors()
    raise Rejected(problems, quiet)


def accepted_keys(kind: Any, names: Iterable[str]) -> dict[str, str] | None:
    """The field, or "", for each key of a model's JSON. None if the model itself says what to do with other keys."""
    own = kind.__pydantic_decorators__
    validators = [*own.model_validators.values(), *own.field_validators.values()]
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    if config.get("extra") or own.model_serializers or any(one.info.mode != "after" for one in validators):
        return None
    keys = {name: name for name in names}
    for name, computed in own.computed_fields.items():
        keys |= {name: "", computed.info.alias or name: ""}
    for name, field in (getattr(kind, "model_fields", None) or getattr(kind, "__pydantic_fields__", {})).items():
        for alias in getattr(field.validation_alias, "choices", [field.validation_alias]):
            if hasattr(alias, "path"):  # the key holds more than this field
                keys[alias.path[0]] = ""
            elif alias:
                keys[alias] = name
        keys.setdefault(field.serialization_alias or name, name)
    return keys


@lru_cache
def _names_too() -> dict[str, bool]:
    import pydantic

    # A field with only a validation alias is written under its name. The option came with pydantic 2.11.
    return {"by_name": True} if "by_name" in inspect.signature(pydantic.TypeAdapter.validate_json).parameters else {}


def _unmask(plain: Any, rich: Any) -> Any:
    if is_secret(rich):
        return reveal(rich) if plain in (MASK, str(rich)) else plain
    if isinstance(plain, dict) and isinstance(rich, dict) and len(plain) == len(rich):
        pairs = zip(plain.items(), rich.items(), strict=True)
        return {_unmask(key, name): _unmask(item, rich.get(key, value)) for (key, item), (name, value) in pairs}
    if isinstance(plain, list) and hasattr(rich, "__len__") and len(plain) == len(rich):
        return list(map(_unmask, plain, rich))
    return plain
