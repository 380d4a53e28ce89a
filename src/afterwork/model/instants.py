"""Points in time. They are stored as whole microseconds since 1970, UTC."""

import re
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import Literal, overload

from afterwork.model.durations import parse_duration
from afterwork.model.errors import InvalidInput

Instant = datetime | date | str
DateOrder = Literal["dmy", "mdy"]

SECOND = 1_000_000
MINUTE = 60 * SECOND
DAY = 86_400 * SECOND

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def span(duration: timedelta) -> int:
    return duration // _MICROSECOND


@overload
def to_datetime(micros: int) -> datetime: ...
@overload
def to_datetime(micros: int | None) -> datetime | None: ...
def to_datetime(micros: int | None) -> datetime | None:
    return None if micros is None else _EPOCH + _MICROSECOND * micros


def to_micros(value: object, name: str = "date", order: DateOrder | None = None) -> int:
    """Reads an instant. One without a zone is UTC, unless it may have come from a local `datetime.now()`."""
    moment = _parse(value, name, order) if isinstance(value, str) else value
    if not isinstance(moment, date):
        raise InvalidInput(f"{name} must be a date, such as '2025-03-01', not {value!r:.60}.")
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day)
    elif moment is value and moment.tzinfo is None and (time.timezone or time.altzone):
        raise InvalidInput(f"{name} has no time zone, and this process is not on UTC; use datetime.now(UTC).")
    if not 1 < moment.year < 9999:
        raise InvalidInput(f"{name} {value!r:.60} is outside the years 2 to 9998.")
    return span((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH)


def parse_when(value: object, name: str) -> timedelta | datetime:
    """A wait, or the instant to wait for."""
    with suppress(InvalidInput):
        return parse_duration(value, name)
    if isinstance(value, date):
        return to_datetime(to_micros(value, name))
    with suppress(InvalidInput):
        return to_datetime(to_micros(value, name))
    raise InvalidInput(f"{name} must be a duration, such as '90s', or an instant, not {value!r:.60}.")


def month_of(micros: int) -> str:
    return f"{to_datetime(micros):%Y-%m}"


def next_month(micros: int) -> int:
    moment = to_datetime(micros)
    return to_micros(date(moment.year + moment.month // 12, moment.month % 12 + 1, 1))


def _parse(text: str, name: str, order: DateOrder | None) -> date | None:
    text = text.strip()
    try:
        return datetime.fromisoformat(text) if text[4:5] == "-" else _parse_loosely(text, name, order)
    except InvalidInput:
        raise
    except ValueError:
        return _parse_loosely(text, name, order)


def _parse_loosely(text: str, name: str, order: DateOrder | None) -> date | None:
    from dateutil import parser

    now, lower = datetime.now(UTC), text.lower()
    if words := {"now": now, "today": now.date(), "yesterday": now.date() - timedelta(days=1)}.get(lower):
        return words
    if lower.endswith(" ago"):
        return now - parse_duration(text[:-4], name)
    if len(text) > 100 or not re.fullmatch(r"[0-9]{4}|(19|20)[0-9]{6}|.*[^0-9.+-].*|.+[.-].+[.-].+|.+-.+", text):
        return None  # a bare number could be a timestamp, a spreadsheet's serial or a day
    if re.search(r"(^|\s)[0-9]+ ?[dhmswy]$", lower):
        return None  # an age, which the parser would read as a time of day

    def zone(abbreviation: str | None, offset: int | None) -> tzinfo:
        if abbreviation and offset is None:
            raise InvalidInput(f"{name} {text!r} has an ambiguous zone; give an offset such as +01:00.")
        return timezone(timedelta(seconds=offset or 0))

    def read(day_first: bool, year: int) -> datetime:
        # POSIX, and so the parser, reads "UTC+1" as an hour behind; people mean an hour ahead.
        plain = re.sub(r"(?i)(UTC|GMT)(?=[+-])", "", text)
        return parser.parse(plain, default=datetime(year, 1, 1), dayfirst=day_first, tzinfos=zone)

    year_first = re.match(r"[0-9]{4}", text)
    if order is None and re.match(r"[0-9]{1,2}\.[0-9]{1,2}\.", text):
        order = "dmy"  # nobody writes the month first with dots
    orders = [False] if year_first else [order == "dmy"] if order else [False, True]
    try:
        if read(orders[0], 2000) != read(orders[0], 2004):
            raise InvalidInput(f"{name} {text!r} has no year.")
        readings = {read(day_first, 2000) for day_first in orders}
    except InvalidInput:
        raise
    except (ValueError, ArithmeticError):
        return None
    if len(readings) > 1:
        raise InvalidInput(f"{name} {text!r} could be day-first or month-first; write it as YYYY-MM-DD.")
    return readings.pop()
