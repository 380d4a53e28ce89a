"""What a worker needs of an App."""

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.floors import store_configured_guards
from afterwork.model.errors import ConfigError, InvalidInput
from afterwork.queue.enqueue import Enqueuer
from afterwork.queue.identity import is_same
from afterwork.queue.task import Task
from afterwork.schedules.scheduler import Scheduler
from afterwork.schedules.ticks import Ticks
from afterwork.store import queues
from afterwork.worker.executors import child
from afterwork.worker.executors.fork_server import ForkServer
from afterwork.worker.hooks import Hook, Lifespan
from afterwork.worker.options import WorkerOptions
from afterwork.worker.running_job import capture_logs


class Parts:
    def __init__(self, context: ArchiveContext, enqueuer: Enqueuer) -> None:
        self.context = context
        self.runnable: dict[str, Task[..., Any]] = {}  # by name and by alias
        self.version = 0  # counts the changes to that
        self.hooks: list[Hook] = []
        self.lifespans: list[Lifespan] = []
        self.scheduler = Scheduler(context)
        self.ticks = Ticks(context, enqueuer, self.scheduler)
        serve = partial(child.serve, context, self.runnable, self.hooks, self.lifespans)
        self.forks = ForkServer(serve, child.forward_logs)

    def register(self, task: Task[..., Any]) -> None:
        names = (task.name, *task.options.aliases)
        for name in names:
            other = self.runnable.get(name, task)
            if other.name != task.name:
                raise InvalidInput(f"Both {other.name} and {task.name} would run the jobs of {name}.")
            if not is_same(other.function, task.function):
                raise InvalidInput(
                    f"Two functions are registered as {name}; give one of them name=, "
                    "or use functools.wraps in their decorator."
                )
        if task.options.cron is not None:
            self.scheduler.declare(task)
        self.runnable.update(dict.fromkeys(names, task))
        self.context.encrypted_tasks.update(names if task.options.encrypt else ())
        self.version += 1

    def runnable_now(self) -> Mapping[str, Task[..., Any]]:
        """A task that needs a child can run only if it was there when the fork server was made."""
        tasks = self.runnable.copy().items()
        return {name: task for name, task in tasks if not task.needs_process or task.name in self.forks.tasks}

    def prepare(self, options: WorkerOptions) -> None:
        """Refuses what cannot work, and stores the settings that bind every process."""
        context = self.context
        context.db.require_queue("run a worker")
        if options.coordinates and not options.drain:
            context.tiers.check()
        store_configured_guards(context)
        if limits := context.settings.queue_limits:
            configured = {name: {key: getattr(one, key) for key in queues.LIMITS} for name, one in limits.items()}
            context.db.write(lambda tx: queues.configure(tx, configured))

    def require_posix(self) -> None:
        if not hasattr(os, "fork"):
            raise ConfigError(
                "A worker needs a POSIX system, such as Linux, macOS or WSL; enqueueing and reading do not."
            )

    def fork_server(self, options: WorkerOptions) -> AbstractContextManager[None]:
        """Enter it before any thread or job is started."""
        self.require_posix()
        timed = frozenset(task.name for task in self.runnable.values() if task.needs_process and options.runs_jobs)
        gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
        if timed and ((gevent and gevent.is_anything_patched()) or (eventlet and eventlet.already_patched)):
            raise ConfigError("Sync tasks with a timeout cannot run in a process that gevent or eventlet has patched.")
        capture_logs()
        return self.forks.running(timed)
