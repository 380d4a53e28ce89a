"""`app.archive`: policies, archiving, restoring, purging and the journal."""

import builtins
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from afterwork.api import bulk
from afterwork.api.job_reads import JobId
from afterwork.api.jobs import Jobs
from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import floors
from afterwork.archive.integrity.checkpoint import make_checkpoint
from afterwork.archive.integrity.reconcile import Reconciliation
from afterwork.archive.integrity.rekey import rekey
from afterwork.archive.integrity.takeover import become_copy
from afterwork.archive.integrity.verify import verify
from afterwork.archive.query.scope import Scope
from afterwork.archive.retention.explain import explain
from afterwork.config.policy import ArchivalConfig, ArchivalPolicy, Policies
from afterwork.context import actor
from afterwork.model import results
from afterwork.model.async_wrappers import to_async
from afterwork.model.checkpoint import Checkpoint, FilePath, PublicKeys, public_keys, read_checkpoint
from afterwork.model.durations import Duration, parse_duration
from afterwork.model.errors import DatabaseUnavailable, InvalidInput, NotMigrated
from afterwork.model.filter import parse_filter
from afterwork.model.ids import parse_id
from afterwork.model.instants import Instant, span, to_datetime
from afterwork.model.job import Job
from afterwork.model.results import ArchiveEvent, ArchiveResult, ArchiveStats, OnProgress, Usage
from afterwork.model.text import MAX_COUNT, check_choice, check_int, check_literal, check_name
from afterwork.queue.lifecycle import correct_outcomes
from afterwork.queue.retry import retry_one
from afterwork.store import catalog, guards, journal
from afterwork.store.catalog import Totals
from afterwork.transfer.sources.passes import run_pass


class Archive:
    def __init__(self, context: ArchiveContext, jobs: Jobs) -> None:
        self._context = context
        self._jobs = jobs

    def set_policy(self, policy: ArchivalPolicy, queue: str | None = None) -> None:
        """Sets a queue's policy, or the default, in this process. It overrides afterwork.toml key by key."""
        context, nothing = self._context, ArchivalPolicy()
        default, queues = context.policies.default, dict(context.policies.queues)
        if queue is None:
            default = policy.over(context.settings.default_policy)
        else:
            name = check_literal(check_name(queue, "A queue name"))
            queues[name] = policy.over(context.settings.queue_policies.get(name, nothing))
        changed = Policies(default, queues)
        if policy.keep_at_most is not None:
            with suppress(NotMigrated, DatabaseUnavailable):
                floors.require_below_deadlines(changed, context.db.read(guards.read_floors))
        context.policies.default, context.policies.queues = default, queues
        if policy.keep_at_least is not None or policy.delete_after == "never":
            # This may run on import. A floor that cannot be stored yet is stored by migrate or a worker.
            with suppress(NotMigrated, DatabaseUnavailable):
                floors.store_configured_guards(context)

    def get_policy(self, queue: str | None = None) -> ArchivalPolicy:
        """The policy in force for a queue, or the default."""
        return self._context.policies.for_queue(queue)

    def set_config(self, config: ArchivalConfig) -> None:
        self._context.archival = config.over(self._context.settings.archival)

    def get_config(self) -> ArchivalConfig:
        return self._context.archival

    def run(
        self,
        *,
        policy: ArchivalPolicy | None = None,
        config: ArchivalConfig | None = None,
        queue: str | None = None,
        reason: str = "manual",
        by: str | None = None,
        dry_run: bool = False,
        max_batches: int | None = None,
        as_of: Instant | None = None,
        on_progress: OnProgress | None = None,
        on_event: Callable[[ArchiveEvent], object] | None = None,
    ) -> ArchiveResult:
        """Archives every eligible job. If one queue fails, the others are done before its error is raised."""
        if max_batches is not None:
            check_int(max_batches, "max_batches", 1, MAX_COUNT)
        scope = Scope(self._context, parse_filter(queue=queue))
        archiver = bulk.archiver_of(scope, policy=policy, config=config, reason=reason, as_of=as_of, by=by)
        if dry_run:
            return archiver.dry_run(max_batches)
        floors.store_configured_guards(self._context, by)
        result = archiver.result
        total = archiver.total(max_batches) if on_progress or on_event else 0
        reported = (0, total)

        def announce(kind: Any, **more: Any) -> None:
            if on_event:
                on_event(ArchiveEvent(kind, result.operation_id, *reported, **more))

        def report(total: int) -> None:
            nonlocal reported
            if reported != (reported := (result.jobs_archived, max(total, result.jobs_archived))):
                if on_progress:
                    on_progress(*reported)
                announce("progress")

        announce("started")
        archiver.run(lambda: report(total), lambda: False, max_batches)
        for error in archiver.failures.values():
            announce("failed", result=result, error=str(error))
            raise error
        report(0)  # other archivers may have done part of the total
        announce("completed", result=result)
        return result

    def run_scheduled_pass(self, *, by: str | None = None) -> results.PassResult:
        """Archives, moves between tiers, then deletes as configured. Check `ok` on the result."""
        return run_pass(self._context, actor(by))

    def list(self, **options: Any) -> builtins.list[Job]:
        """Archived jobs in the order of their ids. It takes what `jobs.find` takes."""
        return self._jobs.list(**options | {"archived": True})

    def restore(self, job_id: JobId, *, by: str | None = None) -> Job:
        """Makes an archived job pending again, with its attempts so far and a fresh budget of them."""
        return self._context.keyring.to_job(retry_one(self._context, "restore", parse_id(job_id), by, self._jobs.tasks))

    def purge(
        self,
        *,
        before: Instant | None = None,
        older_than: Duration | None = None,
        queue: str | None = None,
        status: str | Iterable[str] | None = None,
        reason: str | None = None,
        as_of: Instant | None = None,
        dry_run: bool = False,
        by: str | None = None,
        on_progress: OnProgress | None = None,
    ) -> results.PurgeResult:
        """Deletes the jobs that were archived before an instant, or longer ago than an age, from every tier."""
        scope = Scope(self._context, parse_filter(queue=queue, status=status))
        ages: dict[str, Any] = {"before": before, "older_than": older_than, "as_of": as_of}
        return bulk.purge(scope, reason=reason, dry_run=dry_run, by=by, on_progress=on_progress, **ages)

    def stats(self, queue: str | None = None) -> ArchiveStats:
        """Read from headers alone."""
        name = parse_filter(queue=queue).queue
        rows, last_run = self._context.db.read(lambda tx: (catalog.totals(tx), journal.last_at(tx, "archive")))
        rows = [row for row in rows if name in (None, row.queue)]

        def by(field: str) -> dict[str, Usage]:
            groups: dict[str, builtins.list[Totals]] = {}
            for row in rows:
                groups.setdefault(getattr(row, field), []).append(row)
            return {key: _usage(groups[key]) for key in sorted(groups)}

        if name:
            last_run = max((row.newest_archived for row in rows), default=None)
        return ArchiveStats(
            **vars(_usage(rows)),
            last_run_at=to_datetime(last_run),
            by_queue=by("queue"),
            by_tier=by("tier"),
            by_status=by("status"),
        )

    def history(
        self, *, limit: int | None = None, offset: int = 0, action: str | None = None
    ) -> builtins.list[results.JournalEntry]:
        """The journal, newest first."""
        window = (
            None if limit is None else check_int(limit, "limit", 0, MAX_COUNT),
            check_int(offset, "offset", 0, MAX_COUNT),
        )
        kind = None if action is None else check_choice(action, "action", journal.ACTIONS)
        return self._context.db.read(lambda tx: journal.latest(tx, *window, kind))

    def explain(self, queue: str | None = None) -> builtins.list[results.Life]:
        return explain(self._context, parse_filter(queue=queue).queue)

    def checkpoint(self) -> Checkpoint:
        """Pins the history as it is now. Keep `str()` of it where no one who can write to the database can."""
        return make_checkpoint(self._context)

    def verify(
        self,
        on_progress: OnProgress | None = None,
        *,
        against: Checkpoint | FilePath | None = None,
        public_key: PublicKeys = None,
    ) -> results.VerifyResult:
        """`against` is a checkpoint, its text or its file. `public_key` may be several, if the key was changed."""
        checkpoint = None if against is None else read_checkpoint(against)
        return verify(self._context, on_progress, checkpoint, public_keys(public_key))

    def reconcile(
        self,
        *,
        source: str | None = None,
        forget_missing: bool = False,
        as_copy: bool = False,
        new_ledger: bool = False,
        by: str | None = None,
    ) -> results.ReconcileResult:
        """Brings the database into step with its tiers. `source` names the database that this one replaces."""
        if not as_copy:
            return Reconciliation(self._context, actor(by), correct_outcomes).run(source, forget_missing, new_ledger)
        if source:
            raise InvalidInput("A database either replaces its source or is a copy of it; give only one of the two.")
        return become_copy(self._context, actor(by))

    def floors(self) -> dict[str, timedelta]:
        """`keep_at_least` by queue, with "*" for every other queue."""
        found = floors.with_configured(self._context, self._context.db.read(guards.read_floors))
        return {queue: timedelta(microseconds=floor) for queue, floor in sorted(found.items())}

    def set_floor(
        self, keep_at_least: Duration, queue: str | None = None, *, by: str | None = None, reason: str | None = None
    ) -> None:
        """The only way to lower a floor. It is journalled."""
        context, floor = self._context, parse_duration(keep_at_least, "keep_at_least")
        name = parse_filter(queue=queue).queue or guards.ALL_QUEUES
        if floor and name != guards.ALL_QUEUES:
            check_literal(name)
        if floors.with_configured(context, {}).get(name, 0) > span(floor):
            raise InvalidInput("The configuration would raise that floor again; lower its keep_at_least first.")
        stored = context.db.read(guards.read_floors)
        if span(floor) > floors.floor_of(stored, name):
            floors.require_below_deadlines(context.policies, stored | {name: span(floor)})
        operation = context.operation("floor", by, name, reason)
        context.db.write(lambda tx: floors.set_floor(tx, operation, span(floor)))
        context.tiers.try_sync()

    def rekey(self, *, by: str | None = None) -> int:
        """Encrypts every stored job that has an older key with the current one."""
        return rekey(self._context, actor(by))

    alist = to_async(list)
    astats = to_async(stats)
    ahistory = to_async(history)
    aexplain = to_async(explain)
    afloors = to_async(floors)
    acheckpoint = to_async(checkpoint)
    averify = to_async(verify)
    arun = to_async(run)
    arestore = to_async(restore)
    apurge = to_async(purge)


def _usage(rows: builtins.list[Totals]) -> Usage:
    stored, original = sum(row.stored_bytes for row in rows), sum(row.original_bytes for row in rows)
    jobs, segments = sum(row.jobs for row in rows), sum(row.segments for row in rows)
    return Usage(jobs, segments, stored, original, results.ratio(original, stored))
