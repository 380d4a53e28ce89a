"""Finds a second copy of an archived job. Readers would be shown that one, though the archived one is intact."""

from afterwork.archive.context import ArchiveContext
from afterwork.model.errors import SegmentDamaged, TierUnavailable
from afterwork.model.ids import split_fingerprints
from afterwork.model.segment import Locator, Segment
from afterwork.store import catalog, lookup
from afterwork.store.transaction import Tx


def doubles_of(context: ArchiveContext, header: Segment, ids: set[str], locators: list[Locator]) -> list[str]:
    """Of two segments that share a job, the earlier one names it."""

    def look(tx: Tx) -> tuple[list[str], list[Segment]]:
        if catalog.versions(tx, [header.id]) != {header.id: header.version}:  # its jobs may have moved since
            return [], []
        others: set[str] = set()
        for low_id, high_id, _, fingerprints in locators:
            own = split_fingerprints(fingerprints)
            nearby = lookup.fingerprints_between(tx, low_id, high_id)
            others.update(one for one, found in nearby if one > header.id and own & split_fingerprints(found))
        return [record.id for record, _ in lookup.rows_by_id(tx, sorted(ids))], catalog.by_ids(tx, others)

    live, others = context.db.snapshot(look)
    places = dict.fromkeys(live, "the job tables")
    for other in others:
        try:
            places |= {one.id: f"segment {other.id}" for one in context.tiers.records(other) if one.id in ids}
        except (SegmentDamaged, TierUnavailable):
            continue  # it has moved, or is named in its own turn
    more = f", as are {len(places) - 1:,} more" if len(places) > 1 else ""
    return [f"Job {one} of segment {header.id} is also in {places[one]}{more}." for one in sorted(places)[:1]]
