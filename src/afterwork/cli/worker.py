"""`afterwork worker`"""

import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Option

from afterwork.app import App
from afterwork.cli.options import Given, command, options_of
from afterwork.context.oplog import LEVELS
from afterwork.model.errors import InvalidInput
from afterwork.model.text import check_choice, check_int, for_terminal
from afterwork.worker.main import run_worker
from afterwork.worker.options import WorkerOptions
from afterwork.worker.running_job import outside_encrypted_jobs
from afterwork.worker.supervisor import MAX_PROCESSES, SUPERVISOR_VARIABLE, Supervisor


class _PlainText(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_terminal(super().format(record))


@command()
def worker(
    app: App,
    options: Annotated[Given, options_of(WorkerOptions, panel="Worker")],
    processes: Annotated[int, Option(help="Run this many workers, and restart any that dies.")] = 1,
    reload: Annotated[bool, Option("--reload", help="Restart when the source changes. For development.")] = False,
    log_level: Annotated[str, Option(help="The lowest level that is printed.")] = "info",
) -> None:
    checked, count = WorkerOptions(**options), check_int(processes, "processes", 1, MAX_PROCESSES)
    if reload and checked.drain:
        raise InvalidInput("Give --reload or --drain, not both.")
    if checked.runs_jobs:
        app.context.db.require_queue("run a worker")
        app.jobs.require_tasks()
    console = logging.StreamHandler()
    console.setFormatter(_PlainText("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    console.addFilter(outside_encrypted_jobs)
    console.setLevel(check_choice(log_level, "level", LEVELS).upper())
    logging.basicConfig(level=min(console.level, logging.INFO), handlers=[console])
    supervisor = os.environ.pop(SUPERVISOR_VARIABLE, None)
    # Process 1 of a container has orphans to reap, which a worker could not tell from its tasks' own children.
    if supervisor or not (count > 1 or reload or os.getpid() == 1):
        return run_worker(app.parts, checked, int(supervisor) if supervisor else None)
    again = [sys.executable, *sys.orig_argv[1:]] if "worker" in sys.argv else None  # not after Django's call_command
    if reload and not again:
        raise InvalidInput("--reload works only on the command line.")
    Supervisor(app.parts, checked, count, again, _watch_source(app) if reload else None).run()


def _watch_source(app: App) -> Callable[[], bool]:
    """The working folder, and the folders of the tasks' modules."""
    import watchfiles

    modules = (sys.modules.get(getattr(task.function, "__module__", "")) for task in app.tasks.values())
    folders = {Path(file).parent for module in modules if (file := getattr(module, "__file__", None))}
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    changes = watchfiles.watch(
        Path.cwd(),
        *[folder for folder in folders if not folder.is_relative_to(Path.cwd())],
        watch_filter=watchfiles.PythonFilter(extra_extensions=[".toml"]),
        rust_timeout=50,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    next(changes)  # it watches from here on
    return lambda: bool(next(changes))
