"""The half of `app.jobs` that changes nothing."""

import asyncio
import builtins
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import UUID

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query import id_parts
from afterwork.archive.query.aggregate import count, group
from afterwork.archive.query.get import Hit, get_job, get_jobs
from afterwork.archive.query.search import Search
from afterwork.model.async_wrappers import iterate_on_a_thread, to_async
from afterwork.model.durations import Duration, parse_duration
from afterwork.model.errors import JobFailed, needs_extra
from afterwork.model.filter import Filter, parse_filter
from afterwork.model.gaps import Gaps
from afterwork.model.ids import id_of, parse_id, parse_short_id
from afterwork.model.job import Job, Status
from afterwork.model.results import Group
from afterwork.model.text import MAX_COUNT, check_int
from afterwork.store import dependencies, jobs

if TYPE_CHECKING:
    from pyarrow import RecordBatchReader

JobId = UUID | str


@dataclass
class JobPage:
    items: list[Job]
    next_after: UUID | None  # pass it as `after` for the next page; None on the last
    unreadable: int  # encrypted jobs that may match, but could not be read


@dataclass
class SomeJobs:
    items: list[Job]
    is_whole: bool  # False if there may be more


class JobReads:
    def __init__(self, context: ArchiveContext) -> None:
        self._context = context

    def get(self, job_id: JobId, *, decrypt: bool = True) -> Job:
        hit = get_job(self._context, parse_id(job_id))
        job = self._context.keys(decrypt).to_job(hit.record, hit.archived)
        if job.status == Status.RUNNING:
            job.stop_requested = self._context.db.read(lambda tx: jobs.cancel_requested(tx, hit.record.id))
        return job

    def with_short_id(self, short_id: str, *, decrypt: bool = True) -> builtins.list[Job]:
        """The jobs whose ids end in these 8 to 12 characters."""
        hits = id_parts.ending_with(self._context, parse_short_id(short_id))
        return self._jobs(hits, decrypt)

    def children(self, job_id: JobId, *, limit: int = 50, decrypt: bool = True) -> SomeJobs:
        """A quick look for the jobs that this one enqueued. `find(parent=)` reads on until it has them all."""
        parent = get_job(self._context, parse_id(job_id)).record
        hits, is_whole = id_parts.children_of(self._context, parent, check_int(limit, "limit", 1, MAX_COUNT))
        return SomeJobs(self._jobs(hits, decrypt), is_whole)

    def dependents(self, target: JobId, *, limit: int = 50, decrypt: bool = True) -> SomeJobs:
        """Some of the jobs that wait for this job or batch now. `find(depends_on=)` has all that ever did."""
        checked, most = id_of(target), check_int(limit, "limit", 1, MAX_COUNT)
        ids = self._context.db.probe(lambda tx: dependencies.some_on_target(tx, checked, most + 1))
        hits = get_jobs(self._context, ids[:most]) if ids else {}
        found = self._jobs([hits[job_id] for job_id in sorted(hits)], decrypt)
        waiting = [job for job in found if any(str(wait.id) == checked for wait in job.waiting_for)]
        return SomeJobs(waiting, len(ids) <= most)

    def find(
        self,
        *,
        limit: int | None = None,
        offset: int = 0,
        after: JobId | None = None,
        newest_first: bool = False,
        **filter: Any,
    ) -> Iterator[Job]:
        """Matching jobs in the order of their ids, read as they are needed.

        If encrypted jobs could not be searched, it ends by raising MissingKey with their number.
        """
        search = self._search(parse_filter(**filter), after, newest_first, decrypt=True)
        hits = islice(search, *_window(limit, offset))

        def found() -> Iterator[Job]:
            to_job = self._context.keyring.to_job
            for hit in hits:
                yield to_job(hit.record, hit.archived)
            search.require_all_read()

        return found()

    def afind(self, **options: Any) -> AsyncIterator[Job]:
        return iterate_on_a_thread(self.find(**options))

    def list(self, **options: Any) -> builtins.list[Job]:
        """`find`, as a list."""
        return [*self.find(**options)]

    def page(
        self,
        *,
        limit: int = 50,
        offset: int = 0,
        after: JobId | None = None,
        newest_first: bool = False,
        decrypt: bool = True,
        gaps: Gaps | None = None,
        **filter: Any,
    ) -> JobPage:
        """With `gaps`, a tier that is down is noted there, and does not raise."""
        search = self._search(parse_filter(**filter), after, newest_first, decrypt, gaps)
        hits = [*islice(search, *_window(check_int(limit, "limit", 1, MAX_COUNT) + 1, offset))]
        items = self._jobs(hits[:limit], decrypt)
        return JobPage(items, items[-1].id if len(hits) > limit else None, search.unreadable)

    def count(self, *, decrypt: bool = True, **filter: Any) -> int:
        return count(self._context, parse_filter(**filter), self._context.keys(decrypt))

    def group(self, by: str, *, decrypt: bool = True, gaps: Gaps | None = None, **filter: Any) -> builtins.list[Group]:
        """Counts by "error", "task", "queue" or "status", the largest group first."""
        return group(self._context, parse_filter(**filter), self._context.keys(decrypt), by, gaps)

    def to_arrow(
        self, columns: Iterable[str] | None = None, *, decrypt: bool = True, **filter: Any
    ) -> "RecordBatchReader":
        """The columns of an export, or some of them, read as they are needed and in no particular order."""
        with needs_extra("parquet", "to_arrow"):
            from afterwork.archive.query.relations import JobsTable
        return JobsTable(self._context, parse_filter(**filter), self._context.keys(decrypt)).reader(columns)

    def sql(self, query: str, *, decrypt: bool = True, **filter: Any) -> "RecordBatchReader":
        """Answers a query on the tables `jobs` and `attempts`. It can read files, so never pass it a stranger's."""
        with needs_extra("sql", "SQL"):
            from afterwork.archive.query.sql import answer
        return answer(self._context, query, parse_filter(**filter), self._context.keys(decrypt))

    def wait(self, job_id: JobId, timeout: Duration | None = None) -> Job:
        """The job, once it has finished. Raises TimeoutError if that takes longer."""
        pauses = _pauses(job_id, timeout)
        while not (job := self.get(job_id)).status.is_final:
            time.sleep(next(pauses))
        return job

    async def await_job(self, job_id: JobId, timeout: Duration | None = None) -> Job:
        pauses = _pauses(job_id, timeout)
        while not (job := await self.aget(job_id)).status.is_final:
            await asyncio.sleep(next(pauses))
        return job

    def result(self, job_id: JobId, timeout: Duration | None = None) -> Any:
        """Waits for the job, and returns its result or raises JobFailed."""
        return self._result_of(self.wait(job_id, timeout))

    async def aresult(self, job_id: JobId, timeout: Duration | None = None) -> Any:
        return self._result_of(await self.await_job(job_id, timeout))

    aget = to_async(get)
    alist = to_async(list)
    apage = to_async(page)
    acount = to_async(count)
    agroup = to_async(group)

    def _jobs(self, hits: Iterable[Hit], decrypt: bool) -> builtins.list[Job]:
        keyring = self._context.keys(decrypt)
        return [keyring.to_job(hit.record, hit.archived) for hit in hits]

    def _search(
        self, wanted: Filter, after: JobId | None, newest_first: bool, decrypt: bool, gaps: Gaps | None = None
    ) -> Search:
        start, keyring = None if after is None else parse_id(after), self._context.keys(decrypt)
        return Search(self._context, wanted, newest_first=newest_first, after=start, keyring=keyring, on_unread=gaps)

    def _result_of(self, job: Job) -> Any:
        if job.status != Status.COMPLETED:
            raise JobFailed(f"Job {job.id} ended as {job.status}" + (f": {job.error}" if job.error else "."))
        if job.locked:
            self._context.keyring.decrypt(get_job(self._context, str(job.id)).record)
        return job.result


def _window(limit: int | None, offset: int) -> tuple[int, int | None]:
    start = check_int(offset, "offset", 0, MAX_COUNT)
    return start, None if limit is None else start + check_int(limit, "limit", 0, MAX_COUNT)


def _pauses(job_id: JobId, timeout: Duration | None) -> Iterator[float]:
    started = time.monotonic()
    limit = float("inf") if timeout is None else parse_duration(timeout, "timeout").total_seconds()

    def pauses() -> Iterator[float]:
        while (waited := time.monotonic() - started) < limit:
            yield min(max(0.002, waited / 10), 0.5, limit - waited)
        raise TimeoutError(f"Job {job_id} has not finished after {limit:g}s.")

    return pauses()
