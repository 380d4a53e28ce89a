"""Adds the finished jobs of a file. All of it is checked before any of it is written."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import msgspec

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.segment import Stamp, reseal_all, store_locally
from afterwork.archive.query.get import get_jobs
from afterwork.archive.query.search import BATCH_JOBS
from afterwork.model.errors import InvalidInput, UnsupportedFormat
from afterwork.model.matching import is_partly_unread
from afterwork.model.record import Record
from afterwork.model.results import ImportResult, OnProgress
from afterwork.model.segment import BATCH_BYTES
from afterwork.store import finished, journal, lookup, meta
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx
from afterwork.transfer.columns import Columns
from afterwork.transfer.files import read_rows
from afterwork.transfer.parsing import ImportOptions, Parser

_Entry = tuple[Record, Stamp | None]
_decode_batch = msgspec.json.Decoder(list[_Entry]).decode


class Import:
    def __init__(self, context: ArchiveContext, path: str | os.PathLike[str], options: ImportOptions, by: str) -> None:
        context.db.require_queue("import")
        self._context = context
        self._path = Path(path)
        self._columns = Columns(options.columns)
        self._parser = Parser(options, context.settings.max_payload_size)
        self._operation = Operation("import", by, context.db.now())

    def run(self, dry_run: bool, on_progress: OnProgress | None) -> ImportResult:
        """An import that is interrupted is completed by running it again."""
        result, done = ImportResult(dry_run), 0
        with tempfile.TemporaryFile() as checked:
            try:
                total = self._check(checked, result)
            except (InvalidInput, UnsupportedFormat) as error:
                raise type(error)(f"Nothing was imported from {self._path.name}: {error}") from None
            checked.seek(0)
            for batch in map(_decode_batch, checked):
                run = self._context.db.read if dry_run else self._context.db.write
                added, erased = run(lambda tx: self._add(tx, batch, dry_run))  # noqa: B023
                self._context.db.dialect.make_way()
                result.imported += added
                result.erased += erased
                result.already_present += len(batch) - added - erased
                done += len(batch)
                if on_progress:
                    on_progress(done, total)
        return result

    def _check(self, spool: IO[bytes], result: ImportResult) -> int:
        total = 0
        for batch in self._batches(result):
            spool.write(msgspec.json.encode(batch) + b"\n")
            total += len(batch)
        return total

    def _batches(self, result: ImportResult) -> Iterator[list[tuple[msgspec.Raw, Stamp | None]]]:
        batch, size = [], 0
        seen: dict[str, int] = {}
        for row in read_rows(self._path, self._columns):
            try:
                entry = self._parser.parse(row)
                if entry is None:
                    result.unfinished += 1
                    continue
                result.unparsed += is_partly_unread(entry[0])
                line = msgspec.json.encode(entry[0])
                if seen.setdefault(entry[0].id, hash(line)) != hash(line):
                    raise InvalidInput("An earlier row has the same id, but other contents.")
            except InvalidInput as error:
                raise InvalidInput(f"{row.place}: {error}") from None
            batch.append((msgspec.Raw(line), entry[1]))
            size += len(line)
            if len(batch) == BATCH_JOBS or size >= BATCH_BYTES:
                yield batch
                batch, size, seen = [], 0, {}
        if batch:
            yield batch

    def _add(self, tx: Tx, batch: list[_Entry], dry_run: bool) -> tuple[int, int]:
        if not dry_run:
            meta.lock_for_adding_history(tx)
        by_id = {record.id: (record, stamp) for record, stamp in batch}
        present = get_jobs(self._context, list(by_id))
        # Read second, so that a job erased meanwhile is in at least one of the two.
        erased = lookup.erased_among(tx, list(by_id))
        new = [entry for job_id, entry in by_id.items() if job_id not in present and job_id not in erased]
        if new and not dry_run:
            finished.add(tx, [record for record, stamp in new if stamp is None])
            for sealed in reseal_all([(record, stamp) for record, stamp in new if stamp], self._context.archival):
                store_locally(tx, sealed)
            journal.record(tx, self._operation, len(new))
        return len(new), len(erased)
