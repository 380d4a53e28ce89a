"""The tables `jobs` and `attempts`, as streams of Arrow batches."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format import arrow
from afterwork.archive.format.parquet import SCHEMA
from afterwork.archive.query.columnar import HIDDEN, ColumnScan
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.model.filter import Filter
from afterwork.model.keyring import Keyring

_OF_THE_JOB = {"job_id": "id", "queue": "queue", "task": "task"}


class JobsTable:
    schema = SCHEMA

    def __init__(self, context: ArchiveContext, wanted: Filter, keyring: Keyring) -> None:
        self._source = context, wanted, keyring

    def reader(self, columns: Iterable[str] | None) -> Any:
        names = self._checked(columns)
        return reader_of(pa.schema(map(self.schema.field, names)), self.tables(names))

    def tables(self, names: Sequence[str]) -> Iterator[Any]:
        """They have these columns in any order, and may have HIDDEN."""
        return iter(ColumnScan(*self._source, arrow.schema_of(names)))

    def _checked(self, columns: Iterable[str] | None) -> list[str]:
        if columns is None:
            return list(self.schema.names)
        names = [*columns] if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
        for name in names:
            if name not in self.schema.names:
                raise InvalidInput(unknown_name("column", str(name), self.schema.names))
        if not names or len(set(names)) < len(names):
            raise InvalidInput("columns must name at least one column, and each only once.")
        return names


class AttemptsTable(JobsTable):
    schema = pa.schema(
        [
            *(SCHEMA.field(theirs).with_name(name) for name, theirs in _OF_THE_JOB.items()),
            *arrow.ATTEMPT,
            pa.field("duration", pa.float64()),
        ]
    )

    def tables(self, names: Sequence[str]) -> Iterator[Any]:
        own = {*names, *(("started_at", "finished_at") if "duration" in names else ())} - {*_OF_THE_JOB}
        of_the_job = [_OF_THE_JOB[name] for name in names if name in _OF_THE_JOB]
        for jobs in ColumnScan(*self._source, arrow.schema_of([*of_the_job, "attempts"], own or {"number"})):
            yield pa.table({name: _column(jobs, name) for name in (*names, *{HIDDEN} & {*jobs.column_names})})


def _column(jobs: Any, name: str) -> Any:
    if name in _OF_THE_JOB or name == HIDDEN:
        return jobs[_OF_THE_JOB.get(name, name)].take(pc.list_parent_indices(jobs["attempts"]))
    if name == "duration":
        micros = pc.subtract(_column(jobs, "finished_at"), _column(jobs, "started_at")).cast(pa.int64())
        return pc.divide(micros.cast(pa.float64(), safe=False), 1e6)
    return pc.struct_field(pc.list_flatten(jobs["attempts"]), name)


def reader_of(schema: Any, tables: Iterable[Any]) -> Any:
    return pa.RecordBatchReader.from_batches(
        schema, (batch for table in tables for batch in table.select(schema.names).to_batches() if batch.num_rows)
    )
