"""What `where` means. Search, holds and erasure all ask here; `needles` and the Bloom filters only save them work.

A number matches any text that spells its value. Anything else matches its own text, exactly.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from afterwork.model.ids import is_derived
from afterwork.model.record import Record
from afterwork.model.reprs import UNREAD, misread, read_repr

Conditions = Iterable[tuple[str, tuple[str, ...]]]

SOURCE_TAG = "source:"
POSITIONAL = "args"  # where an imported job has such arguments

_NUMBER = re.compile(r"(-?)(0|[1-9][0-9]*)(?:\.([0-9]+))?(?:[eE]([-+]?[0-9]{1,1000}))?")
_MOST_ZEROS = 40
_WORDS = {True: "true", False: "false", None: "null"}


class _Number(str):
    """A number as it was written, since a float would round it."""


_decode = msgspec.json.Decoder(float_hook=_Number).decode


def plain_number(text: str) -> str | None:
    """The one spelling of a JSON number's value, with an exponent only if it is extreme. None for other text."""
    match = _NUMBER.fullmatch(text)
    if match is None:
        return None
    sign, whole, fraction, exponent = match.groups("")
    padded = (whole + fraction).lstrip("0")
    digits = padded.rstrip("0")
    if not digits:
        return "0"
    power = int(exponent or 0) - len(fraction) + len(padded) - len(digits)
    if power > _MOST_ZEROS or -power - len(digits) > _MOST_ZEROS:
        return f"{sign}{digits}e{power}"
    if power >= 0:
        return sign + digits + "0" * power
    digits = digits.rjust(1 - power, "0")
    return f"{sign}{digits[:power]}.{digits[power:]}"


def judge(record: Record, conditions: Conditions) -> bool | None:
    """Whether a record in the clear meets every condition. None if that lies in what cannot be read."""
    try:
        imported, payload = is_imported(record), _parse(record.payload)
        forms = [payload, *_read_again(payload)] if imported else [payload]
        verdicts = {_judge_path(forms, path, texts, imported) for path, texts in conditions}
    except (ValueError, RecursionError):
        return None
    return False if False in verdicts else None if None in verdicts else True


def is_imported(record: Record) -> bool:
    """Whether the job came from another system. Any job may have such a tag, but only these have an id made of it."""
    tag = record.tags[0] if record.tags else ""
    return tag.startswith(SOURCE_TAG) and is_derived(record.id, import_seed(record.task, tag.removeprefix(SOURCE_TAG)))


def import_seed(task: str, source_id: str) -> str:
    return f"{task}\n{source_id}"


def is_partly_unread(record: Record) -> bool:
    """Whether some of an imported job's arguments were cut off, or are text that has no fields."""
    if not is_imported(record):
        return False
    payload = msgspec.json.decode(record.payload)
    return b'"%b":' % UNREAD.encode() in msgspec.json.encode([payload, _read_again(payload)])


def is_kept_as_text(record: Record) -> bool:
    """Whether another release may have found fields in an imported job's arguments."""
    return bool(_read_again(_parse(record.payload)))


def _parse(payload: msgspec.Raw) -> Any:
    try:
        return _decode(payload)
    except ValueError:  # release 0.1.0 let a msgspec.Raw bring bytes that are not UTF-8, and numbers of any length
        return json.loads(str(payload, "utf-8", "replace"), parse_float=_Number, parse_int=_Number)


def _read_again(payload: dict[str, Any]) -> list[Any]:
    """An import keeps arguments that it finds no fields in as one text. Release 0.1.0 did so with most reprs."""
    forms = []
    if isinstance(named := payload.get("payload"), str) and payload.keys() <= {"payload", POSITIONAL}:
        forms.append(read_repr(named) if named[:1] in "{[(" else {UNREAD: named})
    if isinstance(nested := payload.get("kwargs"), dict) and POSITIONAL in nested:  # set apart, for that name's sake
        forms.append(nested)
    if isinstance(positional := payload.get(POSITIONAL), str):
        read = read_repr(positional)
        forms += [{POSITIONAL: read}, *([read] if positional.startswith("{") else [])]
    return forms


def _judge_path(forms: list[Any], path: str, texts: tuple[str, ...], imported: bool) -> bool | None:
    verdict = _judge_one(_values_at(forms, path, imported), texts, imported)
    name, dot, rest = path.partition(".")
    if verdict is False and imported and not any(isinstance(form, dict) and name in form for form in forms):
        # Another system does not record the names of arguments that were given by position.
        by_position = _judge_one(_values_at(forms, f"{POSITIONAL}{dot}{rest}", imported), texts, imported)
        return False if by_position is False else None
    return verdict


def _judge_one(values: Iterable[Any], texts: tuple[str, ...], imported: bool) -> bool | None:
    verdict: bool | None = False
    for value in values:
        if value is ...:
            verdict = None
        elif type(value) is str:
            if value in texts:
                return True
            if imported and value.endswith(UNREAD) and any(text.startswith(value[: -len(UNREAD)]) for text in texts):
                verdict = None
            if imported and value in _misread_among(texts):
                verdict = None
        elif value is None or type(value) is bool:
            if _WORDS[value] in texts:
                return True
        elif (number := plain_number(str(value))) and number in _numbers_among(texts):
            return True
    return verdict


@lru_cache(256)
def _numbers_among(texts: tuple[str, ...]) -> set[str | None]:
    return set(map(plain_number, texts))


@lru_cache(256)
def _misread_among(texts: tuple[str, ...]) -> set[str]:
    return set(map(misread, texts))


def _values_at(value: Any, path: str | None, imported: bool) -> Iterator[Any]:
    """Gives `...` where one may lie in what an import could not read."""
    if isinstance(value, list):
        for member in value:
            yield from _values_at(member, path, imported)
    elif not isinstance(value, dict):
        if path is None:
            yield value
    else:
        # A key may itself hold dots, so every split of the path is tried.
        parts = [] if path is None else path.split(".")
        splits = [(".".join(parts[:at]), ".".join(parts[at:]) or None) for at in range(1, len(parts) + 1)]
        found = [(key, rest) for key, rest in splits if key in value]
        for key, rest in found:
            yield from _values_at(value[key], rest, imported)
        if imported and UNREAD in value and not found and (parts or len(value) == 1):
            yield ...
