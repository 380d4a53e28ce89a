"""Streams the jobs that match a filter, over live rows and every tier, in the order of their ids.

An id never changes, so a job that finishes, moves or is restored during a search is still seen once.
"""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.bloom import probes_for
from afterwork.archive.query.get import Hit, OnUnread
from afterwork.archive.query.scan import Moved, Scanner
from afterwork.model.errors import MissingKey, SegmentDamaged, TierUnavailable
from afterwork.model.filter import Filter
from afterwork.model.ids import HIGHEST_ID, LOWEST_ID
from afterwork.model.keyring import Keyring
from afterwork.model.needles import needles_for
from afterwork.model.record import Record, decode_record, id_of_line
from afterwork.model.segment import BATCH_BYTES
from afterwork.store import lookup
from afterwork.store.lookup import Page, Piece

BATCH_JOBS = 1000

_FIRST_PAGE = 128
_REVERSED = str.maketrans("0123456789abcdef", "fedcba9876543210")


class Search:
    def __init__(
        self,
        context: ArchiveContext,
        wanted: Filter,
        *,
        newest_first: bool = False,
        after: str | None = None,
        until: str | None = None,  # the last id of a search from the oldest
        with_schedules: bool = False,
        skip_redacted: bool = False,
        with_unparsed: bool = False,  # or `unparsed` may miss some in the archive
        keyring: Keyring | None = None,
        on_unread: OnUnread | None = None,
    ) -> None:
        """Without `on_unread`, a segment that cannot be read raises. `skip_redacted` skips what it can unread."""
        self._context = context
        self._wanted = wanted
        self._probes = probes_for(wanted, with_unparsed=with_unparsed)
        self._descending = newest_first
        self._cursor = after or (HIGHEST_ID if newest_first else LOWEST_ID)
        self._until = until
        self._options = {"descending": newest_first, "with_schedules": with_schedules, "skip_redacted": skip_redacted}
        self._keyring = keyring or context.keyring
        self._on_unread = on_unread
        self._unread: set[str] = set()
        self.unreadable = 0  # encrypted jobs that may match, but whose key is not here
        self.unparsed = 0  # jobs that may match by arguments that cannot be read
        self.unparsed_example: str | None = None

    def __iter__(self) -> Iterator[Hit]:
        limit = _FIRST_PAGE
        with closing(Scanner(self._context.tiers, needles_for(self._wanted))) as scanner:
            while True:
                page = self._read_page(limit)
                try:
                    for hit in self._merge(page, scanner):
                        self._cursor = hit.record.id
                        if self.matches(hit.record):
                            yield hit
                except Moved:
                    continue
                if page.edge is None or page.edge == self._until:
                    return
                self._cursor, limit = page.edge, BATCH_JOBS

    def matches(self, record: Record) -> bool:
        wanted = self._wanted
        if not wanted.matches_labels(record):
            return False
        try:
            verdict = not wanted.reads_contents or wanted.matches_contents(self._keyring.decrypt(record))
        except MissingKey:
            self.unreadable += 1
            return False
        if verdict is None:
            self.unparsed += 1
            self.unparsed_example = record.id
        return bool(verdict)

    def require_all_read(self) -> None:
        require_all_read(self.unreadable)

    def _read_page(self, limit: int) -> Page:
        options: dict[str, Any] = self._options | {"row_limit": limit, "until": self._until}
        return self._context.db.snapshot(
            lambda tx: lookup.read_page(tx, self._wanted, self._probes, self._cursor, **options)
        )

    def _key(self, job_id: str) -> str:
        """Text that sorts in the search's direction."""
        return job_id.translate(_REVERSED) if self._descending else job_id

    def _span(self, piece: Piece) -> tuple[str, str]:
        low, high = self._key(piece.low_id), self._key(piece.high_id)
        return min(low, high), max(low, high)

    def _merge(self, page: Page, scanner: Scanner) -> Iterator[Hit]:
        start, end = self._key(self._cursor), self._key(page.edge) if page.edge else HIGHEST_ID
        arrivals = itertools.count()
        heap: list[tuple[str, int, Any, Any]] = [
            (key, next(arrivals), Hit(record, line), None)
            for record, line in page.rows
            if (key := self._key(record.id)) <= end
        ]
        heapq.heapify(heap)
        spans = {id(piece): self._span(piece) for piece in page.pieces}
        pieces = [piece for piece in page.pieces if spans[id(piece)][0] <= end and spans[id(piece)][1] > start]
        for piece in scanner.ahead_of(sorted(pieces, key=lambda piece: spans[id(piece)])):
            first, last = spans[id(piece)]
            # A piece is opened only when the merge gets to it, so few are in memory at once.
            yield from _pop_before(heap, first)
            removed = set(piece.segment.removed)
            for line in self._lines(scanner, piece, last > end):
                job_id = id_of_line(line)
                if start < (key := self._key(job_id)) <= end and job_id not in removed:
                    heapq.heappush(heap, (key, next(arrivals), line, piece.segment))
        yield from _pop_before(heap, "~")

    def _lines(self, scanner: Scanner, piece: Piece, again: bool) -> list[bytes]:
        segment = piece.segment
        try:
            return [] if segment.id in self._unread else scanner.part(piece, again) or []
        except (SegmentDamaged, TierUnavailable) as error:
            if self._on_unread is None:
                raise
            self._unread.add(segment.id)
            self._on_unread(segment, error)
            return []


def takes_a_search(context: ArchiveContext, wanted: Filter) -> bool:
    """False if the columns of the tables of jobs decide the filter, and every job is there only once."""
    times = ("created_after", "created_before", "finished_after", "finished_before")
    rest = replace(wanted, **dict.fromkeys(("queue", "task", "archived", *times)), status=())
    # An archive database that is read alone may hold two copies of a job, between which a search chooses.
    return not rest.is_empty or context.db.identity.role != "queue"


def require_all_read(unreadable: int) -> None:
    if unreadable:
        raise MissingKey(
            f"The answer is incomplete: {unreadable:,} encrypted job(s) could not be read without their key."
        )


def _pop_before(heap: list[tuple[str, int, Any, Any]], bound: str) -> Iterator[Hit]:
    best = None
    while heap and heap[0][0] < bound:
        key, _, item, segment = heapq.heappop(heap)
        hit = Hit(decode_record(item), item, segment) if segment else item
        # An archive database that is read alone may hold an old copy that its source has yet to delete.
        best = hit if best is None or hit.recency > best.recency else best
        if not heap or heap[0][0] != key:
            yield best
            best = None


def in_batches(hits: Iterable[Hit]) -> Iterator[list[Hit]]:
    batch: list[Hit] = []
    size = 0
    for hit in hits:
        batch.append(hit)
        size += len(hit.line)
        if len(batch) == BATCH_JOBS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
