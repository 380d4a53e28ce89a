"""The options of a task, and of one enqueue."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypedDict

from afterwork.model.durations import Duration, parse_age, parse_duration, parse_seconds
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.model.instants import Instant, span, to_micros
from afterwork.model.job import MAX_PRIORITY
from afterwork.model.record import DEFAULT_MAX_ATTEMPTS, MAX_ATTEMPTS
from afterwork.model.text import check_bool, check_int, check_name, check_queue, check_tags
from afterwork.queue.backoff import Backoff, BackoffChoice, Delay, parse_backoff

_MAX_UNIQUE_KEY = 1000


class _SharedKeys(TypedDict, total=False):
    queue: str
    priority: int
    max_attempts: int
    tags: Iterable[str]
    unique_key: str | None


class TaskKeys(_SharedKeys, total=False):
    timeout: Duration | None
    backoff: BackoffChoice
    retry_on: type[BaseException] | tuple[type[BaseException], ...]
    encrypt: bool


class UsingKeys(_SharedKeys, total=False):
    queue_name: str
    delay: Duration
    run_at: Instant
    run_after: Instant | timedelta
    connection: Any


@dataclass(frozen=True, slots=True)
class Options:
    queue: str = "default"
    priority: int = 0
    max_attempts: int = DEFAULT_MAX_ATTEMPTS
    timeout: float | None = None
    backoff: Delay = field(default_factory=Backoff.exponential)
    retry_on: tuple[type[BaseException], ...] = (BaseException,)
    encrypt: bool = False
    # On the task, tags and the key are templates that the arguments fill in. In `using` they are literal.
    tag_templates: tuple[str, ...] = ()
    key_template: str | None = None
    tags: tuple[str, ...] = ()
    unique_key: str | None = None
    delay: int = 0
    run_at: int | None = None
    connection: Any = None

    def check_templates(self, task: str, function: Callable[..., Any]) -> None:
        for template in filter(None, (*self.tag_templates, self.key_template)):
            parameters = inspect.signature(function).parameters
            if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
                for name in set(re.findall(r"{(\w*)", template.replace("{{", ""))) - parameters.keys():
                    raise InvalidInput(f"In {template!r} of {task}: {unknown_name('argument', name, parameters)}")

    def labels(self, arguments: Mapping[str, Any]) -> tuple[tuple[str, ...], str | None]:
        """The tags and the unique key of a job with these arguments."""
        try:
            tags = [template.format_map(arguments) for template in self.tag_templates]
            key = self.unique_key or (self.key_template and self.key_template.format_map(arguments))
        except (LookupError, AttributeError, ValueError, TypeError) as error:
            raise InvalidInput(f"A tag or unique_key template cannot be filled in: {error!r}.") from None
        return check_tags([*tags, *self.tags]), _check_key(key)


def task_options(keys: Mapping[str, Any]) -> Options:
    changes = _parse(keys, TaskKeys.__annotations__)
    return Options(tag_templates=changes.pop("tags", ()), key_template=changes.pop("unique_key", None), **changes)


def using_options(options: Options, keys: Mapping[str, Any]) -> Options:
    if len(keys.keys() & {"delay", "run_at", "run_after"}) > 1:
        raise InvalidInput("Give only one of delay, run_at and run_after.")
    return replace(options, **_parse(keys, UsingKeys.__annotations__))


def _parse(keys: Mapping[str, Any], allowed: Iterable[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for key, value in keys.items():
        if key not in allowed:
            raise InvalidInput(unknown_name("option", key, allowed))
        if key == "run_after":  # Django's name for both
            key = "delay" if isinstance(value, timedelta) else "run_at"
        match key:
            case "queue" | "queue_name":
                changes["queue"] = check_queue(value)
            case "priority":
                changes[key] = check_int(value, key, -MAX_PRIORITY, MAX_PRIORITY)
            case "max_attempts":
                changes[key] = check_int(value, key, 1, MAX_ATTEMPTS)
            case "tags":
                changes[key] = check_tags(value)
            case "unique_key":
                changes[key] = _check_key(value)
            case "timeout":
                changes[key] = None if parse_age(value, key) is None else parse_seconds(value, key)
            case "backoff":
                changes[key] = parse_backoff(value)
            case "retry_on":
                changes[key] = _check_error_types(value)
            case "encrypt":
                changes[key] = check_bool(value, key)
            case "delay":
                changes |= {"delay": span(parse_duration(value, key)), "run_at": None}
            case "run_at":
                changes |= {"delay": 0, "run_at": to_micros(value, key)}
            case _:
                changes[key] = value
    return changes


def _check_key(value: object) -> str | None:
    return None if value is None else check_name(value, "unique_key", _MAX_UNIQUE_KEY)


def _check_error_types(value: Any) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InvalidInput(f"retry_on takes exception classes, not {value!r:.60}.")
    return kinds
