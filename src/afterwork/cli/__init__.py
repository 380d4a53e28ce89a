"""The `afterwork` command."""

import gc
import importlib.metadata
import sys
from typing import Annotated

import typer

from afterwork.cli import archive, demo, integrity, jobs, legal, operations, retention, web, worker
from afterwork.cli.output import complain
from afterwork.model.errors import AfterworkError, InvalidInput

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _part in (demo.commands, operations.commands, worker.commands, legal.commands, web.commands):
    cli.add_typer(_part)
cli.add_typer(jobs.commands, name="jobs", help="Find, inspect, enqueue, cancel, retry, export and import jobs.")
archive.commands.add_typer(retention.commands)
archive.commands.add_typer(integrity.commands)
cli.add_typer(archive.commands, name="archive", help="Archive, restore and purge jobs, and look after the tiers.")


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("afterwork"))
        raise typer.Exit


@cli.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """A job queue on SQLite, PostgreSQL or MySQL that keeps every job's history."""


def main(arguments: list[str] | None = None) -> None:
    """Exit status: 0 done; 1 the work failed, also in part; 2 wrong usage or configuration."""
    if arguments is None:
        gc.freeze()  # the collector then passes over all that was imported, in a worker and at exit
    try:
        cli(arguments, prog_name="afterwork")
    except AfterworkError as error:
        complain(f"Error: {error}")
        sys.exit(2 if isinstance(error, InvalidInput) else 1)
