"""Streams some columns of the jobs that match a filter, as Arrow tables in no particular order.

It walks through the ids page by page, as a search does, so it too sees a job once even if the job moves meanwhile.
"""

import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import reduce
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format import arrow
from afterwork.archive.format.bloom import probes_for
from afterwork.archive.query.scan import Moved, ReadAhead
from afterwork.archive.query.search import BATCH_JOBS, Search, in_batches, takes_a_search
from afterwork.archive.tiers.parquet import ParquetTier
from afterwork.model.filter import Filter
from afterwork.model.ids import HIGHEST_ID, LOWEST_ID, hour_spans
from afterwork.model.keyring import Keyring
from afterwork.model.record import NULL, Record, decode_record, id_of_line, lines_of, may_be_encrypted
from afterwork.model.segment import BATCH_BYTES, Segment
from afterwork.store import lookup
from afterwork.store.lookup import Page

_PAGE_ROWS = 4000
_TABLE_ROWS = 16_000
_CONTENTS = {"payload", "result", "error"}
_ATTEMPT_CONTENTS = {"error", "traceback", "logs", "result"}
CONTENTS = _CONTENTS | _ATTEMPT_CONTENTS | {"attempts"}
# One more column, wherever contents are read: a job's id if it came without some of them, and otherwise null.
HIDDEN = "hidden"


class ColumnScan:
    """An encrypted job whose key is not here comes without its contents, as a locked job does."""

    def __init__(self, context: ArchiveContext, wanted: Filter, keyring: Keyring, schema: Any) -> None:
        self._context, self._wanted, self._keyring = context, wanted, keyring
        self._tests = _tests_for(wanted)
        attempt_names = arrow.attempt_names_in(schema)
        self._schema = arrow.schema_of({"id", *schema.names, *(name for name, _, _ in self._tests)}, attempt_names)
        self._contents = _CONTENTS.intersection(schema.names)
        self._attempt_contents = _ATTEMPT_CONTENTS.intersection(attempt_names)
        self._reads_contents = bool(self._contents or self._attempt_contents)
        self._decode = arrow.lines_decoder(self._schema)
        self._names = [*schema.names, HIDDEN] if self._reads_contents else schema.names

    def __iter__(self) -> Iterator[Any]:
        in_bulk = not takes_a_search(self._context, self._wanted)
        for table in _joined(self._in_bulk() if in_bulk else self._by_search()):
            if self._tests:
                table = table.filter(reduce(pc.and_, [test(table[name], to) for name, test, to in self._tests]))
            yield table.select(self._names)

    def _by_search(self) -> Iterator[Any]:
        search = Search(self._context, self._wanted, keyring=self._keyring)
        for hits in in_batches(search):
            yield self._table([hit.record for hit in hits], [hit.segment for hit in hits])
        search.require_all_read()

    def _in_bulk(self) -> Iterator[Any]:
        cursor: str | None = LOWEST_ID
        limit = _PAGE_ROWS
        given: list[Any] = []  # the ids past the cursor that were given before a page had to be read again
        with closing(ReadAhead(self._load, operator.attrgetter("nbytes"))) as segments:
            while cursor:
                page, so_far = self._read_page(cursor, limit), []
                try:
                    for table in self._tables_of(page, cursor, segments):
                        table = _without(table, pa.chunked_array(given)) if given else table
                        so_far += table["id"].chunks
                        yield table
                except Moved:
                    given += so_far
                    continue
                cursor, limit = page.edge, _rows_that_fit(page.unparsed[::16])
                given = [rest for ids in given if cursor and len(rest := ids.filter(pc.greater(ids, cursor)))]

    def _read_page(self, cursor: str, limit: int) -> Page:
        wanted = self._wanted
        options: dict[str, Any] = {"descending": False, "with_schedules": False, "in_bulk": True}
        return self._context.db.snapshot(
            lambda tx: lookup.read_page(tx, wanted, probes_for(wanted), cursor, row_limit=limit, **options)
        )

    def _tables_of(self, page: Page, cursor: str, segments: ReadAhead[Any]) -> Iterator[Any]:
        end = page.edge or HIGHEST_ID
        if records := [record for record, _ in page.rows if record.id <= end]:
            yield self._table(records, [None] * len(records))
        if lines := page.unparsed[: bisect_right(page.unparsed, end, key=id_of_line)]:
            yield self._parsed(b"\n".join([*lines, b""]), None)
        pieces = [piece for piece in page.pieces if piece.low_id <= end and piece.high_id > cursor]
        for piece in segments.ahead_of(sorted(pieces, key=lambda piece: piece.low_id)):
            table = segments.part(piece, again=piece.high_id > end)
            if table is None:
                continue
            if piece.low_id <= cursor or piece.high_id > end:
                table = table[_after(table, cursor) : _after(table, end)]
            yield _without(table, pa.array(piece.segment.removed)) if piece.segment.removed else table

    def _load(self, segment: Segment) -> dict[str, Any]:
        table = self._read(segment)
        # A slice would keep the whole table in memory.
        return {
            hour: table if end - start == len(table) else table.take(pa.array(range(start, end), pa.int32()))
            for hour, start, end in hour_spans(table["id"])
        }

    def _read(self, segment: Segment) -> Any:
        tier = self._context.tiers[segment.tier]
        if isinstance(tier, ParquetTier) and not (segment.encrypted and self._reads_contents):
            return self._marked(arrow.completed(tier.read_columns(segment, self._schema), self._schema))
        return self._parsed(self._context.tiers.plain(segment), segment)

    def _parsed(self, plain: bytes, segment: Segment | None) -> Any:
        if "extra" not in self._names and not (self._reads_contents and may_be_encrypted(plain)):
            with suppress(msgspec.DecodeError):  # `decode_record` mends what release 0.1.0 let through
                records = self._decode(plain)
                return self._marked(arrow.to_table(records, self._schema, [segment] * len(records)))
        records = [*map(decode_record, lines_of(plain))]
        return self._table(records, [segment] * len(records))

    def _table(self, records: list[Record], segments: Sequence[Segment | None]) -> Any:
        if not self._reads_contents:
            return arrow.to_table(records, self._schema, segments)
        keys = self._keyring.ids
        hidden = [one.id if one.key_id and one.key_id not in keys and self._hides(one) else None for one in records]
        records = [one if one.key_id is None else self._opened(one) for one in records]
        return self._marked(arrow.to_table(records, self._schema, segments), hidden)

    def _opened(self, record: Record) -> Record:
        if record.key_id in self._keyring.ids:
            return replace(self._keyring.decrypt(record), key_id=record.key_id)
        return _locked(record)

    def _marked(self, table: Any, hidden: list[str | None] | None = None) -> Any:
        if not self._reads_contents:
            return table
        return table.append_column(
            HIDDEN, pa.array(hidden, pa.string()) if hidden else pa.nulls(len(table), pa.string())
        )

    def _hides(self, record: Record) -> bool:
        last = record.attempts[-1].error if record.attempts else None
        has = {"payload": True, "result": record.result != NULL, "error": last is not None}
        return any(has[name] for name in self._contents) or any(
            getattr(attempt, name) for attempt in record.attempts for name in self._attempt_contents
        )


def _rows_that_fit(sample: Sequence[bytes]) -> int:
    """A page is cut off at BATCH_BYTES, and the rows beyond that were fetched in vain."""
    fitting = BATCH_BYTES * len(sample) // sum(map(len, sample)) if sample else _PAGE_ROWS
    return min(_PAGE_ROWS, max(fitting, BATCH_JOBS))


def _tests_for(wanted: Filter) -> list[tuple[str, Any, Any]]:
    """What a segment's header does not settle for all of its jobs."""
    tests = [("task", pc.equal, wanted.task)] if wanted.task else []
    for event in ("created", "finished"):
        for side, test in (("after", pc.greater_equal), ("before", pc.less)):
            if (at := getattr(wanted, f"{event}_{side}")) is not None:
                tests.append((f"{event}_at", test, pa.scalar(at, pa.timestamp("us", "UTC"))))
    return tests


def _locked(record: Record) -> Record:
    attempts = [
        replace(one, error=one.error and "[encrypted]", traceback=None, logs=(), result=None) for one in record.attempts
    ]
    return replace(record, payload=NULL, result=NULL, attempts=tuple(attempts))


def _after(table: Any, job_id: str) -> int:
    return bisect_right(table["id"], job_id, key=str)


def _without(table: Any, ids: Any) -> Any:
    return table.filter(pc.invert(pc.is_in(table["id"], ids)))


def _joined(tables: Iterable[Any]) -> Iterator[Any]:
    """Each step after this one costs the same for one row as for thousands."""
    waiting, rows, size = [], 0, 0
    for table in tables:
        waiting.append(table)
        rows, size = rows + len(table), size + table.get_total_buffer_size()
        if rows >= _TABLE_ROWS or size >= BATCH_BYTES:
            yield pa.concat_tables(waiting).combine_chunks()
            waiting, rows, size = [], 0, 0
    if rows:
        yield pa.concat_tables(waiting).combine_chunks()
