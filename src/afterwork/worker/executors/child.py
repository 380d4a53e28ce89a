"""What goes on inside a child process: it enters the lifespans, and then runs one job after another."""

import contextvars
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from afterwork.context import Context
from afterwork.context.current import current
from afterwork.context.oplog import logger
from afterwork.model.record import decode_record
from afterwork.queue.task import Task
from afterwork.worker.attempts import Attempts, Ending
from afterwork.worker.executors.channel import Channel
from afterwork.worker.executors.fork_server import flush_output
from afterwork.worker.hooks import Hook, Lifespan, enter
from afterwork.worker.running_job import Claim, RunningJob
from afterwork.worker.signals import handled_here

READY, TOO_LATE = Ending("ready"), Ending("too late")
# When the job wrote a log record. It is None for one from a thread that an earlier job left behind.
LOGGED_AT = "afterwork_logged_at"

_encode = msgspec.msgpack.Encoder().encode


class Order(msgspec.Struct, array_like=True, gc=False):
    lines: list[bytes]
    start_by: float  # for all but the first
    worker: str
    clock_base: int
    clock_offset: int


_decode_order = msgspec.msgpack.Decoder(Order).decode


class _Forwarder(logging.Handler):
    """Sends each record to the worker, whose handlers have the threads, files and connections that they need."""

    channel: Channel | None = None
    is_shared = False

    def share(self) -> None:
        assert self.lock
        with self.lock:  # a message that is on its way has taken no other
            self.is_shared = True

    def send(self, message: object) -> None:
        """The processes that a task forks send here too, so it then takes a lock that ends with its holder."""
        assert self.lock
        with self.lock:
            if self.channel and not self.is_shared:
                self.channel.send(_encode(message))
            elif self.channel:
                encoded = _encode(message)
                _lock(self.channel, os.F_LOCK)
                try:
                    self.channel.send(encoded)
                finally:
                    _lock(self.channel, os.F_ULOCK)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            trace = record.exc_text or (
                logging.Formatter().formatException(record.exc_info) if record.exc_info else None
            )
            fields = vars(record) | {"msg": None, "args": None, "exc_info": None, "exc_text": trace}
            # Formatters of structured logs take a dict.
            is_event = isinstance(record.msg, dict) and not record.args
            message = _plain_values(record.msg) if is_event else _plain(record.getMessage())
            job = current.get(None)
            self.send(_plain_values(fields) | {"msg": message, LOGGED_AT: job and job.claim.clock.micros()})
        except Exception:
            self.handleError(record)


_forwarder = _Forwarder()


def forward_logs() -> None:
    for one in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(one, logging.Logger):
            one.handlers = [] if one.propagate and one.parent else [_forwarder]


def serve(
    context: Context,
    tasks: Mapping[str, Task[..., Any]],
    hooks: Sequence[Hook],
    lifespans: Sequence[Lifespan],
    descriptor: int,
) -> None:
    _forwarder.channel = channel = Channel(socket.socket(fileno=descriptor))
    os.register_at_fork(before=_forwarder.share)
    try:
        with enter((make() for make in lifespans), None), handled_here(), suppress(EOFError, ConnectionError):
            forward_logs()  # again, since a lifespan may have added handlers, as it did in the worker
            _run_jobs(context, tasks, Attempts(context, hooks), channel)
    except BaseException:
        logger.exception("A lifespan failed in a process for tasks with a timeout.")
    flush_output()


def _run_jobs(context: Context, tasks: Mapping[str, Task[..., Any]], attempts: Attempts, channel: Channel) -> None:
    clock = context.clock
    _forwarder.send(READY)
    while message := channel.receive():
        order = _decode_order(message)
        claim = Claim(0, order.worker, clock)
        for place, line in enumerate(order.lines):
            if place and time.monotonic() >= order.start_by:
                _forwarder.send(TOO_LATE)
                break
            record, clock.base, clock.offset = decode_record(line), order.clock_base, order.clock_offset
            job, started_at = RunningJob(record, tasks[record.task], claim), clock.micros()
            ending = contextvars.copy_context().run(attempts.call, job)
            flush_output()
            context.db.close_if_used()  # or a worker would keep a connection for each of its children
            _forwarder.send(replace(ending, started_at=started_at, finished_at=clock.micros()))


def _lock(channel: Channel, command: int) -> None:
    with suppress(OSError):  # not every system can lock a socket
        os.lockf(channel.socket.fileno(), command, 0)


def _plain_values(fields: Any) -> dict[str, object]:
    return {str(name): _plain(value) for name, value in fields.items()}


def _plain(value: object) -> object:
    try:
        return msgspec.msgpack.decode(_encode(value))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.MsgspecError):
        return (value if isinstance(value, str) else repr(value)).encode(errors="backslashreplace").decode()
