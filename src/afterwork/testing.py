"""Test your tasks on a scratch SQLite file, with no worker process and a clock that you move."""

import asyncio
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import msgspec

from afterwork.app import App
from afterwork.model.durations import Duration, parse_duration
from afterwork.model.instants import span
from afterwork.model.job import Job
from afterwork.model.results import PassResult
from afterwork.model.values import encode_value
from afterwork.queue.task import Task
from afterwork.worker.executors.inline import drain_inline, next_event


class Sandbox:
    """Points an App at scratch files for the length of a `with` block. Its real databases are never opened."""

    def __init__(self, app: App) -> None:
        self.app = app
        self.clock = app.clock

    def __enter__(self) -> Self:
        app, self._folder = self.app, tempfile.TemporaryDirectory(prefix="afterwork-")
        self._saved = app.settings, self.clock.offset
        tiers = {
            name: replace(tier, url=f"sqlite:///{Path(self._folder.name, f'{position}.db')}")
            for position, (name, tier) in enumerate(app.settings.tiers.items())
        }
        app.reconnect(replace(app.settings, tiers=tiers))
        app.migrate()
        app.parts.scheduler.store_declared()
        return self

    def __exit__(self, *_: object) -> None:
        settings, self.clock.offset = self._saved
        self.app.reconnect(settings)
        self._folder.cleanup()

    def enqueued(self, task: Task[..., Any] | str | None = None, /, **arguments: Any) -> list[Job]:
        """The pending jobs of a task whose payloads have these arguments."""
        name = task.name if isinstance(task, Task) else task
        max_size = self.app.settings.max_payload_size
        wanted = msgspec.json.decode(encode_value(arguments, "Expected arguments", max_size, encrypted=True))
        jobs = self.app.jobs.find(task=name, status="pending")
        return [job for job in jobs if all(key in job.payload and job.payload[key] == wanted[key] for key in wanted)]

    def assert_enqueued(self, task: Task[..., Any] | str, /, **arguments: Any) -> Job:
        """Returns the first such job."""
        __tracebackhide__ = True
        for job in self.enqueued(task, **arguments):
            return job
        pending = "".join(f"\n  {job.task} {job.payload}" for job in self.enqueued()[:20]) or " none"
        raise AssertionError(f"No pending job of {task} has {arguments}. Pending jobs:{pending}")

    def assert_not_enqueued(self, task: Task[..., Any] | str, /, **arguments: Any) -> None:
        __tracebackhide__ = True
        for job in self.enqueued(task, **arguments):
            raise AssertionError(f"Job {job.id} of {job.task} is pending, with {job.payload}.")

    def drain(self, queue: str | None = None) -> list[Job]:
        """Runs every due job on this thread, and returns each as its attempt left it."""
        runner = drain_inline(self.app.parts, queue)
        try:
            call = next(runner)
            while True:
                call = runner.send(asyncio.run(call))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    async def adrain(self, queue: str | None = None) -> list[Job]:
        """The same in an async test; async tasks run on the test's own loop."""
        runner = drain_inline(self.app.parts, queue)
        try:
            call = next(runner)
            while True:
                call = runner.send(await asyncio.create_task(call))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    def advance(self, by: Duration) -> None:
        """Jumps the clock forward. As after downtime, a schedule makes one job for all the ticks passed."""
        self.clock.advance(by)

    def run_for(self, duration: Duration) -> list[Job]:
        """Lets time pass as if a worker were running: it stops at every tick, delay and retry to drain."""
        end = self.clock.micros() + span(parse_duration(duration))
        jobs = self.drain()
        while (now := self.clock.micros()) < end:
            self.clock.offset += max(0, min(next_event(self.app.parts) or end, end) - now)
            jobs += self.drain()
        return jobs

    def run_pass(self) -> PassResult:
        """One scheduled retention pass."""
        return self.app.archive.run_scheduled_pass()
