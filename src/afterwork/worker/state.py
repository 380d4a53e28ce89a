"""What one worker holds: its claims, the jobs that wait for a slot, and the outcomes that wait to be written."""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress

from afterwork.queue.lifecycle import Release
from afterwork.store.heads import Head
from afterwork.worker.running_job import Claim, RunningJob

# The most bytes of claimed records, and again of outcomes that wait to be written.
_MOST_BYTES = 64 << 20

Entry = tuple[int, int, RunningJob]  # its turn, and its place among equals


def _nothing() -> None:
    pass


class WorkerState:
    """Shared by all of a worker's threads without a lock: each step is one atomic operation."""

    def __init__(self) -> None:
        self.claims: dict[int, Claim] = {}
        self.waiting: list[Entry] = []  # a heap, so that an urgent job goes first
        self.paced: list[tuple[float, Entry]] = []  # a heap, by when a rate lets each start
        self.running: set[RunningJob] = set()
        self.outbox: deque[Release] = deque()
        self.suspect_token: int | None = None
        self.quick_finishes = 0
        self.quick_finishes_at_give_back: int | None = None
        self.freed: set[str] = set()  # queues with a concurrency limit, in which a job has ended
        self.released: set[Head] = set()  # where the jobs are that this worker's outcomes have let start
        self.returning: set[tuple[int, str]] = set()  # given back, but not yet written
        self.gave_back_at = float("-inf")
        self.closing = False
        self.on_jobs: Callable[[], None] = _nothing
        self.on_paced = self.on_outcome = self.on_jobs
        self._idle_before, self._ran_dry_at = 0.0, time.monotonic()
        self._arrivals = itertools.count()
        self._bulky: dict[tuple[int, str], int] = {}
        self._bulky_bytes = 0
        self._bulky_lock = threading.Lock()

    @property
    def in_hand(self) -> int:
        return len(self.running) + len(self.waiting) + len(self.paced)

    def idle_time(self, now: float) -> float:
        """All the seconds for which it had no job in hand."""
        return self._idle_before + (0 if self.in_hand else now - self._ran_dry_at)

    @property
    def holds_too_much(self) -> bool:
        spare = self.waiting or self.outbox
        claimed = sum([claim.size for claim in list(self.claims.values())]) if spare else 0
        return max(claimed, self._bulky_bytes) > _MOST_BYTES

    def add(
        self, claim: Claim, jobs: list[tuple[int, RunningJob]], starts: dict[str, float], out_of_turn: bool
    ) -> None:
        """`starts` has the times of the jobs that a rate paces."""
        now = time.monotonic()
        self._idle_before, self._ran_dry_at = self.idle_time(now), now
        claim.jobs.update({job.record.id: job for _, job in jobs})
        self.claims[claim.token] = claim
        if out_of_turn:
            for _, job in jobs:
                self.give_back(job)
            return
        entries = [(turn, arrival, job) for (turn, job), arrival in zip(jobs, self._arrivals, strict=False)]
        for entry in entries:
            if starts and (start := starts.get(entry[2].record.id)):
                heapq.heappush(self.paced, (start, entry))
            else:
                heapq.heappush(self.waiting, entry)
        if self.closing:
            self.give_back_waiting()
        if starts:
            self.on_paced()

    def admit_paced(self, now: float) -> float:
        """Lets those start whose time has come, and returns the time of the next."""
        try:
            while self.paced[0][0] <= now:
                heapq.heappush(self.waiting, heapq.heappop(self.paced)[1])
            return self.paced[0][0]
        except IndexError:
            return float("inf")

    def next_job(self) -> RunningJob | None:
        try:
            while self._bulky_bytes <= _MOST_BYTES:
                job = heapq.heappop(self.waiting)[2]
                if job.stop_reason is None and time.monotonic() < job.lease_ends and not self.closing:
                    self.running.add(job)
                    return job
                self.give_back(job)
        except IndexError:
            pass
        return None

    def take_while(self, fits: Callable[[RunningJob], bool], most: int, start_by: float) -> deque[Entry]:
        """The next jobs, which count as running until they finish or are put back."""
        taken: deque[Entry] = deque()
        with suppress(IndexError):
            while len(taken) < most:
                job = (entry := heapq.heappop(self.waiting))[2]
                if job.stop_reason or job.lease_ends <= start_by or self.closing or not fits(job):
                    heapq.heappush(self.waiting, entry)
                    break
                self.running.add(job)
                taken.append(entry)
        return taken

    def put_back(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.running.discard(entry[2])
            heapq.heappush(self.waiting, entry)
        if self.closing:
            self.give_back_waiting()
        self.on_jobs()

    def note_bulky(self, job: RunningJob, size: int) -> None:
        with self._bulky_lock:
            self._bulky[job.claim.token, job.stored.id] = size
            self._bulky_bytes += size

    def give_back(self, job: RunningJob) -> None:
        self.returning.add((job.claim.token, job.stored.id))
        self.gave_back_at, self.quick_finishes_at_give_back = time.monotonic(), self.quick_finishes
        self.finish(job, Release(job.claim.token, job.stored, "unstarted"))

    def give_back_waiting(self, received_before: float = float("inf")) -> None:
        if self.closing:
            self.admit_paced(float("inf"))
        if not any(job.claim.received < received_before for _, _, job in self.waiting.copy()):
            return
        # Whatever is behind such a job goes too, or it would start out of turn.
        entries = []
        with suppress(IndexError):
            while True:
                entries.append(heapq.heappop(self.waiting))
        late = False
        for entry in entries:
            if late := late or entry[2].claim.received < received_before:
                self.give_back(entry[2])
            else:
                heapq.heappush(self.waiting, entry)

    def finish(self, job: RunningJob, release: Release) -> None:
        if not self.waiting:
            self._ran_dry_at = time.monotonic()
        self.running.discard(job)
        self.outbox.append(release)
        self.on_outcome()

    def forget(self, token: int, job_id: str) -> None:
        """The job's lease is renewed no more."""
        if self.returning:
            self.returning.discard((token, job_id))
        if self._bulky:
            with self._bulky_lock:
                self._bulky_bytes -= self._bulky.pop((token, job_id), 0)
        if claim := self.claims.get(token):
            claim.jobs.pop(job_id, None)
            if claim.limited_queue:
                self.freed.add(claim.limited_queue)
            if not claim.jobs:
                self.claims.pop(token, None)

    @property
    def has_suspect(self) -> bool:
        return self.suspect_token in self.claims
