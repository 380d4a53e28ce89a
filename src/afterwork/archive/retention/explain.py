"""Says in words what the configuration does with a finished job."""

from collections.abc import Iterable, Iterator
from datetime import timedelta

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.floors import refused_deadlines
from afterwork.archive.deletion.guard import Guard
from afterwork.config.policy import ArchivalPolicy
from afterwork.model.durations import format_duration
from afterwork.model.job import FINAL_STATUSES, LOCAL
from afterwork.model.results import Life
from afterwork.store import catalog, guards
from afterwork.store.guards import ALL_QUEUES


def explain(context: ArchiveContext, queue: str | None) -> list[Life]:
    guard, stored = Guard(context), context.db.read(lambda tx: [*guards.read_floors(tx), *guards.read_spared(tx)])
    names = [queue] if queue else [*sorted({*context.policies.queues, *stored} - {ALL_QUEUES}), ALL_QUEUES]
    refused, totals = refused_deadlines(context, names), context.db.read(catalog.totals)
    archived = {(row.queue if queue or row.queue in names else ALL_QUEUES, row.status) for row in totals}
    return [
        Life(name, status, _steps(context, name, status, guard, refused.get(name), (name, status) in archived))
        for name in names
        for status in FINAL_STATUSES
    ]


def policy_in_words(lives: Iterable[Life]) -> dict[str, dict[tuple[str, ...], list[str]]]:
    """By queue, each life with the statuses that share it."""
    queues: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for life in lives:
        queues.setdefault(life.queue, {}).setdefault(tuple(life.steps), []).append(life.status)
    return queues


def _steps(
    context: ArchiveContext, queue: str, status: str, guard: Guard, refusal: str | None, archived: bool
) -> list[str]:
    floor, spared = timedelta(microseconds=guard.floor(queue)), guard.spares(queue)
    policy = context.policies.for_queue(queue)
    age, purge_age = policy.age_for(status), None if spared else policy.purge_age
    most = policy.keep_at_most if policy.enabled and not refusal else None
    if purge_age is not None:
        ending = [f"deleted {format_duration(purge_age)} after it was archived"]
    elif most is None:
        ending = ["kept for ever, and spared by purges" if spared else "kept until purged by hand"]
    else:
        ending = []
    if age is None or (most is not None and most <= age):
        ever = " for ever" if most is None else ""
        steps = [f"stays in the job tables{ever}{'' if policy.enabled else ', as archiving is not enabled'}"]
    elif policy.action == "delete":
        steps = [f"deleted {format_duration(max(age, floor))} after it finished, without being archived"]
        if archived and ending:
            steps.append(f"but one that is archived already is {ending[0]}")
            steps[-1] += "; keep_at_most would reach it" if most is None else ""
    else:
        stays = [] if purge_age is None else [max(purge_age, floor - age)]
        stays += [] if most is None else [most - age]
        steps = [
            f"archived {format_duration(age)} after it finished",
            *_moves(context, min(stays, default=None)),
            *ending,
        ]
    kept = [f"nothing may delete it until {format_duration(floor)} after it finished"] if floor else []
    return [*steps, *_deadlines(policy, refusal), *kept]


def _moves(context: ArchiveContext, stay: timedelta | None) -> Iterator[str]:
    tiers = context.settings.tiers
    tier, moved_after = tiers[LOCAL], timedelta()
    while tier.route.target and tier.route.move_after is not None:
        moved_after = max(moved_after, tier.route.move_after)
        if stay is not None and moved_after > stay:
            return
        when = f"{format_duration(moved_after)} after it was archived" if moved_after else "at once"
        risk = ", or deleted if that is unreachable" if tier.route.on_unreachable == "delete" else ""
        yield f"moved to {tier.route.target} {when}{risk}"
        tier = tiers[tier.route.target]


def _deadlines(policy: ArchivalPolicy, refusal: str | None) -> Iterator[str]:
    if not policy.enabled:
        if policy.redact_after is not None or policy.keep_at_most is not None:
            yield "its deadlines are not met, as no pass acts on it"
        return
    anywhere = "after it finished, wherever it lies, unless a hold keeps it"
    if policy.redact_after is not None:
        tags = f", but for its tags of the kind {' or '.join(policy.keep_tags)}," if policy.keep_tags else ""
        yield f"redacted{tags} {format_duration(policy.redact_after)} {anywhere}"
    if refusal:
        yield f"not deleted by its deadline: {refusal[0].lower()}{refusal[1:-1]}"
    elif policy.keep_at_most is not None:
        yield f"deleted {format_duration(policy.keep_at_most)} {anywhere}"
