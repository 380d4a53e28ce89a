"""Retries, cancels, erases, purges and archives the jobs of a scope: all that a filter matches, or those of a plan."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from afterwork.api.plans.privacy import forget_erased
from afterwork.archive.deletion import floors
from afterwork.archive.deletion.erase import Erasure
from afterwork.archive.deletion.purge import Purge
from afterwork.archive.query.scope import Scope
from afterwork.archive.query.search import in_batches
from afterwork.archive.retention.archive import Archiver
from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.context import Context, actor
from afterwork.model.durations import Duration, parse_duration, parse_rate
from afterwork.model.errors import InvalidInput
from afterwork.model.filter import Filter
from afterwork.model.instants import Instant, span, to_datetime, to_micros
from afterwork.model.job import Reason, Status
from afterwork.model.keys import optional
from afterwork.model.results import CancelResult, EraseResult, OnProgress, PurgeResult, RetryResult
from afterwork.model.text import check_choice
from afterwork.queue import lifecycle
from afterwork.queue.retry import Rerun, Tasks
from afterwork.store import journal
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


def required(wanted: Filter, verb: str) -> Filter:
    if wanted.is_empty:
        raise InvalidInput(f"Give a filter; {verb} will not take every job.")
    return wanted


def retry(
    scope: Scope,
    *,
    tasks: Tasks,
    dry_run: bool,
    by: str | None,
    on_progress: OnProgress | None,
    rate: str | None = None,
) -> RetryResult:
    details = scope.for_journal | ({"rate": rate} if rate else {})
    operation = scope.context.operation("retry", by, scope.wanted.queue, None, **details)
    rerun = Rerun(scope.context, operation, interval=parse_rate(rate).interval if rate else 0, tasks=tasks)
    return rerun.matching(scope, dry_run=dry_run, on_progress=on_progress)


def cancel(scope: Scope, *, dry_run: bool, by: str | None, on_progress: OnProgress | None = None) -> CancelResult:
    context, wanted, result = scope.context, scope.wanted, CancelResult(dry_run)
    unfinished = tuple(status for status in wanted.status or ("pending", "running") if not Status(status).is_final)
    if not unfinished or wanted.archived:
        raise InvalidInput("Only unfinished jobs can be cancelled, and this filter matches none.")
    operation = context.operation("cancel", by, wanted.queue, **scope.for_journal)
    search = scope.search(replace(wanted, status=unfinished, archived=False))
    for batch in in_batches(search):
        hits, _ = scope.split(batch)
        if dry_run:
            scope.note(hits)
            running = sum(hit.record.status == Status.RUNNING for hit in hits)
            counts = len(hits) - running, running
        else:
            counts = cancel_jobs(context, [hit.record.id for hit in hits], operation) if hits else (0, 0)
        result.cancelled += counts[0]
        result.stopping += counts[1]
        if on_progress:
            on_progress(result.cancelled + result.stopping, 0)
    search.require_all_read()
    return result


def cancel_jobs(context: Context, ids: Sequence[str], operation: Operation) -> tuple[int, int]:
    """Returns how many were cancelled, and how many were asked to stop."""

    def work(tx: Tx) -> tuple[int, int]:
        counts = lifecycle.cancel(tx, ids, context.clock.micros())
        if any(counts):
            journal.record(tx, operation, sum(counts))
        return counts

    return context.db.write(work)


def erase(
    scope: Scope,
    *,
    dry_run: bool,
    by: str | None,
    on_progress: OnProgress | None,
    redact: bool = False,
    reason: str | None = None,
) -> EraseResult:
    context = scope.context
    operation = context.operation("redact" if redact else "erase", by, scope.wanted.queue, reason, **scope.for_journal)
    result = Erasure(context, scope, operation, dry_run).run(on_progress)
    if not dry_run:
        forget_erased(context, scope.wanted, but=scope.plan_id)
    return result


def purge(
    scope: Scope,
    *,
    dry_run: bool,
    by: str | None,
    on_progress: OnProgress | None,
    as_of: Instant | None,
    before: Instant | None = None,
    older_than: Duration | None = None,
    reason: str | None = None,
) -> PurgeResult:
    if (before is None) == (older_than is None):
        raise InvalidInput("A purge needs either before= (an instant) or older_than= (an age).")
    context, wanted = scope.context, scope.wanted
    if not all(Status(one).is_final for one in wanted.status):
        raise InvalidInput("The archive holds only finished jobs, so a purge takes only final statuses.")
    operation = context.operation("purge", by, wanted.queue, reason or "manual", **{"before": None} | wanted.outline())
    now = operation.at if as_of is None else min(operation.at, to_micros(as_of, "as_of"))
    age = None if older_than is None else span(parse_duration(older_than, "older_than"))
    cutoff = to_micros(before, "before") if age is None else now - age
    cutoff = cutoff if as_of is None else min(cutoff, now + 1)
    operation.details["before"] = to_datetime(cutoff)
    purging = Purge(context, operation, dry_run=dry_run, as_of=now, scope=scope)
    selection: dict[str, Any] = {"queue": wanted.queue, "statuses": wanted.status, "archived_until": cutoff - 1}
    if not dry_run:
        floors.store_configured_guards(context, by)
    result = purging.run(lambda _: cutoff - 1, on_progress=on_progress, **selection)
    if not dry_run:
        purging.delete_old_objects()
    return result


def archiver_of(
    scope: Scope,
    *,
    by: str | None,
    as_of: Instant | None,
    policy: ArchivalPolicy | None,
    config: ArchivalConfig | None,
    reason: str = "manual",
) -> Archiver:
    why = check_choice(reason, "reason", Reason).value
    rules: dict[str, Any] = {"policy": policy, "config": config, "as_of": optional(to_micros)(as_of, "as_of")}
    return Archiver(scope.context, reason=why, by=actor(by), queue=scope.wanted.queue, **rules)
