"""Keeps users' text storable, and keeps it text wherever it is shown."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

from afterwork.model.errors import InvalidInput, unknown_name

MAX_QUEUE_LENGTH = 100
MAX_NAME_LENGTH = 200
MAX_REASON_LENGTH = 1000
MAX_TAGS = 32
MAX_COUNT = (1 << 62) - 1  # for a limit or an offset, so that their sum fits 64 bits

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")

_Choice = TypeVar("_Choice", bound=str)


def storable(text: str, limit: int) -> str:
    """Escapes NUL and lone surrogates, and cuts the middle out of what is too long."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit} characters cut]\n{text[-limit // 2 :]}"
    return (text if text.isascii() else text.encode(errors="backslashreplace").decode()).replace("\0", "\\x00")


def for_terminal(text: str, *, as_json: bool = False) -> str:
    if text.isprintable():
        return text
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}" if as_json else ascii(match[0])[1:-1], text)


def for_spreadsheet(text: str) -> str:
    """Puts an apostrophe before what could run as a formula; removing one apostrophe undoes it."""
    return f"'{text}" if _FORMULA.match(text) else text


def counted(count: int, noun: str = "job") -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def check_name(value: object, kind: str, limit: int = MAX_NAME_LENGTH) -> str:
    if isinstance(value, str) and 0 < len(value) <= limit and value.isprintable() and value == value.strip():
        return str.__str__(value)
    raise InvalidInput(
        f"{kind} must be 1 to {limit} printable characters with no space at either end, not {value!r:.60}."
    )


def check_reason(value: object, _key: str = "") -> str:
    return check_name(str(value).strip(), "A reason", MAX_REASON_LENGTH)


def check_queue(value: object, _key: str = "") -> str:
    name = check_name(value, "A queue name", MAX_QUEUE_LENGTH)
    if name.startswith(("@", "*")):
        raise InvalidInput(f"Queue names that start with '@' or '*' are reserved, so {name!r} is refused.")
    return name


def check_literal(name: str) -> str:
    """A pattern would be taken for a name, and so match nothing without a word."""
    if set(name) & set("*{}"):
        raise InvalidInput(f"A queue is named in full, not by a pattern or a template such as {name!r}.")
    return name


def check_new_queue(value: object, _key: str = "") -> str:
    return check_literal(check_queue(value))


def check_tags(tags: Iterable[str], _key: str = "") -> tuple[str, ...]:
    checked = tuple(dict.fromkeys(check_name(tag, "A tag") for tag in ([tags] if isinstance(tags, str) else tags)))
    if len(checked) > MAX_TAGS:
        raise InvalidInput(f"A job may have {MAX_TAGS} tags, not {len(checked)}.")
    return checked


def check_int(value: object, name: str, lowest: int, highest: int) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and lowest <= value <= highest:
        return value
    quoted = "the text " if isinstance(value, str) else ""
    raise InvalidInput(f"{name} must be a whole number from {lowest:,} to {highest:,}, not {quoted}{value!r:.60}.")


def between(lowest: int, highest: int) -> Callable[[object, str], int]:
    return partial(check_int, lowest=lowest, highest=highest)


def one_of(*choices: str) -> Callable[[object, str], str]:
    return partial(check_choice, choices=choices)


def check_bool(value: object, name: str) -> bool:
    if isinstance(value, bool):
        return value
    raise InvalidInput(f"{name} must be true or false, without quotes, not {value!r:.60}.")


def as_word(value: object) -> str:
    """Makes "Timed out" and "timed_out" the same."""
    return str(value).strip().lower().replace(" ", "_").replace("-", "_")


def check_choice(value: object, name: str, choices: Iterable[_Choice]) -> _Choice:
    word = as_word(value)
    for choice in choices:
        if choice == word:
            return choice
    raise InvalidInput(unknown_name(name, value, map(str, choices)))
