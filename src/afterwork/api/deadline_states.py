"""Puts each configured deadline together with what is late for it, held past it or in its way."""

from collections.abc import Mapping
from typing import Any

from afterwork.archive.retention.deadlines import DEADLINE_KEYS
from afterwork.config.policy import Policies
from afterwork.model.status import DeadlineState, Lag
from afterwork.store.guards import ALL_QUEUES


def deadline_states(
    policies: Policies, refused: Mapping[str, str], lags: list[Lag], held: Mapping[str, Mapping[str, int]]
) -> list[DeadlineState]:
    """`lags` has the worst first."""
    named, found = sorted({*policies.queues, *refused} - {ALL_QUEUES}), []

    def listed_as(queue: str) -> str:
        return queue if queue in named else ALL_QUEUES

    step: Any
    for name in (*named, ALL_QUEUES):
        policy = policies.for_queue(name)
        for step, key in DEADLINE_KEYS.items():
            if (after := getattr(policy, key)) is not None:
                kept = sum(steps.get(step, 0) for queue, steps in held.items() if listed_as(queue) == name)
                lag = next((one for one in lags if one.step == step and listed_as(one.queue) == name), None)
                refusal = refused.get(name) if step == "delete" else None
                obstacle = refusal if policy.enabled else "Archiving is not enabled, so no pass acts on it."
                found.append(DeadlineState(name, step, after, kept, lag, obstacle))
    return found
