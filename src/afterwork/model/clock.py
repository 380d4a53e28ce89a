"""The database's time, as this process reckons it."""

import time
from datetime import datetime

from afterwork.model import ids
from afterwork.model.durations import Duration, parse_duration
from afterwork.model.instants import SECOND, Instant, span, to_datetime, to_micros

_RESOLUTION = 1000  # of SQLite's clock, the coarsest


def elapsed() -> int:
    """Microseconds on a clock that nobody sets."""
    return time.monotonic_ns() // 1000


class Clock:
    """It counts on from its last reading of the database's clock, so this machine's date has no effect on it."""

    def __init__(self) -> None:
        self.base = time.time_ns() // 1000 - elapsed()
        self.offset = 0  # only tests move it

    def micros(self) -> int:
        return time.monotonic_ns() // 1000 + self.base + self.offset

    def now(self) -> datetime:
        return to_datetime(self.micros())

    def synchronise(self, reading: int, asked_at: int) -> None:
        """Moves no further than the reading requires, so that the network's jitter does not make time go back."""
        self.base = min(max(self.base, reading - elapsed()), reading + _RESOLUTION - asked_at)
        ids.correct_by(int((elapsed() + self.base - time.time_ns() // 1000) / SECOND))

    def advance(self, by: Duration) -> None:
        self.offset += span(parse_duration(by))

    def set(self, to: Instant) -> None:
        self.offset += to_micros(to) - self.micros()
