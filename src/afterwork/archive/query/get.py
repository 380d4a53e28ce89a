"""Finds jobs by id, wherever they are."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.segment import Stamp
from afterwork.model.errors import AfterworkError, JobNotFound, SegmentDamaged, SegmentMissing, TierUnavailable
from afterwork.model.job import Archived
from afterwork.model.record import Record, decode_record, id_of_line, lines_of
from afterwork.model.schedule import is_schedules
from afterwork.model.segment import Segment
from afterwork.store import lookup
from afterwork.store.transaction import Tx

OnUnread = Callable[[Segment, AfterworkError], None]
_Found = TypeVar("_Found")


class Hit(NamedTuple):
    """A job, and where it was when it was read."""

    record: Record
    line: bytes
    segment: Segment | None = None

    @property
    def archived(self) -> Archived | None:
        return self.segment.archived(self.record) if self.segment else None

    @property
    def stamp(self) -> Stamp | None:
        return Stamp.of(self.segment, self.record) if self.segment else None

    @property
    def recency(self) -> tuple[int, int, bool, bool]:
        """Orders two copies of one job by how far its life had got. They meet only after a restore from backup."""
        record = self.record
        return record.revivals, len(record.attempts), record.finished_at is not None, record.redacted


def get_job(context: ArchiveContext, job_id: str) -> Hit:
    hit = get_jobs(context, [job_id]).get(job_id)
    if hit is None or is_schedules(hit.record.queue):
        raise JobNotFound(f"There is no job {job_id}, live or archived.")
    return hit


def get_jobs(context: ArchiveContext, ids: Sequence[str], on_unread: OnUnread | None = None) -> dict[str, Hit]:
    sought: set[str] = set()  # those that have no row

    def read(tx: Tx) -> tuple[dict[str, Hit], list[Segment]]:
        nonlocal sought
        live = {record.id: Hit(record, line) for record, line in lookup.rows_by_id(tx, ids)}
        sought = set(ids) - live.keys()
        return live, lookup.segments_by_id(tx, [*sought])

    def take(found: dict[str, Hit], segment: Segment, plain: bytes) -> None:
        for line in _lines_with(plain, sought.difference(segment.removed)):
            hit = Hit(decode_record(line), line, segment)
            found[hit.record.id] = max(found.get(hit.record.id, hit), hit, key=lambda copy: copy.recency)

    found, failures = gather(context, read, take)
    for segment, failure in failures if sought - found.keys() else ():
        if on_unread is None:
            raise failure
        on_unread(segment, failure)
    return found


def gather(
    context: ArchiveContext,
    read: Callable[[Tx], tuple[_Found, list[Segment]]],
    take: Callable[[_Found, Segment, bytes], object],
) -> tuple[_Found, list[tuple[Segment, AfterworkError]]]:
    """What `read` finds in a snapshot and `take` adds from each segment that it names; and the unreadable segments."""
    gone: set[str] = set()
    while True:
        found, segments = context.db.snapshot(read)
        failures: list[tuple[Segment, AfterworkError]] = []
        for segment in segments:
            try:
                take(found, segment, context.tiers.plain(segment))
            except (SegmentDamaged, TierUnavailable) as error:
                failures.append((segment, error))
        # A body that has gone was moved since the snapshot, unless the catalog still points at it.
        moved = {segment.id for segment, error in failures if isinstance(error, SegmentMissing)} - gone
        if not moved:
            return found, failures
        gone |= moved


def _lines_with(plain: bytes, ids: set[str]) -> Iterable[bytes]:
    if len(ids) != 1:
        return [line for line in lines_of(plain) if id_of_line(line) in ids]
    # Anchored to a line's start, because a payload may quote a record.
    start = b'{"id":"%s"' % min(ids).encode()
    at = 0 if plain.startswith(start) else plain.find(b"\n" + start) + 1 or None
    return [] if at is None else [plain[at : plain.index(b"\n", at)]]
