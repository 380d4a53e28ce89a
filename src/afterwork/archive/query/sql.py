"""Answers a query about `jobs` and `attempts`, with DuckDB."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.columnar import CONTENTS, HIDDEN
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


class _Source(pyarrow.dataset.Dataset):  # type: ignore[misc]
    """DuckDB tells a dataset which columns it needs, and may scan it more than once. It does neither with a stream."""

    def __init__(self, table: JobsTable, failures: list[AfterworkError]) -> None:
        self._table, self._failures = table, failures
        self.hidden = 0  # how many encrypted jobs came without something that the answer may depend on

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
            hidden = 0
            for table in self._table.tables([*dict.fromkeys([*names, *tested])]):
                passed = table if condition is None else table.filter(condition)
                if HIDDEN in table.column_names:
                    # A job that its task or its time rules out does no harm, whatever it holds.
                    doubtful = table if CONTENTS.intersection(tested) else passed
                    hidden += pc.count_distinct(doubtful[HIDDEN]).as_py()
                    self.hidden = max(self.hidden, hidden)
                yield passed
        except AfterworkError as error:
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
    failures: list[AfterworkError] = []
    kinds = {"jobs": JobsTable, "attempts": AttemptsTable}
    tables = {name: _Source(kind(context, wanted, keyring), failures) for name, kind in kinds.items()}
    with ExitStack() as stack, _in_our_words(failures):
        # What does not fit in memory may hold decrypted contents, so it goes where only this user can read it.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="afterwork-sql-"))
        connection = stack.enter_context(duckdb.connect(config={**_SETTINGS, "temp_directory": folder}))
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        for name, table in tables.items():
            connection.register(name, table)
        _require_one_question(connection, query)
        result = stack.enter_context(
            _stoppably(connection, lambda: connection.sql(query).to_arrow_reader(_RESULT_ROWS))
        )

        def batches() -> Iterator[Any]:
            with resources, _in_our_words(failures):
                yield  # from here on the generator cleans up, also if its reader is dropped unread
                while (batch := _stoppably(connection, lambda: next(result, None))) is not None:
                    yield batch
            require_all_read(max(table.hidden for table in tables.values()))

        resources, stream = stack.pop_all(), batches()
    next(stream)
    return pa.RecordBatchReader.from_batches(result.schema, stream)


def _stoppably(connection: Any, work: Callable[[], Any]) -> Any:
    """DuckDB does not look for Ctrl-C while it makes a batch, so this thread waits where it can be interrupted."""
    with ThreadPoolExecutor(1, "afterwork-sql") as thread:
        outcome = thread.submit(work)
        try:
            return outcome.result()
        finally:
            while not outcome.done():
                connection.interrupt()
                wait([outcome], 0.05)


def _require_one_question(connection: Any, query: str) -> None:
    if not isinstance(query, str) or "\0" in query or query.encode(errors="replace").decode() != query:
        raise InvalidInput("A query must be text, with no null character.")
    if [one.type.name for one in connection.extract_statements(query)] != ["SELECT"]:
        try:
            # A PIVOT counts as several statements, whatever is around it. Only a query can be a subquery, though.
            connection.extract_statements(f"FROM ({query.rstrip().rstrip(';')}\n)")
        except duckdb.ParserException:
            raise InvalidInput("Give one query, such as SELECT count(*) FROM jobs; it can only read.") from None


@contextmanager
def _in_our_words(failures: list[AfterworkError]) -> Iterator[None]:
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
