"""Bytes that a plain record must hold unless a filter rules it out. They are tested before any JSON is parsed.

They must allow for every spelling, since release 0.1.0 stored a msgspec.Raw as it was given.
"""

import re
from typing import NamedTuple

import msgspec

from afterwork.model.error_groups import REDACTED
from afterwork.model.filter import Filter
from afterwork.model.matching import SOURCE_TAG, plain_number
from afterwork.model.reprs import UNREAD, misread

# An imported record that has one of these may match by what it does not spell out.
IMPORTED = b'"tags":["%b' % SOURCE_TAG.encode()
UNREAD_MARKS = (b'"payload":"', b'"args":"', b'%b"' % UNREAD.encode())

_MOST_LITERALS = 500  # SQLite nests a condition for each, up to 1,000
_TELLING_DIGITS = 4
_END = rb'[",\]}\s]'


class Needles(NamedTuple):
    """For one part of a filter."""

    literals: tuple[bytes, ...]  # a record that matches has one of these
    patterns: dict[re.Pattern[bytes], bytes]  # and one of these, which are stricter, each with how it starts
    in_payload: bool

    def may_be_in(self, line: bytes) -> bool:
        return any(literal in line for literal in self.literals) or (self.in_payload and may_be_unread(line))


def needles_for(wanted: Filter) -> list[Needles]:
    """The most telling come first."""
    erred = wanted.error_contains or wanted.error_group not in (None, REDACTED) or wanted.failed_after is not None
    labels = [*wanted.tag, *filter(None, (wanted.task, *wanted.links)), *(["error"] if erred else [])]
    found = [(len(label), _exactly(label)) for label in labels]
    found += [(min(map(len, texts)), _in_any_spelling(texts)) for _, texts in wanted.where if all(texts)]
    return [one for _, one in sorted(found, key=lambda pair: -pair[0]) if len(one.literals) <= _MOST_LITERALS]


def may_be_unread(data: bytes) -> bool:
    return IMPORTED in data and any(mark in data for mark in UNREAD_MARKS)


def as_json(text: str) -> bytes:
    """As Afterwork writes it, without the quotes."""
    return msgspec.json.encode(text)[1:-1]


def _exactly(text: str) -> Needles:
    return Needles((as_json(text),), _whole_value(as_json(text)), False)


def _in_any_spelling(texts: tuple[str, ...]) -> Needles:
    # Text has other spellings only by these escapes.
    literals = [b"\\u", *([b"\\/"] if any("/" in text for text in texts) else [])]
    patterns = {re.compile(re.escape(escape)): b"\\" for escape in literals}
    for text in dict.fromkeys([*texts, *map(misread, texts)]):
        literals.append(as_json(text))
        patterns |= _whole_value(as_json(text))
        if number := plain_number(text):
            # However a number is spelt, it has these digits, with at most a point among them.
            plain = number.lstrip("-").encode()
            digits = plain.partition(b"e")[0].replace(b".", b"").strip(b"0") or b"0"
            literals += _around_a_point(digits)
            patterns |= {re.compile(rb"\.[0-9]+[eE]"): b".", re.compile(digits + rb"0*[eE][-+]?[0-9]+" + _END): digits}
            patterns |= {re.compile(digits): digits} if b"e" in plain else _whole_value(plain)
    return Needles(tuple(dict.fromkeys(literals)), patterns, True)


def _around_a_point(digits: bytes) -> list[bytes]:
    half = len(digits) // 2
    if half >= _TELLING_DIGITS:  # a point leaves one half whole
        return [digits[:half], digits[half:]]
    return [digits, *[b"%b.%b" % (digits[:at], digits[at:]) for at in range(1, len(digits))]]


def _whole_value(value: bytes) -> dict[re.Pattern[bytes], bytes]:
    """So that 7 is not found in every id and time."""
    text = re.escape(value)
    return {re.compile(rb'%b(?<=[-":,\[\s]%b)(?:\.?0+)?%b' % (text, text, _END)): value}
