"""Runs a worker as the main work of a process."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from afterwork.context.oplog import logger
from afterwork.model.errors import AfterworkError, DatabaseError, InvalidInput
from afterwork.worker.executors.fork_server import flush_output
from afterwork.worker.options import WorkerOptions
from afterwork.worker.parts import Parts
from afterwork.worker.signals import STOP_SIGNALS, handled_here, handling
from afterwork.worker.worker import Worker

# The exit code by which a worker tells its supervisor that it never got as far as running jobs.
COULD_NOT_START = 78
# In seconds: how long the process may last once its jobs' time is up.
EXIT_MARGIN = 10.0
_CHECK_INTERVAL = 0.25


def run_worker(parts: Parts, options: WorkerOptions, supervisor: int | None = None) -> None:
    """The first SIGTERM or SIGINT drains the worker; a second stops its jobs at once."""
    if (nested := _loop_is_running()) and not options.drain:
        raise InvalidInput("Inside a running event loop, use `async with app.worker():`, or give drain=True.")
    with parts.fork_server(options):
        import uvloop  # which Windows lacks

        worker = Worker(parts, options)
        if nested:
            with ThreadPoolExecutor(1) as thread:  # as in a notebook
                return thread.submit(uvloop.run, _work(worker)).result()
        runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        stopper = _Stopper(worker, runner.get_loop(), options.shutdown_timeout, supervisor)
        try:
            with handled_here(), stopper.watching(), runner:  # which at last waits for what jobs have left behind
                runner.run(_work(worker))
        except Exception as error:
            if not supervisor or worker.has_started or isinstance(error, DatabaseError):
                raise
            logger.error("%s", error, exc_info=not isinstance(error, AfterworkError))
            raise SystemExit(COULD_NOT_START) from None


async def _work(worker: Worker) -> None:
    async with worker:
        await worker.ended.wait()
    if worker.failure:
        raise worker.failure


class _Stopper:
    """It does not depend on the event loop, which a job may be blocking."""

    def __init__(self, worker: Worker, loop: asyncio.AbstractEventLoop, timeout: float, supervisor: int | None) -> None:
        self._worker, self._loop, self._timeout, self._supervisor = worker, loop, timeout, supervisor
        self._jobs_end: float | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        threading.Thread(target=self._watch, args=[done], name="afterwork-stopper", daemon=True).start()
        try:
            with handling([*STOP_SIGNALS, *([signal.SIGQUIT] if self._supervisor else [])], self._on_signal):
                yield
        finally:
            done.set()

    def _on_signal(self, number: int, _frame: object) -> None:
        # A supervised child may get one signal twice: from the supervisor, and sent to the whole group.
        self._stop(at_once=number == signal.SIGQUIT if self._supervisor else self._jobs_end is not None)

    def _watch(self, done: threading.Event) -> None:
        while not done.wait(_CHECK_INTERVAL):
            if self._jobs_end is None:
                if self._supervisor and os.getppid() != self._supervisor:
                    self._stop(at_once=False)
            elif time.monotonic() > self._jobs_end + EXIT_MARGIN:
                # What is left would go on beside its own retry.
                logger.error("The worker ends by force, because a job or a lifespan has outlasted the shutdown.")
                flush_output()
                os._exit(1)

    def _stop(self, at_once: bool) -> None:
        end = time.monotonic() + (0 if at_once else self._timeout)
        self._jobs_end = min(self._jobs_end or end, end)
        if at_once:
            self._worker.hurry()
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._worker.stop)


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
