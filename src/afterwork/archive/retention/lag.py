"""How far retention is behind, worked out from the data alone, so that it shows when no worker runs."""

from collections.abc import Iterator
from uuid import UUID

from afterwork.archive.deletion.guard import Gate
from afterwork.archive.retention.scheduled_pass import routes
from afterwork.context import Context
from afterwork.model.instants import SECOND, span, to_datetime
from afterwork.model.job import LOCAL
from afterwork.model.results import Lag
from afterwork.store import catalog, finished
from afterwork.store.catalog import Totals


def measure(context: Context) -> list[Lag]:
    """The worst lag of each step, queue and tier that is behind at all, worst first."""
    gate, totals = Gate(context), context.db.read(catalog.totals)
    worst: dict[tuple[str, str, str], Lag] = {}
    lags = [*_archiving(context, gate), *_moving(context, gate, totals), *_purging(context, gate, totals)]
    for lag in sorted(lags, key=lambda lag: -lag.seconds):
        if lag.seconds > 0:
            worst.setdefault((lag.step, lag.queue, lag.tier), lag)
    return list(worst.values())


def _archiving(context: Context, gate: Gate) -> Iterator[Lag]:
    for (queue, status), oldest in context.db.probe(finished.oldest).items():
        policy = context.policies.for_queue(queue)
        age, deleting = policy.age_for(status), policy.action == "delete"
        # A held job stays in such a queue for as long as the hold lasts.
        if age is not None and not (deleting and gate.may_hold(queue)):
            due = oldest + max(span(age), gate.floor(queue) if deleting else 0)
            if due < gate.now:
                job_id = context.db.probe(lambda tx: finished.id_at(tx, queue, status, oldest))  # noqa: B023
                yield Lag(
                    "archive",
                    queue,
                    LOCAL,
                    (gate.now - due) / SECOND,
                    to_datetime(oldest),
                    UUID(job_id) if job_id else None,
                )


def _moving(context: Context, gate: Gate, totals: list[Totals]) -> Iterator[Lag]:
    ages = {route.name: route.move_after for route in routes(context.settings.tiers)}
    for row in totals if context.policies.default.enabled else ():
        if (age := ages.get(row.tier)) is not None:
            late = gate.now - row.oldest_archived - span(age)
            yield Lag("move", row.queue, row.tier, late / SECOND, to_datetime(row.oldest_archived))


def _purging(context: Context, gate: Gate, totals: list[Totals]) -> Iterator[Lag]:
    overdue = {}
    for row in totals:
        age = context.policies.for_queue(row.queue).purge_age
        if age is not None and not gate.spares(row.queue) and row.oldest_archived < gate.now - span(age):
            overdue[row.queue] = span(age)
    for queue, kept in overdue.items():
        for page in catalog.pages(context.db, queue=queue, all_archived_until=gate.now - kept):
            for segment in gate.cleared(page).values():
                due = max(segment.archived_at + kept, segment.finished_max + gate.floor(queue))
                yield Lag("purge", queue, segment.tier, (gate.now - due) / SECOND, to_datetime(segment.archived_at))
