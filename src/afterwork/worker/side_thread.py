"""Awaits blocking calls without the loop's own threads, which jobs may have used up, and which would delay an exit."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")


def start_thread(call: Callable[..., _T], *arguments: Any) -> "asyncio.Future[_T]":
    """Cancelling the future ends the wait, not the call."""
    result: Future[_T] = uncancellable()

    def run() -> None:
        try:
            result.set_result(call(*arguments))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="afterwork-side", daemon=True).start()
    return asyncio.wrap_future(result)


def uncancellable() -> "Future[Any]":
    """Its result can still be set after the task that waited for it was cancelled."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


async def see_through(work: "asyncio.Future[Any]", on_cancel: Callable[[], object]) -> None:
    """Waits to the end even if cancelled, which a cancel scope does again and again, and raises that afterwards."""
    cancelled = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancelled = error
            on_cancel()
    if not work.cancelled():
        work.result()
    if cancelled:
        raise cancelled
