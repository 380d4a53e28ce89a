"""Options that are declared once, as annotated fields. Python, files, commands, HTTP and Django derive from that."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self, get_type_hints

from afterwork.model.durations import format_duration
from afterwork.model.errors import InvalidInput, unknown_name

Parser = Callable[[Any, str], Any]  # from a value and its key's name


class Key(NamedTuple):
    parse: Parser
    help: str = ""
    default: Any = None  # as a user would write it
    takes: Any = str  # its type on the command line and in JSON; None if it has no form there


def _keys_of(kind: type) -> dict[str, Key]:
    hints = get_type_hints(kind, include_extras=True)
    return {name: hint.__metadata__[0] for name, hint in hints.items() if hasattr(hint, "__metadata__")}


keys_of: Callable[[type], dict[str, Key]] = cache(_keys_of)


def parse_keys(kind: type, values: Mapping[str, object], noun: str) -> dict[str, Any]:
    keys = keys_of(kind)
    for name in values.keys() - keys.keys():
        raise InvalidInput(unknown_name(noun, name, keys))
    return {name: keys[name].parse(value, name) for name, value in values.items()}


def optional(parse: Parser) -> Parser:
    return lambda value, name: None if value is None else parse(value, name)


def as_given(value: Any, _name: str) -> Any:
    return value


class Keys:
    """Checked values that remember which keys were given, so that one set can override another key by key."""

    NOUN: ClassVar = "key"
    given: dict[str, Any]

    def __init_subclass__(cls) -> None:
        for name, key in keys_of(cls).items():
            setattr(cls, name, optional(key.parse)(key.default, name))

    def __init__(self, **values: Any) -> None:
        given = parse_keys(type(self), values, self.NOUN)
        self.__dict__.update(given, given=given)

    @classmethod
    def among(cls, values: Mapping[str, object]) -> Self:
        return cls(**{name: values[name] for name in keys_of(cls) if name in values})

    def over(self, base: Self) -> Self:
        """These values, with those that they leave out taken from `base`."""
        merged, given = object.__new__(type(self)), base.given | self.given
        merged.__dict__.update(given, given=given)
        return merged

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} cannot be changed; make a new one.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(getattr(self, k) == getattr(other, k) for k in keys_of(type(self)))

    def __repr__(self) -> str:
        shown = {k: format_duration(v) if isinstance(v, timedelta) else v for k, v in self.given.items()}
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"
