"""Keeps an App's lifespans open between drains, on the loop that runs the jobs."""

import asyncio
import contextvars
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from threading import Thread
from typing import Any

from afterwork.worker.hooks import Lifespan, aenter, off_loop


class Lifespans:
    def __init__(self) -> None:
        self._host: asyncio.Task[None] | None = None
        self._variables: dict[contextvars.ContextVar[Any], Any] = {}

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return self._host.get_loop() if self._host else None

    def context_for_job(self) -> contextvars.Context:
        """The test's variables, and those that the lifespans have set."""
        context = contextvars.copy_context()
        for variable, value in self._variables.items():
            context.run(variable.set, value)
        return context

    async def enter(self, lifespans: Sequence[Lifespan]) -> None:
        """Does nothing if they are open on this loop."""
        loop = asyncio.get_running_loop()
        if self._host and (self._host.done() or self.loop is not loop):
            await self.aleave()
        if lifespans and not self._host:
            entered = loop.create_future()
            self._host = loop.create_task(self._live(lifespans, entered))
            await asyncio.wait([entered, self._host], return_when=asyncio.FIRST_COMPLETED)
            if not entered.done():
                await self.aleave()

    def leave(self) -> None:
        """Raises what a lifespan raised. Their loop must not be running."""
        if host := self._stop():
            if not host.done() and not host.get_loop().is_closed():
                host.get_loop().run_until_complete(asyncio.wait([host]))
            _raise_failure(host)

    async def aleave(self) -> None:
        if self.loop not in (None, asyncio.get_running_loop()):
            await asyncio.to_thread(self.leave)
        elif host := self._stop():
            await asyncio.wait([host])
            _raise_failure(host)

    def _stop(self) -> "asyncio.Task[None] | None":
        host, self._host, self._variables = self._host, None, {}
        if host and not host.get_loop().is_closed():
            host.cancel()
        return host

    async def _live(self, lifespans: Sequence[Lifespan], entered: "asyncio.Future[None]") -> None:
        before = contextvars.copy_context()
        async with await aenter(off_loop(make()) for make in lifespans):
            after = contextvars.copy_context().items()
            self._variables = {one: value for one, value in after if one not in before or before[one] is not value}
            entered.set_result(None)
            # A loop that closes cancels its tasks, and the lifespans are then left as at a worker's end.
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()


def _raise_failure(host: "asyncio.Task[None]") -> None:
    if host.done() and not host.cancelled():
        host.result()


@contextmanager
def running_aside(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """A sync job has the test's thread, and may meanwhile need what a lifespan started on the loop."""
    thread = Thread(target=loop.run_forever, name="afterwork-sandbox", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
