"""How far retention is behind, worked out from the data alone, so that it shows when no worker runs."""

from collections.abc import Iterator
from uuid import UUID

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.retention.deadlines import Deadline, deadlines, last_met
from afterwork.archive.retention.routes import routes
from afterwork.model.instants import SECOND, span, to_datetime
from afterwork.model.job import FINAL_STATUSES, LOCAL
from afterwork.model.status import Lag
from afterwork.store import catalog, finished
from afterwork.store.catalog import Totals
from afterwork.store.transaction import Tx


def measure_lag(context: ArchiveContext) -> list[Lag]:
    """The worst lag of each step, queue and tier that is behind at all, worst first."""
    guard, totals = Guard(context), context.db.read(catalog.totals)
    worst: dict[tuple[str, str, str], Lag] = {}
    lags = [*_archiving(context, guard), *_moving(context, guard, totals), *_purging(context, guard, totals)]
    lags += _missed_deadlines(context, guard)
    for lag in sorted(lags, key=lambda lag: -lag.seconds):
        if lag.seconds > 0:
            worst.setdefault((lag.step, lag.queue, lag.tier), lag)
    return list(worst.values())


def held_past_deadline(context: ArchiveContext) -> dict[str, dict[str, int]]:
    held: dict[str, dict[str, int]] = {}
    for (step, queue), met in context.db.read(last_met).items() if context.policies.has_deadlines else ():
        if met.held:
            held.setdefault(queue, {})[step] = met.held
    return held


def _archiving(context: ArchiveContext, guard: Guard) -> Iterator[Lag]:
    for (queue, status), oldest in context.db.probe(finished.oldest).items():
        policy = context.policies.for_queue(queue)
        age, deleting = policy.age_for(status), policy.action == "delete"
        # A held job stays in such a queue for as long as the hold lasts.
        if age is not None and not (deleting and guard.may_hold(queue)):
            due = oldest + max(span(age), guard.floor(queue) if deleting else 0)
            if due < guard.now:
                job_id = context.db.probe(lambda tx: finished.id_at(tx, queue, status, oldest))  # noqa: B023
                yield Lag(
                    "archive",
                    queue,
                    LOCAL,
                    (guard.now - due) / SECOND,
                    to_datetime(oldest),
                    UUID(job_id) if job_id else None,
                )


def _moving(context: ArchiveContext, guard: Guard, totals: list[Totals]) -> Iterator[Lag]:
    ages = {tier: route.move_after for tier, route in routes(context.settings.tiers).items()}
    for row in totals if context.policies.default.enabled else ():
        if (age := ages.get(row.tier)) is not None:
            late = guard.now - row.oldest_archived - span(age)
            yield Lag("move", row.queue, row.tier, late / SECOND, to_datetime(row.oldest_archived))


def _purging(context: ArchiveContext, guard: Guard, totals: list[Totals]) -> Iterator[Lag]:
    overdue = {}
    for row in totals:
        age = context.policies.for_queue(row.queue).purge_age
        if age is not None and not guard.spares(row.queue) and row.oldest_archived < guard.now - span(age):
            overdue[row.queue] = span(age)
    for queue, kept in overdue.items():
        for page in catalog.pages(context.db, queue=queue, all_archived_until=guard.now - kept):
            for segment in guard.cleared(page).values():
                due = max(segment.archived_at + kept, segment.finished_max + guard.floor(queue))
                yield Lag("purge", queue, segment.tier, (guard.now - due) / SECOND, to_datetime(segment.archived_at))


def _missed_deadlines(context: ArchiveContext, guard: Guard) -> Iterator[Lag]:
    due = deadlines(context, guard.now)
    met = context.db.read(last_met) if due else {}
    for deadline in due:
        # Only reading a job tells whether it is held. What the last pass left, it left for a hold.
        last = met.get(deadline[:2]) if guard.may_hold(deadline.queue) else None
        since = last.deadline.before if last else -(1 << 62)
        for tier, oldest in _oldest_overdue(context, guard, deadline, since):
            yield Lag(deadline.step, deadline.queue, tier, (deadline.before - oldest) / SECOND, to_datetime(oldest))


def _oldest_overdue(context: ArchiveContext, guard: Guard, deadline: Deadline, since: int) -> Iterator[tuple[str, int]]:
    queue, before, redacting = deadline.queue, deadline.before, deadline.step == "redact"

    def live(tx: Tx) -> list[int | None]:
        return [finished.first_between(tx, queue, one.value, since, before - 1, redacting) for one in FINAL_STATUSES]

    yield from ((LOCAL, oldest) for oldest in context.db.probe(live) if oldest is not None)
    for page in catalog.pages(context.db, queue=queue, finished_before=before, skip_redacted=redacting):
        unheld = guard.cleared(page)
        for segment in page:
            if segment.id in unheld:
                yield segment.tier, segment.finished_min
            elif segment.finished_max >= since:
                yield segment.tier, max(segment.finished_min, since)
