"""Decides which segments move to the next tier or are merged, and which of them share an object."""

from collections.abc import Iterator
from contextlib import suppress

from afterwork.archive.tiers.base import Tier
from afterwork.context import Context
from afterwork.model.errors import SegmentDamaged
from afterwork.model.ids import id_from_ago
from afterwork.model.instants import DAY, SECOND, month_of
from afterwork.model.segment import BATCH_BYTES, Segment
from afterwork.store import catalog

Groups = list[list[Segment]]

_MOST_ROW_GROUPS = 500
_SMALL_JOBS, _SMALL_BYTES = 500, BATCH_BYTES // 4
# Older segments have had their chance, and reading their headers in every pass would grow without end.
_MERGE_WINDOW = 7 * DAY


def objects_to_move(context: Context, source: str, target: Tier, until: int) -> Iterator[Groups]:
    due = catalog.headers(context.db, tier=source, all_archived_until=until)
    if not target.object_bytes:
        yield from ([[segment]] for segment in due)
        return
    by_folder: dict[str, list[Segment]] = {}
    for segment in due:
        folder = target.folder_for(context.db.identity.name, segment)
        segments = by_folder.setdefault(folder, [])
        segments.append(segment)
        if len(segments) == _MOST_ROW_GROUPS or _size(segments) >= target.object_bytes:
            yield merge_small(context, by_folder.pop(folder))
    for folder, segments in by_folder.items():
        yield merge_small(context, [*_worth_absorbing(context, target, folder, _size(segments)), *segments])


def objects_to_merge(context: Context, tier: str) -> Iterator[Groups]:
    recent = id_from_ago(_MERGE_WINDOW / SECOND)
    small = catalog.headers(context.db, tier=tier, smaller_than=(_SMALL_JOBS, _SMALL_BYTES), after=recent)
    return ([group] for group in merge_small(context, list(small)) if len(group) > 1)


def merge_small(context: Context, segments: list[Segment]) -> Groups:
    """Groups small segments of one queue, status, reason and day. Any other stays alone."""
    # Redacted jobs stay apart, so that no pass has to read them to redact the others.
    ids = [one.id for one in segments if _is_small([one])]
    redacted = context.db.read(lambda tx: catalog.redacted_among(tx, ids)) if len(ids) > 1 else set()
    groups: Groups = []
    filling: dict[object, list[Segment]] = {}
    for one in segments:
        key = (
            one.queue,
            one.status,
            one.id in redacted,
            one.reason,
            one.archived_at // DAY,
            month_of(one.finished_min),
        )
        if not _is_small([one]):
            groups.append([one])
        elif key in filling and _is_small(filling[key]):
            filling[key].append(one)
        else:
            filling[key] = [one]
            groups.append(filling[key])
    return groups


def _worth_absorbing(context: Context, target: Tier, folder: str, size: int) -> list[Segment]:
    """Takes in files up to twice the size of the new one, so that a job is rewritten only a few times."""
    absorbed: list[Segment] = []
    for name, other in context.db.read(
        lambda tx: catalog.small_objects(tx, target.name, folder, target.object_bytes // 2)
    ):
        if other > max(2 * size, BATCH_BYTES) or size + other > target.object_bytes:
            break
        segments = context.db.read(lambda tx: catalog.in_object(tx, target.name, name))  # noqa: B023
        with suppress(SegmentDamaged):  # a file that cannot be read would hold back the jobs merged with it
            for first in segments[:1]:
                target.read(first)
            absorbed += segments
            size += other
    return absorbed


def _size(segments: list[Segment]) -> int:
    return sum(segment.original_bytes for segment in segments)


def _is_small(segments: list[Segment]) -> bool:
    return sum(segment.jobs for segment in segments) < _SMALL_JOBS and _size(segments) < _SMALL_BYTES
