"""Takes jobs out of the finished table or the catalog. Bodies are rewritten later, as garbage."""

from collections.abc import Callable, Sequence

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format import codec
from afterwork.archive.format.segment import reseal_all, store_locally
from afterwork.archive.query.get import Hit, get_jobs
from afterwork.config.policy import ArchivalConfig
from afterwork.model.errors import SegmentDamaged
from afterwork.model.job import LOCAL
from afterwork.model.record import Record
from afterwork.model.segment import Segment
from afterwork.store import catalog, finished, garbage, ledger, meta
from afterwork.store.transaction import Tx


def take(tx: Tx, hits: Sequence[Hit]) -> list[Hit]:
    """Removes the finished jobs that are still where, and as, they were read, and returns those."""
    rows = [hit for hit in hits if hit.segment is None]
    lines = finished.lock(tx, [hit.record.id for hit in rows]) if rows else {}
    taken = [hit for hit in rows if lines.get(hit.record.id) == hit.line]
    finished.remove(tx, [hit.record.id for hit in taken])
    by_segment: dict[str, list[Hit]] = {}
    for hit in hits:
        if hit.segment:
            by_segment.setdefault(hit.segment.id, []).append(hit)
    emptied, marked = [], set()
    headers = list(catalog.lock(tx, by_segment).values()) if by_segment else []
    for header in ledger.unlisted(tx, headers):
        raise unlisted(header)
    for header in headers:
        removed = set(header.removed)
        read = [hit for hit in by_segment[header.id] if hit.segment and hit.segment.checksum == header.checksum]
        present = [hit for hit in read if hit.record.id not in removed]
        taken += present
        if len(present) == header.jobs:
            emptied.append(header)
        elif present:
            catalog.mark_removed(tx, header, [hit.record.id for hit in present])
            marked.add((header.tier, header.object))
    garbage.record(tx, marked)
    drop(tx, emptied)
    return taken


def drop(tx: Tx, headers: Sequence[Segment]) -> None:
    """Removes whole segments. The caller holds their locks."""
    catalog.drop(tx, headers)
    garbage.record(tx, {(header.tier, header.object) for header in headers if header.tier != LOCAL})


def unlisted(header: Segment) -> SegmentDamaged:
    return codec.damaged(header, "it is not as the ledger lists it")


def put_back(tx: Tx, changed: Sequence[tuple[Hit, Record]], config: ArchivalConfig) -> None:
    """Stores new forms of jobs just taken. An archived one keeps its stamp, and moves on again by itself."""
    finished.add(tx, [record for hit, record in changed if hit.segment is None])
    for sealed in reseal_all([(record, stamp) for hit, record in changed if (stamp := hit.stamp)], config):
        store_locally(tx, sealed)
    stamps = sorted((hit.segment.tier, hit.segment.archived_at_of(hit.record)) for hit, _ in changed if hit.segment)
    for tier, latest in dict(stamps).items():
        if tier != LOCAL:
            meta.note_returned(tx, tier, latest)


def until_taken(
    context: ArchiveContext,
    hits: Sequence[Hit],
    act: Callable[[Sequence[Hit]], Sequence[Hit]],
    still_wanted: Callable[[Hit], bool],
) -> None:
    """Calls `act`, which returns the jobs that it missed because they had moved, until it misses none."""
    while hits and (missed := act(hits)):
        fresh = get_jobs(context, [hit.record.id for hit in missed])
        hits = list(filter(still_wanted, fresh.values()))


def not_among(hits: Sequence[Hit], taken: Sequence[Hit]) -> list[Hit]:
    ids = {hit.record.id for hit in taken}
    return [hit for hit in hits if hit.record.id not in ids]
