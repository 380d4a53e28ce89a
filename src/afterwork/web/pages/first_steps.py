"""The shell commands that a page suggests, made to work as typed on the server's machine. None holds a password."""

import os
import sys
from functools import lru_cache
from pathlib import Path
from shlex import join, quote
from types import ModuleType

from afterwork.app import App
from afterwork.config.loading import find_config

_URL_VARIABLE = "AFTERWORK_DATABASE_URL"
_DJANGO_VARIABLE = "DJANGO_SETTINGS_MODULE"
_EXAMPLE = """\
cat > afterwork_hello.py <<'END'
from afterwork import App

app = App()

@app.task(name="greet")
def greet(name: str) -> str:
    return f"Hello, {name}"
END"""


def command_line(app: App, *words: str) -> str:
    """An `afterwork` command that works on this App's database and tiers."""
    return _command(app, _name_of(app), *words)


def worker_command(app: App) -> str | None:
    """None if the tasks are not known here."""
    named = _name_of(app)
    return named and _command(app, named, "worker")


def example_commands(app: App) -> str:
    """Defines a task, enqueues it and runs it. An executor leaves schedules and retention alone."""
    steps = ("jobs", "enqueue", "greet", '{"name": "Ada"}'), ("worker", "--drain", "--role", "executor")
    return "\n".join([_EXAMPLE, *(_command(app, None, *step, "--app", "afterwork_hello:app") for step in steps)])


def _command(app: App, named: str | None, *words: str) -> str:
    database, config = app.context.db, find_config(None)
    line = join(["afterwork", *words, *(["--app", named] if named else [])])
    line += f" --config {quote(str(config))}" if config else ""
    if not (database.dialect.url.password or "?" in app.settings.url):
        line += f" -u {quote(database.label)}"
    elif os.environ.get(_URL_VARIABLE) == app.settings.url or not (named or config):
        line += f' -u "${{{_URL_VARIABLE}:?set it to the URL of the database}}"'
    if django := named and os.environ.get(_DJANGO_VARIABLE):
        line = f"{_DJANGO_VARIABLE}={quote(django)} {line}"
    return f"cd {quote(os.getcwd())} && {line}" if named else line


def _name_of(app: App) -> str | None:
    """What to give as --app."""
    return (os.environ.get("AFTERWORK_APP") or _find_in_modules(app)) if app.tasks else None


@lru_cache(1)
def _find_in_modules(app: App) -> str | None:
    """Modules are listed as their import ends, so the last one that has the App imports most of its tasks."""
    for name, module in reversed(sys.modules.copy().items()):
        contents = module.__dict__.copy() if type(module) is ModuleType else {}  # any other kind may load when touched
        for attribute in (attribute for attribute, value in contents.items() if value is app):
            if file := contents.get("__file__"):
                return f"{name if Path(file).stem == '__init__' else Path(file).absolute()}:{attribute}"
    is_django = "afterwork.contrib.django.bridge" in sys.modules and _DJANGO_VARIABLE in os.environ
    return "afterwork.contrib.django:app" if is_django else None
