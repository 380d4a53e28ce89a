"""Reads Python's repr of plain data, which is all that Celery keeps of a job's arguments. Nothing is run.

What cannot be read, or was cut off, becomes `{"...": its text}`, or that key in the object that it belongs to.
"""

import ast
import base64
import datetime
import math
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

UNREAD = "..."
CUT_END = b'..."'  # of such a text, in JSON
# Celery marks a text that it cut short only by how it ends, so a job that came as JSON says this in its log.
NOT_CUT = "The arguments came as JSON, and were not cut short."

_MAX_DEPTH = 40
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_TOKEN = re.compile(
    r"""\s*+(?:(?P<text>[bu]?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"))
    |(?P<number>[-+]?[0-9]++(?:\.[0-9]*+)?(?:[eE][-+]?[0-9]++)?)
    |(?P<name>-?[A-Za-z_]\w*+(?:\.\w++)*+)(?P<call>[(=])?
    |(?P<object><(?:[^<>]|<[^<>]*+>)*+>)
    |(?P<open>[{\[(]))""",
    re.VERBOSE | re.DOTALL,
)
_MARK = re.compile(r"\s*+([,:)\]}])")
_CONSTANTS = {"None": None, "True": True, "False": False, "null": None, "true": True, "false": False}
_CONSTANTS_OF_TIME = dict.fromkeys(("datetime.timezone.utc", "datetime.UTC", "<UTC>"), datetime.UTC)
_MAKERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(datetime, name) for name in ("date", "time", "datetime", "timedelta", "timezone")},
    **dict.fromkeys(("Decimal", "UUID", "PosixPath", "PurePosixPath"), str.__str__),
    **dict.fromkeys(("set", "frozenset"), list),
    **dict.fromkeys(("OrderedDict", "defaultdict"), dict),
    "ZoneInfo": ZoneInfo,
    "tzutc": lambda: datetime.UTC,
}


class _Stuck(Exception):
    pass


def read_repr(text: str, by_celery: bool = False) -> Any:
    """JSON's plain types. Decimals, times and UUIDs become the text that a job enqueued here would store.

    Celery's own repr of a text escapes nothing but the apostrophe, so `by_celery` keeps every other backslash.
    """
    reader = _Reader(text, by_celery)
    with suppress(_Stuck):
        value = reader.value(0)
        if reader.stopped or not text[reader.at :].strip():
            return msgspec.to_builtins(value, enc_hook=str)
    return {UNREAD: text}


def misread(text: str) -> str:
    """What is read where Celery wrote this text and that was not known: its backslashes pass for escapes."""
    if "\\" not in text or "\\'" in text:  # the latter ends the text early, and what follows cannot be read
        return text
    return _unquote("'" + text.replace("'", "\\'") + "'")


class _Reader:
    def __init__(self, text: str, by_celery: bool) -> None:
        self._text = text
        self._by_celery = by_celery
        self.at = 0
        self.stopped = False  # every container that is still open has lost its end

    def value(self, depth: int) -> Any:
        token = _TOKEN.match(self._text, self.at)
        if token is None or token["call"] == "=" or depth > _MAX_DEPTH:
            raise _Stuck
        self.at = token.end()
        if token["open"]:
            members, fields = self._inside(_CLOSERS[token["open"]], depth)
            return fields if token["open"] == "{" and not members else members + ([fields] if fields else [])
        if token["call"]:
            outside, self._by_celery = self._by_celery, False  # it leaves an object to Python's repr
            members, fields = self._inside(")", depth)
            self._by_celery = outside
            made = _make(token["name"].rpartition(".")[2], members, fields)
            return {UNREAD: self._text[token.start() : self.at].strip()} if made is None else made
        if token["text"]:
            return _unquote(token["text"], self._by_celery)
        word = token[0].strip()
        with suppress(ValueError):
            if token["number"] and (word.lstrip("+-").isdigit() or math.isfinite(float(word))):
                return int(word) if word.lstrip("+-").isdigit() else float(word)
        return (_CONSTANTS | _CONSTANTS_OF_TIME).get(word, {UNREAD: word})

    def _inside(self, closer: str, depth: int) -> tuple[list[Any], dict[str, Any]]:
        """A container's members, and those that have a key."""
        members: list[Any] = []
        fields: dict[str, Any] = {}
        while not self._passes(closer):
            start = self.at
            try:
                key, value = self._member(closer, depth + 1)
            except _Stuck:
                if self._text.startswith(UNREAD + closer, start) and not (members or fields):  # nested too deeply
                    self.at = start + len(UNREAD + closer)
                    return members, {UNREAD: UNREAD}
                self.stopped, self.at = True, len(self._text)
                return members, fields | {UNREAD: self._text[start:].strip().removesuffix(closer)}
            if key is None:
                members.append(value)
            else:
                fields[key] = value
            if self.stopped:
                return members, fields | {UNREAD: UNREAD}
        return members, fields

    def _member(self, closer: str, depth: int) -> tuple[str | None, Any]:
        key, token = None, _TOKEN.match(self._text, self.at)
        if token and token["call"] == "=":
            key, self.at = token["name"], token.end()
        value = self.value(depth)
        if key is None and not self.stopped and self._passes(":"):
            plain = msgspec.to_builtins(value, enc_hook=str)
            key, value = plain if isinstance(plain, str) else msgspec.json.encode(plain).decode(), self.value(depth)
        # A value counts only once its end is seen: 47 may be the start of 4711.
        if not (self.stopped or self._passes(",") or self._next_mark() == closer):
            raise _Stuck
        if key is None and closer == "}" and self._text.startswith(" ...", self.at):
            raise _Stuck  # a key whose value was cut off
        return key, value

    def _next_mark(self) -> str | None:
        mark = _MARK.match(self._text, self.at)
        return mark[1] if mark else None

    def _passes(self, mark: str) -> bool:
        if found := self._next_mark() == mark:
            self.at = self._text.index(mark, self.at) + 1
        return found


def _make(name: str, members: list[Any], fields: dict[str, Any]) -> Any:
    if name not in _MAKERS:
        return fields if fields and not members else None  # as a dataclass shows itself
    try:
        return _MAKERS[name](*members, **fields)
    except (TypeError, ValueError, LookupError, OverflowError, OSError):
        return None


def _unquote(token: str, by_celery: bool = False) -> str:
    inner = token.lstrip("bu")[1:-1]
    value: str | bytes = inner.encode() if token[0] == "b" else inner
    if by_celery and token[0] == "'":
        value = inner.replace("\\'", "'")
    elif "\\" in inner:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(token.replace("\n", "\\n").replace("\r", "\\r"))
            if isinstance(value, str):
                value.encode()
        except (ValueError, SyntaxError):  # Celery escapes nothing but the apostrophe
            value = inner.replace("\\'", "'")
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value
