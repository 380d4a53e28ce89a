"""Adds the finished jobs of a file. All of it is checked before any of it is written."""

import os
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.segment import Stamp, reseal_all, store_locally
from afterwork.archive.query.search import BATCH_JOBS
from afterwork.model.errors import InvalidInput, UnsupportedFormat
from afterwork.model.ids import TAIL
from afterwork.model.instants import SECOND, DateOrder
from afterwork.model.matching import SOURCE_TAG, is_partly_unread
from afterwork.model.needles import UNREAD_MARKS, may_be_unread
from afterwork.model.record import Record, decode_record
from afterwork.model.results import ImportResult, OnProgress
from afterwork.model.segment import BATCH_BYTES
from afterwork.model.text import check_choice, check_queue
from afterwork.store import finished, journal
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx
from afterwork.transfer import cells, earlier
from afterwork.transfer.columns import FOREIGN, Columns
from afterwork.transfer.exported import ExportParser
from afterwork.transfer.files import Chunk, read_chunks
from afterwork.transfer.foreign import ForeignParser, Rows
from afterwork.transfer.intake import BATCH_ROWS, Admitted, Earlier, Intake, alias_in_export, alias_of
from afterwork.transfer.spool import Spool

_UNREAD_HINTS = [mark.rstrip(b'":') for mark in UNREAD_MARKS]  # which are quicker to look for


@dataclass(frozen=True)
class ImportOptions:
    queue: str | None  # for rows that name none
    columns: Mapping[str, str]
    date_order: DateOrder | None


class _Batch(NamedTuple):
    rows: list[tuple[Any, ...]]  # of the finished table, each beginning with its id and ending with its line
    stamps: list[Stamp | None]
    aliases: dict[int, str]


class _Parsed(NamedTuple):
    records: list[Record]
    stamps: list[Stamp | None]
    places: Sequence[int]


class _Repeats:
    """Finds two rows for one run of one job that differ. It keeps 24 bytes of each row."""

    _AT_ONCE = 1_000_000

    def __init__(self) -> None:
        self._runs, self._lines, self._numbers = array("q"), array("q"), array("q")

    def note(self, runs: Iterator[object], lines: Iterator[bytes], numbers: Iterator[int]) -> None:
        self._runs.extend(map(hash, runs))
        self._lines.extend(map(hash, lines))
        self._numbers.extend(numbers)

    def first_conflict(self) -> tuple[int, int] | None:
        """The numbers of the later row and of the earlier one."""
        conflicts, parts = [], len(self._runs) // self._AT_ONCE + 1
        for part in range(parts):
            own = self._runs if parts == 1 else array("q", [run for run in self._runs if run % parts == part])
            if len(set(own)) == len(own):
                continue
            seen: dict[int, tuple[int, int]] = {}
            for run, line, number in zip(self._runs, self._lines, self._numbers, strict=True):
                if run % parts == part and seen.setdefault(run, (line, number))[0] != line:
                    conflicts.append((max(number, seen[run][1]), min(number, seen[run][1])))
        return min(conflicts, default=None)


class Import:
    def __init__(self, context: ArchiveContext, path: str | os.PathLike[str], options: ImportOptions, by: str) -> None:
        context.db.require_queue("import")
        self._context = context
        self._path = Path(path)
        self._columns = Columns(options.columns)
        order: Any = options.date_order and check_choice(options.date_order, "date order", ("dmy", "mdy"))
        self._order: DateOrder | None = order or None
        self._max_size = context.settings.max_payload_size
        self._foreign = ForeignParser(check_queue(options.queue or "imported"), self._max_size, self._order)
        self._operation = Operation("import", by, context.db.now())
        self._undated_queues: set[str] = set()

    def run(self, dry_run: bool, on_progress: OnProgress | None) -> ImportResult:
        """An import that is interrupted is completed by running it again."""
        result, done, database = ImportResult(dry_run), 0, self._context.db
        intake = Intake(self._context, dry_run=dry_run)
        with Spool[_Batch](_Batch) as checked, Spool[list[tuple[str, str]]](list[tuple[str, str]]) as undated:
            try:
                total = self._check(checked, undated, result)
            except (InvalidInput, UnsupportedFormat) as error:
                raise type(error)(f"Nothing was imported from {self._path.name}: {error}") from None
            found = self._find_earlier(chain.from_iterable(undated))
            for batch in checked:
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

    def _check(self, checked: Spool[_Batch], undated: Spool[list[tuple[str, str]]], result: ImportResult) -> int:
        total, repeats, unit = 0, _Repeats(), "line"
        batch, size = _Batch([], [], {}), 0
        for chunk in read_chunks(self._path, self._columns):
            records, stamps, places = self._parse_or_name(chunk)
            result.unfinished += len(chunk.numbers) - len(records)
            if not records:
                continue
            rows, aliases, unit = finished.to_rows(records), {}, chunk.unit
            lines = [row[-1] for row in rows]
            if any(map(b"".join([record.payload for record in records]).__contains__, _UNREAD_HINTS)):
                doubtful = (record for record, line in zip(records, lines, strict=True) if may_be_unread(line))
                result.unparsed += sum(map(is_partly_unread, doubtful))
            runs: Iterator[object] = (record.id for record in records)
            if chunk.is_export:
                aliases = {at: alias for at, one in enumerate(records) if (alias := alias_in_export(one))}
            else:
                runs = ((record.id, (record.finished_at or 0) // SECOND) for record in records)
                if "created_at" in chunk.rows.mapping:
                    aliases = {at: alias for at, alias in enumerate(map(alias_of, records)) if alias}
                else:
                    undated.add([(record.id, record.tags[0].removeprefix(SOURCE_TAG)) for record in records])
                    self._undated_queues.update(record.queue for record in records)
            repeats.note(runs, iter(lines), map(chunk.numbers.__getitem__, places))
            batch.aliases.update({at + len(batch.rows): alias for at, alias in aliases.items()})
            batch.rows.extend(rows)
            batch.stamps.extend(stamps)
            total, size = total + len(rows), size + sum(map(len, lines))
            if size >= BATCH_BYTES or len(batch.rows) >= BATCH_ROWS:
                checked.add(batch)
                batch, size = _Batch([], [], {}), 0
        if batch.rows:
            checked.add(batch)
        if conflict := repeats.first_conflict():
            later, first = conflict
            raise InvalidInput(f"{unit} {later}: An earlier row has the same id, but other contents ({unit} {first}).")
        return total

    def _parse_or_name(self, chunk: Chunk) -> _Parsed:
        try:
            return self._parse(chunk, chunk.rows)
        except InvalidInput:
            for at, number in enumerate(chunk.numbers):
                try:
                    self._parse(chunk, chunk.rows.pick([at]))
                except InvalidInput as error:
                    raise InvalidInput(f"{chunk.unit} {number}: {error}") from None
            raise

    def _parse(self, chunk: Chunk, rows: Rows) -> _Parsed:
        if chunk.is_export:
            ours = Rows({name: rows.columns[theirs[0]] for name, theirs in rows.mapping.items()}, {})
            return _Parsed(*ExportParser(chunk.form, self._max_size, self._order).parse(ours))
        columns: dict[str, Sequence[Any]] = {name: cells.filled(column) for name, column in rows.columns.items()}
        mapping = {ours: theirs for ours, theirs in rows.mapping.items() if ours in FOREIGN}
        for name in [mapping[one][0] for one in ("payload", "args", "result") if one in mapping]:
            columns[name] = cells.binary(columns[name])
        records, places = self._foreign.parse(Rows(columns, mapping))
        return _Parsed(records, [None] * len(records), places)

    def _find_earlier(self, undated: Iterator[tuple[str, str]]) -> Earlier:
        found: dict[str, str] = {}
        while window := dict(islice(undated, earlier.AT_ONCE)):
            wanted = {job_id[TAIL]: source_id for job_id, source_id in window.items()}
            here = earlier.unambiguous(earlier.find_earlier(self._context, wanted, self._undated_queues))
            found |= {job_id[TAIL]: other for job_id in window if (other := here.get(job_id[TAIL], job_id)) != job_id}
        return found

    def _add(self, tx: Tx, intake: Intake, batch: _Batch, found: Earlier, dry_run: bool) -> Admitted:
        rows, stamps, aliases = batch
        doubtful = set(intake.doubtful(tx, [row[0] for row in rows], aliases, found))
        admitted = intake.admit(tx, {at: decode_record(rows[at][-1]) for at in doubtful}, found)
        admitted.counts["new"] += len(rows) - len(doubtful)
        if dry_run or (len(doubtful) == len(rows) and not admitted.records):
            return admitted
        new = [(rows[at], stamp) for at, stamp in enumerate(stamps) if at not in doubtful]
        stamp_of = {job_id: stamps[at] for at, job_id in admitted.stored_as.items()}
        # What the ledger covers stays covered.
        now = Stamp(self._operation.at, "manual", self._operation.by)
        stamp_of |= {job_id: stamp_of[job_id] or now for job_id, old in admitted.replaced.items() if old.segment}
        entries = [(record, stamp_of[record.id]) for record in admitted.records]
        entries += [(decode_record(row[-1]), stamp) for row, stamp in new if stamp]
        finished.add_rows(tx, [row for row, stamp in new if stamp is None])
        finished.add(tx, [record for record, stamp in entries if stamp is None])
        archived = [(record, stamp) for record, stamp in entries if stamp]
        for start in range(0, len(archived), BATCH_JOBS):
            for sealed in reseal_all(archived[start : start + BATCH_JOBS], self._context.archival):
                store_locally(tx, sealed)
        journal.record(tx, self._operation, len(new) + len(admitted.records))
        return admitted
