"""Passes on JSON objects without building them, where their text shows that they are spelt as Afterwork would."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw

from afterwork.model.values import is_shallow

_LONGEST = 4000  # bytes, which keeps out a number of more digits than Python reads
_BRACE, _ESCAPE = b"{\\"
_WITHOUT_DIGITS = bytes.maketrans(b"E,[", b"e::"), b"0123456789-."
_ODD_FRACTION = re.compile(rb"\.(?:[0-9]+0[],}]|[0-9]{10}|0000|(?<=[0-9]{6}\.)[0-9]+[],}])")
_MINUS_ZERO = re.compile(rb"-0[],}]")
_KEYWORDS = (("None", "null"), ("True", "true"), ("False", "false"), ("(", "["), (",)", "]"), (")", "]"))
_decode_text = msgspec.json.Decoder(str).decode
_MAKER = re.compile(r"(?:Decimal|UUID)\(\x00\)")


def objects(column: Sequence[Any]) -> list[bytes | None]:
    """The compact text of each value that is such an object. Any other is None, and must be decoded."""
    texts = [*map(_compact, column)]
    if _is_odd(b"".join(filter(None, texts))):
        return [None if text is None or _is_odd(text) else text for text in texts]
    return texts


def _compact(value: Any) -> bytes | None:
    if type(value) not in (str, Raw):
        return None
    try:
        if type(value) is str and value.startswith('"{'):
            value = from_repr(_decode_text(value))
        text: bytes = msgspec.json.format(value.encode() if type(value) is str else value, indent=-1)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    # An escape is looked for here, since it is common, and would have its whole column searched twice.
    return text if text[0] == _BRACE and len(text) <= _LONGEST and _ESCAPE not in text and is_shallow(text) else None


def _is_odd(text: bytes) -> bool:
    """Whether it may have one of Celery's typed values, or a number that has another spelling."""
    return bool(
        (b"_" in text and b"__type__" in text)
        or b":e" in text.translate(*_WITHOUT_DIGITS)
        or _ODD_FRACTION.search(text)
        or _MINUS_ZERO.search(text)
    )


def from_repr(text: str) -> str:
    """A simple repr as JSON. Whatever is not JSON after this must be read properly."""
    if "\\" in text or "\0" in text or '"' in text:
        return ""
    parts = text.split("'")
    around = "\0".join(parts[::2])
    if "(" in around:
        around = _MAKER.sub("\0", around)
    for word, in_json in _KEYWORDS:
        around = around.replace(word, in_json)
    parts[::2] = around.split("\0")
    return '"'.join(parts)
