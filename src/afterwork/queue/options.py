"""The options of a task, and of one enqueue."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from string import Formatter
from typing import Annotated, Any, ClassVar

from afterwork.model.contents import Contents
from afterwork.model.durations import parse_duration, parse_limit
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.model.ids import id_of
from afterwork.model.instants import span, to_micros
from afterwork.model.job import MAX_PRIORITY
from afterwork.model.keys import Key, Keys, as_given, optional
from afterwork.model.pydantic_values import is_secret
from afterwork.model.record import MAX_ATTEMPTS
from afterwork.model.text import between, check_bool, check_name, check_new_queue, check_tags, one_of
from afterwork.queue.backoff import Delay, parse_backoff
from afterwork.queue.limit import MAX_KEY_LENGTH, Limit

MAX_DEPENDENCIES = 10_000

_STEP = re.compile(r"\[[^\]]*]|\.")

_WHEN = "Start once those have all completed, all finished in any way, or all finished and one has failed."


def _check_key(value: Any, name: str) -> str | None:
    return None if value is None else check_name(value, name, MAX_KEY_LENGTH)


def _check_error_types(value: Any, name: str) -> tuple[type[BaseException], ...]:
    kinds = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise InvalidInput(f"{name} takes exception classes, not {value!r:.60}.")
    return kinds


def _check_aliases(names: Any, _key: str) -> tuple[str, ...]:
    return tuple(check_name(name, "An alias") for name in ([names] if isinstance(names, str) else names))


def _check_limit(limit: Any, name: str) -> Limit:
    if not isinstance(limit, Limit):
        raise InvalidInput(
            f'{name} takes a Limit, such as Limit("tenant:{{tenant}}", concurrency=2), not {limit!r:.60}.'
        )
    return limit


def _check_targets(value: Any, name: str) -> tuple[str, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str)
    ids = tuple(dict.fromkeys(id_of(one, "job or batch") for one in (value if several else [value])))
    if len(ids) > MAX_DEPENDENCIES:
        raise InvalidInput(f"{name} takes up to {MAX_DEPENDENCIES:,} jobs, not {len(ids):,}; put them in a batch.")
    return ids


def _micros(value: Any, name: str) -> int:
    return span(parse_duration(value, name))


def _fill_without_secrets(template: str, arguments: Mapping[str, Any], /) -> str:
    # In clear it would leak, and as asterisks it would give all jobs one unique key.
    formatter = Formatter()
    for field in filter(None, (part[1] for part in formatter.parse(template))):
        on_the_way = [formatter.get_field(field[: step.start()], (), arguments)[0] for step in _STEP.finditer(field)]
        if any(map(is_secret, on_the_way)) or Contents(formatter.get_field(field, (), arguments)[0]).secrets:
            raise InvalidInput(f"{{{field}}} holds a secret, and tags and keys are not encrypted.")
    return template.format_map(arguments)


class JobOptions(Keys):
    NOUN: ClassVar = "option"

    queue: Annotated[str, Key(check_new_queue, "Instead of the task's queue.", "default")]
    priority: Annotated[int, Key(between(-MAX_PRIORITY, MAX_PRIORITY), "Higher runs first.", 0, int)]
    max_attempts: Annotated[int, Key(between(1, MAX_ATTEMPTS), "Instead of the task's.", 3, int)]
    tags: Annotated[tuple[str, ...], Key(check_tags, "Tags to find it by.", (), list[str])]
    unique_key: Annotated[str | None, Key(_check_key, "Add nothing if an unfinished job has this key.")]


class ScheduleOptions(Keys):
    cron: Annotated[str | None, Key(as_given)]
    timezone: Annotated[str, Key(as_given, default="UTC")]
    overlap: Annotated[str, Key(one_of("allow", "skip"), default="allow")]


class TaskOptions(JobOptions, ScheduleOptions):
    """Here the tags and the keys are templates, which the arguments fill in."""

    aliases: Annotated[tuple[str, ...], Key(_check_aliases, default=())]
    timeout: Annotated[float | None, Key(parse_limit)]
    backoff: Annotated[Delay, Key(lambda value, _: staticmethod(parse_backoff(value)), default="exponential")]
    retry_on: Annotated[tuple[type[BaseException], ...], Key(_check_error_types, default=BaseException)]
    encrypt: Annotated[bool, Key(check_bool, default=False)]
    limit: Annotated[Limit | None, Key(optional(_check_limit))]
    debounce: Annotated[int | None, Key(optional(_micros))]

    def check_templates(self, task: str, function: Callable[..., Any]) -> None:
        if self.debounce and not self.unique_key:
            raise InvalidInput(f"{task} has debounce, which needs a unique_key to tell which jobs are the same.")
        for template in filter(None, (*self.tags, self.unique_key, self.limit.key if self.limit else None)):
            parameters = inspect.signature(function).parameters
            if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
                for name in set(re.findall(r"{(\w*)", template.replace("{{", ""))) - parameters.keys():
                    raise InvalidInput(f"In {template!r} of {task}: {unknown_name('argument', name, parameters)}")

    def labels(self, arguments: Mapping[str, Any], given: JobOptions) -> tuple[tuple[str, ...], str | None, str | None]:
        """The tags, the unique key and the limit's key of a job with these arguments."""
        fill = _fill_without_secrets if self.encrypt else str.format_map
        try:
            tags = [fill(template, arguments) for template in self.tags] if self.tags else None
            key = given.unique_key or (self.unique_key and fill(self.unique_key, arguments))
            limit_key = self.limit and fill(self.limit.key, arguments)
        except InvalidInput:
            raise
        except (LookupError, AttributeError, ValueError, TypeError) as error:
            raise InvalidInput(f"A template of a tag or key cannot be filled in: {error!r}.") from None
        tagged = check_tags([*tags, *given.tags]) if tags else given.tags
        return tagged, _check_key(key, "unique_key"), _check_key(limit_key, "A limit's key")


class EnqueueOptions(JobOptions):
    delay: Annotated[int, Key(_micros, "Wait this long, such as 5m.", "0s")]
    run_at: Annotated[int | None, Key(to_micros, "Wait until this instant.")]
    after: Annotated[tuple[str, ...], Key(_check_targets, "Wait for this job or batch, or several.", (), list[str])]
    when: Annotated[str, Key(one_of("completed", "finished", "failed"), _WHEN, "completed")]
    needs_approval: Annotated[bool, Key(check_bool, "Wait until somebody approves it.", False, bool)]
    batch: Annotated[str | None, Key(lambda batch, _: id_of(batch, "batch"), takes=None)]
    connection: Annotated[Any, Key(as_given, takes=None)]

    def __init__(self, **keys: Any) -> None:
        if len(keys.keys() & {"delay", "run_at", "run_after"}) > 1:
            raise InvalidInput("Give only one of delay, run_at and run_after.")
        after = "delay" if isinstance(keys.get("run_after"), timedelta) else "run_at"
        djangos = {"queue_name": "queue", "run_after": after}
        super().__init__(**{djangos.get(name, name): value for name, value in keys.items()})
        if "run_at" in self.given or "delay" in self.given:  # either replaces an earlier choice of the other
            self.given.update(delay=self.delay, run_at=self.run_at)

    @property
    def has_links(self) -> bool:
        return not self.given.keys().isdisjoint(("after", "when", "needs_approval", "batch"))

    def check_links(self, task: TaskOptions) -> None:
        if "when" in self.given and "after" not in self.given:
            raise InvalidInput("when says how the jobs given as after must end, so it needs after.")
        if self.batch in self.after:
            raise InvalidInput("A member cannot wait for its own batch, which waits for that member.")
        if task.debounce and (self.after or self.needs_approval or self.batch):
            raise InvalidInput("Later enqueues change a job with debounce, so it takes no batch, after or approval.")
