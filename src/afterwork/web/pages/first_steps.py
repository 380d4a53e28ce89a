"""The shell commands that a page suggests, made to work as typed on the server's machine. None holds a password."""

import os
import sys
from pathlib import Path
from shlex import join, quote

from afterwork.app import App
from afterwork.config.loading import find_config

_URL_VARIABLE = "AFTERWORK_DATABASE_URL"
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
    named = _name_of(app) if app.tasks else None
    return _command(app, named, *words)


def worker_command(app: App) -> str | None:
    """None if the tasks are not known here."""
    named = _name_of(app) if app.tasks else None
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
    if django := named and os.environ.get("DJANGO_SETTINGS_MODULE"):
        line = f"DJANGO_SETTINGS_MODULE={quote(django)} {line}"
    return f"cd {quote(os.getcwd())} && {line}" if named else line


def _name_of(app: App) -> str | None:
    """What to give as --app. Modules are listed as their import ends, so the last that has it imports most tasks."""
    if named := os.environ.get("AFTERWORK_APP"):
        return named
    for name, module in reversed(sys.modules.copy().items()):
        contents = dict(getattr(module, "__dict__", {}))
        for attribute in (attribute for attribute, value in contents.items() if value is app):
            if file := contents.get("__file__"):
                return f"{name if Path(file).stem == '__init__' else Path(file).absolute()}:{attribute}"
    return "afterwork.contrib.django:app" if "afterwork.contrib.django.bridge" in sys.modules else None
