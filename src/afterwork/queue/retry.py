"""Makes finished jobs pending again: one by id, or many by filter."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from uuid import UUID

import msgspec
from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.query.get import Hit, get_job
from afterwork.archive.query.scope import Scope
from afterwork.archive.query.search import in_batches
from afterwork.model.errors import Conflict, InvalidInput, JobNotFound
from afterwork.model.filter import TIMES
from afterwork.model.instants import to_datetime
from afterwork.model.job import FAILED_STATUSES, Status
from afterwork.model.matching import is_imported
from afterwork.model.record import NULL, Record
from afterwork.model.results import OnProgress, RetryResult
from afterwork.model.schedule import is_schedules
from afterwork.queue.debounce import both_keys
from afterwork.queue.imported import Imported
from afterwork.queue.insertion import Insertion
from afterwork.queue.task import Task
from afterwork.queue.unblocking import note_revived
from afterwork.store import attempted, journal, unique_keys
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx

_WHY_NOT = {
    "redacted": "was redacted, so its arguments are gone",
    "hold": "is under a hold that would then no longer match it",
    "unique_key": "has a unique key that an unfinished job holds",
    "no_task": "came from another system, and no task here has its name or alias (a command needs --app to see them)",
    "arguments": "came from another system, and its arguments are cut short or do not fit the task",
    "key": "came from another system, and its arguments are encrypted with a key that is not set",
}
Tasks = Iterable[Task[..., Any]]


class _KeyTaken(Exception):
    pass


def retry_one(context: ArchiveContext, action: str, job_id: str, by: str | None, tasks: Tasks = ()) -> Record:
    """A restore differs from a retry only in that the job must be archived."""
    operation = context.operation(action, by, job_id=job_id)
    while True:
        hit = get_job(context, job_id)
        if action == "restore" and hit.segment is None:
            raise JobNotFound(f"Job {job_id} is not in the archive; it is live, and {hit.record.status}.")
        if hit.record.finished_at is None:
            raise Conflict(f"Job {job_id} is still {hit.record.status}.")
        rerun = Rerun(context, dataclasses.replace(operation, queue=hit.record.queue), tasks=tasks)
        rerun.make_pending([hit])
        for why in rerun.result.skipped_because:
            raise Conflict(f"Job {job_id} cannot run again: it {_WHY_NOT[why]}.")
        if rerun.last:
            return rerun.last


class Rerun:
    def __init__(self, context: ArchiveContext, operation: Operation, *, interval: int = 0, tasks: Tasks = ()) -> None:
        """`interval` is the time between two jobs, in microseconds."""
        self._context = context
        self._operation = operation
        self._interval = interval
        self._imported = Imported(context, tasks)
        self._fitted: dict[str, Record] = {}
        self._replay: str | None = None
        self._note: Callable[[Sequence[Hit]], None] = lambda hits: None
        self._next_at = context.clock.micros()
        self.result = RetryResult(UUID(operation.id), dry_run=False)
        self.last: Record | None = None

    def matching(self, scope: Scope, *, dry_run: bool, on_progress: OnProgress | None = None) -> RetryResult:
        # Running a completed or cancelled job again is rarely meant, so the filter has to name that status.
        wanted = scope.wanted
        final = [status for status in wanted.status or FAILED_STATUSES if Status(status).is_final]
        if not final or is_schedules(wanted.queue):
            raise InvalidInput("Only finished jobs can be retried, and this filter matches none.")
        wanted = replace(wanted, status=tuple(map(str, final)))
        # Without its times, since "7d ago" is a new instant whenever the command is repeated.
        timeless = replace(wanted, **dict.fromkeys(TIMES))
        self._replay = hashlib.sha256(msgspec.json.encode(timeless)).hexdigest()[:12] if scope.by_filter else None
        self.result.dry_run = dry_run
        search = scope.search(wanted)
        self._note = scope.note
        for hits in in_batches(search):
            inside, _ = scope.split(hits)
            removal.until_taken(self._context, inside, self.make_pending, lambda hit: search.matches(hit.record))
            if on_progress:
                on_progress(self.result.retried, 0)
        if search.unreadable:
            self.result.skip("unreadable", search.unreadable)
        return self.result

    def make_pending(self, hits: Sequence[Hit]) -> list[Hit]:
        guard = Guard(self._context)

        def work(tx: Tx) -> tuple[list[Hit], list[Record], list[str]]:
            chosen, skipped = self._choose(tx, hits, guard)
            taken = chosen if self.result.dry_run else removal.take(tx, chosen)
            now = self._context.clock.micros()
            start = max(self._next_at, now)
            ready = [self._fitted.get(hit.record.id, hit.record) for hit in taken]
            records = [self._pending(record, start + place * self._interval) for place, record in enumerate(ready)]
            if records and not self.result.dry_run:
                note_revived(tx, [hit.record for hit in taken], now)
                if not tx.run(Insertion(self._context, tx, now).revive(records)):
                    raise _KeyTaken
                attempted.add(tx, records)
                journal.record(tx, self._operation, len(records))
            return removal.not_among(chosen, taken), records, skipped

        try:
            missed, records, skipped = (self._context.db.read if self.result.dry_run else self._context.db.write)(work)
        except _KeyTaken:
            return list(hits)
        for why in skipped:
            self.result.skip(why)
        if self.result.dry_run:
            chosen = {record.id for record in records}
            self._note([hit for hit in hits if hit.record.id in chosen])
        if records:
            self.last = records[-1]
            self._next_at = (self.last.run_at or 0) + self._interval
            self.result.retried += len(records)
            self.result.last_run_at = to_datetime(self.last.run_at)
        return missed

    def _choose(self, tx: Tx, hits: Sequence[Hit], guard: Guard) -> tuple[list[Hit], list[str]]:
        held = unique_keys.held(tx, [key for hit in hits for key in both_keys(hit.record.unique_key)])
        chosen, skipped, self._fitted = [], [], {}
        for hit in hits:
            record = hit.record
            if record.redacted:
                skipped.append("redacted")
            elif guard.holds_as_finished(record):
                skipped.append("hold")
            elif held.intersection(both_keys(record.unique_key)):
                skipped.append("unique_key")
            elif record.status == "completed" and record.replay and record.replay == self._replay:
                skipped.append("already_retried")
            elif is_imported(record) and not record.revivals and (why := self._fit(record, guard)):
                skipped.append(why)
            else:
                chosen.append(hit)
                held.update([record.unique_key] if record.unique_key else [])
        return chosen, skipped

    def _fit(self, record: Record, guard: Guard) -> str | None:
        """Why a job from another system cannot run here, if it cannot."""
        if isinstance(fitted := self._imported.fit(record), str):
            return fitted
        if fitted.payload != record.payload and guard.objection(record) == "hold" != guard.objection(fitted):
            return "hold"
        self._fitted[record.id] = fitted
        return None

    def _pending(self, record: Record, run_at: int) -> Record:
        attempts = record.attempts
        if attempts and record.result != NULL:
            attempts = (*attempts[:-1], replace(attempts[-1], result=str(record.result, "utf-8")))
        fresh = {"finished_at": None, "archived_at": None, "archived_by": None, "result": NULL, "spent": 0}
        kept = {"attempts": attempts, "revivals": record.revivals + 1, "replay": self._replay}
        return replace(record, status="pending", run_at=run_at, **fresh, **kept)
