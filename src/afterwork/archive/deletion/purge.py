"""Deletes archived jobs, whole segments at a time wherever the headers allow it."""

from collections.abc import Callable, Sequence
from typing import Any
from uuid import UUID

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.query.get import Hit
from afterwork.model.errors import SegmentDamaged, SegmentMissing, TierUnavailable
from afterwork.model.results import OnProgress, PurgeResult
from afterwork.model.schedule import Count
from afterwork.model.segment import Segment
from afterwork.store import catalog
from afterwork.store.journal import Operation

# A transaction ends at this many stored bytes, so that it never holds SQLite's one lock for long.
_BATCH_BYTES = 32 << 20


class Purge:
    def __init__(self, context: ArchiveContext, operation: Operation, *, dry_run: bool = False) -> None:
        self._context = context
        self._operation = operation
        self._guard = Guard(context)
        self.result = PurgeResult(UUID(operation.id), dry_run)

    def run(
        self,
        until_for: Callable[[str], int | None],
        *,
        on_progress: OnProgress | None = None,
        should_stop: Callable[[], bool] = lambda: False,
        **selection: Any,
    ) -> PurgeResult:
        """Deletes, in each queue, the selected jobs that were archived up to the time that `until_for` gives."""
        database, result = self._context.db, self.result
        total = sum(header.jobs for header in catalog.headers(database, **selection)) if on_progress else 0
        done = 0
        # A segment that was moved meanwhile has a later id, and so comes up again in a later page.
        for page in catalog.pages(database, **selection):
            whole: list[Segment] = []
            size, cleared = 0, self._guard.cleared(page)
            for segment in page:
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
                if should_stop():
                    return result
            self._purge_whole(whole, until_for)
            done += sum(segment.jobs for segment in page)
            if on_progress:
                on_progress(min(done, total), total)
        return result

    def _purge_whole(self, segments: Sequence[Segment], until_for: Callable[[str], int | None]) -> None:
        dropped = segments
        if segments and not self.result.dry_run:
            dropped = self._guard.destroy_segments(self._operation, segments)
            self._context.db.dialect.make_way()
        for segment in dropped:
            self._count(segment, segment.jobs)
            self.result.bytes_freed += segment.stored_bytes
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
                result.errors += [] if str(error) in result.errors else [str(error)]
            return
        hits = [Hit(record, b"", segment) for record in records if segment.archived_at_of(record) <= until]
        if blanket:
            return result.keep(blanket, len(hits))
        if result.dry_run:
            kept = [why for hit in hits if (why := guard.objection(hit.record))]
            purged = len(hits) - len(kept)
        else:
            taken, objections = guard.destroy_jobs(self._operation, hits)
            purged, kept = len(taken), list(objections.values())
        self._count(segment, purged)
        result.bytes_freed += segment.stored_bytes * purged // (segment.jobs + len(segment.removed))
        for why in kept:
            result.keep(why)

    def _reread(self, segment: Segment) -> Segment | None:
        found = self._context.db.read(lambda tx: catalog.in_object(tx, segment.tier, segment.object))
        return next((header for header in found if header.id == segment.id), None)

    def _count(self, segment: Segment, jobs: int) -> None:
        count = Count.of(segment.queue, jobs)
        self.result.jobs_purged += count.jobs
        self.result.schedules_purged += count.schedules
