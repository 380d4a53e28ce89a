"""Retries, cancels and erases the jobs of a scope: all that a filter matches, or those of a plan."""

from collections.abc import Sequence

from msgspec.structs import replace

from afterwork.api.plans.privacy import forget_erased
from afterwork.archive.deletion.erase import Erasure
from afterwork.archive.query.scope import Scope
from afterwork.archive.query.search import in_batches
from afterwork.context import Context
from afterwork.model.durations import parse_rate
from afterwork.model.errors import InvalidInput
from afterwork.model.filter import Filter
from afterwork.model.job import Status
from afterwork.model.results import CancelResult, EraseResult, OnProgress, RetryResult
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
