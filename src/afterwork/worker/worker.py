"""One worker: starts its services, and stops them in the order that loses nothing."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from afterwork.archive.retention.scheduled_pass import WORKERS
from afterwork.context.oplog import logger
from afterwork.model.errors import AfterworkError, UnsupportedFormat
from afterwork.model.job import Outcome
from afterwork.queue.task import Task
from afterwork.store import claims
from afterwork.transfer.sources.passes import run_pass
from afterwork.worker import chores
from afterwork.worker.attempts import Attempts
from afterwork.worker.claimer import Claimer
from afterwork.worker.executors.slots import Slots
from afterwork.worker.hooks import aenter, off_loop
from afterwork.worker.leases import Heartbeat, Timekeeper
from afterwork.worker.options import WorkerOptions
from afterwork.worker.parts import Parts
from afterwork.worker.rescuer import Rescuer
from afterwork.worker.running_job import capture_logs
from afterwork.worker.service import Service
from afterwork.worker.side_thread import see_through, start_thread
from afterwork.worker.state import WorkerState
from afterwork.worker.writer import Writer

# Seconds after the shutdown timeout: for stopped jobs to unwind, for forced ones, and then for the last writes.
_UNWIND = 1.0
_FORCED_UNWIND = 0.5
_LAST_WRITES = 3.0


class Worker:
    """An async context manager: jobs run from entering it, and leaving it drains them."""

    def __init__(self, parts: Parts, options: WorkerOptions) -> None:
        self._parts = parts
        self._context = parts.context
        self._options = options
        self.name = f"{socket.gethostname()[:100]}:{os.getpid()}:{secrets.token_hex(2)}"
        self._state = WorkerState()
        self._chores = chores.Chores(parts, options, self.name, self._busy_slots)
        self._intake: list[Service] = []  # stopped first
        self._upkeep: list[Service] = []  # stopped once the jobs are
        self._tasks: tuple[int, Mapping[str, Task[..., Any]]] = -1, {}
        self._deadline = float("inf")
        self.has_started = False
        self.ended = asyncio.Event()  # it has drained, or must stop
        self.failure: AfterworkError | None = None  # why it stopped by itself

    async def __aenter__(self) -> Self:
        started = asyncio.get_running_loop().create_future()
        self._life = asyncio.create_task(self._live(started))
        try:
            await asyncio.wait([started, self._life], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            await self.__aexit__()
            raise
        if self._life.done() and not self._life.cancelled():
            self._life.result()
        self._life.add_done_callback(self._on_end_of_life)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.stop()
        await see_through(self._life, self.hurry)

    def stop(self) -> None:
        """Begins to drain, or gives up a start that is still under way."""
        if not (self.has_started or self.ended.is_set()):
            self._life.cancel()
        self.ended.set()

    def hurry(self) -> None:
        """Ends the wait for running jobs now."""
        self._deadline = 0

    async def _live(self, started: "asyncio.Future[None]") -> None:
        """One asyncio task, because a lifespan must be left by the task that entered it."""
        parts, options = self._parts, self._options
        async with AsyncExitStack() as stack:
            stack.enter_context(parts.fork_server(options))
            await start_thread(parts.prepare, options)
            if options.runs_jobs:
                await stack.enter_async_context(await aenter(off_loop(make()) for make in parts.lifespans))
                capture_logs()  # again, since a lifespan may have replaced the handlers
            await start_thread(self._chores.begin)
            self._context.db.workers.add(self.name)
            stack.callback(self._context.db.workers.discard, self.name)
            self._start_services()
            stack.push_async_callback(self._shut_down)
            self.has_started = True
            started.set_result(None)
            await self.ended.wait()

    def _on_end_of_life(self, life: "asyncio.Task[None]") -> None:
        """A lifespan can end it too, as when a task of its TaskGroup fails."""
        if not (self.ended.is_set() or life.cancelled()):
            logger.error("Worker %s was stopped by a lifespan.", self.name, exc_info=life.exception())
        self.ended.set()

    def _start_services(self) -> None:
        context, options, state = self._context, self._options, self._state
        context.log.note(logging.INFO, "worker", f"Worker {self.name} started as {options.role} on {context.db.label}.")
        attempts = Attempts(context, self._parts.hooks, asyncio.get_running_loop())
        self._slots = Slots(context, state, attempts, self._parts.forks, options.concurrency)
        self._writer = Writer(context, state, lambda: claimer.wake())
        self._add(self._upkeep, "housekeeper", self._keep_house)
        self._add(self._intake, "rescuer", Rescuer(context, options.lease).run_once)
        if options.runs_jobs:
            claiming = Claimer(context, state, self._runnable_tasks, options, self.name, self._end_soon)
            claimer = self._add(self._intake, "claimer", claiming.run_once)
            listener: Service = self._add(self._intake, "listener", lambda: self._listen(claimer, listener))
            state.on_jobs = self._slots.wake
            state.on_outcome = self._add(self._upkeep, "writer", self._writer.run_once).wake
            state.on_paced = self._add(self._upkeep, "timekeeper", Timekeeper(state).run_once).wake
            self._add(self._upkeep, "heartbeat", Heartbeat(context, state, options.lease).run_once)
        elif options.drain:
            self.ended.set()
        if options.coordinates and not options.drain:
            self._add(self._intake, "scheduler", self._chores.fire_schedules)
            if context.settings.passes.check_interval:
                self._retention = self._add(self._intake, "retention pass", self._retain)
        for service in (*self._upkeep, *self._intake):
            service.start()

    def _busy_slots(self) -> int:
        """Followers count as running, but share a slot."""
        return min(len(self._state.running), self._options.concurrency)

    def _add(self, group: list[Service], name: str, run_once: Callable[[], float]) -> Service:
        group.append(Service(name, run_once, self._context.log))
        return group[-1]

    def _runnable_tasks(self) -> Mapping[str, Task[..., Any]]:
        if self._tasks[0] != (version := self._parts.version):
            self._tasks = version, self._parts.runnable_now()
        return self._tasks[1]

    def _listen(self, claimer: Service, listener: Service) -> float:
        def wake() -> None:
            listener.note_working()
            claimer.wake()

        self._context.db.watch(wake, listener.stopping)
        return 0

    def _end_soon(self) -> None:
        self._slots.loop.call_soon_threadsafe(self.ended.set)

    def _keep_house(self) -> float:
        self._context.log.flush()
        self._writer.flush_activity()
        try:
            self._context.db.check_version()
        except UnsupportedFormat as error:
            self._fail(error)
        if self._parts.forks.is_broken:
            self._fail(AfterworkError("The process that starts the children of tasks with a timeout was killed."))
        self._chores.check_in_if_due()
        return chores.INTERVAL

    def _fail(self, error: AfterworkError) -> None:
        if not self.failure:
            self.failure = error
            self._context.log.note(logging.ERROR, "worker", f"Worker {self.name} stops. {error}")
            self._end_soon()

    def _retain(self) -> float:
        run_pass(self._context, WORKERS, self._retention.stopping.is_set)
        return self._context.settings.passes.check_interval or 0

    async def _shut_down(self) -> None:
        state = self._state
        self._deadline = min(self._deadline, time.monotonic() + self._options.shutdown_timeout)
        state.closing = True
        for service in self._intake:
            service.stop()
        state.give_back_waiting()
        if state.running:
            waiting = f"waits up to {self._options.shutdown_timeout:g}s for {self._busy_slots()} running job(s)"
            self._context.log.note(logging.INFO, "worker", f"Worker {self.name} {waiting}.")
        await see_through(start_thread(self._drain), self.hurry)

    def _drain(self) -> None:
        self._wait_for_jobs()
        for job in self._state.running.copy():
            job.stop(Outcome.INTERRUPTED)
        self._wait_for_jobs(time.monotonic() + _UNWIND)
        for job in self._state.running.copy():
            if force := job.force:
                force(job)
        self._wait_for_jobs(time.monotonic() + _FORCED_UNWIND)
        self._wind_down()

    def _wait_for_jobs(self, until: float | None = None) -> None:
        while self._state.running and time.monotonic() < (until or self._deadline):
            time.sleep(0.01)

    def _wind_down(self) -> None:
        context, state = self._context, self._state
        deadline = max(self._deadline, time.monotonic() + _LAST_WRITES)
        with suppress(AfterworkError):
            context.db.read(context.db.dialect.notify)  # the listener then sees at once that it is to stop
        for service in self._intake:
            service.join(max(0, deadline - time.monotonic()))
        self._abandon_running_jobs()
        while state.claims and time.monotonic() < deadline:
            time.sleep(0.002)
        for service in self._upkeep:
            service.stop()
        for service in self._upkeep:
            service.join(_UNWIND)
        self._slots.close()
        with suppress(AfterworkError):
            self._writer.flush_activity()
            self._chores.check_out()
        context.log.write(logging.INFO, "worker", f"Worker {self.name} stopped.")

    def _abandon_running_jobs(self) -> None:
        """These are inside a call that nothing can end. Giving them back now could run them twice at once."""
        context, held = self._context, [(job.stored.id, job.claim.token) for job in self._state.running.copy()]
        for job_id, token in held:
            self._state.forget(token, job_id)
            message = f"Job {job_id} outlasted the shutdown; it runs again, at no cost, once its lease has lapsed."
            context.log.note(logging.WARNING, "job", message, job_id)
        if held:
            with suppress(AfterworkError):
                context.db.write(lambda tx: claims.mark_interrupted(tx, held, context.clock.micros()), _LAST_WRITES)
