"""One run on one source: read a batch, seal it and commit, and only then delete its rows there."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from operator import attrgetter

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.segment import Sealed, Stamp, config_for, seal, store_locally
from afterwork.config.sources import SourceSettings
from afterwork.model.errors import SourceError
from afterwork.model.ids import LOWEST_ID, TAIL, derived_ids, new_id, retimed
from afterwork.model.instants import DAY, next_month, span
from afterwork.model.ledger import Receipt
from afterwork.model.matching import SOURCE_TAG, import_seed
from afterwork.model.record import Record, encode_record
from afterwork.model.results import SourceResult
from afterwork.model.segment import BATCH_BYTES
from afterwork.model.text import counted
from afterwork.store import journal, receipts
from afterwork.store.foreign.table import HOUR
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx
from afterwork.transfer import earlier
from afterwork.transfer.intake import BATCH_ROWS, Admitted, Earlier, Intake, alias_of
from afterwork.transfer.sources.backlog import Backlog, Listed
from afterwork.transfer.sources.reader import Reader

# How far back a job that does not say when it was made is looked for, since every pass has to.
_LOOK_BACK = 30 * DAY

_Work = tuple[list[Listed], Earlier]


class Take:
    def __init__(
        self,
        context: ArchiveContext,
        source: SourceSettings,
        receipts_name: str,
        other_tables: Collection[str],
        operation: Operation,
        result: SourceResult,
    ) -> None:
        """`other_tables` are the names of the receipts from tables other than this source's."""
        self._receipts_name, self._other_tables = receipts_name, other_tables
        self._context, self._source, self._operation, self._result = context, source, operation, result
        self._moves = source.keys.action == "move"
        self._cutoff = operation.at - span(source.after)
        self._stamp = Stamp(operation.at, operation.reason or "manual", operation.by)
        self._intake = Intake(context, dry_run=result.dry_run, corrects=True)
        self._first_refusal = ""
        self._unproved, self._first_unproved = 0, ""
        self._counting = threading.Lock()

    def run(self, should_stop: Callable[[], bool], on_batch: Callable[[], object]) -> bool:
        """Returns whether it got through all that was due."""
        with Reader(self._source, self._context.settings.max_payload_size) as reader:
            needed = reader.note_needed()
            backlog = Backlog(self._context, self._source.name, self._receipts_name, reader, self._cutoff)
            self._result.warnings += backlog.warnings
            undated = "created_at" not in reader.mapping and "finished_at" in reader.mapping
            also = [*reader.mapping["id"], *reader.mapping.get("task", ())] if undated or needed else []
            with backlog.listed(backlog.hours if self._moves else backlog.open_hours, also) as pages:
                due = self._due(pages, needed)
                work = self._with_earlier(due, backlog) if undated else ((batch, {}) for batch in _batches(due))
                if not self._take_all(reader, work, should_stop, on_batch):
                    return False
        if self._unproved:
            self._result.warnings.append(
                f"Source {self._source.name} has {counted(self._unproved, 'row')} that cannot be told from a job which "
                f"was erased or redacted here, such as that with id {self._first_unproved}. Such a row is neither "
                "taken nor deleted; delete it there if it is that job."
            )
        if refused := self._result.refused:
            raise SourceError(f"{counted(refused, 'row')} cannot be taken, such as that with {self._first_refusal}")
        return True

    def _take_all(
        self, reader: Reader, work: Iterator[_Work], should_stop: Callable[[], bool], on_batch: Callable[[], object]
    ) -> bool:
        # With two threads, one batch is parsed while the databases work on another. SQLite works in this process.
        lanes = 2 if reader.database.dialect.concurrent_writers else 1
        under_way: deque[Future[None]] = deque()
        with ThreadPoolExecutor(lanes, "afterwork-source") as threads:
            for batch, found in work:
                if len(under_way) == lanes:
                    under_way.popleft().result()
                    on_batch()
                if should_stop():
                    return False
                under_way.append(threads.submit(self._take, reader, batch, found))
            for future in under_way:
                future.result()
                on_batch()
        return True

    def _with_earlier(self, due: Iterator[Listed], backlog: Backlog) -> Iterator[_Work]:
        while window := [*islice(due, earlier.AT_ONCE)]:
            found = self._find_earlier(window, backlog)
            yield from ((batch, found) for batch in _batches(window))

    def _due(self, pages: Iterable[list[Listed]], needed: set[str]) -> Iterator[Listed]:
        for page in pages:
            if self._moves and needed:
                left = [one for one in page if not (one.taken and one.also and str(one.also[0]) in needed)]
                self._count(left=len(page) - len(left))
                yield from left
            else:
                yield from page if self._moves else (one for one in page if not one.taken)

    def _find_earlier(self, window: list[Listed], backlog: Backlog) -> Earlier:
        names = [(str(one.also[1] or "unknown") if one.also[1:] else "unknown", str(one.also[0])) for one in window]
        if self._moves:  # which frees a number for another job
            names = [name for name, one in zip(names, window, strict=True) if one.taken or not name[1].isdecimal()]
        if not names:
            return {}
        ids = derived_ids([0] * len(names), (import_seed(*name) for name in names))
        wanted = {job_id[TAIL]: source_id for job_id, (_, source_id) in zip(ids, names, strict=True)}
        since = retimed(LOWEST_ID, max(backlog.instant(window[0].at) - _LOOK_BACK, 0))
        return earlier.unambiguous(earlier.find_earlier(self._context, wanted, since=since))

    def _take(self, reader: Reader, batch: list[Listed], found: Earlier) -> None:
        result, database = self._result, self._context.db
        by_key = {one.key: one for one in batch}
        read, children = reader.read([*by_key])
        rows, records, refused = reader.parse(read, children)
        self._count(refused=len(refused))
        self._first_refusal = self._first_refusal or "".join(refused[:1])
        if any((record.finished_at or 0) > self._cutoff + 1000 for record in records):  # it has just run again
            due = [at for at, record in enumerate(records) if (record.finished_at or 0) <= self._cutoff + 1000]
            rows, records = [rows[at] for at in due], [records[at] for at in due]
        if not records:
            return
        listed = [*map(by_key.__getitem__, map(reader.table.key_of(), rows))]
        # Sealed before the lock is taken, since nearly every batch is all new.
        ready = [] if result.dry_run or any(one.taken for one in batch) else self._seal(records)
        store = partial(self._store, records=records, listed=listed, found=found, ready=ready)
        admitted = (database.read if result.dry_run else database.write)(store)
        database.dialect.make_way()
        counts = admitted.counts
        self._count(
            taken=counts["new"], updated=counts["updated"], already_present=counts["present"], erased=counts["erased"]
        )
        with self._counting:
            self._unproved += len(admitted.unproved)
            for at in admitted.unproved:
                self._first_unproved = self._first_unproved or records[at].tags[0].removeprefix(SOURCE_TAG)
        if self._moves:
            free = reader.free_to_go([row for at, row in enumerate(rows) if at not in admitted.unproved])
            delete = partial(reader.table.delete, rows=free, children=children)
            deleted = len(free) if result.dry_run or not free else reader.database.write(delete)
            self._count(deleted=deleted, left=len(rows) - deleted)

    def _count(self, **counts: int) -> None:
        with self._counting:
            for name, count in counts.items():
                setattr(self._result, name, getattr(self._result, name) + count)

    def _store(
        self, tx: Tx, records: list[Record], listed: list[Listed], found: Earlier, ready: list[tuple[Sealed, list[str]]]
    ) -> Admitted:
        ids = [record.id for record in records]
        aliases = {at: alias for at, alias in enumerate(map(alias_of, records)) if alias}
        taken = {at for at, one in enumerate(listed) if one.taken}
        doubtful = {*self._intake.doubtful(tx, ids, aliases, found), *taken}
        given = cache(partial(receipts.digests, tx))
        twins = {
            at
            for at in doubtful - taken
            if any(listed[at].digest in given(name, listed[at].at // HOUR) for name in self._other_tables)
        }
        admitted = self._intake.admit(tx, {at: records[at] for at in doubtful}, found, taken, twins)
        admitted.counts["new"] += len(records) - len(doubtful)
        if self._result.dry_run:
            return admitted
        if admitted.counts["new"] < len(records) or any(ids[at] != one for at, one in admitted.stored_as.items()):
            ready = self._seal([one for at, one in enumerate(records) if at not in doubtful] + admitted.records)
            ids = [admitted.stored_as.get(at, "") if at in doubtful else one for at, one in enumerate(ids)]
        for sealed, _ in ready:
            store_locally(tx, sealed)
        if ready:
            journal.record(
                tx, self._operation, sum(len(own) for _, own in ready), sum(len(one.body) for one, _ in ready)
            )
        segment_of = {job_id: sealed.header.id for sealed, own in ready for job_id in own}
        proved = [(one, segment_of.get(ids[at])) for at, one in enumerate(listed) if at not in admitted.unproved]
        receipts.add(tx, self._receipts(tx, proved))
        return admitted

    def _receipts(self, tx: Tx, rows: list[tuple[Listed, str | None]]) -> list[Receipt]:
        groups: dict[tuple[int, str | None], list[Listed]] = {}
        # Another process may have taken the same rows just now.
        given = cache(partial(receipts.digests, tx, self._receipts_name))
        for one, segment in rows:
            if not (one.taken or (segment is None and one.digest in given(one.at // HOUR))):
                groups.setdefault((one.at // HOUR, segment), []).append(one)
        weight, digest, name = attrgetter("weight"), attrgetter("digest"), self._receipts_name
        return [
            Receipt(new_id(), name, hour, sum(map(weight, own)), b"".join(map(digest, own)), segment)
            for (hour, segment), own in groups.items()
        ]

    def _seal(self, records: list[Record]) -> list[tuple[Sealed, list[str]]]:
        """Each segment, with the ids of its jobs."""
        context, sealed = self._context, []
        groups: dict[tuple[str, str, int], list[Record]] = {}
        month_end = None
        for record in sorted(records, key=attrgetter("finished_at")):
            if month_end is None or (record.finished_at or 0) >= month_end:
                month_end = next_month(record.finished_at or 0)
            groups.setdefault((record.queue, record.status, month_end), []).append(record)
        for (queue, status, _), group in groups.items():
            policy = context.policies.for_queue(queue)
            for own, lines in _segments(group, policy.batch_size):
                config = config_for(policy, context.archival)
                sealed.append((seal(lines, queue, status, self._stamp, config), [record.id for record in own]))
        return sealed


def _batches(rows: Iterable[Listed]) -> Iterator[list[Listed]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += row.size
        if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _segments(records: list[Record], most: int) -> Iterator[tuple[list[Record], list[bytes]]]:
    lines, start, size = [*map(encode_record, records)], 0, 0
    for end, line in enumerate(lines, 1):
        size += len(line)
        if end - start == most or size >= BATCH_BYTES or end == len(lines):
            yield records[start:end], lines[start:end]
            start, size = end, 0
