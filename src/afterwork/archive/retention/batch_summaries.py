"""Deletes the summary of a finished batch once none of its jobs is left, in any tier."""

from collections.abc import Callable
from functools import partial

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.search import Search
from afterwork.model.filter import Filter
from afterwork.model.ids import LOWEST_ID, ids_made_after
from afterwork.model.instants import DAY, MINUTE
from afterwork.model.segment import Segment
from afterwork.store import batches, dependencies, id_parts, meta
from afterwork.store.batches import BatchRow
from afterwork.store.transaction import Tx

_EMPTY_KEPT_FOR = 30 * DAY
_CLOCK_ERROR = 5 * MINUTE
# What one pass may do. The next goes on where it stopped.
_PAGE, _PAGES, _SEARCHES = 1000, 50, 2000
_UNREAD_COSTS = 100  # searches, since a tier that is down may take seconds to say so
_CURSOR = "batches_checked"


class SummarySweep:
    def __init__(self, context: ArchiveContext, now: int, should_stop: Callable[[], bool]) -> None:
        self._context, self._now, self._should_stop = context, now, should_stop
        self._searches = 0

    def run(self) -> None:
        database = self._context.db
        start = database.read(lambda tx: meta.get(tx, _CURSOR)) or LOWEST_ID
        if (end := self._sweep_from(start)) != start:
            database.write(lambda tx: meta.put(tx, _CURSOR, end))

    def _sweep_from(self, after: str) -> str:
        for _ in range(_PAGES):
            page, kept = self._context.db.snapshot(partial(_read_page, after))
            for batch in page:
                if self._searches >= _SEARCHES or self._should_stop():
                    return after
                if batch.finished_at is not None and batch.last_job_id not in kept:
                    self._check(batch, batch.finished_at)
                after = batch.id
            if len(page) < _PAGE:
                return LOWEST_ID
        return after

    def _check(self, batch: BatchRow, finished_at: int) -> None:
        if not batch.total and self._now - finished_at < _EMPTY_KEPT_FOR:
            return
        self._searches += 1
        unread: list[Segment] = []
        low, high = ids_made_after(batch.id, -_CLOCK_ERROR, finished_at - batch.created_at + _CLOCK_ERROR)
        members = Search(
            self._context, Filter(batch=batch.id), after=low, until=high, on_unread=lambda one, _: unread.append(one)
        )
        member = next((hit.record.id for hit in members), None) if batch.total else None
        self._searches += _UNREAD_COSTS * len(unread)
        if member or not unread:
            self._context.db.write(partial(_settle, batch, member))


def _read_page(after: str, tx: Tx) -> tuple[list[BatchRow], set[str]]:
    page = batches.page(tx, _PAGE, after, newest_first=False)
    return page, id_parts.seemingly_kept(tx, [one.last_job_id for one in page if one.finished_at and one.last_job_id])


def _settle(seen: BatchRow, member: str | None, tx: Tx) -> None:
    for batch in batches.lock(tx, [seen.id]):
        if (batch.finished_at, batch.last_job_id) != (
            seen.finished_at,
            seen.last_job_id,
        ):  # a member has been retried since
            return
        if member:
            batch.last_job_id = member
            batches.save(tx, [batch])
        elif not dependencies.some_on_target(tx, batch.id, 1):
            batches.remove(tx, batch.id)
