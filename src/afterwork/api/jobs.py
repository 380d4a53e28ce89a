"""`app.jobs`: one job or many, live or archived."""

import asyncio
import builtins
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import UUID

from afterwork.api import bulk
from afterwork.archive.context import ArchiveContext
from afterwork.archive.query import id_parts
from afterwork.archive.query.aggregate import count, group
from afterwork.archive.query.get import get_job, get_jobs
from afterwork.archive.query.scope import Scope
from afterwork.archive.query.search import Search
from afterwork.context import actor
from afterwork.model.async_wrappers import iterate_on_a_thread, to_async
from afterwork.model.durations import Duration, parse_duration
from afterwork.model.errors import ConfigError, Conflict, InvalidInput, JobFailed, needs_extra, unknown_name
from afterwork.model.filter import Filter, parse_filter
from afterwork.model.gaps import Gaps
from afterwork.model.ids import id_of, parse_id, parse_short_id
from afterwork.model.instants import DateOrder
from afterwork.model.job import Job, Status
from afterwork.model.keyring import Keyring
from afterwork.model.record import Record
from afterwork.model.reports import MAY_STILL_COMPLETE, unless_too_late
from afterwork.model.results import (
    CancelResult,
    Change,
    EraseResult,
    ExportResult,
    Group,
    ImportResult,
    OnProgress,
    RetryResult,
)
from afterwork.model.text import MAX_COUNT, check_int
from afterwork.queue import lifecycle
from afterwork.queue.enqueue import Enqueuer
from afterwork.queue.retry import retry_one
from afterwork.queue.task import Task
from afterwork.store import dependencies, jobs, journal, parked, request_keys
from afterwork.store.transaction import Tx
from afterwork.store.waits import describe_unfinished

if TYPE_CHECKING:
    from pyarrow import RecordBatchReader

JobId = UUID | str

_NO_KEYS = Keyring()


@dataclass
class JobPage:
    items: list[Job]
    next_after: UUID | None  # pass it as `after` for the next page; None on the last
    unreadable: int  # encrypted jobs that may match, but could not be read


@dataclass
class SomeJobs:
    items: list[Job]
    is_whole: bool  # False if there may be more


class Jobs:
    def __init__(self, context: ArchiveContext, tasks: Mapping[str, Task[..., Any]], enqueuer: Enqueuer) -> None:
        self._context = context
        self._tasks = tasks
        self._enqueuer = enqueuer

    @property
    def tasks(self) -> Iterable[Task[..., Any]]:
        return self._tasks.values()

    def require_tasks(self) -> None:
        if not self._tasks:
            raise ConfigError(
                'No tasks are known; give --app module:app, or write app = "module:app" in afterwork.toml.'
            )

    def enqueue(self, task: str, payload: Mapping[str, Any], *, by: str | None = None, **options: Any) -> Job:
        """Enqueues on a person's behalf, so the journal records it. `options` are those of `using`."""
        return self.try_enqueue(task, payload, by=by, **options).job

    def try_enqueue(
        self, task: str, payload: Mapping[str, Any], *, by: str | None = None, once: str | None = None, **options: Any
    ) -> Change:
        """Also says whether a job was added. For a day, a second call with the same `once` adds none."""
        self.require_tasks()
        if task not in self._tasks:
            raise InvalidInput(unknown_name("task", task, self._tasks))
        if options.get("connection") is not None:
            raise InvalidInput("jobs.enqueue commits by itself; to join a transaction, use task.using(connection=...).")
        if options.get("batch") is not None:
            raise InvalidInput("jobs.enqueue commits by itself; to add to a batch, use task.using(batch=...).")
        record = self._tasks[task].using(**options).new_record(payload)
        operation = self._context.operation("enqueue", by, record.queue, job_id=record.id)

        def work(tx: Tx) -> Record | str:
            if once and (first := request_keys.claim(tx, f"job/{once}", record.id, operation.at)) != record.id:
                return first
            [stored] = self._enqueuer.add_in(tx, [record])
            if stored.id == record.id or record.debounce:
                journal.record(tx, operation, 1)
            if once and stored.id != record.id:
                request_keys.repoint(tx, f"job/{once}", stored.id if record.debounce else None)
            return stored

        stored = self._context.db.write(work)
        if isinstance(stored, str):
            return Change(
                self.get(stored), False, f"Nothing was added: the same request has already enqueued job {stored}."
            )
        job = self._context.keyring.to_job(stored)
        if stored.id == record.id:
            return Change(job, True, f"Enqueued {job.id} in queue {job.queue}.")
        if record.debounce:
            return Change(job, True, f"Job {job.id} has that unique key, and took these arguments.")
        return Change(job, False, f"Nothing was added: job {job.id} has the same unique key, and has not finished.")

    def get(self, job_id: JobId, *, decrypt: bool = True) -> Job:
        hit = get_job(self._context, parse_id(job_id))
        job = self._keys(decrypt).to_job(hit.record, hit.archived)
        if job.status == Status.RUNNING:
            job.stop_requested = self._context.db.read(lambda tx: jobs.cancel_requested(tx, hit.record.id))
        return job

    def with_short_id(self, short_id: str, *, decrypt: bool = True) -> builtins.list[Job]:
        """The jobs whose ids end in these 8 to 12 characters."""
        hits = id_parts.ending_with(self._context, parse_short_id(short_id))
        return [self._keys(decrypt).to_job(hit.record, hit.archived) for hit in hits]

    def children(self, job_id: JobId, *, limit: int = 50, decrypt: bool = True) -> SomeJobs:
        """A quick look for the jobs that this one enqueued. `find(parent=)` reads on until it has them all."""
        parent = get_job(self._context, parse_id(job_id)).record
        hits, is_whole = id_parts.children_of(self._context, parent, check_int(limit, "limit", 1, MAX_COUNT))
        return SomeJobs([self._keys(decrypt).to_job(hit.record, hit.archived) for hit in hits], is_whole)

    def dependents(self, target: JobId, *, limit: int = 50, decrypt: bool = True) -> SomeJobs:
        """Some of the jobs that wait for this job or batch now. `find(depends_on=)` has all that ever did."""
        checked, most = id_of(target), check_int(limit, "limit", 1, MAX_COUNT)
        ids = self._context.db.probe(lambda tx: dependencies.some_on_target(tx, checked, most + 1))
        hits = get_jobs(self._context, ids[:most]) if ids else {}
        found = [self._keys(decrypt).to_job(hit.record, hit.archived) for _, hit in sorted(hits.items())]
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
        items = [self._keys(decrypt).to_job(hit.record, hit.archived) for hit in hits[:limit]]
        return JobPage(items, items[-1].id if len(hits) > limit else None, search.unreadable)

    def count(self, *, decrypt: bool = True, **filter: Any) -> int:
        return count(self._context, parse_filter(**filter), self._keys(decrypt))

    def group(self, by: str, *, decrypt: bool = True, gaps: Gaps | None = None, **filter: Any) -> builtins.list[Group]:
        """Counts by "error", "task", "queue" or "status", the largest group first."""
        return group(self._context, parse_filter(**filter), self._keys(decrypt), by, gaps)

    def to_arrow(
        self, columns: Iterable[str] | None = None, *, decrypt: bool = True, **filter: Any
    ) -> "RecordBatchReader":
        """The columns of an export, or some of them, read as they are needed and in no particular order."""
        with needs_extra("parquet", "to_arrow"):
            from afterwork.archive.query.relations import JobsTable
        return JobsTable(self._context, parse_filter(**filter), self._keys(decrypt)).reader(columns)

    def sql(self, query: str, *, decrypt: bool = True, **filter: Any) -> "RecordBatchReader":
        """Answers a query on the tables `jobs` and `attempts`. It can read files, so never pass it a stranger's."""
        with needs_extra("sql", "SQL"):
            from afterwork.archive.query.sql import answer
        return answer(self._context, query, parse_filter(**filter), self._keys(decrypt))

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

    def cancel(self, job_id: JobId, *, by: str | None = None) -> Job:
        """A waiting job is cancelled at once; a running one as soon as its worker has stopped it."""
        return unless_too_late(self.try_cancel(job_id, by=by))

    def try_cancel(self, job_id: JobId, *, by: str | None = None) -> Change:
        """Also says what became of the job, and raises no Conflict for one that has ended."""
        context, checked = self._context, parse_id(job_id)
        operation = context.operation("cancel", by, job_id=checked)
        asked = context.db.read(lambda tx: jobs.cancel_requested(tx, checked))
        changed = not asked and any(bulk.cancel_jobs(context, [checked], operation))
        job = self.get(checked)
        if not job.status.is_final:
            message = f"Job {checked} is still running, and was asked to stop. {MAY_STILL_COMPLETE}"
        elif not changed:
            message = f"Job {checked} cannot be cancelled, because it is already {job.status}."
        elif job.status == Status.CANCELLED:
            message = f"Cancelled {checked}."
        else:
            message = f"Job {checked} ended as {job.status} before it could be stopped."
        return Change(job, changed, message)

    def cancel_matching(self, *, dry_run: bool = False, by: str | None = None, **filter: Any) -> CancelResult:
        return bulk.cancel(self._scope(filter, "cancel"), dry_run=dry_run, by=by)

    def run_now(self, job_id: JobId, *, by: str | None = None) -> Job:
        """Makes a delayed or backing-off job due. It still waits for other jobs, for approval and for its key."""
        checked = parse_id(job_id)
        operation = self._context.operation("run_now", by, job_id=checked)

        def work(tx: Tx) -> list[Record]:
            waiting = [record for record, claimed in jobs.lock(tx, [checked]) if not claimed]
            for record in waiting:
                record.run_at = record.run_at and min(record.run_at, operation.at)
                tx.run(parked.reschedule_plan(record, self._context.clock.micros()))
                tx.dialect.notify(tx)
                journal.record(tx, operation, 1)
                describe_unfinished(tx, waiting)
            return waiting

        for record in self._context.db.write(work):
            return self._context.keyring.to_job(record)
        raise Conflict(f"Job {checked} is not waiting; it is {self.get(checked).status}.")

    def approve(self, job_id: JobId, *, by: str | None = None) -> Job:
        """Lets a job with `needs_approval` start, once nothing else holds it. The job keeps the approver's name."""
        checked = parse_id(job_id)
        operation = self._context.operation("approve", by, job_id=checked)

        def work(tx: Tx) -> bool:
            if approved := lifecycle.approve(tx, checked, operation.by, operation.at):
                journal.record(tx, operation, 1)
            return approved

        def approve_now() -> Job:
            approved, job = self._context.db.write(work), self.get(checked)
            if not approved:
                raise _not_approvable(job)
            return job

        if not self._enqueuer.mark_transaction():
            return approve_now()
        # What a framework's transaction rolls back must not have let the job start.
        record = self._enqueuer.uncommitted(checked)
        job = self._context.keyring.to_job(record) if record else self.get(checked)
        if job.status != Status.PENDING or job.approved_by or not job.needs_approval:
            raise _not_approvable(job)
        return job if self._enqueuer.defer(approve_now) else approve_now()

    async def aapprove(self, job_id: JobId, *, by: str | None = None) -> Job:
        return await self._enqueuer.off_loop(partial(self.approve, job_id, by=by))  # type: ignore[no-any-return]

    def retry(self, job_id: JobId, *, by: str | None = None) -> Job:
        """Makes a finished job pending again, whether it is archived or not."""
        return self._context.keyring.to_job(retry_one(self._context, "retry", parse_id(job_id), by, self.tasks))

    def retry_matching(
        self,
        *,
        rate: str | None = None,
        dry_run: bool = False,
        by: str | None = None,
        on_progress: OnProgress | None = None,
        **filter: Any,
    ) -> RetryResult:
        """Completed and cancelled jobs run again only when the filter names that status."""
        scope = self._scope(filter, "retry")
        return bulk.retry(scope, tasks=self.tasks, rate=rate, dry_run=dry_run, by=by, on_progress=on_progress)

    def erase(
        self,
        *,
        redact: bool = False,
        dry_run: bool = False,
        by: str | None = None,
        reason: str | None = None,
        on_progress: OnProgress | None = None,
        **filter: Any,
    ) -> EraseResult:
        """Removes matching jobs from every tier, or blanks their contents. Check `complete` on the result."""
        scope = self._scope(filter, "erase")
        return bulk.erase(scope, redact=redact, reason=reason, dry_run=dry_run, by=by, on_progress=on_progress)

    def export(self, path: str | os.PathLike[str], **options: Any) -> int:
        """Writes matching jobs to a .jsonl, .csv or .parquet file and a manifest, and returns how many."""
        return self.write_export(path, **options).exported

    def write_export(
        self,
        path: str | os.PathLike[str],
        *,
        plain_text: bool = False,
        decrypt: bool = True,
        by: str | None = None,
        on_progress: OnProgress | None = None,
        **filter: Any,
    ) -> ExportResult:
        """`export`, which also counts the encrypted jobs. They stay so, unless `plain_text` is set."""
        from afterwork.api.exports import Export

        return Export(self._context, parse_filter(**filter), self._keys(decrypt), plain_text).write(
            path, by, on_progress
        )

    def import_file(
        self,
        path: str | os.PathLike[str],
        *,
        queue: str | None = None,
        columns: Mapping[str, str] | None = None,
        date_order: DateOrder | None = None,
        dry_run: bool = False,
        by: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> ImportResult:
        """Adds the finished jobs of an export, or of another system's history. Doing it twice adds nothing."""
        from afterwork.transfer.import_ import Import, ImportOptions

        options = ImportOptions(queue, columns or {}, date_order)
        return Import(self._context, path, options, actor(by)).run(dry_run, on_progress)

    aget = to_async(get)
    alist = to_async(list)
    apage = to_async(page)
    acount = to_async(count)
    agroup = to_async(group)
    acancel = to_async(cancel)
    arun_now = to_async(run_now)
    aretry = to_async(retry)

    def _keys(self, decrypt: bool) -> Keyring:
        return self._context.keyring if decrypt else _NO_KEYS

    def _search(
        self, wanted: Filter, after: JobId | None, newest_first: bool, decrypt: bool, gaps: Gaps | None = None
    ) -> Search:
        start, keyring = None if after is None else parse_id(after), self._keys(decrypt)
        return Search(self._context, wanted, newest_first=newest_first, after=start, keyring=keyring, on_unread=gaps)

    def _scope(self, keys: Mapping[str, Any], verb: str) -> Scope:
        return Scope(self._context, bulk.required(parse_filter(**keys), verb))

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


def _not_approvable(job: Job) -> Conflict:
    was = f"{job.approved_by} has approved it" if job.approved_by else f"it is {job.status}"
    return Conflict(f"Job {job.id} cannot be approved: {was if job.needs_approval else 'it needs no approval'}.")
