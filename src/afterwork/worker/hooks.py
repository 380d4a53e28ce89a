"""Enters the context managers of hooks and lifespans, sync or async, from sync or async code."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    asynccontextmanager,
    contextmanager,
)
from functools import cache, partial
from typing import Any

from afterwork.model.errors import InvalidInput
from afterwork.worker.running_job import RunningJob
from afterwork.worker.side_thread import start_thread, uncancellable

Manager = AbstractContextManager[Any] | AbstractAsyncContextManager[Any]
Hook = Callable[[RunningJob], Manager]
Lifespan = Callable[[], Manager]


def check_maker(function: object, decorator: str) -> None:
    tests = (inspect.isgeneratorfunction, inspect.isasyncgenfunction, inspect.iscoroutinefunction)
    if not callable(function) or any(test(function) for test in tests):
        raise InvalidInput(
            f"@app.{decorator} takes a function that returns a context manager; "
            "put @contextmanager or @asynccontextmanager below it."
        )


def enter(managers: Iterable[Any], loop: asyncio.AbstractEventLoop | None) -> ExitStack:
    """Async ones run on `loop`, or else on a loop of this process's own. None of them can swallow an error."""
    with ExitStack() as stack:
        for manager in managers:
            if not hasattr(manager, "__enter__"):
                manager = _on_loop(manager, loop or _spare_loop(os.getpid()))
            manager.__enter__()
            stack.push(partial(_exit, manager))
        return stack.pop_all()


async def aenter(managers: Iterable[Any]) -> AsyncExitStack:
    async with AsyncExitStack() as stack:
        for manager in managers:
            if hasattr(manager, "__aenter__"):
                await manager.__aenter__()
                stack.push_async_exit(partial(_aexit, manager))
            else:
                manager.__enter__()
                stack.push(partial(_exit, manager))
        return stack.pop_all()


def off_loop(manager: Any) -> Manager:
    """A sync lifespan may block, start a loop of its own, or use an ORM that refuses to work inside one."""
    return manager if hasattr(manager, "__aenter__") else _on_thread(manager)


def _exit(manager: Any, *error: Any) -> None:
    manager.__exit__(*error)


async def _aexit(manager: Any, *error: Any) -> None:
    await manager.__aexit__(*error)


@contextmanager
def _on_loop(manager: Any, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """One asyncio task both enters and leaves the manager, and the variables that it sets reach this thread."""
    entered: Future[contextvars.Context] = Future()
    body: Future[BaseException | None] = uncancellable()
    left: Future[None] = Future()

    async def host() -> None:
        try:
            async with manager:
                entered.set_result(contextvars.copy_context())
                if error := await asyncio.wrap_future(body):
                    raise error
            left.set_result(None)
        except BaseException as error:  # even SystemExit, which would stop the loop
            (left if entered.done() else entered).set_exception(error)

    hosting = asyncio.run_coroutine_threadsafe(host(), loop)
    for variable, value in entered.result().items():
        variable.set(value)
    try:
        yield
    except BaseException as error:
        body.set_result(error)
        left.result()
        raise
    body.set_result(None)
    left.result()
    hosting.result()


@asynccontextmanager
async def _on_thread(manager: Any) -> AsyncIterator[None]:
    """One thread both enters and leaves the manager, and the variables that it sets reach this task."""
    entered: Future[contextvars.Context] = uncancellable()
    body: Future[tuple[Any, ...]] = Future()

    def host() -> None:
        try:
            manager.__enter__()
        except BaseException as error:
            return entered.set_exception(error)
        entered.set_result(contextvars.copy_context())
        manager.__exit__(*body.result())

    hosting = start_thread(host)
    try:
        for variable, value in (await asyncio.wrap_future(entered)).items():
            variable.set(value)
        yield
    except BaseException as error:
        body.set_result((type(error), error, error.__traceback__))
        raise
    else:
        body.set_result((None, None, None))
    finally:
        if entered.done():
            await hosting


@cache
def _spare_loop(_pid: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="afterwork-hooks", daemon=True).start()
    return loop
