"""Runs sync tasks that have a timeout in a child process, because a thread cannot be stopped."""

import contextvars
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn

import msgspec

from afterwork.model.instants import Clock
from afterwork.model.job import Outcome
from afterwork.model.record import LogRecord, decode_record, encode_record
from afterwork.queue.task import Task
from afterwork.worker.attempts import Attempts, Ending, stopped
from afterwork.worker.running_job import Claim, RunningJob
from afterwork.worker.signals import STOP_SIGNALS, handled_here

_CHECK_INTERVAL = 0.05

_decode_message = msgspec.msgpack.Decoder(LogRecord | Ending).decode
_forking = threading.Lock()


class Child:
    """One slot's process. It is forked, so it knows every task, and is kept until it has to be killed."""

    def __init__(self, attempts: Attempts, tasks: Mapping[str, Task[..., Any]], clock: Clock) -> None:
        self._attempts = attempts
        self._tasks = tasks
        self._clock = clock
        self._pid = 0
        self._known: set[str] = set()

    def call(self, job: RunningJob, timeout: float) -> Ending:
        if self._pid and (job.task not in self._known or self._pipe.poll()):  # idle, it is readable only if dead
            self.kill()
        if not self._pid:
            self._fork(job.worker)
        deadline = time.monotonic() + timeout
        try:
            self._pipe.send_bytes(b"%d %s" % (self._clock.offset, encode_record(job.record)))
            while job.stop_reason is None:
                left = deadline - time.monotonic()
                if self._pipe.poll(max(0, min(left, _CHECK_INTERVAL))):
                    message = _decode_message(self._pipe.recv_bytes())
                    if isinstance(message, Ending):
                        return message
                    job.keep_log(message)
                elif left <= 0:
                    job.stop(Outcome.TIMED_OUT)
        except (EOFError, OSError):
            code = self.kill()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            return Ending("failed", error=f"The task's process {how}.")
        self.kill()
        return stopped(job)

    def kill(self) -> int:
        """Ends the child and whatever it started, and returns its exit code once it is gone."""
        pid, self._pid = self._pid, 0
        if not pid:
            return 0
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)
        self._pipe.close()
        try:
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        except ChildProcessError:  # the host program reaps children itself
            return 0

    def _fork(self, worker: str) -> None:
        self._known, parent = set(self._tasks), os.getpid()
        # One at a time, so that no sibling inherits this child's end of the pipe and hides its death.
        with _forking, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            self._pipe, childs_end = Pipe()
            _flush_output()
            if not (pid := os.fork()):
                with handled_here():
                    self._serve(childs_end, parent, worker)
            childs_end.close()
            with suppress(ProcessLookupError):
                os.setpgid(pid, pid)
            self._pid = pid

    def _serve(self, pipe: Connection, parent: int, worker: str) -> NoReturn:
        try:
            self._pipe.close()
            signal.set_wakeup_fd(-1)
            for number in STOP_SIGNALS:
                signal.signal(number, lambda *_: None)  # the worker decides; SIG_IGN would outlast an exec
            threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
            claim, sending = Claim(0, worker, 0, 0, self._clock), threading.Lock()

            def send(message: LogRecord | Ending) -> None:
                with sending:
                    pipe.send_bytes(msgspec.msgpack.encode(message))

            while True:
                offset, line = pipe.recv_bytes().split(b" ", 1)
                self._clock.offset, record = int(offset), decode_record(line)
                job = RunningJob(record, self._tasks[record.task], claim)
                job.forward_log = send
                ending = contextvars.copy_context().run(self._attempts.call, job)
                _flush_output()
                send(ending)
        finally:
            os._exit(1)


def _exit_with_parent(parent: int) -> None:
    # Otherwise the job would go on beside its own retry.
    while os.getppid() == parent:
        time.sleep(0.25)
    os.killpg(os.getpid(), signal.SIGKILL)


def _flush_output() -> None:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
