"""What keeps jobs from a purge."""

from msgspec import Struct


class Rules(Struct):
    holds: list[str]  # their ids
    floors: dict[str, int]  # by queue, in microseconds
    spared: dict[str, bool]  # by queue, whether its `delete_after` is "never"
