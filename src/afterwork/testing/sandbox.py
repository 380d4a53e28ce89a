"""The Sandbox."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import msgspec

from afterwork.app import App
from afterwork.config.settings import Settings
from afterwork.model.async_wrappers import to_async
from afterwork.model.durations import Duration, parse_duration
from afterwork.model.errors import InvalidInput
from afterwork.model.instants import span
from afterwork.model.job import Job
from afterwork.model.results import PassResult
from afterwork.model.values import encode_value
from afterwork.queue.task import Task
from afterwork.queue.transactions import Transactions
from afterwork.testing.held import HeldJobs
from afterwork.testing.lifespans import Lifespans, running_aside
from afterwork.worker.attempts import Attempts, Ending
from afterwork.worker.executors.inline import call_with_timeout, drain_inline, next_event
from afterwork.worker.hooks import Lifespan
from afterwork.worker.running_job import RunningJob

_T = TypeVar("_T")


class _DjangoTask(Protocol):
    @property
    def module_path(self) -> str: ...


AnyTask = Task[..., Any] | _DjangoTask | str


class Sandbox:
    """Points an App at scratch files for the length of a `with` block. Its real databases are never opened."""

    def __init__(self, app: App, *, lifespans: bool = True) -> None:
        self.app = app
        self.clock = app.clock
        self.lifespans = lifespans

    def __enter__(self) -> Self:
        app, self._open = self.app, Lifespans()
        self._can_wait_at_exit = not _is_on_a_loop()
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="afterwork-"))
            stack.callback(self._restore, app.settings, self.clock.offset, app.enqueuer.transactions)
            tiers = {
                name: replace(tier, url=f"sqlite:///{Path(folder, f'{position}.db')}")
                for position, (name, tier) in enumerate(app.settings.tiers.items())
            }
            app.reconnect(replace(app.settings, tiers=tiers))
            app.migrate()
            app.parts.scheduler.store_declared()
            app.enqueuer.transactions = self._held = HeldJobs(app.enqueuer)
            app.context.db.before_use = self._held.add_committed
            stack.callback(self._held.close)
            stack.callback(app.parts.hooks.remove, app.around_job(self._add_committed_after))
            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            stack.callback(self._runner.close)
            stack.callback(self._open.leave)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def __aenter__(self) -> Self:
        await self.app.enqueuer.beside_transaction(self.__enter__)
        self._can_wait_at_exit = True
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._stack:
            await self._open.aleave()

    def _restore(self, settings: Settings, offset: int, outer: Transactions) -> None:
        self.clock.offset, self.app.enqueuer.transactions = offset, outer
        self.app.reconnect(settings)
        if isinstance(outer, HeldJobs):
            self.app.context.db.before_use = outer.add_committed

    def enqueued(self, task: AnyTask | None = None, /, **arguments: Any) -> list[Job]:
        """The pending jobs of a task whose payloads have these arguments."""
        name = None if task is None else _name_of(task)
        max_size = self.app.settings.max_payload_size
        wanted = msgspec.json.decode(encode_value(arguments, "Expected arguments", max_size, encrypted=True))
        jobs = self.app.jobs.find(task=name, status="pending")
        return [job for job in jobs if all(key in job.payload and job.payload[key] == wanted[key] for key in wanted)]

    def assert_enqueued(self, task: AnyTask, /, **arguments: Any) -> Job:
        """Returns the first such job."""
        __tracebackhide__ = True
        for job in self.enqueued(task, **arguments):
            return job
        pending = "".join(f"\n  {job.task} {job.payload}" for job in self.enqueued()[:20]) or " none"
        raise AssertionError(f"No pending job of {_name_of(task)} has {arguments}. Pending jobs:{pending}")

    def assert_not_enqueued(self, task: AnyTask, /, **arguments: Any) -> None:
        __tracebackhide__ = True
        for job in self.enqueued(task, **arguments):
            raise AssertionError(f"Job {job.id} of {job.task} is pending, with {job.payload}.")

    def drain(self, queue: str | None = None) -> list[Job]:
        """Runs every due job on this thread, and returns each as its attempt left it."""
        if lifespans := self._wanted_lifespans():
            self._run(partial(self._open.enter, lifespans))
        jobs = drain_inline(self.app.parts, queue)
        try:
            job = next(jobs)
            while True:
                job = jobs.send(self._call(job))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    async def adrain(self, queue: str | None = None) -> list[Job]:
        """The same in an async test. As in a worker, async tasks run on this loop, and sync ones on a thread."""
        async with self._living():
            return await self._adrain(queue)

    def advance(self, by: Duration) -> None:
        """Jumps the clock forward. As after downtime, a schedule makes one job for all the ticks passed."""
        self.clock.advance(by)

    def run_for(self, duration: Duration) -> list[Job]:
        """Lets time pass as if a worker were running: it stops at every tick, delay and retry to drain."""
        return [job for _ in self._stops(duration) for job in self.drain()]

    async def arun_for(self, duration: Duration) -> list[Job]:
        async with self._living():
            return [job for _ in self._stops(duration) for job in await self._adrain(None)]

    def run_pass(self) -> PassResult:
        """One scheduled retention pass."""
        return self.app.archive.run_scheduled_pass()

    arun_pass = to_async(run_pass)

    def _stops(self, duration: Duration) -> Iterator[None]:
        end = self.clock.micros() + span(parse_duration(duration))
        yield
        while (now := self.clock.micros()) < end:
            self.clock.offset += max(0, min(next_event(self.app.parts) or end, end) - now)
            yield

    def _wanted_lifespans(self) -> Sequence[Lifespan]:
        return self.app.parts.lifespans if self.lifespans else ()

    @asynccontextmanager
    async def _living(self) -> AsyncIterator[None]:
        await self._open.enter(self._wanted_lifespans())
        try:
            yield
        finally:
            if not self._can_wait_at_exit:
                await self._open.aleave()

    async def _adrain(self, queue: str | None) -> list[Job]:
        jobs, attempts = drain_inline(self.app.parts, queue), self._attempts(asyncio.get_running_loop())
        try:
            job = next(jobs)
            while True:
                call = (
                    partial(call_with_timeout, attempts) if job.definition.is_async else partial(self._aside, attempts)
                )
                job = jobs.send(await asyncio.create_task(call(job), context=self._open.context_for_job()))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]

    async def _aside(self, attempts: Attempts, job: RunningJob) -> Ending:
        return await self.app.enqueuer.off_loop(attempts.call, job)

    def _call(self, job: RunningJob) -> Ending:
        loop = self._open.loop
        if job.definition.is_async:
            return self._run(partial(call_with_timeout, self._attempts(loop), job))
        with running_aside(loop) if loop else nullcontext():
            return self._open.context_for_job().run(self._attempts(loop).call, job)

    def _run(self, call: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        if _is_on_a_loop():
            raise InvalidInput("In an async test, use `await adrain()` or `await arun_for()`.")
        return self._runner.run(call(), context=self._open.context_for_job())

    def _attempts(self, loop: asyncio.AbstractEventLoop | None) -> Attempts:
        return Attempts(self.app.context, self.app.parts.hooks, loop)

    @contextmanager
    def _add_committed_after(self, _job: RunningJob) -> Iterator[None]:
        """The child process of a real worker would not use the database again."""
        try:
            yield
        finally:
            self._held.add_committed()


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _name_of(task: AnyTask) -> str:
    return task if isinstance(task, str) else task.name if isinstance(task, Task) else task.module_path
