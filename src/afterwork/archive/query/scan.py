"""Reads the lines of segments that may match a search, ahead of need and within a memory budget."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from afterwork.archive.format import codec
from afterwork.archive.tiers import Tiers
from afterwork.model.errors import SegmentMissing
from afterwork.model.ids import hour_range, hour_spans
from afterwork.model.needles import Needles
from afterwork.model.record import id_of_line, lines_of
from afterwork.model.segment import BATCH_BYTES, Segment
from afterwork.store.lookup import Piece

_THREADS = 3
_MOST_AHEAD = 16
_LONG_READ = 6
_AHEAD_BYTES = 4 << 20
_KEPT_BYTES = 32 << 20

_Part = TypeVar("_Part")


class Moved(Exception):
    """A segment has gone since its page was read, so the page must be read again."""


class ReadAhead(Generic[_Part]):
    """A segment may hold jobs of several hours; those that are not yet wanted are kept, to read it once."""

    def __init__(self, load: Callable[[Segment], dict[str, _Part]], size_of: Callable[[_Part], int]) -> None:
        """`load` gives a segment's parts, by the first id of their hour."""
        self._load_parts, self._size_of = load, size_of
        self._threads = ThreadPoolExecutor(_THREADS, "afterwork-search")
        self._opened: dict[str, set[str]] = {}  # each segment's hours that have a part
        self._kept: dict[tuple[str, str], tuple[_Part, int]] = {}
        self._kept_bytes = 0
        self._loading: dict[str, Future[dict[str, _Part]]] = {}
        self._loads = 0
        self._share = 1.0  # how large the last segment's parts were, for each byte of its body
        self._gone: set[str] = set()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def ahead_of(self, pieces: Sequence[Piece]) -> Iterator[Piece]:
        """Yields the pieces, while threads read those that follow. A short search starts no thread."""
        upcoming = deque(pieces[1:])
        self._loading.clear()
        for piece in pieces:
            while upcoming and len(self._loading) < min(self._loads - 2, _MOST_AHEAD):
                if upcoming[0].segment.original_bytes * (len(self._loading) * self._share + 1) > _AHEAD_BYTES:
                    break
                later = upcoming.popleft()
                if later.segment.id not in self._loading and self._needs_loading(later):
                    self._loading[later.segment.id] = self._threads.submit(self._load_parts, later.segment)
            if upcoming and upcoming[0] is piece:
                upcoming.popleft()
            yield piece

    def part(self, piece: Piece, again: bool) -> _Part | None:
        """With `again`, the piece will be asked for once more."""
        segment, hour = piece.segment, hour_range(piece.low_id)[0]
        if self._needs_loading(piece):
            self._loads += 1
            if self._loads == _LONG_READ:
                _keep_freed_memory()
            hours = self._loaded(segment)
            self._share = sum(map(self._size_of, hours.values())) / max(segment.original_bytes, 1)
            self._opened[segment.id] = set(hours)
            for other, loaded in hours.items():
                self._keep((segment.id, other), loaded)
        part = self._release((segment.id, hour))
        if again and part is not None:
            self._keep((segment.id, hour), part)
        while self._kept_bytes > _KEPT_BYTES:
            self._release(max(self._kept, key=lambda key: self._kept[key][1]))
        return part

    def _loaded(self, segment: Segment) -> dict[str, _Part]:
        future = self._loading.pop(segment.id, None)
        try:
            return future.result() if future else self._load_parts(segment)
        except SegmentMissing:
            # A body that has gone was moved since the snapshot, unless the catalog still points at it.
            if segment.id in self._gone:
                raise
            self._gone.add(segment.id)
            raise Moved from None

    def _needs_loading(self, piece: Piece) -> bool:
        hours, hour = self._opened.get(piece.segment.id), hour_range(piece.low_id)[0]
        return hours is None or (hour in hours and (piece.segment.id, hour) not in self._kept)

    def _keep(self, key: tuple[str, str], part: _Part) -> None:
        self._release(key)
        self._kept[key] = part, self._size_of(part)
        self._kept_bytes += self._kept[key][1]

    def _release(self, key: tuple[str, str]) -> _Part | None:
        part, size = self._kept.pop(key, (None, 0))
        self._kept_bytes -= size
        return part


def _keep_freed_memory() -> None:
    """glibc returns each body's memory to the system, and faulting it in again adds a third to a long read.

    Once it has freed a larger block, it keeps blocks up to that size. These zeros are never touched.
    """
    bytes(2 * BATCH_BYTES)


class Scanner(ReadAhead[list[bytes]]):
    """Its parts are the sorted lines that may match."""

    def __init__(self, tiers: Tiers, needles: list[Needles]) -> None:
        super().__init__(self._load, lambda lines: sum(map(len, lines)))
        self._tiers = tiers
        self._needles = needles

    def _load(self, segment: Segment) -> dict[str, list[bytes]]:
        plain = codec.decompress(segment, self._tiers[segment.tier].read(segment))
        lines = lines_of(plain) if segment.encrypted or not self._needles else self._candidates(plain)
        if lines:
            codec.verified(segment, plain)
        return {hour: lines[start:end] for hour, start, end in hour_spans(lines, id_of_line)}

    def _candidates(self, plain: bytes) -> list[bytes]:
        first, *others = self._needles
        return sorted(line for line in first.lines_in(plain) if all(needles.may_be_in(line) for needles in others))
