"""The keys of [sources.NAME]."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta, tzinfo
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from afterwork.model.durations import parse_age, parse_duration
from afterwork.model.errors import ConfigError, InvalidInput, unknown_name
from afterwork.model.job import Status
from afterwork.model.keys import Key, Keys, Parser, optional
from afterwork.model.text import as_word, check_choice, check_name, check_new_queue, one_of

KINDS = ("django-celery-results", "celery", "procrastinate", "django-tasks-db", "oban", "table")
COLUMNS = (
    *("id", "task", "queue", "status", "created_at", "started_at", "finished_at"),
    *("payload", "args", "result", "error", "traceback", "errors", "worker", "tags"),
)

# Long enough for whoever waits for a result there, and well within the day after which most pruners delete.
_MOVE_AFTER = timedelta(hours=12)


def _kind(value: object, name: str) -> str:
    if (word := as_word(value).replace("_", "-")) not in KINDS:
        raise InvalidInput(unknown_name(name, value, KINDS))
    return word


def _names(value: object, name: str) -> tuple[str, ...]:
    return tuple(check_name(one, name) for one in (value if isinstance(value, list | tuple) and value else [value]))


def _table_of(parse: Parser, check_key: Callable[[Any], str] = str) -> Parser:
    def read(value: object, name: str) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise InvalidInput(f'{name} must be a table, such as {{ name = "text" }}, not {value!r:.60}.')
        return {check_key(key): parse(one, f"{name}.{key}") for key, one in value.items()}

    return read


def _zone(value: object, name: str) -> tzinfo:
    try:
        return ZoneInfo(check_name(value, name))
    except (LookupError, ValueError, OSError):
        raise InvalidInput(f"{name} must name a zone, such as 'Europe/Berlin', not {value!r:.60}.") from None


class SourceKeys(Keys):
    kind: Annotated[str, Key(_kind)]
    action: Annotated[str, Key(one_of("move", "copy"))]
    after: Annotated[timedelta | None, Key(parse_duration)]
    pruned_after: Annotated[timedelta | None, Key(parse_age)]
    queue: Annotated[str | None, Key(optional(check_new_queue))]
    timezone: Annotated[tzinfo | None, Key(_zone)]
    table: Annotated[str | None, Key(check_name)]
    groups_table: Annotated[str | None, Key(check_name)]
    columns: Annotated[
        dict[str, tuple[str, ...]] | None, Key(_table_of(_names, lambda key: check_choice(key, "column", COLUMNS)))
    ]
    statuses: Annotated[
        dict[str, str] | None, Key(_table_of(lambda word, _: check_choice(word, "status", Status).value))
    ]
    children: Annotated[dict[str, str] | None, Key(_table_of(check_name))]
    keep_if: Annotated[tuple[str, ...] | None, Key(_names)]


@dataclass(frozen=True)
class SourceSettings:
    name: str
    url: str | ConfigError = field(repr=False)  # an unset url_env matters only to those who read the source
    keys: SourceKeys

    def __post_init__(self) -> None:
        keys, columns = self.keys, self.keys.columns or {}
        check_new_queue(self.name)
        if "kind" not in keys.given:
            raise InvalidInput(f"A source needs a kind; choose from: {', '.join(KINDS)}.")
        if "action" not in keys.given:
            raise InvalidInput(
                'A source needs an action: "move" deletes the rows that it takes, and "copy" only reads.'
            )
        if keys.kind == "table" and not (keys.table and columns.keys() >= {"id", "task", "finished_at"}):
            raise InvalidInput('kind = "table" needs a table, and columns for id, task and finished_at.')
        if any(len(theirs) > 1 for ours, theirs in columns.items() if ours != "finished_at"):
            raise InvalidInput("Of the columns, only finished_at may be a list.")
        if (keys.table or "").rpartition(".")[2].lower().startswith("afterwork_"):
            raise InvalidInput("Afterwork's own tables cannot be a source; use `afterwork move`, or an export.")

    @property
    def plain_url(self) -> str:
        """Without the prefix that Celery gives a URL."""
        if isinstance(self.url, ConfigError):
            raise ConfigError(str(self.url))
        return self.url.removeprefix("db+")

    @property
    def queue(self) -> str:
        """For the jobs whose row names none."""
        return self.keys.queue or self.name

    @property
    def after(self) -> timedelta:
        default = _MOVE_AFTER if self.keys.action == "move" else timedelta()
        return default if self.keys.after is None else self.keys.after
