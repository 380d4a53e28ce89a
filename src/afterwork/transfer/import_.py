"""Adds the finished jobs of a file. All of it is checked before any of it is written."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.segment import Stamp, reseal_all, store_locally
from afterwork.archive.query.search import BATCH_JOBS
from afterwork.model.errors import InvalidInput, MissingKey, UnsupportedFormat
from afterwork.model.ids import TAIL
from afterwork.model.instants import DateOrder
from afterwork.model.record import decode_record
from afterwork.model.results import ImportResult, OnProgress
from afterwork.model.segment import BATCH_BYTES
from afterwork.model.text import check_choice, check_queue
from afterwork.store import finished, journal, presence
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx
from afterwork.transfer import earlier, helpers
from afterwork.transfer.checking import Batch, Checker, Repeats
from afterwork.transfer.columns import Columns
from afterwork.transfer.encrypting import encrypted_row, require_key
from afterwork.transfer.files import read_parts
from afterwork.transfer.foreign import ForeignParser
from afterwork.transfer.helpers import Helpers
from afterwork.transfer.intake import BATCH_ROWS, Admitted, Earlier, Intake
from afterwork.transfer.spool import Spool

_WORTH_HELPERS = 32 << 20  # bytes; a smaller file is checked about as soon as they have started


@dataclass(frozen=True)
class ImportOptions:
    queue: str | None  # for rows that name none
    columns: Mapping[str, str]
    date_order: DateOrder | None


class Import:
    def __init__(self, context: ArchiveContext, path: str | os.PathLike[str], options: ImportOptions, by: str) -> None:
        context.db.require_queue("import")
        self._context = context
        self._path = Path(path)
        self._columns = Columns(options.columns)
        order: Any = options.date_order and check_choice(options.date_order, "date order", ("dmy", "mdy"))
        queue = check_queue(options.queue or "imported")
        self._checker = Checker(self._columns, ForeignParser(queue, context.settings.max_payload_size, order or None))
        self._operation = Operation("import", by, context.db.now())
        self._undated_queues: set[str] = set()

    def run(self, dry_run: bool, on_progress: OnProgress | None) -> ImportResult:
        """An import that is interrupted is completed by running it again."""
        result, done, database = ImportResult(dry_run), 0, self._context.db
        intake = Intake(self._context, dry_run=dry_run)
        with Spool[Batch](Batch) as checked, Spool[list[tuple[str, str]]](list[tuple[str, str]]) as undated:
            try:
                total = self._check(checked, undated, result)
            except (InvalidInput, MissingKey, UnsupportedFormat) as error:
                raise type(error)(f"Nothing was imported from {self._path.name}: {error}") from None
            found = self._find_earlier(chain.from_iterable(undated))
            for batch in _joined(checked):
                add = partial(self._add, intake=intake, batch=batch, found=found, dry_run=dry_run)
                counts = (database.read if dry_run else database.write)(add).counts
                database.dialect.make_way()
                result.imported += counts["new"]
                result.updated += counts["updated"]
                result.erased += counts["erased"]
                result.already_present += counts["present"]
                done += len(batch.rows)
                if on_progress:
                    on_progress(done, total)
        return result

    def _check(self, checked: Spool[Batch], undated: Spool[list[tuple[str, str]]], result: ImportResult) -> int:
        repeats, unit = Repeats(), "line"
        is_large = os.path.isfile(self._path) and self._path.stat().st_size >= _WORTH_HELPERS
        with Helpers(self._checker, helpers.available() if is_large else 0) as check:
            for one in chain.from_iterable(check.map(read_parts(self._path, self._columns))):
                require_key(self._context, one.tasks_in_the_clear)
                checked.add_packed(one.batch)
                undated.add(one.undated)
                repeats.extend(one.repeats)
                self._undated_queues |= one.undated_queues
                result.unfinished += one.unfinished
                result.unparsed += one.unparsed
                unit = one.unit
        if conflict := repeats.first_conflict():
            later, first = conflict
            raise InvalidInput(f"{unit} {later}: An earlier row has the same id, but other contents ({unit} {first}).")
        return len(repeats)

    def _find_earlier(self, undated: Iterator[tuple[str, str]]) -> Earlier:
        found: dict[str, str] = {}
        while window := dict(islice(undated, earlier.AT_ONCE)):
            wanted = {job_id[TAIL]: source_id for job_id, source_id in window.items()}
            here = earlier.unambiguous(earlier.find_earlier(self._context, wanted, self._undated_queues))
            found |= {job_id[TAIL]: other for job_id in window if (other := here.get(job_id[TAIL], job_id)) != job_id}
        return found

    def _add(self, tx: Tx, intake: Intake, batch: Batch, found: Earlier, dry_run: bool) -> Admitted:
        rows, stamps, aliases = batch
        doubtful = set(intake.doubtful(tx, [row[0] for row in rows], aliases, found))
        admitted = intake.admit(tx, {at: decode_record(rows[at][-1]) for at in doubtful}, found)
        admitted.counts["new"] += len(rows) - len(doubtful)
        if dry_run or (len(doubtful) == len(rows) and not admitted.records):
            return admitted
        new = [(encrypted_row(self._context, rows[at]), stamp) for at, stamp in enumerate(stamps) if at not in doubtful]
        stamp_of = {job_id: stamps[at] for at, job_id in admitted.stored_as.items()}
        # What the ledger covers stays covered.
        now = Stamp(self._operation.at, "manual", self._operation.by)
        stamp_of |= {job_id: stamp_of[job_id] or now for job_id, old in admitted.replaced.items() if old.segment}
        entries = [(record, stamp_of[record.id]) for record in admitted.records]
        entries += [(decode_record(row[-1]), stamp) for row, stamp in new if stamp]
        apart = (row for row, alias in zip(rows, aliases, strict=True) if row[0] == alias)
        presence.note_set_apart(tx, (decode_record(row[-1]) for row in apart))
        finished.add_rows(tx, [row for row, stamp in new if stamp is None])
        finished.add(tx, [record for record, stamp in entries if stamp is None])
        archived = [(record, stamp) for record, stamp in entries if stamp]
        for start in range(0, len(archived), BATCH_JOBS):
            for sealed in reseal_all(archived[start : start + BATCH_JOBS], self._context.archival):
                store_locally(tx, sealed)
        journal.record(tx, self._operation, len(new) + len(admitted.records))
        return admitted


def _joined(parts: Iterable[Batch]) -> Iterator[Batch]:
    batch, size = Batch([], [], []), 0
    for part in parts:
        batch.rows.extend(part.rows)
        batch.stamps.extend(part.stamps)
        batch.aliases.extend(part.aliases)
        size += sum([len(row[-1]) for row in part.rows])
        if size >= BATCH_BYTES or len(batch.rows) >= BATCH_ROWS:
            yield batch
            batch, size = Batch([], [], []), 0
    if batch.rows:
        yield batch
