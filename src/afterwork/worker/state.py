"""What one worker holds: its claims, the jobs that wait for a slot, and the outcomes that wait to be written."""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable

from afterwork.queue.lifecycle import Release
from afterwork.worker.running_job import Claim, RunningJob


class WorkerState:
    """Shared by all of a worker's threads without a lock: each step is one atomic operation."""

    def __init__(self) -> None:
        self.claims: dict[int, Claim] = {}
        self.waiting: list[tuple[int, int, RunningJob]] = []  # a heap, so that an urgent job goes first
        self.running: set[RunningJob] = set()
        self.outbox: deque[Release] = deque()
        self.suspect_token: int | None = None
        self.quick_finishes = 0
        self.on_outcome: Callable[[], None] = lambda: None
        self._arrivals = itertools.count()

    def add(self, claim: Claim, jobs: list[tuple[int, RunningJob]]) -> None:
        claim.jobs.update({job.record.id: job for _, job in jobs})
        self.claims[claim.token] = claim
        for (turn, job), arrival in zip(jobs, self._arrivals, strict=False):
            heapq.heappush(self.waiting, (turn, arrival, job))

    def next_job(self) -> RunningJob | None:
        try:
            while True:
                job = heapq.heappop(self.waiting)[2]
                if job.stop_reason is None and time.monotonic() < job.claim.lease_ends:
                    self.running.add(job)
                    return job
                self.give_back(job)
        except IndexError:
            return None

    def give_back(self, job: RunningJob) -> None:
        self.finish(job, Release(job.claim.token, job.stored, "unstarted"))

    def give_back_waiting(self, received_before: float = float("inf")) -> None:
        if not any(job.claim.received < received_before for _, _, job in self.waiting.copy()):
            return
        kept = []
        try:
            while True:
                entry = heapq.heappop(self.waiting)
                if entry[2].claim.received < received_before:
                    self.give_back(entry[2])
                else:
                    kept.append(entry)
        except IndexError:
            for entry in kept:
                heapq.heappush(self.waiting, entry)

    def finish(self, job: RunningJob, release: Release) -> None:
        self.running.discard(job)
        self.outbox.append(release)
        self.on_outcome()

    def abandon(self, job: RunningJob) -> None:
        """Stops renewing a job's lease, and so leaves it to a rescuer."""
        self.running.discard(job)
        self.forget(job.claim.token, job.stored.id)

    def forget(self, token: int, job_id: str) -> None:
        if claim := self.claims.get(token):
            claim.jobs.pop(job_id, None)
            if not claim.jobs:
                self.claims.pop(token, None)

    @property
    def has_suspect(self) -> bool:
        return self.suspect_token in self.claims
