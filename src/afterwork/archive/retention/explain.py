"""Says in words what the configuration does with a finished job."""

from collections.abc import Iterable
from datetime import timedelta

from afterwork.archive.deletion.guard import Guard
from afterwork.context import Context
from afterwork.model.durations import format_duration
from afterwork.model.job import FINAL_STATUSES, LOCAL
from afterwork.model.results import Life
from afterwork.store import guards
from afterwork.store.guards import ALL_QUEUES


def explain(context: Context, queue: str | None) -> list[Life]:
    guard, stored = Guard(context), context.db.read(lambda tx: [*guards.read_floors(tx), *guards.read_spared(tx)])
    names = [queue] if queue else [*sorted({*context.policies.queues, *stored} - {ALL_QUEUES}), ALL_QUEUES]
    return [Life(name, status, _steps(context, name, status, guard)) for name in names for status in FINAL_STATUSES]


def policy_in_words(lives: Iterable[Life]) -> dict[str, dict[tuple[str, ...], list[str]]]:
    """By queue, each life with the statuses that share it."""
    queues: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for life in lives:
        queues.setdefault(life.queue, {}).setdefault(tuple(life.steps), []).append(life.status)
    return queues


def _steps(context: Context, queue: str, status: str, guard: Guard) -> list[str]:
    floor, spared = timedelta(microseconds=guard.floor(queue)), guard.spares(queue)
    policy, tiers = context.policies.for_queue(queue), context.settings.tiers
    age = policy.age_for(status)
    kept = [f"nothing may delete it until {format_duration(floor)} after it finished"] if floor else []
    if age is None:
        return [f"stays in the job tables for ever{'' if policy.enabled else ', as archiving is not enabled'}", *kept]
    if policy.action == "delete":
        return [f"deleted {format_duration(max(age, floor))} after it finished, without being archived", *kept]
    steps = [f"archived {format_duration(age)} after it finished"]
    tier, moved_after, purge_age = tiers[LOCAL], timedelta(), None if spared else policy.purge_age
    while tier.route.target and tier.route.move_after is not None:
        moved_after = max(moved_after, tier.route.move_after)
        if purge_age is not None and moved_after > max(purge_age, floor - age):
            break
        when = f"{format_duration(moved_after)} after it was archived" if moved_after else "at once"
        risk = ", or deleted if that is unreachable" if tier.route.on_unreachable == "delete" else ""
        steps.append(f"moved to {tier.route.target} {when}{risk}")
        tier = tiers[tier.route.target]
    if purge_age is not None:
        return [*steps, f"deleted {format_duration(purge_age)} after it was archived", *kept]
    ending = "kept for ever, and spared by purges" if spared else "kept until purged by hand"
    return [*steps, ending, *kept]
