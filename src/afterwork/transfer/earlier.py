"""Finds the earlier run of a job whose row does not say when it was made, so that its id had to come from its finish.

The ids of both runs end alike, and the catalog keeps the end of every id.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.bloom import probes_for
from afterwork.model.errors import SegmentMissing
from afterwork.model.filter import Filter
from afterwork.model.ids import FINGERPRINT_SIZE, LOWEST_ID, TAIL, split_fingerprints
from afterwork.model.matching import SOURCE_TAG
from afterwork.model.record import id_of_line, lines_of
from afterwork.store import catalog, guards, presence

# How many jobs to look for at once. Each look reads a few bytes of every job here.
AT_ONCE = 250_000


def find_earlier(
    context: ArchiveContext, wanted: Mapping[str, str], queues: Collection[str] = (), since: str = LOWEST_ID
) -> Iterator[str]:
    """The ids here that have one of these tails. `wanted` gives the other system's id for each.

    It looks through the archive from the id `since` on, and through the finished jobs of these queues.
    """
    database, after = context.db, LOWEST_ID
    while queues and (ids := database.read(partial(presence.finished_ids, queues=queues, after=after))):
        yield from (job_id for job_id in ids if job_id[TAIL] in wanted)
        after = ids[-1]
    # A number says too little, without a time, to refuse another job for it.
    erased = database.read(lambda tx: [one for one in guards.erased_ids(tx) if one[TAIL] in wanted])
    yield from (job_id for job_id in erased if not wanted[job_id[TAIL]].isdecimal())
    while True:
        try:
            yield from _in_archive(context, wanted, since)
            return
        except _Moved:
            continue


class _Moved(Exception):
    pass


def _in_archive(context: ArchiveContext, wanted: Mapping[str, str], since: str) -> Iterator[str]:
    database, cursor = context.db, (since, LOWEST_ID)
    by_mark: dict[bytes, list[str]] = {}
    opened: set[str] = set()
    while page := database.read(partial(presence.locators_after, cursor=cursor)):
        cursor = page[-1][:2]
        for tail, source_id in () if by_mark else wanted.items():
            by_mark.setdefault(bytes.fromhex(tail[-2 * FINGERPRINT_SIZE :]), []).append(source_id)
        for _, segment_id, fingerprints in page:
            marks = (
                [] if segment_id in opened else [mark for mark in split_fingerprints(fingerprints) if mark in by_mark]
            )
            if marks and _may_have(context, segment_id, [one for mark in marks for one in by_mark[mark]]):
                opened.add(segment_id)
                yield from (job_id for job_id in _ids_in(context, segment_id) if job_id[TAIL] in wanted)


def _may_have(context: ArchiveContext, segment_id: str, source_ids: list[str]) -> bool:
    bloom = context.db.read(lambda tx: presence.tag_bloom_of(tx, segment_id))
    if bloom is None:
        raise _Moved
    each = (probes_for(Filter(tag=(SOURCE_TAG + source_id,))).tags for source_id in source_ids)
    return bool(bloom) and any(all(bloom[at % len(bloom)] in passing for at, passing in probes) for probes in each)


def _ids_in(context: ArchiveContext, segment_id: str) -> set[str]:
    for header in context.db.read(lambda tx: catalog.by_ids(tx, [segment_id])):
        try:
            return {*map(id_of_line, lines_of(context.tiers.plain(header)))}.difference(header.removed)
        except SegmentMissing:
            if context.db.read(lambda tx: catalog.versions(tx, [segment_id])):
                raise
    raise _Moved


def unambiguous(ids: Iterator[str]) -> dict[str, str]:
    """By tail. Where several jobs here share one, the other system's id does not stand for one job."""
    by_tail: dict[str, set[str]] = {}
    for job_id in ids:
        by_tail.setdefault(job_id[TAIL], set()).add(job_id)
    return {tail: found.pop() for tail, found in by_tail.items() if len(found) == 1}
