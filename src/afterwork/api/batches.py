"""`app.batches`: how far each batch has got, and cancelling one."""

import builtins
from itertools import islice
from uuid import UUID

from afterwork.api.bulk import cancel_jobs
from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.search import Search, in_batches
from afterwork.model.async_wrappers import to_async
from afterwork.model.errors import Conflict, NotFound
from afterwork.model.filter import Filter
from afterwork.model.gaps import Gaps
from afterwork.model.ids import as_uuid, id_of, ids_made_after
from afterwork.model.instants import MINUTE, to_datetime
from afterwork.model.job import FINAL_STATUSES, Job
from afterwork.model.results import CancelResult
from afterwork.model.status import Batch, OpenBatches
from afterwork.model.text import MAX_COUNT, check_int
from afterwork.queue.batch import BatchBlock
from afterwork.store import batches, journal
from afterwork.store.batches import BatchRow
from afterwork.store.transaction import Tx

BatchId = UUID | str | Batch | BatchBlock


class Batches:
    def __init__(self, context: ArchiveContext) -> None:
        self._context = context

    def get(self, batch_id: BatchId) -> Batch:
        checked = id_of(batch_id, "batch")
        if row := self._context.db.snapshot(lambda tx: batches.get(tx, checked)):
            return _to_batch(row)
        raise NotFound(f"There is no batch {checked}. One is stored when its block ends, and kept as long as its jobs.")

    def list(
        self, *, limit: int = 100, after: BatchId | None = None, newest_first: bool = True, unfinished: bool = False
    ) -> builtins.list[Batch]:
        """For the next page, give the last one as `after`."""
        most, last = check_int(limit, "limit", 0, MAX_COUNT), None if after is None else id_of(after, "batch")
        rows = self._context.db.snapshot(lambda tx: batches.page(tx, most, last, newest_first, unfinished))
        return [*map(_to_batch, rows)]

    def failures(
        self, batch_id: BatchId, *, limit: int = 50, decrypt: bool = True, gaps: Gaps | None = None
    ) -> builtins.list[Job]:
        """The first members that ended without completing. It reads only from the batch's start to the last of them."""
        context, batch = self._context, self.get(batch_id)
        wanted = Filter(batch=str(batch.id), status=tuple(one for one in FINAL_STATUSES if one != "completed"))
        search = Search(context, wanted, after=ids_made_after(str(batch.id), -MINUTE, 0)[0], on_unread=gaps)
        hits = islice(search, min(check_int(limit, "limit", 0, MAX_COUNT), batch.failed))
        return [context.keys(decrypt).to_job(hit.record, hit.archived) for hit in hits]

    def totals(self) -> OpenBatches:
        """Of the batches that have not finished."""
        now = self._context.clock.micros()
        return self._context.db.snapshot(lambda tx: batches.open_totals(tx, now))

    def cancel(self, batch_id: BatchId, *, by: str | None = None) -> CancelResult:
        """Cancels its unfinished members, and takes no more. If it was cut short, call it again."""
        context, checked = self._context, str(self.get(batch_id).id)
        operation, result = context.operation("cancel", by, batch_id=checked), CancelResult(dry_run=False)

        def close(tx: Tx) -> None:
            for row in batches.lock(tx, [checked]):
                if row.finished_at and not row.cancelled_at:
                    raise Conflict(f"Batch {checked} cannot be cancelled, because it has finished.")
                row.cancelled_at = row.cancelled_at or operation.at
                batches.save(tx, [row])
                journal.record(tx, operation)

        context.db.write(close)
        members = Search(
            context, Filter(batch=checked, status=("pending", "running"), archived=False), newest_first=True
        )
        # The newest go first, since the end of one member may release a later one.
        for hits in in_batches(members):
            cancelled, stopping = cancel_jobs(context, [hit.record.id for hit in hits], operation)
            result.cancelled += cancelled
            result.stopping += stopping
        return result

    aget = to_async(get)
    alist = to_async(list)
    afailures = to_async(failures)
    acancel = to_async(cancel)


def _to_batch(row: BatchRow) -> Batch:
    counts = row.total, row.completed, row.failed, row.unfinished
    finished_at = None if row.unfinished else to_datetime(row.finished_at)
    return Batch(
        as_uuid(row.id), row.name, *counts, to_datetime(row.created_at), finished_at, to_datetime(row.cancelled_at)
    )
