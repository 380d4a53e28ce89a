"""What is archived when, and how it is stored."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal

from afterwork.model.durations import Duration, format_duration, parse_age, parse_duration
from afterwork.model.errors import ConfigError, InvalidInput
from afterwork.model.job import FINAL_STATUSES, Status
from afterwork.model.keys import Key, Keys, optional
from afterwork.model.text import between, check_bool, check_choice, check_tags, one_of

_AGE = Key(parse_age, "How long after they finished such jobs are archived; or never.", "90d")


def _parse_delete_after(value: object, name: str) -> timedelta | Literal["never"] | None:
    # Unlike an absent age, a written "never" also stops manual purges, so the two are kept apart.
    age = parse_age(value, name)
    return "never" if age is None and value is not None else age


def _parse_tag_kinds(value: object, name: str) -> tuple[str, ...]:
    if not isinstance(value, str | list | tuple):
        raise InvalidInput(f'{name} must be a list of kinds of tag, such as ["employee"], not {value!r:.60}.')
    return tuple(kind.removesuffix(":") for kind in check_tags(value))


class ArchivalPolicy(Keys):
    """When finished jobs leave the job tables, and when they leave the archive."""

    archive_after: Annotated[None, Key(parse_age, "One age for every status, such as 12h or 0s.")]
    completed_after: Annotated[timedelta | None, _AGE._replace(default="30d")]
    failed_after: Annotated[timedelta | None, _AGE]
    dead_after: Annotated[timedelta | None, _AGE]
    timed_out_after: Annotated[timedelta | None, _AGE]
    cancelled_after: Annotated[timedelta | None, _AGE]
    delete_after: Annotated[timedelta | Literal["never"] | None, Key(_parse_delete_after, "A run never deletes.")]
    keep_at_least: Annotated[timedelta | None, Key(optional(parse_duration), takes=None)]
    keep_at_most: Annotated[timedelta | None, Key(parse_age, takes=None)]
    redact_after: Annotated[timedelta | None, Key(parse_age, takes=None)]
    keep_tags: Annotated[tuple[str, ...] | None, Key(optional(_parse_tag_kinds), takes=None)]
    action: Annotated[Literal["archive", "delete"], Key(one_of("archive", "delete"), default="archive", takes=None)]
    batch_size: Annotated[int, Key(between(1, 100_000), "Jobs in one transaction.", 1000, int)]
    compress: Annotated[bool, Key(check_bool, "Compress the segments.", True, bool)]
    enabled: Annotated[bool, Key(check_bool, "Archive at all.", True, bool)]

    def __init__(self, **keys: Any) -> None:
        if "archive_after" in keys:
            age = parse_age(keys.pop("archive_after"), "archive_after")
            keys = {f"{status}_after": age for status in FINAL_STATUSES} | keys
        super().__init__(**keys)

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


class ArchivalConfig(Keys):
    """How segments are compressed and checked."""

    compression: Annotated[str, Key(one_of("zstd", "gzip", "none"), "zstd, gzip or none.", "zstd")]
    compression_level: Annotated[int, Key(between(0, 9), "0 to 9; 0 stores plain.", 6, int)]
    verify_compression: Annotated[bool, Key(check_bool, "Read each body back before its jobs go.", True, bool)]


class Policies:
    """The default policy and each queue's own."""

    def __init__(self, default: ArchivalPolicy, queues: Mapping[str, ArchivalPolicy]) -> None:
        self.default = default
        self.queues = dict(queues)
        for queue in (None, *queues):
            own = self.queues.get(queue or "", default)
            floor, never = self.for_queue(queue).keep_at_least, own.delete_after == "never"
            if refusal := self.deadline_refusal(queue, floor or timedelta(), never):
                raise ConfigError(refusal)

    @property
    def has_deadlines(self) -> bool:
        policies = (self.default, *self.queues.values())
        return any(one.keep_at_most is not None or one.redact_after is not None for one in policies)

    def deadline_refusal(self, queue: str | None, floor: timedelta, never: bool) -> str | None:
        """Why a queue's `keep_at_most` cannot stand beside that floor, or beside `delete_after = "never"`."""
        most, whose = self.for_queue(queue).keep_at_most, f"queue {queue}" if queue else "the default policy"
        if most is None or not (never or most < floor):
            return None
        clash = 'contradicts its delete_after = "never"' if never else f"is below its floor of {format_duration(floor)}"
        return f'The keep_at_most of {whose}, {format_duration(most)}, {clash}; change one, or write it as "never".'

    def for_queue(self, queue: str | None, run: ArchivalPolicy | None = None) -> ArchivalPolicy:
        # Giving a policy to a run asks for archiving, even where the default switches it off.
        policy = self.default if run is None else ArchivalPolicy(enabled=True).over(self.default)
        if queue in self.queues:
            policy = self.queues[queue].over(policy)
        return policy if run is None else run.over(policy)
