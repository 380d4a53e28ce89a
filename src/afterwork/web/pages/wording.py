"""Values as the pages show them. Everything here returns plain text, which the templates then escape."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from afterwork.model.durations import roughly
from afterwork.model.job import Wait
from afterwork.model.status import Batch

_UNITS = {"y": 365 * 86_400, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_AWAITED = {"job": "jobs", "batch": "batches"}
_JSON_TOKEN = re.compile(
    r'(?P<key>"(?:[^"\\]|\\.)*+"(?=:))|(?P<string>"(?:[^"\\]|\\.)*+"?)|(?P<literal>[-\w][\w.+-]*)|(?P<plain>[^"\w-]+)'
)
# A browser gets slow on more, and the API has the whole value.
_MOST_JSON = 100_000


def number(value: float) -> str:
    return f"{value:,.0f}"


def figure(value: float) -> str:
    """A rate, which keeps two digits however small it is."""
    return number(value) if value >= 10 or not value else f"{value:.{1 - math.floor(math.log10(value))}f}"


def percent(share: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return f"{share:.0%}" if share in (0, 1) else "<0.1%" if share < 0.001 else f"{min(share, 0.999):.1%}"


def words(name: str) -> str:
    return name.replace("_", " ")


def relative(at: datetime, now: datetime) -> str:
    seconds = (now - at).total_seconds()
    for unit, size in _UNITS.items():
        if abs(seconds) >= size * (2 if unit == "y" else 1):
            amount = f"{abs(seconds) // size:.0f}{unit}"
            return f"{amount} ago" if seconds > 0 else f"in {amount}"
    return "just now"


def between(start: datetime, end: datetime) -> str:
    return roughly(max(0, (end - start).total_seconds()))


def batch_state(batch: Batch) -> str:
    if batch.unfinished:
        return "running"
    return "cancelled" if batch.cancelled_at else "failed" if batch.failed else "completed"


def share_ended(batch: Batch) -> float:
    return 1 - batch.unfinished / (batch.total or 1)


def waits(waiting_for: Sequence[Wait]) -> str:
    """What a job waits for, in words that follow "waits for"."""
    kinds: Counter[str] = Counter(wait.kind for wait in waiting_for)
    parts = [f"{kinds[kind]:,} {name if kinds[kind] > 1 else kind}" for kind, name in _AWAITED.items() if kinds[kind]]
    parts += [str(wait) for wait in waiting_for if wait.kind not in _AWAITED]
    ended = sum(wait.outcome is not None for wait in waiting_for)
    return " and ".join(parts) + (f"; {ended:,} ended without completing" if ended else "")


def json_tokens(value: object) -> Iterator[tuple[str, str]]:
    """Indented JSON in pieces, each with its kind. It never passes through JavaScript, which rounds big integers."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    for token in _JSON_TOKEN.finditer(text[:_MOST_JSON]):
        yield token.lastgroup or "plain", token[0]
    if len(text) > _MOST_JSON:
        yield "cut", f"\n[{len(text) - _MOST_JSON:,} more characters are in the JSON view]"


def json_start(value: object) -> str:
    return msgspec.json.encode(value)[:200].decode(errors="ignore")


def as_query(keys: Mapping[str, Any]) -> dict[str, Any]:
    """A stored filter, as it goes into the URL of a search."""
    where = [
        f"{path}={text}"
        for path, texts in keys.get("where", {}).items()
        for text in ([texts] if isinstance(texts, str) else texts)
    ]
    return {**keys, "where": where}


def pairs(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A filter or a journal entry's details, flattened."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from pairs(value)
        elif value is not None:
            members = value if isinstance(value, list | tuple) else [value]
            yield (
                words(name),
                ", ".join(f"{x:%Y-%m-%d %H:%M} UTC" if isinstance(x, datetime) else str(x) for x in members),
            )
