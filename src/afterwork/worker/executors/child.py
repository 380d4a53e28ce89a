"""What goes on inside a child process: it enters the lifespans, and then runs one job after another."""

import contextvars
import logging
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import msgspec

from afterwork.context import Context
from afterwork.context.current import current
from afterwork.model.record import decode_record
from afterwork.queue.task import Task
from afterwork.worker.attempts import Attempts, Ending, describe
from afterwork.worker.executors.fork_server import flush_output
from afterwork.worker.hooks import Hook, Lifespan, enter
from afterwork.worker.running_job import Claim, RunningJob
from afterwork.worker.signals import handled_here

READY = Ending("ready")
# Marks a log record that the job wrote, and not a thread that an earlier job left behind.
OF_THE_JOB = "afterwork_of_the_job"

_encode = msgspec.msgpack.Encoder().encode


class Order(NamedTuple):
    line: bytes
    worker: str
    clock_base: int
    clock_offset: int


class _Forwarder(logging.Handler):
    """Sends each record to the worker, whose handlers have the threads, files and connections that they need."""

    channel: Connection | None = None
    _sending = threading.RLock()

    def send(self, message: object) -> None:
        with self._sending:
            if self.channel:
                self.channel.send_bytes(_encode(message))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            trace = record.exc_text or (
                logging.Formatter().formatException(record.exc_info) if record.exc_info else None
            )
            fields = vars(record) | {"msg": record.getMessage(), "args": None, "exc_info": None, "exc_text": trace}
            self.send({name: _plain(value) for name, value in fields.items()} | {OF_THE_JOB: bool(current.get(None))})
        except Exception:
            self.handleError(record)


_forwarder = _Forwarder()


def forward_logs() -> None:
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers = [] if logger.propagate and logger.parent else [_forwarder]


def serve(
    context: Context,
    tasks: Mapping[str, Task[..., Any]],
    hooks: Sequence[Hook],
    lifespans: Sequence[Lifespan],
    descriptor: int,
) -> None:
    _forwarder.channel = channel = Connection(descriptor)
    attempts, clock = Attempts(context, hooks), context.clock
    try:
        entered = enter((make() for make in lifespans), None)
    except BaseException as error:
        return _forwarder.send(Ending("failed", error=f"A lifespan failed in the task's process: {describe(error)}"))
    with handled_here(), suppress(EOFError), entered:
        _forwarder.send(READY)
        while order := channel.recv_bytes():
            line, worker, clock.base, clock.offset = msgspec.msgpack.decode(order, type=Order)
            record = decode_record(line)
            job = RunningJob(record, tasks[record.task], Claim(0, worker, clock))
            ending = contextvars.copy_context().run(attempts.call, job)
            flush_output()
            context.db.close_if_used()  # or a worker would keep a connection for each of its children
            _forwarder.send(ending)
    flush_output()


def _plain(value: object) -> object:
    try:
        return msgspec.Raw(_encode(value))
    except (TypeError, ValueError, OverflowError, RecursionError):
        return (value if isinstance(value, str) else repr(value)).encode(errors="backslashreplace").decode()
