"""Runs sync tasks that have a timeout in a child process, because a thread cannot be stopped at any point."""

import logging
import math
import select
import time
from collections.abc import Iterator
from contextlib import suppress
from contextvars import Context
from typing import Any

import msgspec

from afterwork.context.current import current
from afterwork.model.job import Outcome
from afterwork.model.record import encode_record
from afterwork.worker.attempts import Ending, postponed, stopped
from afterwork.worker.executors.channel import Channel
from afterwork.worker.executors.child import LOGGED_AT, READY, TOO_LATE, Order
from afterwork.worker.executors.followers import Followers
from afterwork.worker.executors.fork_server import ForkServer
from afterwork.worker.running_job import RunningJob

# In seconds.
_CHECK_INTERVAL = 0.05
_IDLE_INTERVAL = 0.5
_TIME_TO_START = 120.0
_TIME_TO_READ = 10.0

_BROKEN = (EOFError, OSError, msgspec.DecodeError)
_decode_message = msgspec.msgpack.Decoder(dict[str, Any] | Ending).decode


class Child:
    """One thread's process. It is kept for later jobs until it has to be killed."""

    def __init__(self, forks: ForkServer, followers: Followers) -> None:
        self._forks, self.followers = forks, followers
        self._channel: Channel | None = None
        self._is_ready = False

    def call(self, job: RunningJob) -> Ending:
        """A follower has been sent already, and may end as TOO_LATE."""
        current.set(job)
        try:
            if not self.followers.current:
                channel = self._living_channel() or self._start()
                if not self._is_ready and self._answer(job, _TIME_TO_START) != READY:
                    self._kill()
                    return stopped(job) if job.stop_reason else postponed("process")
                self._is_ready = False  # a job that never reached the child has not failed
                channel.send_taking_in(_order([job, *self.followers.take(job)], self.followers.start_by))
                self._is_ready = True
            if ending := self._answer_before_followers() or self._answer(job, job.definition.options.timeout or 0):
                return ending
            if not job.stop_reason and (ending := self._last_words(job)):
                return ending
            job.stop(Outcome.TIMED_OUT)
        except _BROKEN:
            code = self._kill()
            if not self._is_ready:
                return postponed("process")
            how = (
                "was lost"
                if code is None
                else f"was killed by signal {-code}"
                if code < 0
                else f"exited with status {code}"
            )
            return Ending("failed", error=f"The task's process {how}.")
        self._kill()
        return stopped(job)

    def close(self, patience: float) -> None:
        if self._channel:
            with suppress(*_BROKEN):
                self._channel.send(b"")
                list(self._messages(time.monotonic() + patience, None))
            self._kill()

    def tend(self) -> float | None:
        """Between jobs, its threads may log too. Returns the seconds until the next look, if it is alive."""
        if not (channel := self._living_channel()):
            return None
        return 0 if channel.has_message or self._events.poll(0) else _IDLE_INTERVAL

    def _start(self) -> Channel:
        self._is_ready = False
        channel, self._control = self._forks.spawn()
        self._channel, self._events = Channel(channel, _CHECK_INTERVAL), select.poll()
        self._events.register(channel, select.POLLIN)
        self._events.register(self._control, select.POLLIN)
        return self._channel

    def _living_channel(self) -> Channel | None:
        try:
            if self._channel and (self._channel.has_message or self._events.poll(0)):
                list(self._messages(0, None))
        except _BROKEN:
            self._kill()
        return self._channel

    def _answer_before_followers(self) -> Ending | None:
        """Without one, they have been put back. Until then a kill might hit one of them instead."""
        if not ((self.followers.entries or self.followers.current) and (channel := self._channel)):
            return None
        if self._ends_in_time(channel):
            return next(self._messages(math.inf, None))
        self.followers.put_back()
        return None

    def _ends_in_time(self, channel: Channel) -> bool:
        """It only looks ahead, since a log handler may take long, and the job cannot be stopped meanwhile."""
        place, is_over = 0, False
        while True:
            while found := channel.peek(place):
                data, place = found
                if self._is_answer(_decode_message(data)):
                    return True
            if is_over:
                return False
            left = self.followers.start_by - time.monotonic()
            is_dead = bool(self._events.poll(max(0, left) * 1000)) and not channel.take_in()
            is_over = is_dead or left <= 0

    def _is_answer(self, message: object) -> bool:
        """A TOO_LATE that no follower waits for is of jobs that have been put back."""
        return isinstance(message, Ending) and (message != TOO_LATE or bool(self.followers.current))

    def _answer(self, job: RunningJob, seconds: float) -> Ending | None:
        return next(self._messages(time.monotonic() + seconds, job), None)

    def _messages(self, deadline: float, job: RunningJob | None) -> Iterator[Ending]:
        """Passes log records on by itself. Raises EOFError once the child is dead."""
        while (channel := self._channel) and not (job and job.stop_reason):
            left = deadline - time.monotonic()
            may_wait = left > _CHECK_INTERVAL or channel.has_message
            if (may_wait or self._is_readable(channel, left)) and (data := channel.receive()) is not None:
                message = _decode_message(data)
                if isinstance(message, Ending):
                    if self._is_answer(message):
                        yield TOO_LATE if message == TOO_LATE else message
                else:
                    self._pass_on(message)
            elif may_wait:
                self._is_readable(channel, 0)
            if left <= 0:
                return

    def _pass_on(self, fields: dict[str, Any]) -> None:
        began = time.monotonic()
        if (at := fields.pop(LOGGED_AT)) and (writer := current.get(None)):
            writer.logged_at = at
            _handle(fields)
        else:
            Context().run(_handle, fields)
        self.followers.log_time += time.monotonic() - began

    def _is_readable(self, channel: Channel, seconds: float) -> bool:
        """Raises EOFError if the child is dead, even while a process that it started holds the channel open."""
        ready = dict(self._events.poll(max(0, seconds) * 1000))
        if ready and channel.socket.fileno() not in ready:
            raise EOFError
        return bool(ready)

    def _last_words(self, job: RunningJob) -> Ending | None:
        """Ends the child, and reads what it had sent. If this thread was held up, that may include the job's end."""
        ending = None
        self._end_process()
        with suppress(*_BROKEN):
            ending = self._answer(job, _TIME_TO_READ)
        self._kill()
        return ending

    def _kill(self) -> int | None:
        self.followers.put_back()
        channel, self._channel = self._channel, None
        if channel is None:
            return None
        with channel.socket, self._control:
            return self._end_process()

    def _end_process(self) -> int | None:
        """Ends the child and whatever it started, and returns its exit code once they are gone."""
        with suppress(OSError):
            self._control.send(b"x")
        with suppress(OSError, ValueError):
            return int(self._control.recv(16))
        return None


def _order(jobs: list[RunningJob], start_by: float) -> bytes:
    claim, lines = jobs[0].claim, [encode_record(job.record) for job in jobs]
    return msgspec.msgpack.encode(Order(lines, start_by, claim.worker, claim.clock.base, claim.clock.offset))


def _handle(fields: dict[str, Any]) -> None:
    # Not `callHandlers`, which error trackers patch, and which has already run in the child.
    record = logging.makeLogRecord(fields)
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        for handler in logger.handlers:
            if record.levelno >= handler.level:
                with suppress(Exception):
                    handler.handle(record)
        logger = logger.parent if logger.propagate else None
