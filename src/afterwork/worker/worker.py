"""One worker: starts its services, and stops them in the order that loses nothing."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.floors import store_configured_guards
from afterwork.archive.retention.scheduled_pass import WORKERS, run_pass
from afterwork.model.errors import AfterworkError, UnsupportedFormat
from afterwork.model.instants import SECOND
from afterwork.model.job import Outcome
from afterwork.model.results import WorkerInfo
from afterwork.queue.task import Task
from afterwork.schedules.scheduler import Scheduler
from afterwork.store import migrations, queues, schedules, workers
from afterwork.worker.attempts import Attempts, Hook
from afterwork.worker.claimer import Claimer
from afterwork.worker.executors.slots import Slots
from afterwork.worker.leases import Heartbeat, Rescuer
from afterwork.worker.options import WorkerOptions
from afterwork.worker.running_job import capture_logs
from afterwork.worker.service import Service
from afterwork.worker.state import WorkerState
from afterwork.worker.writer import Writer

_CHORE_INTERVAL = 1.0
_CHECK_IN_INTERVAL = 5.0
# After the shutdown timeout: for stopped jobs to unwind, and then for the last writes.
_UNWIND = 1.0
_LAST_WRITES = 3.0


class Parts(NamedTuple):
    """What a worker needs of an App."""

    context: ArchiveContext
    tasks: Mapping[str, Task[..., Any]]
    hooks: Sequence[Hook]
    scheduler: Scheduler


def prepare(parts: Parts, options: WorkerOptions) -> None:
    """Refuses what cannot work, and stores the settings that bind every process."""
    context = parts.context
    context.db.require_queue("run a worker")
    if options.coordinates and not options.drain:
        context.tiers.check()
    store_configured_guards(context)
    for name, limits in context.settings.queue_limits.items():
        context.db.write(
            partial(queues.put, name=name, values={"concurrency": limits.concurrency, "rate": limits.rate})
        )


class Worker:
    """An async context manager: jobs run from entering it, and leaving it drains them."""

    def __init__(self, parts: Parts, options: WorkerOptions) -> None:
        self._parts = parts
        self._context = parts.context
        self._options = options
        self.name = f"{socket.gethostname()[:100]}:{os.getpid()}:{secrets.token_hex(2)}"
        self._state = WorkerState()
        self._intake: list[Service] = []  # stopped first
        self._upkeep: list[Service] = []  # stopped once the jobs are
        self._checked_in_at = float("-inf")
        self._deadline = float("inf")
        self.ended = asyncio.Event()  # it has drained, or must stop
        self.outdated: UnsupportedFormat | None = None

    async def __aenter__(self) -> Self:
        context, options = self._context, self._options
        self._started_at = context.clock.now()
        await asyncio.to_thread(self._set_up)
        context.db.workers.add(self.name)
        capture_logs()
        attempts = Attempts(context, self._parts.hooks)
        self._slots = Slots(context, self._state, attempts, self._parts.tasks, options.concurrency)
        self._writer = Writer(context, self._state, lambda: claimer.wake())
        self._add(self._upkeep, "housekeeper", self._do_chores)
        self._add(self._intake, "rescuer", Rescuer(context, options.lease).run_once)
        if options.runs_jobs:
            claimer = self._add_job_services()
        elif options.drain:
            self.ended.set()
        if options.coordinates and not options.drain:
            self._add(self._intake, "scheduler", self._fire_schedules)
            if context.settings.passes.check_interval:
                self._retention = self._add(self._intake, "retention pass", self._retain)
        for service in (*self._upkeep, *self._intake):
            service.start()
        self._life = asyncio.create_task(self._live())
        return self

    async def __aexit__(self, *_: object) -> None:
        self.ended.set()
        await self._life

    async def _live(self) -> None:
        try:
            await self.ended.wait()
        finally:
            await self._shut_down()

    async def _shut_down(self) -> None:
        state = self._state
        self._deadline = min(self._deadline, time.monotonic() + self._options.shutdown_timeout)
        for service in self._intake:
            service.stop()
        if state.running:
            waiting = f"waits up to {self._options.shutdown_timeout:g}s for {len(state.running)} running job(s)"
            self._context.log.note(logging.INFO, "worker", f"Worker {self.name} {waiting}.")
        try:
            await self._until(lambda: not state.running, lambda: self._deadline)
        finally:
            for job in state.running.copy():
                job.stop(Outcome.INTERRUPTED)
            unwound = time.monotonic() + _UNWIND
            await self._until(lambda: not state.running, lambda: unwound)
            await asyncio.to_thread(self._wind_down)

    def hurry(self) -> None:
        """Ends the wait for running jobs now."""
        self._deadline = 0

    def _set_up(self) -> None:
        prepare(self._parts, self._options)
        self._check_in()
        if self._options.coordinates:
            self._parts.scheduler.store_declared()
            self._retire_schedules()
            self._parts.scheduler.run_once()
        self._context.log.note(
            logging.INFO, "worker", f"Worker {self.name} started as {self._options.role} on {self._context.db.label}."
        )

    def _add(self, group: list[Service], name: str, run_once: Callable[[], float]) -> Service:
        group.append(Service(name, run_once, self._context.log))
        return group[-1]

    def _add_job_services(self) -> Service:
        context, state, slots = self._context, self._state, self._slots

        def on_jobs() -> None:
            if claimer.stopping.is_set():
                state.give_back_waiting()
            slots.wake()

        def on_drained() -> None:
            slots.loop.call_soon_threadsafe(self.ended.set)

        def watch() -> float:
            context.db.watch(claimer.wake, listener.stopping)
            return 0

        claiming = Claimer(context, state, self._parts.tasks, self._options, self.name, on_jobs, on_drained)
        claimer = self._add(self._intake, "claimer", claiming.run_once)
        listener = self._add(self._intake, "listener", watch)
        state.on_outcome = self._add(self._upkeep, "writer", self._writer.run_once).wake
        self._add(self._upkeep, "heartbeat", Heartbeat(context, state, self._options.lease, on_jobs).run_once)
        return claimer

    async def _until(self, done: Callable[[], bool], deadline: Callable[[], float]) -> None:
        self._state.give_back_waiting()
        while not done() and time.monotonic() < deadline():
            await asyncio.sleep(0.01)

    def _wind_down(self) -> None:
        context, state = self._context, self._state
        deadline = max(self._deadline, time.monotonic() + _LAST_WRITES)
        with suppress(AfterworkError):
            context.db.read(context.db.dialect.notify)  # the listener then sees at once that it is to stop
        for service in self._intake:
            service.join(max(0, deadline - time.monotonic()))
        for job in state.running.copy():
            # A thread cannot be stopped. Giving its job back could run it twice at once.
            state.abandon(job)
            message = f"Job {job.id} outlasted the shutdown; it runs again once its lease has lapsed."
            context.log.note(logging.WARNING, "job", message, job.stored.id)
        while state.claims and time.monotonic() < deadline:
            time.sleep(0.002)
        for service in self._upkeep:
            service.stop()
        for service in self._upkeep:
            service.join(_UNWIND)
        self._slots.close()
        with suppress(AfterworkError):
            self._writer.flush_activity()
            context.db.write(lambda tx: workers.check_out(tx, self.name))
        context.log.write(logging.INFO, "worker", f"Worker {self.name} stopped.")
        context.db.workers.discard(self.name)

    def _do_chores(self) -> float:
        self._context.log.flush()
        self._writer.flush_activity()
        self._stop_if_outdated()
        if time.monotonic() - self._checked_in_at > _CHECK_IN_INTERVAL:
            self._check_in()
            if self._options.coordinates:
                self._parts.scheduler.store_declared(only_removed=True)
                self._retire_schedules()
        return _CHORE_INTERVAL

    def _stop_if_outdated(self) -> None:
        try:
            self._context.db.check_version()
        except UnsupportedFormat as error:
            if not self.outdated:
                self.outdated = error
                self._context.log.note(logging.ERROR, "worker", f"Worker {self.name} stops. {error}")
                self._slots.loop.call_soon_threadsafe(self.ended.set)

    def _check_in(self) -> None:
        options, self._checked_in_at = self._options, time.monotonic()
        info = WorkerInfo(
            self.name,
            options.role,
            list(options.queues),
            options.concurrency,
            len(self._state.running),
            list(self._parts.scheduler.declared),
            self._started_at,
            self._context.clock.now(),
            migrations.VERSION,
        )
        valid_for = int((options.lease + 2 * _CHECK_IN_INTERVAL) * SECOND)
        self._context.db.write(lambda tx: workers.check_in(tx, info, valid_for))

    def _retire_schedules(self) -> None:
        if self._parts.tasks:  # a process with no code loaded cannot tell what is gone from it
            self._parts.scheduler.retire_undeclared()

    def _fire_schedules(self) -> float:
        now = self._context.clock.micros()
        self._parts.scheduler.run_once()
        due = self._context.db.read(lambda tx: schedules.next_due(tx, now))
        wait = _CHORE_INTERVAL if due is None else (due - self._context.clock.micros()) / SECOND
        return min(_CHORE_INTERVAL, max(0, wait))

    def _retain(self) -> float:
        run_pass(self._context, WORKERS, self._retention.stopping.is_set)
        return self._context.settings.passes.check_interval or 0
