"""The `afterwork` command. Only the module of the command that was asked for is imported."""

import copy
import gc
import sys
from importlib import import_module
from typing import Annotated

import typer

from afterwork.model.errors import AfterworkError, InvalidInput

# To add a command, add its row: "module:name" of a `group()` or of a function under `@command()`, and its help.
COMMANDS = {
    "demo": ("demo:demo", "Run some jobs on a scratch SQLite file, then archive, look up, restore and purge them."),
    "migrate": (
        "operations:migrate",
        "Create or upgrade the tables of the queue's database and of every tier.",
    ),
    "move": ("operations:move", "Move the whole queue to another database. If interrupted, run it again."),
    "status": ("operations:status", "Show queues, workers and retention. Exits with 1 if unhealthy."),
    "tasks": ("monitoring:tasks", "Show each task's throughput, failure rate and durations."),
    "workers": ("monitoring:workers", "List the live workers, and those that were lost in the last day."),
    "logs": ("operations:logs", "Show operational logs, newest first. What a task logs is in `jobs show`."),
    "queues": ("operations:queues", "List, pause, resume and limit queues."),
    "schedules": ("operations:schedules", "List, inspect and cancel recurring schedules."),
    "worker": ("worker:worker", "Run jobs, schedules and retention until SIGTERM or Ctrl-C."),
    "erase": ("legal:erase", "Remove matching jobs from every tier. Exits with 1 unless that is complete."),
    "plans": ("plans:commands", "Confirm and follow previews that were stored with --plan."),
    "holds": ("legal:holds", "Keep matching jobs from being deleted or erased."),
    "keys": ("legal:keys", "Make and rotate encryption and signing keys."),
    "web": ("web:web", "Serve the dashboard, the HTTP API and metrics. With no token set, print a login link."),
    "jobs": ("jobs:commands", "Find, inspect, enqueue, approve, cancel, retry, export and import jobs."),
    "batches": ("batches:batches", "List, inspect and cancel batches."),
    "limits": ("batches:limits", "List the keys with the most unfinished jobs."),
    "sql": ("sql:sql", "Answer a question in SQL, over live jobs and every tier."),
    "sources": ("sources:commands", "Take finished jobs from other queues' tables."),
    "archive": ("archive:commands", "Archive, restore and purge jobs, and look after the tiers."),
}


def _show_version(asked: bool) -> None:
    if asked:
        print(import_module("importlib.metadata").version("afterwork"))
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A job queue on SQLite, PostgreSQL or MySQL that keeps every job's history."""


def _cli_for(arguments: list[str]) -> typer.Typer:
    """Has the command that the arguments name. If they name none, it can only list the commands."""
    cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    cli.callback()(_root)
    asked, inner, *_ = [*(word for word in arguments if word != "--"), "", ""]
    if asked not in COMMANDS:
        for name, (_, help) in COMMANDS.items():
            cli.command(name, help=help)(lambda: None)
        return cli
    place, help = COMMANDS[asked]
    module, _, name = place.partition(":")
    found = getattr(import_module(f"afterwork.cli.{module}"), name)
    if isinstance(found, typer.Typer):
        group = copy.copy(found)
        # Each command's options take over a millisecond to build.
        every = found.registered_commands
        named = [one for one in every if inner == (one.name or getattr(one.callback, "__name__", None))]
        group.registered_commands = named or every
        cli.add_typer(group, name=asked, help=help)
    else:
        cli.command(asked, help=help)(found)
    return cli


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 done; 1 the work failed, also in part; 2 wrong usage or configuration."""
    if arguments is None:
        gc.disable()  # what is imported stays, so the collector would search it in vain: now, in a worker and at exit
        cli = _cli_for(sys.argv[1:])
        gc.freeze()
        gc.enable()
    else:
        cli = _cli_for(arguments)
    try:
        cli(arguments, prog_name="afterwork")
    except AfterworkError as error:
        from afterwork.cli.output import complain

        complain(f"Error: {error}")
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
    finally:
        if arguments is None:
            gc.freeze()  # the driver and the App were imported later
