"""Quick jobs that go to a child together with the job before them, since waking a process costs more than they do.

The child looks at the clock after it has sent a job's ending, and starts the next only before `start_by`. So if no
ending has come by then, the rest will never start there, and go back to wait for a slot.
"""

import time
from collections import deque

from afterwork.worker.attempts import Ending
from afterwork.worker.executors.child import TOO_LATE
from afterwork.worker.running_job import RunningJob
from afterwork.worker.state import Entry, WorkerState

_MOST = 32
_MOST_BYTES = 4096  # of a payload
_QUICK = 250  # microseconds
# In seconds.
_WINDOW = 0.01
_SLOW_LOGS = 0.01  # of one job. While they are handled, nothing watches the jobs after it.
_SHORTEST_TIMEOUT = 1.0  # a timeout may be noticed later by the window


class Followers:
    """One thread's."""

    def __init__(self, state: WorkerState, slots: int, quick_tasks: set[str]) -> None:
        self._state, self._slots, self._quick_tasks = state, slots, quick_tasks
        self.entries: deque[Entry] = deque()
        self.current: Entry | None = None  # the follower whose ending is awaited
        self.current_since = 0  # when the job before it ended
        self.start_by = 0.0
        self.log_time = 0.0  # the seconds that handlers have taken since a job last ended

    def take(self, first: RunningJob) -> list[RunningJob]:
        """No more than this slot's share of those that wait."""
        if self._fits(first):
            most = min(_MOST, len(self._state.waiting) // self._slots)
            self.start_by = time.monotonic() + _WINDOW
            self.entries = self._state.take_while(self._fits, most, self.start_by)
        return [job for _, _, job in self.entries]

    def after(self, job: RunningJob, ending: Ending) -> RunningJob | None:
        """The follower whose turn it is, now that this job has ended."""
        if ending is TOO_LATE and self.current:
            self.entries.appendleft(self.current)
            self.put_back()
        elif _is_quick(job, ending) and self.log_time < _SLOW_LOGS:
            self._quick_tasks.add(job.stored.task)
        else:
            self._quick_tasks.discard(job.stored.task)
        self.log_time = 0.0
        self.current = self.entries.popleft() if self.entries else None
        self.current_since = ending.finished_at if self.current else 0
        return self.current and self.current[2]

    def put_back(self) -> None:
        if self.entries:
            entries, self.entries = self.entries, deque()
            self._state.put_back(entries)

    def _fits(self, job: RunningJob) -> bool:
        record = job.stored
        return record.task in self._quick_tasks and not record.key_id and len(record.payload) <= _MOST_BYTES


def _is_quick(job: RunningJob, ending: Ending) -> bool:
    may_wait = (job.definition.options.timeout or 0) >= _SHORTEST_TIMEOUT
    return may_wait and bool(ending.finished_at) and ending.finished_at - ending.started_at <= _QUICK
