"""`keep_at_least` and `delete_after = "never"`, which are stored in the database, and so bind every process."""

from collections.abc import Mapping
from datetime import timedelta

from afterwork.context import Context, actor
from afterwork.model.durations import format_duration
from afterwork.model.instants import span
from afterwork.store import guards, journal
from afterwork.store.guards import ALL_QUEUES
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


def floor_of(floors: Mapping[str, int], queue: str) -> int:
    return floors.get(queue, floors.get(ALL_QUEUES, 0))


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


def store_configured_guards(context: Context) -> None:
    def store_spared(tx: Tx) -> None:
        guards.bump_epoch(tx)
        guards.set_spared(tx, spared_with_configured(context, guards.read_spared(tx)))

    if spared_with_configured(context, {}):
        spared = context.db.read(guards.read_spared)
        if spared_with_configured(context, spared) != spared:
            context.db.write(store_spared)

    def store(tx: Tx) -> None:
        guards.bump_epoch(tx)
        stored = guards.read_floors(tx)
        for queue, floor in with_configured(context, stored).items():
            if stored.get(queue) != floor:
                _set(tx, context, stored, queue, floor, actor(None), "configuration")

    if with_configured(context, {}):
        current = context.db.read(guards.read_floors)
        if with_configured(context, current) != current:
            context.db.write(store)


def set_floor(context: Context, queue: str, keep_at_least: timedelta, by: str, reason: str | None) -> None:
    def store(tx: Tx) -> None:
        guards.bump_epoch(tx)
        _set(tx, context, guards.read_floors(tx), queue, span(keep_at_least), by, reason)

    context.db.write(store)


def _set(
    tx: Tx, context: Context, stored: Mapping[str, int], queue: str, floor: int, by: str, reason: str | None
) -> None:
    guards.set_floor(tx, queue, floor)
    change = {"from": floor_of(stored, queue), "to": floor}
    details = {key: format_duration(timedelta(microseconds=value)) for key, value in change.items()}
    journal.record(tx, Operation("floor", by, context.clock.micros(), queue, reason, details))
