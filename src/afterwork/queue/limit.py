"""A limit that the jobs with one key share."""

from afterwork.model.durations import parse_rate
from afterwork.model.errors import InvalidInput
from afterwork.model.text import check_bool, check_int, check_name

MAX_CONCURRENCY = 10_000
MAX_KEY_LENGTH = 1000  # of a unique key too


class Limit:
    """`key` is a template that a job's arguments fill in. `ordered` runs them one at a time, as they were enqueued."""

    def __init__(
        self, key: str, *, concurrency: int | None = None, rate: str | None = None, ordered: bool = False
    ) -> None:
        self.key = check_name(key, "A limit's key", MAX_KEY_LENGTH)
        self.ordered = check_bool(ordered, "ordered")
        if concurrency is not None and check_int(concurrency, "concurrency", 1, MAX_CONCURRENCY) > 1 and ordered:
            raise InvalidInput("An ordered key runs one job at a time, so it takes no concurrency.")
        self.concurrency = 1 if ordered else concurrency
        self.rate = None if rate is None else parse_rate(rate)
        if not (self.concurrency or self.rate):
            raise InvalidInput(f"The limit on {key!r} needs concurrency, rate or ordered=True.")

    def __repr__(self) -> str:
        rate = self.rate and self.rate.text
        return f"Limit({self.key!r}, concurrency={self.concurrency}, rate={rate!r}, ordered={self.ordered})"
