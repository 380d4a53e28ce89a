"""Moves finished jobs into local segments, one batch or a few to a transaction."""

import math
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from operator import itemgetter
from typing import TypeVar
from uuid import UUID

from afterwork.archive.format.segment import Stamp, config_for, seal, store_locally
from afterwork.archive.query.scope import Scope
from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.context import Context
from afterwork.model.errors import AfterworkError, DatabaseTimeout, DatabaseUnavailable
from afterwork.model.instants import next_month, span, to_datetime
from afterwork.model.job import FINAL_STATUSES
from afterwork.model.results import ArchiveResult, ratio
from afterwork.model.schedule import Count, is_schedules
from afterwork.model.segment import BATCH_BYTES, Segment
from afterwork.store import finished, journal
from afterwork.store.bounded_reads import is_cut_short, next_limit
from afterwork.store.journal import Operation
from afterwork.store.ledger_opening import ensure_open
from afterwork.store.transaction import Tx

_T = TypeVar("_T")
# Segments to a transaction. On a server, a transaction's own statements cost as much as a third of a full segment.
_MOST_BATCHES = 4


@dataclass
class _Backlog:
    """The eligible jobs of one queue and status, and how far one thread has got with them."""

    queue: str
    status: str
    first: int
    cutoff: int
    limit: int
    config: ArchivalConfig
    most_batches: int
    next_limit: int = 0
    # Shared by the threads: the latest finish that any has taken. A thread that leaves rows behind which it
    # had locked, and which the others therefore skipped, goes on with one of its own.
    taken_until: list[int] = field(default_factory=lambda: [-(1 << 63)])


class Archiver:
    """One run. Its cutoffs are fixed when it is made."""

    def __init__(
        self,
        context: Context,
        *,
        reason: str,
        by: str,
        queue: str | None = None,
        policy: ArchivalPolicy | None = None,
        config: ArchivalConfig | None = None,
        as_of: int | None = None,
    ) -> None:
        self._database = context.db
        self._database.require_queue("archive")
        self._started = time.monotonic()
        now = self._database.now()
        self._operation = Operation("archive", by, now, queue, reason)
        self._stamp = Stamp(now, reason, by)
        self.result = ArchiveResult(UUID(self._operation.id), dry_run=False)
        self.failures: dict[str, AfterworkError] = {}
        self._backlogs: list[_Backlog] = []
        config = config.over(context.archival) if config else context.archival

        def cutoff(name: str, status: str) -> int | None:
            rules = context.policies.for_queue(name, policy)
            age = rules.age_for(status)
            return None if age is None or rules.action != "archive" else min(now, as_of or now) - span(age)

        for name in [queue] if queue else ["*", *context.policies.queues]:
            self.result.cutoffs[name] = {str(status): to_datetime(cutoff(name, status)) for status in FINAL_STATUSES}
        for (name, status), first in sorted(self._database.probe(finished.oldest).items()):
            last, rules = cutoff(name, status), context.policies.for_queue(name, policy)
            if queue in (None, name) and last is not None and first <= last:
                groups = self._database.dialect.concurrent_writers and "batch_size" not in rules.given
                limits = rules.batch_size, config_for(rules, config), _MOST_BATCHES if groups else 1
                self._backlogs.append(_Backlog(name, status, first, last, *limits))

    def total(self, max_batches: int | None = None) -> int:
        total, batches = 0, float("inf") if max_batches is None else max_batches
        for backlog in self._backlogs:
            taken = int(min(self._measure(finished.count_between, backlog), batches * backlog.limit))
            batches -= math.ceil(taken / backlog.limit)
            total += Count.of(backlog.queue, taken).jobs
        return total

    def dry_run(self, max_batches: int | None) -> ArchiveResult:
        self.result.dry_run = True
        self.result.jobs_archived = self.total(max_batches)
        for backlog in self._backlogs if max_batches is None else ():
            if is_schedules(backlog.queue):
                self.result.schedules_archived += self._measure(finished.count_between, backlog)
            else:
                self.result.original_bytes += self._measure(finished.bytes_between, backlog)
        self.result.duration = timedelta(seconds=time.monotonic() - self._started)
        return self.result

    def show(self, scope: Scope) -> None:
        """Tells a preview which jobs a whole run would take."""
        for backlog in self._backlogs:
            jobs = self._measure(finished.count_between, backlog)
            scope.note_counted(backlog.queue, backlog.status, jobs, partial(self._some_ids, backlog))

    def _some_ids(self, backlog: _Backlog, most: int) -> list[str]:
        return self._measure(partial(finished.ids_between, limit=most), backlog)

    def _measure(self, query: Callable[[Tx, str, str, int, int], _T], backlog: _Backlog) -> _T:
        return self._database.probe(lambda tx: query(tx, backlog.queue, backlog.status, backlog.first, backlog.cutoff))

    def run(
        self, on_batch: Callable[[], object], should_stop: Callable[[], bool], max_batches: int | None = None
    ) -> ArchiveResult:
        """A failure ends the work on its own queue only, and is kept in `failures`."""
        ensure_open(self._database)
        # With two threads, one batch is compressed while the database works on another.
        lanes = 2 if self._database.dialect.concurrent_writers and max_batches is None else 1

        def done() -> bool:
            return should_stop() or self.result.segments == max_batches

        with ThreadPoolExecutor(lanes, "afterwork-archiver") as threads:
            for backlog in self._backlogs:
                first = backlog.first
                if max_batches is not None:
                    backlog.most_batches = 1
                # Batches skip locked rows, if only the other lane's, and go on past them. So one lane looks again.
                for width in (lanes, 1) if lanes > 1 else (1,):
                    if not done() and backlog.queue not in self.failures:
                        backlog.first, backlog.taken_until = first, [first]
                        self._work_off(backlog, threads, width, on_batch, done)
                if isinstance(self.failures.get(backlog.queue), DatabaseUnavailable):
                    break
        self.result.compression_ratio = ratio(self.result.original_bytes, self.result.bytes_archived)
        self.result.duration = timedelta(seconds=time.monotonic() - self._started)
        return self.result

    def _work_off(
        self,
        backlog: _Backlog,
        threads: ThreadPoolExecutor,
        lanes: int,
        on_batch: Callable[[], object],
        done: Callable[[], bool],
    ) -> None:
        under_way: dict[Future[list[Segment]], _Backlog] = {threads.submit(self._next_batch, backlog): backlog}
        while under_way:
            for future in wait(under_way, return_when=FIRST_COMPLETED).done:
                lane = under_way.pop(future)
                try:
                    headers = future.result()
                except AfterworkError as error:
                    self.failures.setdefault(lane.queue, error)
                    continue
                for header in headers:
                    self._count(header)
                    on_batch()
                if headers and not done() and lane.queue not in self.failures:
                    widen = lanes > 1 and headers[0].jobs >= min(lane.next_limit, lane.limit) // 2
                    lanes -= widen
                    for follower in (lane, replace(lane)) if widen else (lane,):
                        under_way[threads.submit(self._next_batch, follower)] = follower

    def _next_batch(self, backlog: _Backlog) -> list[Segment]:
        while True:
            # Going on from the last batch skips its rows, whether they are still locked or already dead.
            backlog.first = max(backlog.first, *backlog.taken_until)
            # A segment stays within one month, so that Parquet files can be laid out by month.
            last = min(backlog.cutoff, next_month(backlog.first) - 1)
            try:
                moved = self._database.write(lambda tx: self._move(tx, backlog, last))  # noqa: B023
            except DatabaseTimeout:
                if backlog.limit == 1:
                    raise
                backlog.taken_until, backlog.most_batches = [backlog.first], 1
                backlog.limit = backlog.next_limit = backlog.limit // 2
                continue
            if moved:
                headers, backlog.next_limit = moved
                self._database.dialect.make_way()
                return headers
            if last == backlog.cutoff:
                return []
            backlog.first = last + 1
            following = self._measure(finished.first_between, backlog)
            if following is None:
                return []
            backlog.first = following

    def _move(self, tx: Tx, backlog: _Backlog, last: int) -> tuple[list[Segment], int] | None:
        queue, status, size = backlog.queue, backlog.status, backlog.limit
        rows = finished.take(tx, queue, status, backlog.first, last, backlog.next_limit or size)
        if not rows:
            return None
        rows.sort(key=itemgetter(0))
        lines = [line for _, line in rows]
        if is_cut_short(lines):
            backlog.taken_until = [0]
        backlog.taken_until[0] = rows[-1][0]
        sealed = [
            seal(lines[at : at + size], queue, status, self._stamp, backlog.config) for at in range(0, len(lines), size)
        ]
        headers = [one.header for one in sealed]
        store_locally(tx, *sealed)
        journal.record(tx, self._operation, Count.of(queue, len(lines)).jobs, sum(one.stored_bytes for one in headers))
        # With room to spare, since a transaction that bytes cut short ends in a small segment.
        fitting = BATCH_BYTES * 3 // 4 * headers[0].jobs // (headers[0].original_bytes * size)
        batches = min(fitting, backlog.most_batches)
        return headers, size * batches if batches > 1 else next_limit(size, lines)

    def _count(self, header: Segment) -> None:
        result = self.result
        result.segments += 1
        result.schedules_archived += header.count.schedules
        if header.count.jobs:
            result.jobs_archived += header.jobs
            result.bytes_archived += header.stored_bytes
            result.original_bytes += header.original_bytes
