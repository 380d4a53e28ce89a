"""The one filter that serves find, list, export, retry, cancel, holds and erase."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from afterwork.model.error_groups import error_group_of
from afterwork.model.errors import InvalidInput
from afterwork.model.ids import id_of
from afterwork.model.instants import to_datetime, to_micros
from afterwork.model.job import Status
from afterwork.model.keys import Key, keys_of, parse_keys
from afterwork.model.matching import judge
from afterwork.model.record import Record
from afterwork.model.schedule import queue_served
from afterwork.model.text import MAX_QUEUE_LENGTH, check_choice, check_name, check_tags, storable
from afterwork.model.values import DEFAULT_MAX_SIZE, encode_value

MAX_FILTER_VALUES = 200
_MAX_TEXT = 10_000


def _statuses(value: Any, name: str) -> tuple[str, ...]:
    texts = [text for member in _members(value, name) for text in str(member).split(",")]
    return tuple(sorted({check_choice(text, "status", Status).value for text in texts}))


def _error_text(value: Any, name: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= _MAX_TEXT:
        raise InvalidInput(f"{name} must be 1 to {_MAX_TEXT:,} characters.")
    return storable(value, _MAX_TEXT)


def _yes_or_no(value: Any, name: str) -> bool:
    return check_choice(value, f"value of {name}", ("yes", "true", "no", "false")) in ("yes", "true")


_Texts = tuple[str, ...]
_QUEUE = Key(lambda value, _: check_name(value, "A queue name", MAX_QUEUE_LENGTH), "In this queue.")
_TASK = Key(lambda task, _: check_name(getattr(task, "name", task), "A task name"), "Of this task.")
_TAG = Key(lambda *tags: check_tags(_members(*tags)), "With this tag, or all of several.", takes=list[str])
_WHERE = Key(lambda where, _: _parse_conditions(where), "A payload's value by path, such as user.id=7.", takes=dict)


class Filter(Struct, frozen=True, omit_defaults=True):
    """A job matches when every given part does."""

    queue: Annotated[str | None, _QUEUE] = None
    task: Annotated[str | None, _TASK] = None
    status: Annotated[_Texts, Key(_statuses, "With this status, or any of several.", takes=list[str])] = ()
    tag: Annotated[_Texts, _TAG] = ()
    where: Annotated[tuple[tuple[str, _Texts], ...], _WHERE] = ()  # each path with the texts that it may have
    parent: Annotated[str | None, Key(lambda job, _: id_of(job), "Enqueued by this job.")] = None
    batch: Annotated[str | None, Key(id_of, "A member of this batch.")] = None
    depends_on: Annotated[str | None, Key(lambda job, _: id_of(job), "Enqueued after this job or batch.")] = None
    approved_by: Annotated[str | None, Key(check_name, "Approved by this person.")] = None
    error_contains: Annotated[str | None, Key(_error_text, "With this text in an attempt's error.")] = None
    error_group: Annotated[str | None, Key(_error_text, "Whose last error is in this group, by its key.")] = None
    failed_after: Annotated[int | None, Key(to_micros, "With an error at or after this date.")] = None
    created_after: Annotated[int | None, Key(to_micros, "Created at or after this date, or '2h ago'.")] = None
    created_before: Annotated[int | None, Key(to_micros, "Created before this date.")] = None
    finished_after: Annotated[int | None, Key(to_micros, "Finished at or after this date.")] = None
    finished_before: Annotated[int | None, Key(to_micros, "Finished before this date.")] = None
    archived: Annotated[bool | None, Key(_yes_or_no, "yes for archived jobs, no for live ones.", takes=bool | None)] = (
        None
    )

    @property
    def is_empty(self) -> bool:
        return self == Filter()

    @property
    def reads_contents(self) -> bool:
        return bool(self.where or self.error_contains or self.error_group)

    @property
    def links(self) -> list[str]:
        """The ids and the name by which a job must be tied to others."""
        return [*filter(None, (self.parent, self.batch, self.depends_on, self.approved_by))]

    def matches_links(self, record: Record) -> bool:
        return (
            self.parent in (None, record.parent_id)
            and self.batch in (None, record.batch_id)
            and self.depends_on in (None, *record.depends_on)
            and self.approved_by in (None, record.approved_by)
        )

    def matches_labels(self, record: Record) -> bool:
        """Tests what encryption leaves readable."""
        return (
            (self.queue in (None, record.queue) or self.queue == queue_served(record))
            and self.task in (None, record.task)
            and self.matches_links(record)
            # As in grouping, a job that got over its error is in a group only where its status is named.
            and (record.status in self.status if self.status else not self.error_group or record.status != "completed")
            and (not self.tag or all(tag in record.tags for tag in self.tag))
            and _within(record.created_at, self.created_after, self.created_before)
            and _within(record.finished_at, self.finished_after, self.finished_before)
            and (
                self.failed_after is None
                or any(one.error and _within(one.finished_at, self.failed_after, None) for one in record.attempts)
            )
        )

    def matches_contents(self, record: Record) -> bool | None:
        """Takes a record in the clear. None if its payload does not say."""
        if self.error_group and self.error_group != error_group_of(record):
            return False
        if self.error_contains:
            wanted = self.error_contains.casefold()
            if not any(wanted in (attempt.error or "").casefold() for attempt in record.attempts):
                return False
        return judge(record, self.where) if self.where else True

    def as_keys(self) -> dict[str, Any]:
        """The filter as a user would write it."""
        keys: dict[str, Any] = msgspec.to_builtins(self)
        if self.where:
            keys["where"] = {path: texts[0] if len(texts) == 1 else list(texts) for path, texts in self.where}
        return keys | {name: to_datetime(keys[name]) for name in TIMES if name in keys}

    def outline(self) -> dict[str, Any]:
        """The filter without the values searched for, which the journal must never hold."""
        keys = self.as_keys()
        hidden = {name: "(not kept)" for name in ("tag", "error_contains", "error_group") if name in keys}
        return keys | hidden | ({"where": list(keys["where"])} if self.where else {})


TIMES = [name for name, key in keys_of(Filter).items() if key.parse is to_micros]


def parse_filter(**keys: Any) -> Filter:
    return Filter(**parse_keys(Filter, {name: value for name, value in keys.items() if value is not None}, "filter"))


def parse_where(conditions: Iterable[str]) -> dict[str, list[str]]:
    """Reads `path=value` texts. A path given twice matches either value, and a quoted value also without its quotes."""
    where: dict[str, list[str]] = {}
    for condition in conditions:
        path, equals, value = condition.partition("=")
        if not equals:
            raise InvalidInput(f"A where condition looks like path=value, not {condition!r:.60}.")
        where.setdefault(path.strip(), []).extend(dict.fromkeys([unquoted(value.strip()), value.strip()]))
    return where


def unquoted(text: str) -> str:
    """Text without the quotes that people copy or type around it. A phone makes those curly."""
    if len(text) < 2 or text[0] + text[-1] not in ('""', "''", "\u201c\u201d", "\u2018\u2019"):
        return text
    try:
        return msgspec.json.decode(text, type=str)
    except (msgspec.DecodeError, UnicodeError):
        return text[1:-1]


def _members(value: Any, name: str) -> list[Any]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    members = list(value) if several else [value]
    # An empty list would silently widen the filter, and filters drive deletion.
    if not 0 < len(members) <= MAX_FILTER_VALUES:
        raise InvalidInput(f"{name} takes 1 to {MAX_FILTER_VALUES} values, not {len(members)}.")
    return members


def _parse_conditions(where: object, prefix: str = "") -> tuple[tuple[str, tuple[str, ...]], ...]:
    if not isinstance(where, Mapping) or (prefix and not where):
        raise InvalidInput("where must map payload paths to values, such as {'to': 'ada@example.com'}.")
    conditions: list[tuple[str, tuple[str, ...]]] = []
    for key, wanted in where.items():
        path = check_name(prefix + str(key), "A where path")
        if isinstance(wanted, Mapping):
            conditions += _parse_conditions(wanted, f"{path}.")
            continue
        values = msgspec.json.decode(encode_value(_members(wanted, path), f"where {path}", DEFAULT_MAX_SIZE))
        if any(isinstance(value, dict | list) for value in values):
            raise InvalidInput(f"where {path} takes plain values, not objects or nested lists.")
        conditions.append((path, tuple(map(_text_of, values))))
    if sum(len(texts) for _, texts in conditions) > MAX_FILTER_VALUES:
        raise InvalidInput(f"where takes at most {MAX_FILTER_VALUES} values.")
    return tuple(sorted(conditions))


def _text_of(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode().removesuffix(".0")


def _within(at: int | None, after: int | None, before: int | None) -> bool:
    if at is None:
        return after is None and before is None
    return (after is None or at >= after) and (before is None or at < before)
