"""Deletes archived jobs, whole segments at a time wherever the headers allow it."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from uuid import UUID

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.query.get import Hit
from afterwork.archive.query.scope import Scope
from afterwork.archive.retention.garbage import collect_garbage
from afterwork.model.errors import AfterworkError, SegmentDamaged, SegmentMissing, TierUnavailable
from afterwork.model.filter import Filter
from afterwork.model.results import OnProgress, PurgeResult
from afterwork.model.schedule import Count
from afterwork.model.segment import Segment
from afterwork.store import catalog, journal
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx

# A transaction ends at this many stored bytes, so that it never holds SQLite's one lock for long.
_BATCH_BYTES = 32 << 20


class Purge:
    def __init__(
        self,
        context: ArchiveContext,
        operation: Operation,
        *,
        dry_run: bool = False,
        in_step: bool = False,
        as_of: int | None = None,
        scope: Scope | None = None,
    ) -> None:
        self._context = context
        self._operation = operation
        self._scope = scope or Scope(context, Filter())
        self._guard = Guard(context, in_step=in_step, as_of=as_of, shown=self._scope.shown_rules)
        self._scope.note_rules(self._guard.rules)
        self._freed: Counter[tuple[str, str]] = Counter()  # bytes, by the object that has to go first
        self._unread = 0
        self.result = PurgeResult(UUID(operation.id), dry_run)

    def run(
        self,
        until_for: Callable[[str], int | None],
        *,
        on_progress: OnProgress | None = None,
        should_stop: Callable[[], bool] = lambda: False,
        narrow: Callable[[list[Segment]], list[Segment]] = lambda page: page,
        **selection: Any,
    ) -> PurgeResult:
        """Deletes, in each queue, the selected jobs that were archived up to the time that `until_for` gives."""
        database, result = self._context.db, self.result
        total = sum(header.jobs for header in catalog.headers(database, **selection)) if on_progress else 0
        done = 0
        # A segment that was moved meanwhile has a later id, and so comes up again in a later page.
        for page in map(narrow, catalog.pages(database, **selection)):
            whole: list[Segment] = []
            size, cleared = 0, self._guard.cleared(page)
            for segment in page:
                if should_stop():
                    return result
                until = until_for(segment.queue)
                if until is None or segment.archived_min > until:
                    continue
                if segment.archived_at > until or self._guard.spares(segment.queue) or segment.id not in cleared:
                    self._purge_jobs(segment, until)
                    continue
                whole.append(segment)
                size += segment.stored_bytes
                if size > _BATCH_BYTES:
                    self._purge_whole(whole, until_for)
                    whole, size = [], 0
            self._purge_whole(whole, until_for)
            done += sum(segment.jobs for segment in page)
            if on_progress:
                on_progress(min(done, total), total)
        if self._unread and not result.dry_run:
            database.write(self._note_unread)
        return result

    def delete_old_objects(self) -> None:
        """Space counts as freed only once its object is gone."""
        left, result = collect_garbage(self._context), self.result
        result.errors += [error for error in left.errors if error not in result.errors]
        result.bytes_left = sum(self._freed[place] for place in left.objects)
        result.bytes_freed -= result.bytes_left
        self._context.tiers.try_sync()

    def _note_unread(self, tx: Tx) -> None:
        journal.record(tx, self._operation)
        journal.note_left(tx, self._operation.id, {"unreachable": self._unread})

    def _purge_whole(self, segments: Sequence[Segment], until_for: Callable[[str], int | None]) -> None:
        dropped = segments
        if segments and not self.result.dry_run:
            dropped = self._guard.destroy_segments(self._operation, segments)
            self._context.db.dialect.make_way()
        for segment in dropped:
            self._count(segment, segment.jobs, partial(self._some_ids, segment))
            self._free(segment, segment.stored_bytes)
        gone = {segment.id for segment in dropped}
        for segment in segments:
            if segment.id not in gone and (fresh := self._reread(segment)):
                self._purge_jobs(fresh, until_for(segment.queue) or 0)

    def _purge_jobs(self, segment: Segment, until: int) -> None:
        result, guard = self.result, self._guard
        blanket = "never" if self._guard.spares(segment.queue) else "floor" if guard.floor_keeps(segment) else None
        if blanket and segment.archived_at <= until:
            return result.keep(blanket, segment.jobs)
        try:
            records = self._context.tiers.records(segment)
        except (SegmentDamaged, TierUnavailable) as error:
            if not (isinstance(error, SegmentMissing) and self._reread(segment) is None):
                self._fail(segment, error)
            return
        hits = [Hit(record, b"", segment) for record in records if segment.archived_at_of(record) <= until]
        if blanket:
            return result.keep(blanket, len(hits))
        if result.dry_run:
            objections = {hit.record.id: why for hit in hits if (why := guard.objection(hit.record))}
            taken = [hit for hit in hits if hit.record.id not in objections]
        else:
            try:
                taken, objections = guard.destroy_jobs(self._operation, hits)
            except SegmentDamaged as error:
                return self._fail(segment, error)
        self._count(segment, len(taken), lambda most: [hit.record.id for hit in taken[:most]])
        self._free(segment, segment.stored_bytes * len(taken) // (segment.jobs + len(segment.removed)))
        for why in objections.values():
            result.keep(why)

    def _free(self, segment: Segment, size: int) -> None:
        self.result.bytes_freed += size
        self._freed[segment.tier, segment.object] += size

    def _fail(self, segment: Segment, error: AfterworkError) -> None:
        self._unread += segment.jobs
        self.result.errors += [] if str(error) in self.result.errors else [str(error)]

    def _reread(self, segment: Segment) -> Segment | None:
        found = self._context.db.read(lambda tx: catalog.in_object(tx, segment.tier, segment.object))
        return next((header for header in found if header.id == segment.id), None)

    def _some_ids(self, segment: Segment, most: int) -> list[str]:
        try:
            return [record.id for record in self._context.tiers.records(segment)][:most]
        except (SegmentDamaged, TierUnavailable):
            return []

    def _count(self, segment: Segment, jobs: int, some_ids: Callable[[int], Sequence[str]]) -> None:
        self._scope.note_counted(segment.queue, segment.status, jobs, some_ids)
        count = Count.of(segment.queue, jobs)
        self.result.jobs_purged += count.jobs
        self.result.schedules_purged += count.schedules
