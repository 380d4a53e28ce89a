"""What follows from the end of a job: its batch counts it, its dependents are released, and its key has room."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from afterwork.model.record import Record
from afterwork.queue.key_limits import LockedKeys
from afterwork.store import batches, dependencies, limit_keys, parked
from afterwork.store.batches import BatchRow
from afterwork.store.dependencies import Edge
from afterwork.store.heads import Head
from afterwork.store.jobs import first_turn
from afterwork.store.tables import State
from afterwork.store.transaction import Tx

_T = TypeVar("_T")
_RECORDS_AT_ONCE = 500
_LARGE_FAN_IN = 20


class Unblocker:
    """Serves one transaction. It locks batches, then dependents, and last keys, each in the order of their ids."""

    def __init__(self, tx: Tx, now: int) -> None:
        self._tx, self.now = tx, now
        self._keyed: dict[str, Record] = {}  # one for each lane
        self._heads: set[Head] = set()

    def note_ended(self, records: Sequence[Record], awaited: bool, counts_may_change: bool = False) -> list[Record]:
        """Returns the dependents that are now needless, for the caller to cancel."""
        tx, keyed = self._tx, [record for record in records if record.limit_key]
        limit_keys.remove_places(tx, [record.id for record in keyed])
        self.note_keys(keyed)
        never_ran = [record.id for record in records if record.depends_on and not record.attempts]
        dependencies.remove(tx, dependencies.of_jobs(tx, never_ran))
        # A job that runs again is not marked as awaited, but its dependents may have waited since its last end.
        outcomes = {record.id: record.status for record in records if awaited or record.revivals}
        ended = {batch.id: batch.outcome for batch in _count(tx, records, 1, self.now) if batch.outcome}
        if counts_may_change:  # a worker then decides, by what they have become
            parked.look_again_at(tx, {edge.job_id for edge in dependencies.on_targets(tx, ended)}, self.now)
        return self.note_outcomes(outcomes if counts_may_change else outcomes | ended)

    def note_outcomes(self, outcomes: Mapping[str, str]) -> list[Record]:
        tx, needless = self._tx, []
        met: dict[str, list[Edge]] = {}
        for edge in dependencies.on_targets(tx, outcomes):
            met.setdefault(edge.job_id, []).append(edge)
        for ids in in_chunks(sorted(met)):
            # Workers may be in the middle of their first look at a large fan-out. That look finds these outcomes too,
            # and waiting for its locks would make each side start again, time after time.
            records = parked.lock(tx, parked.seen(tx, ids) if len(met) > _RECORDS_AT_ONCE else ids, State.WAITING)
            # Reading all that a job waits for, whenever one of those ends, would cost the square of their number.
            large = [record.id for record in records if len(record.depends_on) > _LARGE_FAN_IN]
            held = {one for one in large if dependencies.has_more_unfinished(tx, one, len(met[one]))}
            told = [edge._replace(outcome=outcomes[edge.target_id]) for one in held for edge in met[one]]
            dependencies.set_outcomes(tx, told)
            needless += self.review([record for record in records if record.id not in held], outcomes)
        return needless

    def review(
        self, records: Sequence[Record], outcomes: Mapping[str, str | None], edges: Sequence[Edge] | None = None
    ) -> list[Record]:
        """Tells locked, waiting jobs of these outcomes, and releases those that may start. Returns the needless."""
        tx, changed = self._tx, []
        left: dict[str, list[Edge]] = {record.id: [] for record in records}
        for edge in dependencies.of_jobs(tx, left) if edges is None else edges:
            if outcomes.get(edge.target_id, edge.outcome) != edge.outcome:
                edge = edge._replace(outcome=outcomes[edge.target_id])
                changed.append(edge)
            if edge.outcome != "completed":
                left[edge.job_id].append(edge)
        dependencies.set_outcomes(tx, changed)
        needless = [record for record in records if record.starts_when == "failed" and not left[record.id]]
        free = [record for record in records if _may_start(record, left[record.id])]
        dependencies.remove(tx, [edge for record in free for edge in left[record.id]])
        self._release(free)
        return needless

    def note_keys(self, records: Sequence[Record]) -> None:
        """The keys of these jobs may have room, or new jobs."""
        self._keyed |= {limit_keys.lane_of(record): record for record in records}

    def finish(self) -> set[Head]:
        """Returns where the released jobs are."""
        return self._heads | (LockedKeys(self._tx, [*self._keyed.values()]).refill(self.now) if self._keyed else set())

    def _release(self, records: Sequence[Record]) -> None:
        keyed = [record for record in records if record.limit_key]
        parked.block(self._tx, [record.id for record in keyed])
        limit_keys.add_places(self._tx, [record for record in keyed if not record.ordered], self.now)
        self.note_keys(keyed)
        places = {record.id: (first_turn(record), record.queue) for record in records if not record.limit_key}
        self._heads |= parked.release(self._tx, places, self.now)


def note_revived(tx: Tx, records: Sequence[Record], now: int) -> None:
    """Takes back the ends of finished jobs, in their batches and for whatever still waits for them."""
    reopened = [*(record.id for record in records), *(batch.id for batch in _count(tx, records, -1, now))]
    dependencies.set_outcomes(tx, [edge._replace(outcome=None) for edge in dependencies.on_targets(tx, reopened)])


def in_chunks(items: Sequence[_T]) -> Iterator[Sequence[_T]]:
    return (items[start : start + _RECORDS_AT_ONCE] for start in range(0, len(items), _RECORDS_AT_ONCE))


def _may_start(record: Record, left: Sequence[Edge]) -> bool:
    if record.lacks_approval or (record.starts_when == "failed" and not left):
        return False
    return not any(record.is_held_by(edge.outcome) for edge in left)


def _count(tx: Tx, records: Sequence[Record], step: int, now: int) -> list[BatchRow]:
    last = {record.batch_id: record.id for record in records if record.batch_id}
    if not last:
        return []
    ended = Counter([(record.batch_id, record.status == "completed") for record in records])
    rows = batches.lock(tx, last)
    for batch in rows:
        batch.completed += step * ended[batch.id, True]
        batch.failed += step * ended[batch.id, False]
        # An import may bring members that the batch has never counted.
        batch.total -= min(batch.completed, 0) + min(batch.failed, 0)
        batch.completed, batch.failed = max(batch.completed, 0), max(batch.failed, 0)
        batch.last_job_id = last[batch.id]
        batch.cancelled_at = batch.cancelled_at if step > 0 else None
    batches.take_additions(tx, [batch for batch in rows if batch.unfinished <= 0])
    for batch in rows:
        batch.conclude(now)
    batches.save(tx, rows)
    return rows
