"""The one guard in front of every path that destroys jobs. It checks holds and floors, and journals."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.deletion.floors import floor_of, is_spared, spared_with_configured, with_configured
from afterwork.archive.format.bloom import probes_for
from afterwork.archive.query.get import Hit
from afterwork.model.errors import Conflict, MissingKey
from afterwork.model.filter import Filter
from afterwork.model.record import Record
from afterwork.model.rules import Rules
from afterwork.model.schedule import Count, is_schedules
from afterwork.model.segment import Segment
from afterwork.store import catalog, garbage, guards, journal, ledger, lookup
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx

_T = TypeVar("_T")


class _RulesChanged(Exception):
    pass


class Guard:
    def __init__(
        self, context: ArchiveContext, *, in_step: bool = False, as_of: int | None = None, shown: Rules | None = None
    ) -> None:
        """`in_step` says that the caller has just compared the database with its tiers. Floors count to `as_of`.

        With the rules that a preview was `shown`, it raises Conflict as soon as it meets looser ones.
        """
        self._as_of = as_of
        self._shown = shown
        self._context = context
        self._in_step = in_step
        self._load()

    def _load(self) -> None:
        database = self._context.db
        self._epoch, holds, floors, spared = database.snapshot(
            lambda tx: (guards.epoch(tx), guards.read_holds(tx), guards.read_floors(tx), guards.read_spared(tx))
        )
        self._holds = [hold.filter for hold in holds]
        floors, spared = with_configured(self._context, floors), spared_with_configured(self._context, spared)
        self.rules = Rules([hold.id for hold in holds], floors, spared)
        if self._shown:
            self._require_no_looser(self._shown)
        self.now = database.now() if self._as_of is None else min(database.now(), self._as_of)

    def _require_no_looser(self, shown: Rules) -> None:
        queues = {*shown.floors, *shown.spared, *self.rules.floors, *self.rules.spared}
        loosened = {
            "A hold was released": set(shown.holds) - set(self.rules.holds),
            "A floor was lowered": any(self.floor(queue) < floor_of(shown.floors, queue) for queue in queues),
            'A "never" was lifted': any(is_spared(shown.spared, queue) > self.spares(queue) for queue in queues),
        }
        for change in filter(loosened.get, loosened):
            raise Conflict(f"{change} after this preview; make a new preview.")

    def floor(self, queue: str) -> int:
        return floor_of(self.rules.floors, queue)

    def spares(self, queue: str) -> bool:
        """Whether the queue's `delete_after` is written as "never", which binds purges but not erasures."""
        return is_spared(self.rules.spared, queue)

    def may_hold(self, queue: str) -> bool:
        return any(hold.queue in (None, queue) or is_schedules(queue) for hold in self._holds)

    def objection(self, record: Record, *, redacting: bool = False) -> str | None:
        """Why a finished job must stay: "hold", "floor", or None."""
        if any(self._covers(hold, record) for hold in self._holds):
            return "hold"
        return "floor" if not redacting and self._under_floor(record.queue, record.finished_at or 0) else None

    def holds_as_finished(self, record: Record) -> bool:
        """Whether a hold covers the job by how or when it ended, which running it again would change."""
        holds = [hold for hold in self._holds if hold.status or hold.error_group or hold.finished_before is not None]
        return any(self._covers(hold, record) for hold in holds)

    def cleared(self, segments: Sequence[Segment]) -> dict[str, Segment]:
        """The segments, by id, of which the catalog alone shows that every job may go."""
        cleared = {one.id: one for one in segments if not self._under_floor(one.queue, one.finished_max)}
        for hold in self._holds if cleared else ():
            probes = probes_for(hold, with_unparsed=True)
            for held in self._context.db.read(lambda tx: lookup.may_match(tx, hold, probes, cleared)):  # noqa: B023
                del cleared[held]
        return cleared

    def floor_keeps(self, segment: Segment) -> bool:
        return self._under_floor(segment.queue, segment.finished_min)

    def destroy_segments(self, operation: Operation, segments: Sequence[Segment]) -> list[Segment]:
        """Drops those that are unchanged and that the guard clears, and returns them."""

        def attempt() -> list[Segment]:
            return self._context.db.write(partial(work, self.cleared(segments)))

        def work(cleared: dict[str, Segment], tx: Tx) -> list[Segment]:
            self._pin(tx)
            versions = catalog.versions(tx, cleared, lock=True) if cleared else {}
            dropped = [segment for segment in cleared.values() if versions.get(segment.id) == segment.version]
            unlisted = {segment.id for segment in ledger.unlisted(tx, dropped)}
            dropped = [segment for segment in dropped if segment.id not in unlisted]
            removal.drop(tx, dropped)
            garbage.charge_to(tx, operation.id)
            if dropped:
                jobs = sum(segment.count.jobs for segment in dropped)
                journal.record(tx, operation, jobs, sum(segment.stored_bytes for segment in dropped))
            return dropped

        return self._under_current_rules(attempt)

    def destroy_jobs(
        self,
        operation: Operation,
        hits: Sequence[Hit],
        *,
        redacting: bool = False,
        then: Callable[[Tx, list[Hit]], None] = lambda tx, taken: None,
    ) -> tuple[list[Hit], dict[str, str]]:
        """Returns the jobs taken, and the objection to each that stays. Any others had moved."""

        def attempt() -> tuple[list[Hit], dict[str, str]]:
            kept = {hit.record.id: why for hit in hits if (why := self.objection(hit.record, redacting=redacting))}
            allowed = [hit for hit in hits if hit.record.id not in kept]
            return self._context.db.write(partial(work, allowed)) if allowed else [], kept

        def work(allowed: list[Hit], tx: Tx) -> list[Hit]:
            self._pin(tx)
            taken = removal.take(tx, allowed)
            if taken:
                then(tx, taken)
                garbage.charge_to(tx, operation.id)
                journal.record(tx, operation, sum(Count.of(hit.record.queue).jobs for hit in taken))
            return taken

        return self._under_current_rules(attempt)

    def require_in_step(self) -> None:
        """A restored database lacks the newer holds, so it may destroy nothing, not even in its own tables."""
        if not self._in_step:
            self._context.tiers.sync()
            self._in_step = True

    def _under_current_rules(self, attempt: Callable[[], _T]) -> _T:
        self.require_in_step()
        while True:
            try:
                return attempt()
            except _RulesChanged:
                self._load()

    def _pin(self, tx: Tx) -> None:
        if guards.epoch(tx, pin=True) != self._epoch:
            raise _RulesChanged

    def _under_floor(self, queue: str, finished_at: int) -> bool:
        return bool(floor := self.floor(queue)) and finished_at > self.now - floor

    def _covers(self, hold: Filter, record: Record) -> bool:
        if not hold.matches_labels(record):
            return False
        try:
            return not hold.reads_contents or hold.matches_contents(self._context.keyring.decrypt(record)) is not False
        except MissingKey:
            return True  # what cannot be read cannot be shown to be free of the hold
