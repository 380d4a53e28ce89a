"""`keep_at_least` and `delete_after = "never"`, which are stored in the database, and so bind every process."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import timedelta

from afterwork.config.policy import Policies
from afterwork.context import Context
from afterwork.model.durations import format_duration
from afterwork.model.errors import ConfigError
from afterwork.model.instants import span
from afterwork.store import guards, journal
from afterwork.store.guards import ALL_QUEUES
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


def floor_of(floors: Mapping[str, int], queue: str) -> int:
    return floors.get(queue, floors.get(ALL_QUEUES, 0))


def is_spared(spared: Mapping[str, bool], queue: str) -> bool:
    return spared.get(queue, spared.get(ALL_QUEUES, False))


def with_configured(context: Context, stored: Mapping[str, int]) -> dict[str, int]:
    """The stored floors, raised by the configured ones. Configuration never lowers one."""
    policies = {ALL_QUEUES: context.policies.default, **context.policies.queues}
    return dict(stored) | {
        queue: max(span(policy.keep_at_least), floor_of(stored, queue))
        for queue, policy in policies.items()
        if policy.keep_at_least is not None
    }


def spared_with_configured(context: Context, stored: Mapping[str, bool]) -> dict[str, bool]:
    """Whether purges spare each queue. Only a `delete_after` that is written for it changes that."""
    policies = {ALL_QUEUES: context.policies.default, **context.policies.queues}
    return dict(stored) | {
        queue: policy.delete_after == "never" for queue, policy in policies.items() if "delete_after" in policy.given
    }


def refused_deadlines(context: Context, queues: Iterable[str] = ()) -> dict[str, str]:
    """By queue, why its `keep_at_most` cannot stand beside the floors and the "never" that are stored."""
    if not context.policies.has_deadlines:
        return {}
    stored = context.db.read(lambda tx: (guards.read_floors(tx), guards.read_spared(tx)))
    floors, spared = with_configured(context, stored[0]), spared_with_configured(context, stored[1])
    return deadline_refusals(context.policies, floors, spared, queues)


def deadline_refusals(
    policies: Policies, floors: Mapping[str, int], spared: Mapping[str, bool], queues: Iterable[str] = ()
) -> dict[str, str]:
    refusals = {}
    for queue in sorted({ALL_QUEUES, *policies.queues, *floors, *spared, *queues}):
        # A queue's own deadline overrides a "never" that it only inherits.
        own = queue in policies.queues and "keep_at_most" in policies.queues[queue].given
        never = spared.get(queue, not own and spared.get(ALL_QUEUES, False))
        floor = timedelta(microseconds=floor_of(floors, queue))
        if refusal := policies.deadline_refusal(None if queue == ALL_QUEUES else queue, floor, never):
            refusals[queue] = refusal
    return refusals


def require_below_deadlines(policies: Policies, floors: Mapping[str, int]) -> None:
    for refusal in deadline_refusals(policies, floors, {}).values():
        raise ConfigError(refusal)


def store_configured_guards(context: Context, by: str | None = None) -> None:
    """Stores, and journals, the floors and the "never" of this process's configuration."""

    def changes(tx: Tx) -> tuple[dict[str, int], dict[str, bool]]:
        floors, spared = guards.read_floors(tx), guards.read_spared(tx)
        return (
            dict(with_configured(context, floors).items() - floors.items()),
            dict(spared_with_configured(context, spared).items() - spared.items()),
        )

    def store(tx: Tx) -> None:
        guards.bump_epoch(tx)
        (floors, spared), before = changes(tx), guards.read_spared(tx)
        for queue, floor in floors.items():
            set_floor(tx, context.operation("floor", by, queue, "configuration"), floor)
        guards.set_spared(tx, before | spared)
        for queue, never in spared.items():
            if never != is_spared(before, queue):
                journal.record(tx, context.operation("spare", by, queue, "configuration", spared=never))

    if (with_configured(context, {}) or spared_with_configured(context, {})) and any(context.db.read(changes)):
        context.db.write(store)


def set_floor(tx: Tx, operation: Operation, floor: int) -> None:
    guards.bump_epoch(tx)
    queue = operation.queue or ALL_QUEUES
    change = {"from": floor_of(guards.read_floors(tx), queue), "to": floor}
    guards.set_floor(tx, queue, floor)
    details = {key: format_duration(timedelta(microseconds=value)) for key, value in change.items()}
    journal.record(tx, replace(operation, details=details))
