"""Bytes that a plain record must hold unless a filter rules it out. They are tested before any JSON is parsed.

They must allow for every spelling, since release 0.1.0 stored a msgspec.Raw as it was given.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from afterwork.model.error_groups import REDACTED
from afterwork.model.filter import Filter
from afterwork.model.matching import SOURCE_TAG, plain_number
from afterwork.model.record import Record
from afterwork.model.reprs import CUT_END, misread

# An imported record that has one of these may match by what it does not spell out.
IMPORTED = b'"tags":["%b' % SOURCE_TAG.encode()
# A database stops at each byte with which a needle begins, and quotes are everywhere.
IMPORTED_ROUGHLY = b'["%b' % SOURCE_TAG.encode()
UNREAD_MARKS = (b'"payload":"', b'"args":"', CUT_END)
# Text has other spellings only by these.
ESCAPES = (b"\\u", b"\\/")

_BACKSLASH = ord("\\")  # as a number it is found twice as fast
_find_escape = re.compile(b"|".join(map(re.escape, ESCAPES))).search
_MOST_LITERALS = 500  # SQLite nests a condition for each, up to 1,000
_TELLING_DIGITS = 4
_FEW_PLACES = 32
_UNREAD_PATTERNS = {re.compile(re.escape(mark)): mark for mark in UNREAD_MARKS}
_END = rb'[",\]}\s]'


class Needles(NamedTuple):
    """For one part of a filter."""

    # For a database: a record that matches has one of these keys, and then one of its longer forms, if it has any.
    literals: dict[bytes, tuple[bytes, ...]]
    patterns: dict[re.Pattern[bytes], bytes]  # it also has one of these, which are stricter, each with how it starts
    in_payload: bool

    def lines_in(self, body: bytes) -> set[bytes]:
        """The lines of which `may_be_in` is true, and perhaps a few more."""
        unread = _UNREAD_PATTERNS if self.in_payload and body.rfind(IMPORTED) >= 0 else {}
        by_start: dict[bytes, list[re.Pattern[bytes]]] = {}
        for pattern, start in (self.patterns | unread).items():
            by_start.setdefault(start, []).append(pattern)
        places = [at for start, patterns in by_start.items() for at in _places(body, start, patterns)]
        return {body[body.rfind(b"\n", 0, at) + 1 : body.index(b"\n", at)] for at in places}

    def may_be_in(self, line: bytes) -> bool:
        for pattern, start in self.patterns.items():
            if (at := line.find(start)) >= 0 and pattern.search(line, at):
                return True
        return self.in_payload and may_be_unread(line)


def needles_for(wanted: Filter) -> list[Needles]:
    """The most telling come first."""
    erred = wanted.error_contains or wanted.error_group not in (None, REDACTED) or wanted.failed_after is not None
    labels = [*wanted.tag, *filter(None, (wanted.task, *wanted.links)), *(["error"] if erred else [])]
    found = [(len(label), _exactly(label)) for label in labels]
    found += [(min(map(len, texts)), _in_any_spelling(texts)) for _, texts in wanted.where if all(texts)]
    return [one for _, one in sorted(found, key=lambda pair: -pair[0]) if _size(one) <= _MOST_LITERALS]


def _places(body: bytes, start: bytes, patterns: list[re.Pattern[bytes]]) -> Iterator[int]:
    """A place in each line that has one of the patterns, all of which begin with `start`."""
    # `rfind` is up to three times as fast as `find` or a pattern, but each place that it gives costs a step here.
    end = len(body)
    for _ in range(_FEW_PLACES):
        if (at := body.rfind(start, 0, end)) < 0:
            return
        if any(pattern.match(body, at) for pattern in patterns):
            yield at
        end = at + len(start) - 1
    for pattern in patterns:
        at = 0
        while found := pattern.search(body, at):
            yield found.start()
            at = body.index(b"\n", found.start())


def _size(needles: Needles) -> int:
    return len(needles.literals) + sum(map(len, needles.literals.values()))


def may_be_unread(data: bytes) -> bool:
    return IMPORTED in data and any(mark in data for mark in UNREAD_MARKS)


def is_literal(record: Record, line: bytes) -> bool:
    """Whether the line surely spells out every text of its payload, so that a search need look only for that."""
    if _BACKSLASH in line and _find_escape(line):
        return False
    return not (record.tags and record.tags[0].startswith(SOURCE_TAG))


def as_json(text: str) -> bytes:
    """As Afterwork writes it, without the quotes."""
    return msgspec.json.encode(text)[1:-1]


def _exactly(text: str) -> Needles:
    return Needles({as_json(text): ()}, _whole_value(as_json(text)), False)


def _in_any_spelling(texts: tuple[str, ...]) -> Needles:
    literals = [*(ESCAPES if any("/" in text for text in texts) else ESCAPES[:1])]
    patterns = {re.compile(re.escape(escape)): b"\\" for escape in literals}
    halves: list[tuple[bytes, list[bytes]]] = []
    for text in dict.fromkeys([*texts, *map(misread, texts)]):
        patterns |= _whole_value(as_json(text))
        if not (number := plain_number(text)):
            literals.append(as_json(text))
        else:
            # However a number is spelt, it has these digits, with at most a point among them.
            plain = number.lstrip("-").encode()
            digits = plain.partition(b"e")[0].replace(b".", b"").strip(b"0") or b"0"
            halves += _around_a_point(digits)
            patterns |= {re.compile(rb"\.[0-9]+[eE]"): b".", re.compile(digits + rb"0*[eE][-+]?[0-9]+" + _END): digits}
            patterns |= {re.compile(digits): digits} if b"e" in plain else _whole_value(plain)
    forms: dict[bytes, tuple[bytes, ...]] = {}
    for half, longer in halves:
        forms[half] = (*forms.get(half, ()), *longer)
    # Last, so that a literal which is enough by itself stands over a half that is the same.
    enough = [*literals, *(half for half, longer in halves if not longer)]
    return Needles(forms | dict.fromkeys(enough, ()), patterns, True)


def _around_a_point(digits: bytes) -> list[tuple[bytes, list[bytes]]]:
    """A point leaves one half whole. So most records cost two searches, however many places it may have."""
    half = len(digits) // 2
    if half >= _TELLING_DIGITS:
        return [(digits[:half], []), (digits[half:], [])]
    pointed = [b"%b.%b" % (digits[:at], digits[at:]) for at in range(1, len(digits))]
    if half < 2:  # nearly every record has one digit
        return [(one, []) for one in (digits, *pointed)]
    return [(digits[:half], [digits, *pointed[half:]]), (digits[half:], pointed[:half])]


def _whole_value(value: bytes) -> dict[re.Pattern[bytes], bytes]:
    """So that 7 is not found in every id and time."""
    text = re.escape(value)
    return {re.compile(rb'%b(?<=[-":,\[\s]%b)(?:\.?0+)?%b' % (text, text, _END)): value}
