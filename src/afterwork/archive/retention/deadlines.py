"""`keep_at_most` and `redact_after`, which count from a job's finish, wherever it lies."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import msgspec

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.deletion.floors import refused_deadlines
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.query.get import Hit
from afterwork.archive.query.search import Search, in_batches
from afterwork.context import Context
from afterwork.model.errors import AfterworkError
from afterwork.model.filter import Filter
from afterwork.model.instants import span
from afterwork.model.job import FINAL_STATUSES
from afterwork.model.record import redact
from afterwork.model.schedule import SCHEDULES_QUEUE, is_schedules
from afterwork.model.segment import Segment
from afterwork.store import catalog, finished, meta
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx

DEADLINE_KEYS = {"delete": "keep_at_most", "redact": "redact_after"}

# So that one transaction never holds SQLite's lock for long.
_SEGMENTS_AT_ONCE = 32


class Deadline(NamedTuple):
    """The jobs of a queue that finished before an instant are due."""

    step: Literal["delete", "redact"]
    queue: str
    before: int


class Met(NamedTuple):
    """A deadline that a pass has met, but for the jobs that holds keep."""

    deadline: Deadline
    held: int


def deadlines(context: Context, now: int) -> list[Deadline]:
    """Those of the queues that are named or have finished jobs. Deletions come first, to redact nothing in vain."""
    if not context.policies.has_deadlines:
        return []
    queues = {queue for queue, _ in context.db.probe(finished.oldest)} | context.policies.queues.keys()
    queues |= {row.queue for row in context.db.read(lambda tx: catalog.totals(tx, with_schedules=True))}
    refused, found = refused_deadlines(context, queues), []
    for queue in queues:
        policy = context.policies.for_queue(queue)
        if policy.keep_at_most is not None and queue not in refused:
            found.append(Deadline("delete", queue, now - span(policy.keep_at_most) + 1))
        if policy.redact_after is not None:
            found.append(Deadline("redact", queue, now - span(policy.redact_after) + 1))
    return sorted(found)


def last_met(tx: Tx) -> dict[tuple[str, str], Met]:
    """By step and queue."""
    return {one.deadline[:2]: one for one in msgspec.json.decode(meta.get(tx, "deadlines") or "[]", type=list[Met])}


def store_met(tx: Tx, met: Sequence[Met], in_force: Sequence[Deadline]) -> None:
    latest = last_met(tx) | {one.deadline[:2]: one for one in met}
    kept = [latest[deadline[:2]] for deadline in in_force if deadline[:2] in latest]
    meta.put(tx, "deadlines", msgspec.json.encode(kept).decode())


class Sweep:
    """Deletes or redacts what is due. The pass's collection of garbage then rewrites the objects that had it."""

    def __init__(self, context: ArchiveContext, guard: Guard, deadline: Deadline, operation: Operation) -> None:
        self._context = context
        self._guard = guard
        self._deadline = deadline
        self._operation = operation
        self._redacting = deadline.step == "redact"
        self._keep_tags = context.policies.for_queue(deadline.queue).keep_tags or ()
        self.done = 0
        self.held = 0
        self.errors: list[AfterworkError] = []

    def run(self, should_stop: Callable[[], bool]) -> bool:
        """Returns whether it saw every job that is due."""
        context, (_, queue, before) = self._context, self._deadline
        if not self._redacting:
            self._drop_whole_segments(should_stop)
        due = Filter(queue=queue, status=tuple(one.value for one in FINAL_STATUSES), finished_before=before)
        named = context.policies.queues
        with_schedules = queue in named and SCHEDULES_QUEUE not in named
        search = Search(
            context, due, on_unread=self._note_unread, skip_redacted=self._redacting, with_schedules=with_schedules
        )
        for hits in in_batches(search):
            if should_stop():
                return False
            removal.until_taken(context, hits, self._take, lambda hit: due.matches_labels(hit.record))
            context.db.dialect.make_way()
        return not self.errors

    def _drop_whole_segments(self, should_stop: Callable[[], bool]) -> None:
        _, queue, before = self._deadline
        for page in catalog.pages(self._context.db, queue=queue, finished_before=before):
            whole = [segment for segment in page if segment.finished_max < before]
            for start in range(0, len(whole), _SEGMENTS_AT_ONCE):
                if should_stop():
                    return
                dropped = self._guard.destroy_segments(self._operation, whole[start : start + _SEGMENTS_AT_ONCE])
                self.done += sum(segment.count.jobs for segment in dropped)
                self._context.db.dialect.make_way()

    def _take(self, hits: Sequence[Hit]) -> list[Hit]:
        # A redacted job that shares a segment with others is taken too, into one that no pass reads again.
        taken, kept = self._guard.destroy_jobs(self._operation, hits, redacting=self._redacting, then=self._put_back)
        fresh = {hit.record.id for hit in hits if not (self._redacting and hit.record.redacted)}
        self.done += sum(hit.record.id in fresh and not is_schedules(hit.record.queue) for hit in taken)
        self.held += len(fresh & kept.keys())
        return [hit for hit in removal.not_among(hits, taken) if hit.record.id not in kept]

    def _put_back(self, tx: Tx, taken: list[Hit]) -> None:
        if self._redacting:
            removal.put_back(tx, [(hit, redact(hit.record, self._keep_tags)) for hit in taken], self._context.archival)

    def _note_unread(self, _: Segment, error: AfterworkError) -> None:
        self.errors.append(error)
