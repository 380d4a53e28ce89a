"""Runs a worker as the main work of a process."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from afterwork.model.errors import InvalidInput
from afterwork.worker.options import WorkerOptions
from afterwork.worker.parts import Parts
from afterwork.worker.signals import STOP_SIGNALS, handled_here
from afterwork.worker.worker import Worker


def run_worker(parts: Parts, options: WorkerOptions, supervisor: int | None = None) -> None:
    """The first SIGTERM or SIGINT drains the worker; a second stops its jobs at once."""

    async def main() -> None:
        worker, stop = Worker(parts, options), asyncio.Event()

        def on_signal() -> None:
            # A supervised child may get one signal twice: from the supervisor, and sent to the whole group.
            if stop.is_set() and supervisor is None:
                worker.hurry()
            stop.set()

        async def orphaned() -> None:
            while os.getppid() == supervisor:
                await asyncio.sleep(0.5)

        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                asyncio.get_running_loop().add_signal_handler(number, on_signal)
            if supervisor:
                asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, worker.hurry)
        async with worker:
            ends = [stop.wait(), worker.ended.wait(), *([orphaned()] if supervisor else [])]
            await asyncio.wait(map(asyncio.ensure_future, ends), return_when=asyncio.FIRST_COMPLETED)
        if worker.failure:
            raise worker.failure

    if (nested := _loop_is_running()) and not options.drain:
        raise InvalidInput("Inside a running event loop, use `async with app.worker():`, or give drain=True.")
    with parts.fork_server(options):
        import uvloop  # which Windows lacks

        if nested:
            with ThreadPoolExecutor(1) as thread:  # as in a notebook
                return thread.submit(uvloop.run, main()).result()
        with handled_here():
            uvloop.run(main())


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
