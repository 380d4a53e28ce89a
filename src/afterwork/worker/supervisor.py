"""Runs a worker as the main work of a process, or several under a supervisor."""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from afterwork.context.oplog import logger
from afterwork.model.errors import AfterworkError, DatabaseError, InvalidInput
from afterwork.worker.options import WorkerOptions
from afterwork.worker.signals import STOP_SIGNALS, handled_here
from afterwork.worker.worker import Parts, Worker, prepare

MAX_PROCESSES = 256

# A child that dies at once is not restarted in a tight loop.
_RESTART_PAUSE = 1.0
_KILL_MARGIN = 10.0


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
        async with worker:
            ends = [stop.wait(), worker.ended.wait(), *([orphaned()] if supervisor else [])]
            await asyncio.wait(map(asyncio.ensure_future, ends), return_when=asyncio.FIRST_COMPLETED)
        if worker.outdated:
            raise worker.outdated

    if not _loop_is_running():
        with handled_here():
            return asyncio.run(main())
    if not options.drain:
        raise InvalidInput("Inside a running event loop, use `async with app.worker():`, or give drain=True.")
    with ThreadPoolExecutor(1) as thread:  # as in a notebook
        thread.submit(asyncio.run, main()).result()


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def supervise(parts: Parts, options: WorkerOptions, processes: int) -> None:
    prepare(parts, options)
    parts.context.log.flush()
    forks, supervisor = multiprocessing.get_context("fork"), os.getpid()
    children: list[BaseProcess] = []
    restarts = [0.0] * processes
    stopping: list[float] = []

    def work() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        try:
            run_worker(parts, options, supervisor)
        except AfterworkError as error:
            logger.error("%s", error)
            raise SystemExit(1) from None

    previous = [signal.signal(number, lambda *_: stopping.append(time.monotonic())) for number in STOP_SIGNALS]
    try:
        while (children or restarts) and not stopping:
            while restarts and restarts[0] <= time.monotonic():
                restarts.pop(0)
                children.append(forks.Process(target=work))
                children[-1].start()
            wait([child.sentinel for child in children], 0.1)
            for child in [child for child in children if not child.is_alive()]:
                children.remove(child)
                if child.exitcode or not options.drain:
                    with suppress(DatabaseError):
                        parts.context.db.check_version()  # a release that is too old would only stop again
                    message = f"Worker process {child.pid} ended with code {child.exitcode}, and is restarted."
                    parts.context.log.write(logging.ERROR, "worker", message)
                    restarts.append(time.monotonic() + _RESTART_PAUSE)
    finally:
        deadline = time.monotonic() + options.shutdown_timeout + _KILL_MARGIN
        for child in children:
            child.terminate()
        while any(child.is_alive() for child in children) and time.monotonic() < deadline and len(stopping) < 2:
            time.sleep(0.02)
        for child in children:
            child.kill()
            child.join()
        for number, handler in zip(STOP_SIGNALS, previous, strict=True):
            signal.signal(number, handler)
