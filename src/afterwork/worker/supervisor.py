"""Runs several workers in processes of their own, and starts another for each that dies."""

import logging
import multiprocessing
import os
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Protocol

from afterwork.context.oplog import logger
from afterwork.model.errors import AfterworkError, DatabaseError
from afterwork.worker.main import COULD_NOT_START, run_worker
from afterwork.worker.options import WorkerOptions
from afterwork.worker.parts import Parts
from afterwork.worker.signals import STOP_SIGNALS, handling

MAX_PROCESSES = 256
# Tells a command that it was started by a supervisor, and by which.
SUPERVISOR_VARIABLE = "AFTERWORK_SUPERVISOR"

# In seconds. A child that dies at once is not restarted in a tight loop.
_RESTART_PAUSE = 1.0
_KILL_MARGIN = 15.0
_POLL = 0.05


class _Process(Protocol):
    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


class Supervisor:
    def __init__(
        self,
        parts: Parts,
        options: WorkerOptions,
        processes: int,
        command: Sequence[str] | None = None,
        has_changed: Callable[[], bool] | None = None,
    ) -> None:
        """With a `command`, each worker is a fresh program, whose imports start the threads that a fork would lack."""
        self._parts, self._options, self._processes = parts, options, processes
        self._command, self._has_changed = command, has_changed
        self._children: list[_Process] = []
        self._signals = 0
        self._first: set[_Process] = set()  # the first workers, less those that could not start

    def run(self) -> None:
        self._parts.require_posix()
        self._parts.prepare(self._options)
        self._parts.context.log.flush()
        self._parts.context.db.close()
        with handling(STOP_SIGNALS, self._on_signal):
            try:
                self._watch()
            finally:
                self._stop_children()

    def _on_signal(self, *_: object) -> None:
        self._signals += 1

    def _watch(self) -> None:
        starts: list[float] = []
        for _ in range(self._processes):
            self._children.append(self._start())
        self._first.update(self._children)
        while (self._children or starts or self._has_changed) and not self._signals:
            while starts and starts[0] <= time.monotonic():
                starts.pop(0)
                self._children.append(self._start())
            time.sleep(_POLL)
            if self._has_changed and self._has_changed():
                logger.info("The source has changed, so the worker restarts.")
                self._stop_children()
                starts = [0.0] * self._processes
            for child in [child for child in self._children if child.poll() is not None]:
                self._children.remove(child)
                if (child.poll() or not self._options.drain) and not self._signals:
                    starts += self._after_death(child)
            self._reap_orphans()

    def _after_death(self, child: _Process) -> list[float]:
        with suppress(DatabaseError):
            self._parts.context.db.check_version()  # a release that is too old would only stop again
        if child.poll() == COULD_NOT_START:
            self._first.discard(child)
        # While any worker has run, or may yet, the cause may pass.
        if not self._first and not self._has_changed:
            raise AfterworkError("The workers could not start, for the reason above.")
        then = "starts again when the source changes" if self._has_changed else "is restarted"
        message = f"Worker process {child.pid} ended with code {child.poll()}, and {then}."
        self._parts.context.log.write(logging.ERROR, "worker", message)
        return [] if self._has_changed else [time.monotonic() + _RESTART_PAUSE]

    def _start(self) -> _Process:
        if self._command:
            return subprocess.Popen(self._command, env=os.environ | {SUPERVISOR_VARIABLE: str(os.getpid())})
        for step in self._parts.forks.before_fork:
            step()
        return _Forked(self._work)

    def _work(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        try:
            run_worker(self._parts, self._options, os.getppid())
        except AfterworkError as error:
            logger.error("%s", error)
            raise SystemExit(1) from None

    def _reap_orphans(self) -> None:
        """As process 1 of a container, it inherits whatever a task's commands leave behind."""
        with suppress(ChildProcessError):
            while os.getpid() == 1 and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                if any(child.pid == ended.si_pid for child in self._children):
                    return
                os.waitpid(ended.si_pid, 0)

    def _stop_children(self) -> None:
        children, self._children = self._children, []
        deadline = time.monotonic() + self._options.shutdown_timeout + _KILL_MARGIN
        for child in children:
            child.terminate()
        while children := [child for child in children if child.poll() is None]:
            for child in children if time.monotonic() > deadline else ():
                child.kill()
            if self._signals > 1:
                self._signals, deadline = 1, min(deadline, time.monotonic() + _KILL_MARGIN)
                for child in children:
                    os.kill(child.pid, signal.SIGQUIT)  # to a worker under a supervisor, this is the second signal
            time.sleep(_POLL)


class _Forked:
    def __init__(self, work: Callable[[], None]) -> None:
        self._process = process = multiprocessing.get_context("fork").Process(target=work)
        process.start()
        assert process.pid
        self.pid, self.terminate, self.kill = process.pid, process.terminate, process.kill

    def poll(self) -> int | None:
        return self._process.exitcode
