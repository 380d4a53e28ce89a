"""Counts jobs by task, queue or status without reading them: the database counts rows, and the catalog has the rest."""

from collections import defaultdict
from collections.abc import Iterable

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.search import takes_a_search
from afterwork.model.errors import SegmentMissing
from afterwork.model.filter import Filter
from afterwork.model.segment import Segment
from afterwork.model.tally import Tally, decode_tallies, merged, tally_of
from afterwork.store import tallies
from afterwork.store.transaction import Tx

# The more segments have to be read after the snapshot, the likelier it is that a pass moves one meanwhile.
_MOST_READ = 200
_MERGE_AT = 1000


class _Sums:
    def __init__(self, wanted: Filter, by: str | None) -> None:
        self._wanted, self._by = wanted, by
        self._parts: defaultdict[str, list[Tally]] = defaultdict(list)
        self.rows = 0  # counted, but in no group

    def add(self, queue: str, status: str, by_task: Iterable[tuple[str, Tally]]) -> None:
        same_key = {"queue": queue, "status": status}.get(self._by or "")
        for task, one in by_task:
            if self._wanted.task in (None, task):
                self.add_to(same_key or task, one)

    def add_to(self, key: str, one: Tally) -> None:
        parts = self._parts[key]
        parts.append(one)
        if len(parts) == _MERGE_AT:
            parts[:] = [merged(parts)]

    def totals(self) -> dict[str, Tally]:
        return {key: merged(parts) for key, parts in self._parts.items()}


def count_unread(context: ArchiveContext, wanted: Filter) -> int | None:
    """None if it takes a search."""
    sums = _sums(context, wanted, None)
    return None if sums is None else sums.rows + sum(one[0] for one in sums.totals().values())


def group_unread(context: ArchiveContext, wanted: Filter, by: str) -> dict[str, Tally] | None:
    """None if it takes a search."""
    sums = _sums(context, wanted, by)
    return None if sums is None else sums.totals()


def _sums(context: ArchiveContext, wanted: Filter, by: str | None) -> _Sums | None:
    if takes_a_search(context, wanted):
        return None
    sums, unsummed = context.db.snapshot(lambda tx: _from_the_database(tx, wanted, by))
    if len(unsummed) > _MOST_READ:
        return None
    try:
        for segment in unsummed:
            records = filter(wanted.matches_labels, context.tiers.records(segment))
            sums.add(segment.queue, segment.status, ((record.task, tally_of(record)) for record in records))
    except SegmentMissing:
        return None
    return sums


def _from_the_database(tx: Tx, wanted: Filter, by: str | None) -> tuple[_Sums, list[Segment]]:
    sums, unsummed = _Sums(wanted, by), []
    if wanted.archived is not False:
        unsummed = tallies.unsummed_segments(tx, wanted, _MOST_READ + 1)
        if len(unsummed) > _MOST_READ:
            return sums, unsummed
        for queue, status, stored in tallies.of_segments(tx, wanted):
            sums.add(queue, status, decode_tallies(stored).items())
    if wanted.archived is True:
        return sums, unsummed
    if by is None:
        sums.rows = tallies.count_rows(tx, wanted)
    else:
        for key, one in tallies.of_rows(tx, wanted, by):
            sums.add_to(key, one)
    return sums, unsummed
