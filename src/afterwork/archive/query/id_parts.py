"""Two lookups that a part of an id narrows: a job by its short id, and the children of a job."""

from contextlib import suppress
from functools import partial

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.bloom import probes_for
from afterwork.archive.query.get import Hit, gather, get_jobs
from afterwork.model.errors import SegmentDamaged, TierUnavailable
from afterwork.model.filter import Filter
from afterwork.model.ids import ids_made_after
from afterwork.model.record import Record, id_of_line, lines_of
from afterwork.model.schedule import is_schedules
from afterwork.model.segment import Segment
from afterwork.store import id_parts, lookup
from afterwork.store.transaction import Tx

# What a look for children may read, so that its time does not depend on how busy the queue was.
_MOST_ROWS = 10_000
_MOST_HEADERS, _MOST_SEGMENTS = 200, 12
_MOST_SPANS = 5


def ending_with(context: ArchiveContext, end: str) -> list[Hit]:
    """If none is found and a segment that may have one cannot be read, it raises."""

    def take(ids: list[str], _: Segment, plain: bytes) -> None:
        ids += [job_id for job_id in map(id_of_line, lines_of(plain)) if job_id.endswith(end)]

    ids, failures = gather(context, lambda tx: id_parts.ending_with(tx, end), take)
    hits = _read(context, ids)
    if failures and not hits:
        raise failures[0][1]
    return hits


def children_of(context: ArchiveContext, parent: Record, limit: int) -> tuple[list[Hit], bool]:
    """The first of them, and whether that is all. A child's id was made during one of its parent's attempts."""
    needle, spans = parent.id.encode(), _spans(parent, context.clock.micros())
    ids: set[str] = set()
    segments: dict[str, Segment] = {}
    is_whole = len(spans) <= _MOST_SPANS
    for low, high in spans[-_MOST_SPANS:]:
        some, near, all_read = context.db.snapshot(partial(_look, parent.id, low, high, limit))
        ids.update(some)
        segments |= {segment.id: segment for segment in near}
        is_whole &= all_read
    unread = len(segments)
    with suppress(SegmentDamaged, TierUnavailable):
        for segment in [*segments.values()][:_MOST_SEGMENTS]:
            lines = [] if is_schedules(segment.queue) else lines_of(context.tiers.plain(segment))
            ids.update(id_of_line(line) for line in lines if needle in line)
            unread -= 1
    # A payload may name the parent too.
    others = sorted(ids - {parent.id})
    hits = [hit for hit in _read(context, others[:limit]) if hit.record.parent_id == parent.id]
    return hits, is_whole and not unread and len(others) <= limit


def _look(parent_id: str, low: str, high: str, limit: int, tx: Tx) -> tuple[list[str], list[Segment], bool]:
    """The rows that name the parent, the segments that the catalog cannot rule out, and whether those are all."""
    ids, all_read = id_parts.rows_between(tx, low, high, parent_id.encode(), most_read=_MOST_ROWS, limit=limit + 2)
    near, wanted = id_parts.segments_between(tx, low, high, _MOST_HEADERS + 1), Filter(parent=parent_id)
    possible = set(lookup.may_match(tx, wanted, probes_for(wanted), [one.id for one in near]) if near else ())
    return ids, [one for one in near if one.id in possible], all_read and len(near) <= _MOST_HEADERS


def _spans(record: Record, now: int) -> list[tuple[str, str]]:
    """The ids that were made while it ran. Attempts that follow closely share a span."""
    spans: list[tuple[str, str]] = []
    for attempt in record.attempts:
        times = attempt.started_at - record.created_at, (attempt.finished_at or now) - record.created_at
        low, high = ids_made_after(record.id, *times)
        spans.append((spans.pop()[0] if spans and low <= spans[-1][1] else low, high))
    return spans


def _read(context: ArchiveContext, ids: list[str]) -> list[Hit]:
    found = get_jobs(context, ids, lambda *_: None) if ids else {}
    return [hit for _, hit in sorted(found.items()) if not is_schedules(hit.record.queue)]
