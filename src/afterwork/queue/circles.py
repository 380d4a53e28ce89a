"""Keeps jobs from waiting for each other for ever.

A new job can wait only for older ones, so a circle needs a job that others wait for already: one that joins a batch
with a follow-up, or one that runs again. In an ordered key, a job also waits for all that stand before it.
"""

from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter

from afterwork.model.errors import InvalidInput
from afterwork.model.record import Record
from afterwork.store import dependencies, limit_keys
from afterwork.store.transaction import Tx

# How far it looks, so that no enqueue has to read a whole fan-out or chain.
_MOST_FOLLOWERS, _MOST_STEPS = 1000, 50


def followers(tx: Tx, ids: Collection[str]) -> set[str]:
    """The jobs and batches that wait for these, directly or through others."""
    found: set[str] = set()
    latest, room = set(ids), _MOST_FOLLOWERS + len(ids)
    for _ in range(_MOST_STEPS):
        waiting = dependencies.some_dependents(tx, latest, room)
        latest = {one for record in waiting for one in (record.id, record.batch_id) if one} - found
        found |= latest
        if not latest or (room := room - len(waiting)) <= 0:
            break
    return found


def refuse_circle(records: Sequence[Record], followers_of: dict[str, set[str]]) -> None:
    """`followers_of` has the stored batches that these jobs join."""
    graph = TopologicalSorter[str]()
    for batch_id, waiting in followers_of.items():
        for one in waiting:
            graph.add(one, batch_id)
    for record in records:
        graph.add(record.id, *record.depends_on)
        if record.batch_id:
            graph.add(record.batch_id, record.id)
    try:
        graph.prepare()
    except CycleError:
        raise InvalidInput(
            "A member cannot wait for a job or batch that waits for the member's own batch, so nothing was enqueued."
        ) from None


def places_ahead(tx: Tx, records: Sequence[Record]) -> dict[str, int]:
    """By lane: the place just before the first job that waits for one of these, or for their batches."""
    waiting = followers(tx, {one for record in records for one in (record.id, record.batch_id) if one})
    return {lane: place - 1 for lane, place in limit_keys.first_places(tx, waiting).items()}
