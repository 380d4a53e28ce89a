"""Durations and rates as people write them."""

import math
import re
from datetime import timedelta
from typing import NamedTuple

from afterwork.model.errors import InvalidInput

Duration = timedelta | str

LONGEST = timedelta(days=365_250)  # 1000 years

_DAY = 86_400
_SECONDS = {
    name: seconds
    for names, seconds in {
        "ms msec millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": _DAY,
        "w wk wks week weeks": 7 * _DAY,
        "mo month months": 31 * _DAY,
        "y yr yrs year years": 365 * _DAY,
    }.items()
    for name in names.split()
}
_PART = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?([A-Za-z]+) ?")


def parse_age(value: object, name: str = "age") -> timedelta | None:
    """A duration, or None for "never"."""
    if value is None or (isinstance(value, str) and value.strip().lower() == "never"):
        return None
    return parse_duration(value, name)


def parse_duration(value: object, name: str = "duration") -> timedelta:
    seconds = value.total_seconds() if isinstance(value, timedelta) else _seconds(value, name)
    if seconds < 0:
        raise InvalidInput(f"{name} must not be negative, but is {value!r}.")
    if seconds > LONGEST.total_seconds():
        raise InvalidInput(f"{name} is over the limit of 1000 years.")
    return value if isinstance(value, timedelta) else timedelta(seconds=seconds)


def parse_seconds(value: object, name: str) -> float:
    """A duration above zero, in seconds."""
    seconds = parse_duration(value, name).total_seconds()
    if not seconds:
        raise InvalidInput(f"{name} must be longer than zero.")
    return seconds


def parse_limit(value: object, name: str) -> float | None:
    """The same, or None for "never"."""
    return None if parse_age(value, name) is None else parse_seconds(value, name)


def _seconds(value: object, name: str) -> float:
    text = " ".join(value.split()) if isinstance(value, str) and len(value) <= 100 else ""
    unsigned = text.removeprefix("-")
    parts = _PART.findall(unsigned)
    if not parts or _PART.sub("", unsigned) or any(unit.lower() not in _SECONDS for _, unit in parts):
        raise InvalidInput(f"{name} must be a number with a unit, such as '90s', '1h' or '30d', not {value!r:.60}.")
    total = 0.0
    for number, unit in parts:
        if unit == "M":
            raise InvalidInput(f"{name} {value!r} is ambiguous; write 'min' for minutes or 'mo' for months.")
        total += float(number) * _SECONDS[unit.lower()]
        if unit.lower().startswith("y"):
            # As many leap days as such a span can hold, so that "7y" is never short of the calendar.
            total += math.ceil(float(number) / 4) * _DAY
    return total if text == unsigned else -total


def format_duration(duration: timedelta | None) -> str:
    """The shortest exact spelling that `parse_age` reads back."""
    if duration is None:
        return "never"
    years = duration.days // 365
    if 0 < years <= 1000 and parse_duration(f"{years}y") == duration:
        return f"{years}y"
    seconds = duration.total_seconds()
    for unit in "dhm":
        if seconds and seconds % _SECONDS[unit] == 0:
            return f"{int(seconds // _SECONDS[unit])}{unit}"
    return f"{seconds:f}".rstrip("0").rstrip(".") + "s"


def roughly(seconds: float) -> str:
    """A measured span, rounded for reading."""
    for unit in "dhms":
        if seconds >= _SECONDS[unit]:
            return f"{seconds / _SECONDS[unit]:.1f}".removesuffix(".0") + unit
    return f"{seconds * 1000:.3g}ms" if seconds < 0.1 else f"{seconds * 1000:.0f}ms"


class Rate(NamedTuple):
    text: str
    interval: int  # microseconds between two jobs


def parse_rate(value: object, name: str = "rate") -> Rate:
    match = re.fullmatch(r"\s*([1-9][0-9]{0,8})\s*(?:/|per )\s*([0-9.]*)\s*([A-Za-z]+)\s*", str(value))
    if not match:
        raise InvalidInput(f"{name} must look like '5/s', '100/m' or '10/15s', not {value!r:.60}.")
    count, span, unit = match.groups()
    period = parse_seconds(f"{span or 1}{unit}", name)
    return Rate(f"{count}/{span}{unit}", math.ceil(period * 1_000_000 / int(count)))


def in_words(duration: timedelta) -> str:
    """As "6 minutes", so that nobody takes 6m for months."""
    match = re.fullmatch(r"([0-9.]+)(\w)", format_duration(duration))
    assert match
    unit = {"y": "year", "d": "day", "h": "hour", "m": "minute", "s": "second"}[match[2]]
    return f"{match[1]} {unit}{'' if match[1] == '1' else 's'}"
