"""The fixed set of a plan's jobs: a preview writes it, and the confirmation keeps to it.

Both go through the jobs in the order of their ids, so neither holds more than a batch of them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from uuid import UUID

from afterwork.api.plans.stored import Details
from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.get import Hit, get_jobs
from afterwork.archive.query.scope import Scope
from afterwork.archive.query.search import Search
from afterwork.context import Context
from afterwork.model.filter import Filter
from afterwork.model.gaps import Gaps
from afterwork.model.ids import LOWEST_ID
from afterwork.model.record import Record
from afterwork.model.rules import Rules
from afterwork.model.schedule import is_schedules
from afterwork.store import plans

_SIZE = 17
_EXAMPLES = 5


def _member(record: Record) -> bytes:
    """A job that someone has run again since is not the job that was previewed, even if it ended the same way."""
    return bytes.fromhex(record.id.replace("-", "")) + bytes([record.revivals % 256])


def _members(context: Context, plan_id: str) -> Iterator[list[bytes]]:
    after = LOWEST_ID
    while found := context.db.read(partial(plans.members_after, plan_id=plan_id, job_id=after)):
        after, packed = found
        yield [packed[at : at + _SIZE] for at in range(0, len(packed), _SIZE)]


def member_ids(context: Context, plan_id: str) -> Iterator[list[str]]:
    return ([str(UUID(bytes=member[:-1])) for member in batch] for batch in _members(context, plan_id))


class _Picked(Search):
    """Finds jobs by their ids, not by going through all that match."""

    ids: Sequence[str] = ()

    def __iter__(self) -> Iterator[Hit]:
        found = get_jobs(self._context, self.ids, self._on_unread)
        hits = [found[job_id] for job_id in sorted(found) if not is_schedules(found[job_id].record.queue)]
        return (hit for hit in hits if self.matches(hit.record))


class PlanScope(Scope):
    """Takes all that match. It is the scope of a change that was asked for without a preview."""

    def __init__(self, context: ArchiveContext, wanted: Filter, plan_id: str, details: Details) -> None:
        super().__init__(context, wanted)
        self.plan_id = plan_id
        self.by_filter = details.ids is None and details.unsearched is None
        self.shown_rules = details.rules
        self.gaps = Gaps()
        self.last_search: Search | None = None
        self._details = details
        self._left: Counter[str] = Counter()

    def search(self, wanted: Filter, **options: Any) -> Search:
        if self._details.ids is None:
            self.last_search = super().search(wanted, **options)
        else:
            self.last_search = _Picked(self.context, wanted, **options)
            self.last_search.ids = self._details.ids
        return self.last_search

    def left(self) -> dict[str, int]:
        """Once the change has ended: the jobs that it never saw, by cause."""
        return {**self._left, "unreachable": self.gaps.jobs} if self.gaps.jobs else dict(self._left)


class _Tolerant(PlanScope):
    """Goes on past a tier that is down, since a preview says so before anyone confirms."""

    def search(self, wanted: Filter, **options: Any) -> Search:
        return super().search(wanted, **{"on_unread": self.gaps} | options)


class Previewed(_Tolerant):
    _matched = 0

    def split(self, hits: Sequence[Hit]) -> tuple[Sequence[Hit], Sequence[Hit]]:
        self._matched += len(hits)
        return hits, ()

    def note(self, hits: Sequence[Hit]) -> None:
        if not hits:
            return
        details, records = self._details, [hit.record for hit in hits]
        packed = b"".join(map(_member, records))
        self.context.db.write(lambda tx: plans.add_members(tx, str(self.plan_id), records[-1].id, packed))
        details.planned += len(records)
        for record in records:
            self.note_counted(record.queue, record.status, 1, lambda _: [record.id])  # noqa: B023

    def note_counted(self, queue: str, status: str, jobs: int, some_ids: Callable[[int], Sequence[str]]) -> None:
        if not jobs:
            return
        details, name = self._details, "terminated_schedule" if is_schedules(queue) else status
        # The first few, and one of every status.
        room = max(_EXAMPLES - len(details.examples), int(name not in details.by_status))
        details.by_status[name] = details.by_status.get(name, 0) + jobs
        if room and not is_schedules(queue):
            details.examples += some_ids(room)

    def note_rules(self, rules: Rules) -> None:
        self._details.rules = rules

    def left(self) -> dict[str, int]:
        ids = self._details.ids
        return super().left() | ({} if ids is None or self.gaps.jobs else {"not_asked_for": len(ids) - self._matched})


class Confirmed(_Tolerant):
    def __init__(self, context: ArchiveContext, wanted: Filter, plan_id: str, details: Details) -> None:
        super().__init__(context, wanted, plan_id, details)
        self.for_journal = {"filter": details.outline, "plan": plan_id}
        self._ahead = (member for batch in _members(context, plan_id) for member in batch)
        self._next: bytes | None = b""
        self._left["changed"] = details.planned

    def search(self, wanted: Filter, **options: Any) -> Search:
        search = super().search(wanted, **options)
        for cause, jobs in (self._details.unsearched or {}).items():
            setattr(search, cause, jobs)
        return search

    def split(self, hits: Sequence[Hit]) -> tuple[Sequence[Hit], Sequence[Hit]]:
        inside: list[Hit] = []
        outside: list[Hit] = []
        for hit in hits:
            member = _member(hit.record)
            while self._next is not None and self._next < member:
                self._next = next(self._ahead, None)
            (inside if self._next == member else outside).append(hit)
        # Without its values, the filter matches jobs that nobody asked about.
        outside = outside if self._details.unsearched is None else []
        self._left["changed"] -= len(inside)
        self._left["unplanned"] += len(outside)
        return inside, outside
