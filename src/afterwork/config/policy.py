"""What is archived when, and how it is stored."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, Literal, Self, TypedDict, Unpack

from afterwork.model.durations import Duration, format_duration, parse_age, parse_duration
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.model.job import FINAL_STATUSES, Status
from afterwork.model.text import check_bool, check_choice, check_int

Parser = Callable[[Any, str], Any]
MAX_BATCH_SIZE = 100_000


class _Layer:
    """Settings that remember which keys were given, so that one set can override another key by key."""

    KEYS: ClassVar[dict[str, tuple[Parser, object]]]
    given: dict[str, Any]

    def _take(self, values: Mapping[str, object]) -> None:
        given = {}
        for key, value in values.items():
            if key not in self.KEYS:
                raise InvalidInput(unknown_name("key", key, self.KEYS))
            given[key] = self.KEYS[key][0](value, key)
        self.__dict__.update({key: default for key, (_, default) in self.KEYS.items()} | given, given=given)

    def over(self, base: Self) -> Self:
        """These settings, with those that they leave out taken from `base`."""
        return type(self)(**base.given | self.given)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} cannot be changed; make a new one.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(getattr(self, k) == getattr(other, k) for k in self.KEYS)

    def __repr__(self) -> str:
        shown = {k: format_duration(v) if isinstance(v, timedelta) else v for k, v in self.given.items()}
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in shown.items())})"


def _parse_delete_after(value: object, name: str) -> timedelta | Literal["never"] | None:
    # Unlike an absent age, a written "never" also stops manual purges, so the two are kept apart.
    age = parse_age(value, name)
    return "never" if age is None and value is not None else age


class PolicyKeys(TypedDict, total=False):
    archive_after: Duration | None
    completed_after: Duration | None
    failed_after: Duration | None
    dead_after: Duration | None
    timed_out_after: Duration | None
    cancelled_after: Duration | None
    delete_after: Duration | None
    keep_at_least: Duration | None
    action: str
    batch_size: int
    compress: bool
    enabled: bool


class ArchivalPolicy(_Layer):
    """When finished jobs leave the job tables, and when they leave the archive."""

    KEYS: ClassVar = {
        "archive_after": (parse_age, None),
        **{f"{status}_after": (parse_age, timedelta(days=90)) for status in FINAL_STATUSES},
        "completed_after": (parse_age, timedelta(days=30)),
        "delete_after": (_parse_delete_after, None),
        "keep_at_least": (lambda value, name: None if value is None else parse_duration(value, name), None),
        "action": (partial(check_choice, choices=("archive", "delete")), "archive"),
        "batch_size": (partial(check_int, lowest=1, highest=MAX_BATCH_SIZE), 1000),
        "compress": (check_bool, True),
        "enabled": (check_bool, True),
    }
    completed_after: timedelta | None
    failed_after: timedelta | None
    dead_after: timedelta | None
    timed_out_after: timedelta | None
    cancelled_after: timedelta | None
    delete_after: timedelta | Literal["never"] | None
    keep_at_least: timedelta | None
    action: Literal["archive", "delete"]
    batch_size: int
    compress: bool
    enabled: bool

    def __init__(self, **keys: Unpack[PolicyKeys]) -> None:
        values: dict[str, object] = dict(keys)
        if "archive_after" in values:
            age = parse_age(values.pop("archive_after"), "archive_after")
            values = {f"{status}_after": age for status in FINAL_STATUSES} | values
        self._take(values)

    def age_for(self, status: str) -> timedelta | None:
        """How long after it finished a job leaves the job tables; None means never."""
        final = check_choice(status, "status", Status).is_final
        age: timedelta | None = getattr(self, f"{Status(status.lower())}_after") if final else None
        return age if self.enabled else None

    def should_archive(self, status: str, age: Duration) -> bool:
        limit = self.age_for(status)
        return parse_duration(age, "age") >= limit if limit is not None and self.action == "archive" else False

    @property
    def purge_age(self) -> timedelta | None:
        """How long after it was archived the scheduled pass deletes a job; None means never."""
        return self.delete_after if self.enabled and isinstance(self.delete_after, timedelta) else None


class ConfigKeys(TypedDict, total=False):
    compression: str
    compression_level: int
    verify_compression: bool


class ArchivalConfig(_Layer):
    """How segments are compressed and checked."""

    KEYS: ClassVar = {
        "compression": (partial(check_choice, choices=("zstd", "gzip", "none")), "zstd"),
        "compression_level": (partial(check_int, lowest=0, highest=9), 6),
        "verify_compression": (check_bool, True),
    }
    compression: Literal["zstd", "gzip", "none"]
    compression_level: int
    verify_compression: bool

    def __init__(self, **keys: Unpack[ConfigKeys]) -> None:
        self._take(keys)


class Policies:
    """The default policy and each queue's own."""

    def __init__(self, default: ArchivalPolicy, queues: Mapping[str, ArchivalPolicy]) -> None:
        self.default = default
        self.queues = dict(queues)

    def for_queue(self, queue: str | None, run: ArchivalPolicy | None = None) -> ArchivalPolicy:
        # Giving a policy to a run asks for archiving, even where the default switches it off.
        policy = self.default if run is None else ArchivalPolicy(enabled=True).over(self.default)
        if queue in self.queues:
            policy = self.queues[queue].over(policy)
        return policy if run is None else run.over(policy)
