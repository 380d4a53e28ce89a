"""Tells cheaply, for thousands of ids at once, which may be known here."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import or_, select

from afterwork.model.ids import FINGERPRINT_SIZE, split_fingerprints
from afterwork.model.namesakes import ids_given_up
from afterwork.model.record import Record
from afterwork.store.catalog import overlapping
from afterwork.store.tables import erased, erased_times, finished, jobs, locators, namesakes, segments
from afterwork.store.transaction import Tx

_IDS_PER_PAGE = 50_000
_LOCATORS_PER_PAGE = 500


def maybe_known(tx: Tx, ids: Sequence[str]) -> set[str]:
    """Every one that is live, archived or erased, and a few others. Ask in a snapshot."""
    wanted, known = sorted(ids), set[str]()
    for table in (jobs, finished, erased, erased_times, namesakes):
        # Ids from elsewhere tend to lie in a stretch of their own.
        query = select(table.c.id).where(table.c.id.between(wanted[0], wanted[-1]))
        if tx.rows(query.order_by(table.c.id).limit(1).offset(len(wanted) // 2)):
            query = select(table.c.id).where(tx.among(table.c.id, wanted))
        known.update(set(tx.column(query)).intersection(wanted))
    near = overlapping(wanted[0], wanted[-1])
    ranges = tx.rows(select(locators.c.segment_id, locators.c.low_id, locators.c.high_id).where(near))
    around = {name for name, low, high in ranges if bisect_left(wanted, low) < bisect_right(wanted, high)}
    query = select(locators.c.low_id, locators.c.high_id, locators.c.fingerprints)
    marks = [bytes.fromhex(job_id[-2 * FINGERPRINT_SIZE :]) for job_id in wanted] if around else []
    for low, high, fingerprints in (
        tx.rows(query.where(tx.among(locators.c.segment_id, around), near)) if around else ()
    ):
        start, end = bisect_left(wanted, low), bisect_right(wanted, high)
        if start < end and (shared := split_fingerprints(fingerprints).intersection(marks[start:end])):
            known.update(wanted[at] for at in range(start, end) if marks[at] in shared)
    return known


def note_set_apart(tx: Tx, records: Iterable[Record]) -> None:
    """So that their rows are still looked at closely once the jobs that had their ids are purged."""
    if ids := sorted({one for record in records for one in ids_given_up(record)}):
        tx.execute(tx.dialect.upsert(namesakes), [{"id": one} for one in ids])


def finished_ids(tx: Tx, queues: Collection[str], after: str) -> list[str]:
    ours = tx.dialect.unindexed(finished.c.queue).in_(queues)
    query = select(finished.c.id).where(finished.c.id > after, ours).order_by(finished.c.id)
    return tx.column(tx.dialect.by_id(query).limit(_IDS_PER_PAGE))


def locators_after(tx: Tx, cursor: tuple[str, str]) -> list[tuple[str, str, bytes]]:
    low, segment = locators.c.low_id, locators.c.segment_id
    query = select(low, segment, locators.c.fingerprints).where(
        low >= cursor[0], or_(low > cursor[0], segment > cursor[1])
    )
    return [*map(tuple, tx.rows(query.order_by(low, segment).limit(_LOCATORS_PER_PAGE)))]


def tag_bloom_of(tx: Tx, segment_id: str) -> bytes | None:
    return tx.scalar(select(segments.c.tag_bloom).where(segments.c.id == segment_id))  # type: ignore[no-any-return]
