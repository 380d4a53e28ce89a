"""Lets one thread pass short jobs to many children, since a switch between threads costs as much as such a job.

It only takes a success and sends the next job. Whatever may be slow goes back to the child's own thread: a log line, a
failure, a large job, and any job that has run for a moment. That thread watches the timeout.
"""

import select
import threading
from dataclasses import dataclass, field

from afterwork.model.clock import Clock
from afterwork.model.instants import SECOND
from afterwork.worker.executors.loop import Finish
from afterwork.worker.executors.process import MOMENT, Child
from afterwork.worker.running_job import RunningJob

_POLL_MS = 2


@dataclass(slots=True)
class _Turn:
    child: Child
    job: RunningJob | None
    started_at: int
    is_back: threading.Event = field(default_factory=threading.Event)


class Relay:
    """The first thread that comes works for the others, until its own child needs it."""

    def __init__(self, clock: Clock, finish: Finish) -> None:
        self._clock, self._finish = clock, finish
        self._lock = threading.Lock()
        self._arrivals: list[_Turn] | None = None  # while a thread leads

    def carry(self, child: Child, job: RunningJob) -> tuple[RunningJob | None, int]:
        """Returns the first job that needs the calling thread, which the child may have begun, and when it started."""
        turn = _Turn(child, job, self._clock.micros())
        if child.offer(job):
            with self._lock:
                if leads := self._arrivals is None:
                    self._arrivals = []
                self._arrivals.append(turn)
            self._lead(turn) if leads else turn.is_back.wait()
        return turn.job, turn.started_at

    def _lead(self, own: _Turn) -> None:
        turns: dict[int, _Turn] = {}
        events = select.poll()
        try:
            while not own.is_back.is_set():
                while self._arrivals:
                    turn = self._arrivals.pop()
                    turns[turn.child.fileno()] = turn
                    events.register(turn.child, select.POLLIN)
                leaving = {ready for ready, _ in events.poll(_POLL_MS) if not self._pass_on(turns[ready])}
                late = self._clock.micros() - MOMENT * SECOND
                for descriptor in leaving.union([one for one, turn in turns.items() if turn.started_at < late]):
                    events.unregister(descriptor)
                    turns.pop(descriptor).is_back.set()
        finally:
            with self._lock:
                waiting, self._arrivals = self._arrivals or [], None
            for turn in (*turns.values(), *waiting):
                turn.is_back.set()

    def _pass_on(self, turn: _Turn) -> bool:
        """Returns whether the child has a new job."""
        if not (turn.job and (ending := turn.child.take_success())):
            return False
        job, turn.job = turn.job, None  # so that no error below can run it again
        turn.job = self._finish(job, ending, turn.started_at)
        turn.started_at = self._clock.micros()
        return turn.job is not None and turn.child.offer(turn.job)
