"""`app.jobs`: changes to one job or many, live or archived."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from afterwork.api import bulk
from afterwork.api.job_reads import JobId, JobReads
from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.scope import Scope
from afterwork.context import actor
from afterwork.model.async_wrappers import to_async
from afterwork.model.errors import ConfigError, Conflict, InvalidInput, unknown_name
from afterwork.model.filter import parse_filter
from afterwork.model.ids import parse_id
from afterwork.model.instants import DateOrder
from afterwork.model.job import Job, Status
from afterwork.model.record import Record
from afterwork.model.reports import MAY_STILL_COMPLETE, unless_too_late
from afterwork.model.results import (
    CancelResult,
    Change,
    EraseResult,
    ExportResult,
    ImportResult,
    OnProgress,
    RetryResult,
)
from afterwork.model.text import MAX_NAME_LENGTH
from afterwork.queue import lifecycle
from afterwork.queue.enqueue import Enqueuer
from afterwork.queue.retry import retry_one
from afterwork.queue.task import Task
from afterwork.store import jobs, journal, parked, request_keys
from afterwork.store.transaction import Tx
from afterwork.store.waits import describe_unfinished


class Jobs(JobReads):
    def __init__(self, context: ArchiveContext, tasks: Mapping[str, Task[..., Any]], enqueuer: Enqueuer) -> None:
        super().__init__(context)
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

    def task_named(self, name: str) -> Task[..., Any]:
        self.require_tasks()
        if name not in self._tasks:
            raise InvalidInput(unknown_name("task", str(name)[:MAX_NAME_LENGTH], self._tasks))
        return self._tasks[name]

    def enqueue(self, task: str, payload: Mapping[str, Any], *, by: str | None = None, **options: Any) -> Job:
        """Enqueues on a person's behalf, so the journal records it. `options` are those of `using`."""
        return self.try_enqueue(task, payload, by=by, **options).job

    def try_enqueue(
        self, task: str, payload: Mapping[str, Any], *, by: str | None = None, once: str | None = None, **options: Any
    ) -> Change:
        """Also says whether a job was added. For a day, a second call with the same `once` adds none."""
        target = self.task_named(task)
        if options.get("connection") is not None:
            raise InvalidInput("jobs.enqueue commits by itself; to join a transaction, use task.using(connection=...).")
        if options.get("batch") is not None:
            raise InvalidInput("jobs.enqueue commits by itself; to add to a batch, use task.using(batch=...).")
        record = target.using(**options).new_record(payload)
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

        if not self._enqueuer.transactions.mark():
            return approve_now()
        # What a framework's transaction rolls back must not have let the job start.
        record = self._enqueuer.uncommitted(checked)
        job = self._context.keyring.to_job(record) if record else self.get(checked)
        if job.status != Status.PENDING or job.approved_by or not job.needs_approval:
            raise _not_approvable(job)
        return job if self._enqueuer.transactions.defer(approve_now) else approve_now()

    async def aapprove(self, job_id: JobId, *, by: str | None = None) -> Job:
        return await self._enqueuer.off_loop(partial(self.approve, job_id, by=by))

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

        export = Export(self._context, parse_filter(**filter), self._context.keys(decrypt), plain_text)
        return export.write(path, by, on_progress)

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

    acancel = to_async(cancel)
    arun_now = to_async(run_now)
    aretry = to_async(retry)

    def _scope(self, keys: Mapping[str, Any], verb: str) -> Scope:
        return Scope(self._context, bulk.required(parse_filter(**keys), verb))


def _not_approvable(job: Job) -> Conflict:
    was = f"{job.approved_by} has approved it" if job.approved_by else f"it is {job.status}"
    return Conflict(f"Job {job.id} cannot be approved: {was if job.needs_approval else 'it needs no approval'}.")
