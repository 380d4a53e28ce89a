"""One run on one source: read a batch, seal it and commit, and only then delete its rows there."""

import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from operator import attrgetter, itemgetter
from typing import TypeVar

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.segment import Sealed, Stamp, config_for, seal, store_locally
from afterwork.config.sources import SourceSettings
from afterwork.model.errors import SourceError
from afterwork.model.ids import LOWEST_ID, TAIL, derived_ids, new_id, retimed
from afterwork.model.instants import DAY, next_month, span
from afterwork.model.ledger import Receipt
from afterwork.model.matching import import_seed
from afterwork.model.namesakes import old_id
from afterwork.model.record import decode_record
from afterwork.model.results import SourceResult
from afterwork.model.segment import BATCH_BYTES
from afterwork.model.text import counted
from afterwork.store import finished, journal, receipts
from afterwork.store.foreign.table import HOUR, Row
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx
from afterwork.transfer import earlier, helpers
from afterwork.transfer.encrypting import encrypted_row, require_key
from afterwork.transfer.helpers import Helpers
from afterwork.transfer.intake import BATCH_ROWS, Admitted, Earlier, Intake
from afterwork.transfer.sources.backlog import Backlog, Listed
from afterwork.transfer.sources.converting import Children, Converted
from afterwork.transfer.sources.reader import Reader

# How far back a job that does not say when it was made is looked for, since every pass has to.
_LOOK_BACK = 30 * DAY

_WORTH_HELPERS = 100_000  # rows; fewer are converted about as soon as they have started
_FEWEST_CORES = 3  # reading, compressing and the databases keep two busy

_T = TypeVar("_T")
_Work = tuple[list[Listed], Earlier]
_Convert = Callable[[tuple[list[Row], Children]], Converted]
_Ready = list[tuple[Sealed, list[str]]]  # each segment, with the ids of its jobs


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
            # One batch is converted while the databases work on another. SQLite works in this process.
            is_server = reader.database.dialect.concurrent_writers
            count = helpers.available(_FEWEST_CORES) if is_server and backlog.open_rows >= _WORTH_HELPERS else 0
            lanes = count + 2 if is_server else 1
            with (
                Helpers(reader.converter(self._cutoff), count) as convert,
                backlog.listed(backlog.hours if self._moves else backlog.open_hours, also) as pages,
            ):
                due = self._due(pages, needed)
                work = self._with_earlier(due, backlog) if undated else ((batch, {}) for batch in _batches(due))
                if not _in_lanes(lanes, partial(self._take, reader, convert), work, should_stop, on_batch):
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

    def _take(self, reader: Reader, convert: _Convert, batch: list[Listed], found: Earlier) -> None:
        result, database = self._result, self._context.db
        by_key = {one.key: one for one in batch}
        read, children = reader.read([*by_key])
        places, jobs, aliases, refused = convert((read, children))
        self._count(refused=len(refused))
        self._first_refusal = self._first_refusal or "".join(refused[:1])
        if not jobs:
            return
        require_key(self._context, map(itemgetter(finished.TASK), jobs))
        rows = [*map(read.__getitem__, places)]
        listed = [*map(by_key.__getitem__, map(reader.table.key_of(), rows))]
        # Sealed before the lock is taken, since nearly every batch is all new.
        ready = [] if result.dry_run or any(one.taken for one in batch) else self._seal(jobs)
        store = partial(self._store, jobs=jobs, aliases=aliases, listed=listed, found=found, ready=ready)
        admitted = (database.read if result.dry_run else database.write)(store)
        database.dialect.make_way()
        counts = admitted.counts
        self._count(
            taken=counts["new"], updated=counts["updated"], already_present=counts["present"], erased=counts["erased"]
        )
        with self._counting:
            self._unproved += len(admitted.unproved)
            for at in admitted.unproved:
                self._first_unproved = self._first_unproved or old_id(decode_record(jobs[at][-1]))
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
        self, tx: Tx, jobs: list[Row], aliases: list[str | None], listed: list[Listed], found: Earlier, ready: _Ready
    ) -> Admitted:
        ids = [job[0] for job in jobs]
        taken = {at for at, one in enumerate(listed) if one.taken}
        doubtful = {*self._intake.doubtful(tx, ids, aliases, found), *taken}
        given = cache(partial(receipts.digests, tx))
        twins = {
            at
            for at in doubtful - taken
            if any(listed[at].digest in given(name, listed[at].at // HOUR) for name in self._other_tables)
        }
        admitted = self._intake.admit(tx, {at: decode_record(jobs[at][-1]) for at in doubtful}, found, taken, twins)
        admitted.counts["new"] += len(jobs) - len(doubtful)
        if self._result.dry_run:
            return admitted
        if admitted.counts["new"] < len(jobs) or any(ids[at] != one for at, one in admitted.stored_as.items()):
            new = [one for at, one in enumerate(jobs) if at not in doubtful]
            ready = self._seal(new + finished.to_rows(admitted.records))
            ids = [admitted.stored_as.get(at, "") if at in doubtful else one for at, one in enumerate(ids)]
        for sealed, _ in ready:
            store_locally(tx, sealed)
        if ready:
            journal.record(
                tx, self._operation, sum(len(own) for _, own in ready), sum(len(one.body) for one, _ in ready)
            )
        segment_of = {job_id: sealed.header.id for sealed, own in ready for job_id in own}
        proved = [(one, segment_of.get(ids[at])) for at, one in enumerate(listed) if at not in admitted.unproved]
        receipts.add(tx, self._receipts(proved, partial(given, self._receipts_name)))
        return admitted

    def _receipts(self, rows: list[tuple[Listed, str | None]], given: Callable[[int], set[bytes]]) -> list[Receipt]:
        groups: dict[tuple[int, str | None], list[Listed]] = {}
        for one, segment in rows:
            # Another process may have taken the same rows just now.
            if not (one.taken or (segment is None and one.digest in given(one.at // HOUR))):
                groups.setdefault((one.at // HOUR, segment), []).append(one)
        weight, digest, name = attrgetter("weight"), attrgetter("digest"), self._receipts_name
        return [
            Receipt(new_id(), name, hour, sum(map(weight, own)), b"".join(map(digest, own)), segment)
            for (hour, segment), own in groups.items()
        ]

    def _seal(self, jobs: list[Row]) -> _Ready:
        context, sealed = self._context, []
        groups: dict[tuple[str, str, int], list[Row]] = {}
        month_end = None
        for job in sorted(jobs, key=itemgetter(2)):
            ended, queue, status = job[2:5]
            if month_end is None or ended >= month_end:
                month_end = next_month(ended)
            groups.setdefault((queue, status, month_end), []).append(encrypted_row(context, job))
        for (queue, status, _), group in groups.items():
            policy = context.policies.for_queue(queue)
            config = config_for(policy, context.archival)
            for own in _cut(group, policy.batch_size, lambda job: len(job[-1])):
                lines = [job[-1] for job in own]
                sealed.append((seal(lines, queue, status, self._stamp, config), [job[0] for job in own]))
        return sealed


def _in_lanes(
    lanes: int,
    take: Callable[..., None],
    work: Iterator[_Work],
    should_stop: Callable[[], bool],
    on_batch: Callable[[], object],
) -> bool:
    under_way: deque[Future[None]] = deque()
    with ThreadPoolExecutor(lanes, "afterwork-source") as threads:
        for batch, found in work:
            if len(under_way) == lanes:
                under_way.popleft().result()
                on_batch()
            if should_stop():
                return False
            under_way.append(threads.submit(take, batch, found))
        for future in under_way:
            future.result()
            on_batch()
    return True


def _batches(rows: Iterable[Listed]) -> Iterator[list[Listed]]:
    return _cut(rows, BATCH_ROWS, attrgetter("size"))


def _cut(items: Iterable[_T], most: int, size_of: Callable[[_T], int]) -> Iterator[list[_T]]:
    part, size = [], 0
    for item in items:
        part.append(item)
        size += size_of(item)
        if len(part) == most or size >= BATCH_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
