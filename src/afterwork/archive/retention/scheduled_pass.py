"""The scheduled pass: archive, move between tiers, then delete as configured."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.floors import refused_deadlines, store_configured_guards
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.deletion.purge import Purge
from afterwork.archive.query.search import Search, in_batches
from afterwork.archive.retention.archive import Archiver
from afterwork.archive.retention.batch_summaries import SummarySweep
from afterwork.archive.retention.deadlines import DEADLINE_KEYS, Met, Sweep, deadlines, store_met
from afterwork.archive.retention.garbage import collect_garbage
from afterwork.archive.retention.index import add_summary
from afterwork.archive.retention.last_pass import record_pass
from afterwork.archive.retention.merge import Groups, objects_to_merge, objects_to_move
from afterwork.archive.retention.move import Move, Overtaken
from afterwork.archive.retention.routes import routes
from afterwork.model.errors import AfterworkError, DatabaseUnavailable, OutOfStep, SegmentMissing, TierUnavailable
from afterwork.model.filter import Filter
from afterwork.model.instants import span
from afterwork.model.results import PassResult, SourceResult
from afterwork.model.segment import Segment
from afterwork.store import activity, catalog, finished, logs, meta, plans, request_keys, unique_keys, workers
from afterwork.store.journal import Operation

WORKERS = "worker_pool"  # who the journal names for a pass that no person asked for
REASON = "automatic"

Take = Callable[[], list[SourceResult]]

_LOG_BATCH = 5000


def run_pass(
    context: ArchiveContext, by: str, should_stop: Callable[[], bool] = lambda: False, take: Take = list
) -> PassResult:
    context.db.require_queue("run a retention pass")
    return _Pass(context, by, should_stop, take).run()


class _Pass:
    """Each step fails alone: its error is logged and reported, and the next step runs."""

    def __init__(self, context: ArchiveContext, by: str, should_stop: Callable[[], bool], take: Take) -> None:
        self._take = take
        self._context = context
        self._by = by
        self._should_stop = should_stop
        self._result = PassResult()
        self._unreachable = context.tiers.check()
        self._in_step = True  # with its tiers. A database that is not only archives, into its own tables.
        self._now = context.db.now()

    def run(self) -> PassResult:
        started, context = time.monotonic(), self._context
        store_configured_guards(context)
        for error in self._unreachable.values():
            self._fail(str(error), logging.CRITICAL)
        steps = [
            self._sync,
            self._take_from_sources,
            self._meet_deadlines,
            self._archive,
            self._merge,
            self._index,
            self._move,
            self._delete_expired,
            self._purge,
            self._collect,
            self._forget_batches,
            self._prune,
            self._sync,
        ]
        for step in steps:
            if not self._should_stop() and (self._in_step or step in (self._archive, self._prune)):
                with self._isolated():
                    step()
        if not self._should_stop():
            context.db.write(lambda tx: record_pass(tx, self._now, self._result.errors))
        context.log.flush()
        self._result.duration = timedelta(seconds=time.monotonic() - started)
        return self._result

    def _take_from_sources(self) -> None:
        for source in self._take():
            self._result.jobs_taken += source.taken
            if source.error:
                self._fail(source.error)
            self._now = self._context.db.now()

    def _meet_deadlines(self) -> None:
        context, result, met = self._context, self._result, []
        for refusal in refused_deadlines(context).values():
            self._fail(refusal)
        due = [one for one in deadlines(context, self._now) if context.policies.for_queue(one.queue).enabled]
        if not due:
            return
        guard = Guard(context, in_step=True)
        for deadline in due:
            rule = DEADLINE_KEYS[deadline.step]
            sweep = Sweep(context, guard, deadline, self._operation(deadline.step, deadline.queue, {"rule": rule}))
            with self._isolated(prefix := f"The {rule} of queue {deadline.queue} is not met: "):
                if sweep.run(self._should_stop):
                    met.append(Met(deadline, sweep.held))
            result.jobs_deleted += sweep.done if deadline.step == "delete" else 0
            result.jobs_redacted += sweep.done if deadline.step == "redact" else 0
            result.jobs_kept += sweep.held
            for error in sweep.errors:
                self._fail(f"{prefix}{error}", logging.CRITICAL)
        context.db.write(lambda tx: store_met(tx, met, due))

    def _sync(self) -> None:
        self._in_step = False
        for name, error in self._context.tiers.sync(without=self._unreachable).items():
            self._unreachable[name] = error
            self._fail(str(error), logging.CRITICAL)
        self._in_step = True

    def _archive(self) -> None:
        archiver = Archiver(self._context, reason=REASON, by=self._by)
        archived = archiver.run(lambda: None, self._should_stop)
        self._result.jobs_archived = archived.jobs_archived
        self._result.schedules_archived = archived.schedules_archived
        for queue, error in archiver.failures.items():
            self._fail(f"Archiving queue {queue} failed: {error}")
        self._now = self._context.db.now()

    def _merge(self) -> None:
        for name in self._context.settings.tiers.keys() - self._unreachable.keys():
            if not self._context.tiers[name].object_bytes:  # files are merged as more is moved into them
                with self._isolated():
                    for merge in self._copy_into(name, objects_to_merge(self._context, name)):
                        self._result.segments_merged += len(merge.copied)

    def _index(self) -> None:
        for header in catalog.headers(self._context.db, without_summary=True):
            if self._should_stop():
                return
            if header.tier not in self._unreachable:
                # A body that is gone was moved meanwhile; if it was lost, moving it and `verify` say so.
                with self._isolated(), suppress(SegmentMissing):
                    add_summary(self._context, header)

    def _move(self) -> None:
        for source, route in routes(self._context.settings.tiers).items():
            if self._context.policies.default.enabled and source not in self._unreachable:
                target, until = route.target or "", self._now - span(route.move_after or timedelta())
                with self._isolated():
                    if target not in self._unreachable:
                        self._move_on(source, target, until)
                if self._in_step and target in self._unreachable and route.on_unreachable == "delete":
                    self._drop(source, target, until)

    def _move_on(self, source: str, target: str, until: int) -> None:
        operation = self._operation("move", None, {"from": source, "to": target})
        objects = objects_to_move(self._context, source, self._context.tiers[target], until)
        for move in self._copy_into(target, objects, operation):
            self._result.jobs_moved += sum(one.count.jobs for one in move.copied if one.tier != target)

    def _copy_into(self, target: str, objects: Iterable[Groups], operation: Operation | None = None) -> Iterator[Move]:
        for groups in objects:
            if self._should_stop():
                return
            move = Move(self._context, self._context.tiers[target], groups)
            try:
                move.run(operation)
            except Overtaken:
                continue
            for error in move.damaged:
                self._fail(str(error), logging.CRITICAL)
            yield move

    def _drop(self, source: str, target: str, until: int) -> None:
        operation = self._operation("drop", None, {"from": source, "unreachable": target})
        purge = Purge(self._context, operation, in_step=True)
        tiers, later = self._context.settings.tiers, [target]
        while following := tiers[later[-1]].route.target:
            later.append(following)

        def never_left(page: list[Segment]) -> list[Segment]:
            # A job that was redacted or encrypted again is only passing through, and had been safe further on.
            returned = self._context.db.read(meta.returned)
            marks = [returned[tier] for tier in later if tier in returned]
            return [segment for segment in page if all(segment.archived_min > mark for mark in marks)]

        dropped = purge.run(
            lambda _: until, tier=source, all_archived_until=until, should_stop=self._should_stop, narrow=never_left
        )
        self._result.jobs_dropped += dropped.jobs_purged
        self._result.jobs_kept += dropped.jobs_kept
        if dropped.jobs_purged:
            message = f"{dropped.jobs_purged:,} job(s) were deleted, because tier {target} is unreachable"
            self._fail(f'{message} and on_unreachable is "delete".', logging.CRITICAL)

    def _delete_expired(self) -> None:
        context, guard = self._context, Guard(self._context, in_step=True)
        operations: dict[str, Operation] = {}
        for (queue, status), oldest in context.db.probe(finished.oldest).items():
            policy = context.policies.for_queue(queue)
            age = policy.age_for(status)
            if policy.action != "delete" or age is None:
                continue
            before = self._now - max(span(age), guard.floor(queue)) + 1
            expired = Filter(queue=queue, status=(status,), finished_before=before, archived=False)
            operation = operations.setdefault(queue, self._operation("delete", queue, {}))
            with self._isolated(f"Deleting from queue {queue} failed: "):
                for hits in in_batches(Search(context, expired) if oldest < before else ()):
                    if self._should_stop():
                        return
                    taken, kept = guard.destroy_jobs(operation, hits)
                    self._result.jobs_deleted += len(taken)
                    self._result.jobs_kept += len(kept)

    def _purge(self) -> None:
        policies = self._context.policies

        def until_for(queue: str) -> int | None:
            age = policies.for_queue(queue).purge_age
            return None if age is None else self._now - span(age)

        cutoffs = [until for queue in ("*", *policies.queues) if (until := until_for(queue)) is not None]
        if cutoffs:
            purge = Purge(self._context, self._operation("purge", None, {}), in_step=True)
            purged = purge.run(until_for, archived_until=max(cutoffs), should_stop=self._should_stop)
            self._result.jobs_purged += purged.jobs_purged
            self._result.jobs_kept += purged.jobs_kept
            for error in purged.errors:
                self._fail(error)

    def _collect(self) -> None:
        for error in collect_garbage(self._context, self._should_stop).errors:
            self._fail(error, logging.CRITICAL)

    def _forget_batches(self) -> None:
        SummarySweep(self._context, self._now, self._should_stop).run()

    def _prune(self) -> None:
        database, kept = self._context.db, self._context.settings.passes.log_retention
        database.write(lambda tx: activity.prune(tx, self._now))
        database.write(workers.prune)
        unique_keys.prune(database)
        database.write(lambda tx: plans.prune(tx, self._now))
        database.write(lambda tx: request_keys.prune(tx, self._now))
        while kept is not None and not self._should_stop():
            deleted = database.write(lambda tx: logs.delete_some(tx, self._now - span(kept), _LOG_BATCH))
            self._result.logs_deleted += deleted
            if deleted < _LOG_BATCH:
                return

    def _operation(self, action: str, queue: str | None, details: dict[str, str]) -> Operation:
        return Operation(action, self._by, self._now, queue, REASON, details)

    @contextmanager
    def _isolated(self, prefix: str = "") -> Iterator[None]:
        try:
            yield
        except DatabaseUnavailable:
            raise
        except OutOfStep as error:
            self._in_step = False
            self._fail(str(error), logging.CRITICAL)
        except TierUnavailable as error:
            self._unreachable[error.tier or ""] = error
            self._fail(str(error), logging.CRITICAL)
        except AfterworkError as error:
            self._fail(f"{prefix}{error}")

    def _fail(self, message: str, level: int = logging.ERROR) -> None:
        if message not in self._result.errors:
            self._result.errors.append(message)
            self._context.log.note(level, "archive", message)
