"""How a task asks for, or refuses, another attempt, and how long that attempt waits."""

import random
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from afterwork.model.durations import Duration, parse_duration
from afterwork.model.errors import InvalidInput
from afterwork.model.instants import Instant, parse_when


class Fail(Exception):
    """Raised in a task, it ends the job as `failed`, with no further attempt."""


class Retry(Exception):
    """Raised in a task, it asks for another attempt, if any is left, whatever `retry_on` says."""

    after: timedelta | datetime | None = None

    def __init__(self, message: str = "retry requested", *, after: Duration | Instant | None = None) -> None:
        super().__init__(message)
        self.after = None if after is None else parse_when(after, "after")


class Snooze(Exception):
    """Raised in a task, it runs the job again after a wait, or at an instant, at no cost in attempts."""

    def __init__(self, after: Duration | Instant) -> None:
        super().__init__(after)
        self.after = parse_when(after, "A snooze")


Delay = Callable[[int], Duration]


class Backoff:
    """Each choice maps the number of failed attempts so far to the wait before the next."""

    @staticmethod
    def exponential(first: Duration = "5s", longest: Duration = "1h", jitter: bool = True) -> Delay:
        """Doubles each time. Jitter takes up to half off, so that jobs that failed together spread out."""
        start, cap = parse_duration(first, "first").total_seconds(), parse_duration(longest, "longest")

        def delay(failures: int) -> timedelta:
            seconds = min(start * 2.0 ** min(failures - 1, 64), cap.total_seconds())
            return timedelta(seconds=seconds * (random.uniform(0.5, 1) if jitter else 1))

        return delay

    @staticmethod
    def linear(step: Duration = "10s") -> Delay:
        each = parse_duration(step, "step")
        return lambda failures: each * failures

    @staticmethod
    def fixed(*waits: Duration) -> Delay:
        """These waits in turn; the last one repeats."""
        steps = [parse_duration(wait, "backoff") for wait in waits]
        if not steps:
            raise InvalidInput("backoff needs at least one duration.")
        return lambda failures: steps[min(failures, len(steps)) - 1]


BackoffChoice = Delay | Duration | Sequence[Duration]


def parse_backoff(choice: BackoffChoice) -> Delay:
    if callable(choice):
        return choice
    if choice == "exponential":
        return Backoff.exponential()
    if choice == "linear":
        return Backoff.linear()
    return Backoff.fixed(*choice) if isinstance(choice, list | tuple) else Backoff.fixed(choice)  # type: ignore[arg-type]
