"""Finds jobs by a part of their ids: the end, which is random, or the start, which is a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import groupby

from sqlalchemy import String, cast, select

from afterwork.model.ids import hour_range, id_fingerprints, split_fingerprints
from afterwork.model.segment import Segment
from afterwork.store import catalog
from afterwork.store.tables import finished, jobs, locators, segments
from afterwork.store.transaction import Tx


def ending_with(tx: Tx, end: str) -> tuple[list[str], list[Segment]]:
    """The ids of the rows that end so, and the segments that may have such a job."""
    queries = [select(table.c.id).where(cast(table.c.id, String).endswith(end)) for table in (finished, jobs)]
    marked = select(locators.c.segment_id).where(tx.dialect.contains(locators.c.fingerprints, id_fingerprints([end])))
    return [job_id for query in queries for job_id in tx.column(query)], catalog.by_ids(tx, tx.column(marked))


def rows_between(tx: Tx, low: str, high: str, needle: bytes, *, most_read: int, limit: int) -> tuple[list[str], bool]:
    """The first ids in a range whose records have the needle, and whether the range was small enough to read it all."""
    found, is_whole = [], True
    for table in (finished, jobs):
        ids = tx.dialect.by_id(select(table.c.id).where(table.c.id.between(low, high)).order_by(table.c.id))
        if edge := tx.scalar(ids.limit(1).offset(most_read)):
            ids, is_whole = ids.where(table.c.id < edge), False
        found += tx.column(ids.where(tx.dialect.contains(table.c.record, needle)).limit(limit))
    return found, is_whole


def segments_between(tx: Tx, low: str, high: str, limit: int) -> list[Segment]:
    query = select(locators.c.segment_id).where(catalog.overlapping(low, high)).distinct()
    return catalog.by_ids(tx, tx.column(query.limit(limit)))


def seemingly_kept(tx: Tx, ids: Sequence[str]) -> set[str]:
    """The finished jobs among these that a row or the catalog shows. A fingerprint may, rarely, be another job's."""
    kept = set(tx.column(select(finished.c.id).where(tx.among(finished.c.id, ids)))) if ids else set()
    listed = select(locators.c.low_id, locators.c.high_id, locators.c.fingerprints, segments.c.removed)
    listed = listed.join(segments, segments.c.id == locators.c.segment_id)
    for _, group in groupby(sorted(set(ids) - kept), hour_range):
        hour = list(group)
        near = listed.where(catalog.overlapping(hour[0], hour[-1]))
        for low, high, fingerprints, removed in tx.rows(near):
            if within := hour[bisect_left(hour, low) : bisect_right(hour, high)]:
                marks = split_fingerprints(fingerprints)
                kept.update(one for one in within if id_fingerprints([one]) in marks and one not in (removed or ""))
    return kept
