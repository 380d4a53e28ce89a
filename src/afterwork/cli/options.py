"""The options that commands share, declared once."""

import functools
import inspect
import os
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Option

from afterwork.app import App
from afterwork.cli.output import ListFormat, complain
from afterwork.loading import load_app
from afterwork.model.errors import InvalidInput
from afterwork.model.filter import TIMES, Filter, parse_filter, parse_where
from afterwork.model.keys import Key, keys_of


class _ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"


Format = Annotated[_ReportFormat, Option("--format", case_sensitive=False, help="How to print the report.")]
RowsFormat = Annotated[ListFormat, Option("--format", case_sensitive=False, help="How to print the list.")]
TABLE: Any = "table"

DryRun = Annotated[bool, Option("--dry-run", help="Show what would happen, and change nothing.")]
Confirm = Annotated[bool, Option("--confirm", help="Really do it.")]
AsPlan = Annotated[bool, Option("--plan", help="Show it, and store exactly that for `afterwork plans confirm`.")]
By = Annotated[str | None, Option("--by", help="Who the journal names. By default, your login name.")]
Limit = Annotated[int | None, Option(min=0, help="At most this many. A table stops at 100 by itself.")]
Offset = Annotated[int, Option(min=0, help="Skip this many first.")]

_DATABASE = "Database"
_QUEUE_FLAGS = ("--queue", "--queue-name", "-q")
_FLAGS = {"queue": _QUEUE_FLAGS, "queues": _QUEUE_FLAGS, "tags": ("--tag",), "archive_after": ("--after",)}

Given = dict[str, Any]
_Command = Callable[..., None]


def _open_app(
    database_url: Annotated[
        str | None,
        Option("--database-url", "-u", help="sqlite:///, postgresql:// or mysql:// URL.", rich_help_panel=_DATABASE),
    ] = None,
    config: Annotated[str | None, Option(help="The afterwork.toml to use.", rich_help_panel=_DATABASE)] = None,
    app: Annotated[str | None, Option(help="Your App, as module:attribute.", rich_help_panel=_DATABASE)] = None,
) -> Iterator[App]:
    with load_app(app, database_url, config) as loaded:
        database = loaded.context.db
        existed = database.dialect.exists()
        yield loaded
        if not existed and database.dialect.exists():
            complain(f"Note: {database.label} did not exist, so this made a new database.")


def options_of(kind: type, *names: str, panel: str | None = None, then: Callable[[Given], Any] = dict) -> Any:
    """Provides the declared keys, or the named ones, as options. It gives those that were used."""
    keys = {name: key for name, key in keys_of(kind).items() if key.takes and (name in names or not names)}

    def read(**values: Any) -> Iterator[Any]:
        yield then({name: _value(name, keys[name], value) for name, value in values.items() if value not in (None, [])})

    read.__signature__ = inspect.Signature([_parameter(name, key, panel) for name, key in keys.items()])  # type: ignore[attr-defined]
    return read


def _parameter(name: str, key: Key, panel: str | None) -> inspect.Parameter:
    flag = name.replace("_", "-")
    flags = [f"--no-{flag}" if key.default else f"--{flag}"] if key.takes is bool else _FLAGS.get(name, ())
    help = f"Do not: {key.help}" if key.takes is bool and key.default else key.help
    shown = key.takes is not bool and panel == "Worker" and key.default and str(key.default)
    # Text may be repeated, so that a second value is refused instead of replacing the first.
    takes: Any = key.takes if key.takes in (bool, int) else list[str]
    annotation = Annotated[takes | None, Option(*flags, help=help, show_default=shown or False, rich_help_panel=panel)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _value(name: str, key: Key, value: Any) -> Any:
    if key.takes is bool:
        return not key.default
    if key.takes in (int, list[str], dict):
        return parse_where(value) if key.takes is dict else value
    if len(value) > 1:
        raise InvalidInput(f"This takes one --{name.replace('_', '-')}.")
    return value[0]


def _check_filter(keys: Given) -> Given:
    read = parse_filter(**keys).as_keys()
    if dates := [name for name in TIMES if name in read]:
        as_read = ", ".join(f"{name.replace('_', ' ')} {read[name]:%Y-%m-%d %H:%M:%S} UTC" for name in dates)
        complain(f"Dates with no zone are read as UTC: {as_read}.")
    return keys


Wanted = Annotated[Given, options_of(Filter, panel="Filter", then=_check_filter)]
Queue = Annotated[str | None, options_of(Filter, "queue", then=lambda given: given.get("queue"))]


def command(group: typer.Typer | None = None, name: str | None = None) -> Callable[[_Command], _Command]:
    """Makes a command: of the group, or else for a row of `cli.COMMANDS`.

    A parameter of type App, or annotated with a provider, stands for the options that make it.
    """

    def add(function: _Command) -> _Command:
        hints = typing.get_type_hints(function, include_extras=True)
        sources = {
            key: _open_app if hint is App else getattr(hint, "__metadata__", [None])[0] for key, hint in hints.items()
        }
        provided: dict[str, Any] = {
            key: source for key, source in sources.items() if inspect.isgeneratorfunction(source)
        }
        options = {key: inspect.signature(provider).parameters for key, provider in provided.items()}
        own = [one for one in inspect.signature(function).parameters.values() if one.name not in provided]
        parameters = [*own, *(one for group in reversed(options.values()) for one in group.values())]

        @functools.wraps(function, assigned=("__name__", "__doc__"))
        def run(**values: Any) -> None:
            with ExitStack() as stack:
                made = {
                    key: stack.enter_context(
                        contextmanager(provider)(**{option: values.pop(option) for option in options[key]})
                    )
                    for key, provider in provided.items()
                }
                try:
                    function(**values, **made)
                    sys.stdout.flush()
                except BrokenPipeError:  # as after `| head`: the reader has all that it wants
                    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

        run.__signature__ = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in parameters])  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in parameters}
        return group.command(name)(run) if group else run

    return add


def require_choice(dry_run: bool, confirm: bool, plan: bool = False) -> None:
    if dry_run + confirm + plan != 1:
        raise InvalidInput(
            "Give either --dry-run, to see what would happen, --plan, to see it and confirm it later, "
            "or --confirm, to do it."
        )


def require_database(app: App) -> None:
    """For commands whose success on a new, empty file would be a false assurance."""
    if not app.context.db.dialect.exists():
        raise InvalidInput(f"{app.context.db.label} does not exist.")


def group() -> typer.Typer:
    return typer.Typer(no_args_is_help=True)
