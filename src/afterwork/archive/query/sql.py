"""Answers a query about `jobs` and `attempts`, with DuckDB."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.relations import AttemptsTable, JobsTable, reader_of
from afterwork.archive.query.search import require_all_read
from afterwork.model.errors import AfterworkError, InvalidInput
from afterwork.model.filter import Filter
from afterwork.model.keyring import Keyring

_RESULT_ROWS = 2048
_SETTINGS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,  # or a mistyped table would be looked for among Python's variables
}
_QUESTIONS = ("SELECT", "EXPLAIN", "MULTI")  # a PIVOT is several statements in one


class _Source(pyarrow.dataset.Dataset):  # type: ignore[misc]
    """DuckDB tells a dataset which columns it needs, and may scan it more than once. It does neither with a stream."""

    def __init__(self, table: JobsTable, failures: list[BaseException]) -> None:
        self._table, self._failures = table, failures

    @property
    def schema(self) -> Any:
        return self._table.schema

    def scanner(self, columns: list[str] | None = None, filter: Any = None) -> Any:
        names = columns or self.schema.names
        schema = pa.schema(map(self.schema.field, names))
        return SimpleNamespace(to_reader=lambda: reader_of(schema, self._tables(names, filter)))

    def _tables(self, names: list[str], condition: Any) -> Iterator[Any]:
        try:
            tested = [] if condition is None else [name for name in self.schema.names if self._tests(condition, name)]
            for table in self._table.tables([*dict.fromkeys([*names, *tested])]):
                yield (table if condition is None else table.filter(condition)).select(names)
        except (AfterworkError, KeyboardInterrupt) as error:
            self._failures.append(error)  # DuckDB passes on only its text
            raise

    def _tests(self, condition: Any, name: str) -> bool:
        """An Arrow expression does not say which columns it names, but it does not bind without them."""
        others = self.schema.remove(self.schema.get_field_index(name))
        try:
            pyarrow.dataset.Scanner.from_batches(iter(()), schema=others, filter=condition)
        except pa.ArrowInvalid:
            return True
        return False


def answer(context: ArchiveContext, query: str, wanted: Filter, keyring: Keyring) -> Any:
    """A reader of the result. It ends with MissingKey if the query has read contents that are locked."""
    tables = {"jobs": JobsTable(context, wanted, keyring), "attempts": AttemptsTable(context, wanted, keyring)}
    failures: list[BaseException] = []
    with ExitStack() as stack, _in_our_words(failures):
        # What does not fit in memory may hold decrypted contents, so it goes where only this user can read it.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="afterwork-sql-"))
        connection = stack.enter_context(duckdb.connect(config={**_SETTINGS, "temp_directory": folder}))
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        for name, table in tables.items():
            connection.register(name, _Source(table, failures))
        result = stack.enter_context(connection.sql(_one_question(connection, query)).to_arrow_reader(_RESULT_ROWS))

        def batches() -> Iterator[Any]:
            with resources, _in_our_words(failures):
                yield  # from here on the generator cleans up, also if its reader is dropped unread
                yield from result
            require_all_read(max(table.hidden for table in tables.values()))

        resources, stream = stack.pop_all(), batches()
    next(stream)
    return pa.RecordBatchReader.from_batches(result.schema, stream)


def _one_question(connection: Any, query: str) -> str:
    if not isinstance(query, str) or "\0" in query or query.encode(errors="replace").decode() != query:
        raise InvalidInput("A query must be text, with no null character.")
    *earlier, last = [one.type.name for one in connection.extract_statements(query)] or [""]
    # Before version 2, DuckDB lists the types that a PIVOT makes for itself.
    if last not in _QUESTIONS or any(kind != "CREATE" for kind in earlier):
        raise InvalidInput("Give one query, such as SELECT count(*) FROM jobs; it can only read.")
    return query


@contextmanager
def _in_our_words(failures: list[BaseException]) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if failures:
            raise failures[0] from None
        # After an empty line comes the query again, with a pointer.
        cause = " ".join(str(error).partition("\n\n")[0].split()).rstrip(".")
        mistake = not isinstance(error, duckdb.OperationalError | duckdb.InternalError | MemoryError)
        end = "" if cause.endswith(("?", "!")) else "."
        raise (InvalidInput if mistake else AfterworkError)(f"The query failed: {cause}{end}") from None
