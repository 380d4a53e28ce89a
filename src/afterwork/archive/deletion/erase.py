"""Erases or redacts the jobs that match a filter, in every tier."""

from collections import Counter
from collections.abc import Sequence
from uuid import UUID

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.query.get import Hit
from afterwork.archive.query.scope import Scope
from afterwork.archive.query.search import in_batches
from afterwork.archive.retention.garbage import collect_garbage
from afterwork.model.errors import AfterworkError, TierUnavailable
from afterwork.model.namesakes import erased_times
from afterwork.model.record import redact
from afterwork.model.results import EraseResult, OnProgress
from afterwork.model.segment import Segment
from afterwork.model.text import counted
from afterwork.store import garbage, guards, journal, schedules
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


class Erasure:
    def __init__(self, context: ArchiveContext, scope: Scope, operation: Operation, dry_run: bool) -> None:
        self._context = context
        self._guard = Guard(context)
        self._operation = operation
        self._search = scope.search(scope.wanted, with_schedules=True, with_unparsed=True, on_unread=self._note_unread)
        self._scope = scope
        self._kept: Counter[str] = Counter()
        self._copies: Counter[tuple[str, str]] = Counter()  # erased jobs, by the object that still has their bytes
        self._result = EraseResult(UUID(self._operation.id), dry_run, operation.action == "redact")

    def run(self, on_progress: OnProgress | None = None) -> EraseResult:
        context, result, search = self._context, self._result, self._search
        if not result.dry_run:
            self._guard.require_in_step()  # a restored database cannot even tell which jobs there are
            context.db.write(self._record_start)
        for hits in in_batches(search):
            inside, outside = self._scope.split(hits)
            result.unplanned += len(self._free(self._ended(outside)))
            removal.until_taken(context, inside, self._erase, lambda hit: search.matches(hit.record))
            if on_progress:
                on_progress(result.erased, 0)
        # An active schedule would go on making jobs from its arguments.
        result.unfinished += sum(search.matches(row.definition.template) for row in context.db.read(schedules.active))
        if result.dry_run:
            self._look_at_old_objects()
        else:
            context.db.write(self._record_what_is_left)
            self._delete_old_objects()
        result.unreadable, result.unparsed = search.unreadable, search.unparsed
        if search.unparsed:
            self._note_error(
                f"{counted(search.unparsed)} could not be searched, as the arguments are cut short, unnamed or not "
                f"parsable; look at job {search.unparsed_example}, and erase by its tag or narrow the filter."
            )
        result.kept, result.kept_because = self._kept.total(), dict(self._kept)
        result.complete = not (
            result.kept
            or result.unfinished
            or result.unreachable
            or result.unreadable
            or result.unplanned
            or result.errors
        )
        return result

    def _erase(self, hits: Sequence[Hit]) -> list[Hit]:
        result = self._result
        ended = self._ended(hits)
        if result.dry_run:
            self._scope.note(free := self._free(ended))
            result.erased += len(free)
            return []
        taken, kept = self._guard.destroy_jobs(self._operation, ended, redacting=result.redact, then=self._after_taking)
        result.erased += len(taken)
        self._kept.update(kept.values())
        self._copies.update((hit.segment.tier, hit.segment.object) for hit in taken if hit.segment)
        return [hit for hit in removal.not_among(ended, taken) if hit.record.id not in kept]

    def _ended(self, hits: Sequence[Hit]) -> list[Hit]:
        """Those that have finished, and have something left to erase."""
        ended = [hit for hit in hits if hit.record.finished_at is not None]
        self._result.unfinished += len(hits) - len(ended)
        return [hit for hit in ended if not (self._result.redact and hit.record.redacted and not hit.record.tags)]

    def _free(self, hits: Sequence[Hit]) -> list[Hit]:
        """Those that no hold or floor keeps."""
        objections = [self._guard.objection(hit.record, redacting=self._result.redact) for hit in hits]
        self._kept.update(filter(None, objections))
        return [hit for hit, objection in zip(hits, objections, strict=True) if not objection]

    def _after_taking(self, tx: Tx, taken: list[Hit]) -> None:
        guards.remember_erased(tx, [hit.record.id for hit in taken])
        guards.remember_times(tx, [*erased_times(hit.record for hit in taken)])
        if self._result.redact:
            removal.put_back(tx, [(hit, redact(hit.record)) for hit in taken], self._context.archival)

    def _record_start(self, tx: Tx) -> None:
        journal.record(tx, self._operation)
        journal.note_left(tx, self._operation.id, {"interrupted": 1})

    def _record_what_is_left(self, tx: Tx) -> None:
        result, search = self._result, self._search
        unsearched = {"unreachable": result.unreachable, "unreadable": search.unreadable, "unparsed": search.unparsed}
        spared = {"unfinished": result.unfinished, "unplanned": result.unplanned}
        journal.note_left(tx, self._operation.id, {**self._kept, **spared, **unsearched})

    def _look_at_old_objects(self) -> None:
        """No search finds what they hold, so only a tier that answers can be rid of it."""
        places = {(one.tier, one.object) for one in self._context.db.read(garbage.entries) if one.replaces is None}
        self._result.old_files = len(places)
        for tier in sorted({tier for tier, _ in places}):
            try:
                self._context.tiers[tier].identify()
            except TierUnavailable as error:
                self._note_error(str(error))

    def _delete_old_objects(self) -> None:
        # All garbage, since any old copy of a segment may hold one of these jobs.
        left, result = collect_garbage(self._context), self._result
        self._context.tiers.try_sync()
        stuck = sum(self._copies[place] for place in left.objects)
        result.old_files = len(left.objects)
        result.erased -= stuck
        result.unreachable += stuck
        for error in left.errors or (["Some old objects are in use; run the erasure again."] if left.objects else []):
            self._note_error(error)

    def _note_unread(self, segment: Segment, error: AfterworkError) -> None:
        self._result.unreachable += segment.jobs
        self._note_error(str(error))

    def _note_error(self, error: str) -> None:
        if error not in self._result.errors:
            self._result.errors.append(error)
