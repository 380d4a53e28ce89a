"""What a dialect must supply, and the usual way to do what it may override."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import msgspec
import sqlalchemy
from sqlalchemy import URL, Column, ColumnElement, Engine, Executable, Index, Table, func, select
from sqlalchemy.sql.compiler import SQLCompiler

from afterwork.model.errors import AfterworkError
from afterwork.store.session import Params, Session

Mode = Literal["write", "snapshot", "probe"]
# How many seconds a transaction waits for a lock, unless it is given a shorter time.
LOCK_WAIT = 60.0
# The shortest. It is not for a transaction that skips locked rows: MariaDB would then refuse to commit that.
NO_WAIT = 0.01
Columns = Mapping[str, Sequence[Any]]
Rows = Sequence[Sequence[Any]]
Pick = tuple[list[str], Mapping[str, int | None]]  # ids, and of those rows only the ones that have these values
Take = Callable[[Session, Params], list[tuple[int, bytes]]]
Finish = Callable[[BaseException | None], None]


class Compiled(NamedTuple):
    """A statement compiled once, to run straight on a driver's connection."""

    sql: str
    defaults: Params


class Names(NamedTuple):
    table: Any  # with the one column `name`
    params: Callable[[Session], Params]  # for the statement that uses it


class Inserter(Protocol):
    """Commits one row after another, on a connection that it has to itself."""

    def insert(self, row: Sequence[Any]) -> None: ...

    def start(self, row: Sequence[Any], loop: Any, finish: Finish) -> bool:
        """Never blocks. Returns False, with nothing sent, if this event loop cannot watch a socket."""


class Dialect(ABC):
    name: ClassVar[str]
    now: ClassVar[ColumnElement[int]]
    driver_error: ClassVar[type[Exception]]
    # Whether two transactions can write at once, so that a second thread is of use.
    concurrent_writers: ClassVar[bool] = True
    in_use: AbstractContextManager[Any] = nullcontext()
    compiler: sqlalchemy.Dialect  # with named parameters

    def __init__(self, url: URL) -> None:
        self.url = url
        self._upserts = cache(self.build_upsert)
        self._deletes = cache(self._compile_delete)

    def create_engine(self) -> Engine:
        engine = sqlalchemy.create_engine(
            self.engine_url(),
            # Transactions are begun by hand, because each database needs its own words for it.
            isolation_level="AUTOCOMMIT",
            skip_autocommit_rollback=True,
            pool_reset_on_return=None,
            pool_size=8,
            max_overflow=-1,  # a heartbeat must never wait for a connection
            pool_use_lifo=True,
            hide_parameters=True,
            connect_args=self.connect_args(),
        )
        sqlalchemy.event.listen(engine, "connect", lambda driver, _: self.prepare_connection(driver))
        _close_stragglers(engine)
        return engine

    def engine_url(self) -> URL:
        return self.url

    def is_read_only(self, error: Exception) -> bool:
        """Whether the server refused a write as it would any other, so that the primary may now be elsewhere."""
        return False

    def exists(self) -> bool:
        return True

    def cause(self, error: Exception) -> str:
        # Later lines may quote a row.
        return str(error).partition("\n")[0]

    def run(self, session: Session, sql: str) -> None:
        session.driver.cursor().execute(sql)

    def rollback(self, session: Session) -> None:
        session.driver.rollback()

    def compile(self, statement: Any, columns: Iterable[str] | None = None) -> Compiled:
        compiled = statement.compile(dialect=self.compiler, **({"column_keys": list(columns)} if columns else {}))
        if not isinstance(compiled, SQLCompiler):  # DDL
            return Compiled(str(compiled), {})
        expanded = compiled.construct_expanded_state(compiled.params)
        return Compiled(expanded.statement, expanded.parameters)

    def fetch(self, session: Session, compiled: Compiled, params: Params) -> Sequence[Any]:
        return self.change(session, compiled, params).fetchall()  # type: ignore[no-any-return]

    def change(self, session: Session, compiled: Compiled, params: Params) -> Any:
        """Like `fetch`, for any statement. It returns the cursor."""
        cursor = session.driver.cursor()
        cursor.execute(compiled.sql, {**compiled.defaults, **params})
        return cursor

    def pipeline(self, session: Session) -> AbstractContextManager[Callable[[], None]]:
        """Where the database can, the function sends the block's statements, and only its end waits for the answers."""
        return nullcontext(lambda: None)

    def once_sent(self, session: Session, then: Callable[[], None]) -> None:
        """Calls `then` as soon as the transaction's first statement is on its way, or now if the driver cannot tell."""
        then()

    def among(self, column: Column[Any], ids: list[str]) -> ColumnElement[bool]:
        return self.among_listed(column, None, self.id_list(ids))

    def delete(self, session: Session, table: Table, ids: list[str], only: Mapping[str, int | None]) -> int:
        compiled = self._deletes(table, *[(name, value is None) for name, value in only.items()])
        return int(self.change(session, compiled, {"ids": self.id_list(ids), **only}).rowcount)

    def move(
        self, session: Session, source: Table, picks: Sequence[Pick], target: Table, names: tuple[str, ...], rows: Rows
    ) -> int:
        """Deletes what is picked, and returns how many that was. It adds the rows only if they are as many."""
        deleted = sum(self.delete(session, source, ids, only) for ids, only in picks)
        if deleted == len(rows):
            self.insert(session, target, names, rows)
        return deleted

    def _compile_delete(self, table: Table, *only: tuple[str, bool]) -> Compiled:
        wanted = {
            name: None if is_null else sqlalchemy.bindparam(name, 0, table.c[name].type) for name, is_null in only
        }
        return self.compile(sqlalchemy.delete(table).where(self.among_listed(table.c.id, "ids")).filter_by(**wanted))

    def update(self, session: Session, table: Table, ids: Sequence[str], columns: Columns, shared: Params) -> None:
        """Gives each row its own values and the shared ones. The caller holds their locks."""
        statement = sqlalchemy.update(table).where(table.c.id == sqlalchemy.bindparam("row_id")).values(dict(shared))
        rows = zip(ids, *columns.values(), strict=True)
        session.execute(statement, [dict(zip(("row_id", *columns), row, strict=True)) for row in rows])

    def add_ids(self, session: Session, table: Table, ids: list[str]) -> None:
        """Adds those that are missing, to a table whose other columns may be null."""
        session.execute(self.upsert(table), [{"id": one} for one in ids])

    def upsert(self, table: Table, *, replace: tuple[str, ...] = (), add: tuple[str, ...] = ()) -> Executable:
        """An INSERT that, on meeting a key, replaces or adds to these columns; with none it does nothing."""
        return self._upserts(table, replace, add)

    def insert_one(self, session: Session, table: Table, columns: tuple[str, ...], row: Sequence[Any]) -> None:
        self.insert(session, table, columns, [row])

    def inserter(self, session: Session, table: Table, columns: tuple[str, ...]) -> Inserter | None:
        return None

    def using(self, query: Any, index: Index) -> Any:
        """Makes a query use that index, where the planner needs telling."""
        return query

    def first_in(self, query: Any, index: Index) -> Any:
        """The first row, as a subquery, of a query that fixes all of the index's columns but the last."""
        return self.using(query, index).order_by(index.expressions[-1]).limit(1)

    def by_id(self, statement: Any) -> Any:
        return statement

    def unindexed(self, column: Column[Any]) -> ColumnElement[Any]:
        """The column in a form that no index serves, where `by_id` cannot say so."""
        return column

    def position(self, data: Any, needle: Any) -> ColumnElement[int]:
        """Each is bytes, or an expression that gives bytes. It counts from 1, and is 0 for what is not there."""
        return func.instr(data, needle)

    def contains(self, data: Any, needle: Any) -> ColumnElement[bool]:
        return self.position(data, needle) > 0

    def payload_contains(self, record: Any, needle: bytes) -> ColumnElement[bool]:
        """Like `contains`, for UTF-8 text with no null byte before it. It may be true in vain."""
        return self.contains(record, needle)

    def listed_names(self, names: Sequence[str]) -> Names:
        listed = func.json_each(msgspec.json.encode(names).decode()).table_valued("value")
        return Names(select(listed.c.value.label("name")).subquery(), lambda session: {})

    def queue_names(self, index: Index, *where: ColumnElement[bool]) -> Names:
        """Finds the queues of a table by hopping through an index instead of reading it."""
        column = index.columns.queue
        first = select(func.min(column)).where(*where).scalar_subquery()
        names = select(first.label("name")).cte(recursive=True)
        following = select(func.min(column)).where(*where, column > names.c.name).scalar_subquery()
        names = names.union_all(select(following).where(names.c.name.is_not(None)))
        return Names(select(names.c.name).where(names.c.name.is_not(None)).subquery(), lambda session: {})

    def migration_lock(self, session: Session) -> AbstractContextManager[None]:
        return nullcontext()

    def make_way(self) -> None:  # noqa: B027
        """Called between batches of bulk work, for databases where it would starve other writers."""

    def notify(self, session: Session) -> None:  # noqa: B027
        """Wakes idle workers for a change other than an insert."""

    def watch(self, engine: Engine, wake: Callable[[], None], stop: threading.Event) -> None:
        while not stop.wait(0.1):
            wake()

    def oldest_transaction(self, session: Session) -> tuple[int, float] | None:
        """The session id and age in seconds of the transaction that holds back clean-up the longest."""
        return None

    @abstractmethod
    def connect_args(self) -> dict[str, Any]: ...

    @abstractmethod
    def prepare_connection(self, driver: Any) -> None: ...

    @abstractmethod
    def begin(self, session: Session, mode: Mode, lock_wait: float = LOCK_WAIT) -> bool:
        """Returns whether a transaction is now open."""

    @abstractmethod
    def classify(self, error: Exception) -> type[AfterworkError]: ...

    @abstractmethod
    def find_column(self, table: str, name: str) -> Executable: ...

    @abstractmethod
    def find_index(self, name: str) -> Executable: ...

    @abstractmethod
    def taker(self, index: Index, where: ColumnElement[bool], change: dict[str, Any] | None = None) -> Take:
        """Takes the first `:limit` unlocked rows in the index's order, up to BATCH_BYTES.

        It applies `change` to them, or deletes them, and returns each one's sort key and record, in any order.
        """

    @abstractmethod
    def id_list(self, ids: list[str]) -> object:
        """Many ids as the value of one parameter."""

    @abstractmethod
    def among_listed(self, column: Column[Any], name: str | None, value: object = None) -> ColumnElement[bool]:
        """Whether the column is in a parameter whose value `id_list` makes."""

    @abstractmethod
    def insert(
        self, session: Session, table: Table, columns: tuple[str, ...], rows: Iterable[Sequence[Any]]
    ) -> None: ...

    @abstractmethod
    def build_upsert(self, table: Table, replace: Sequence[str], add: Sequence[str]) -> Executable: ...


def _close_stragglers(engine: Engine) -> None:
    """A connection that is in use while its pool is disposed of would go back into that pool, and stay open."""
    pools = [0]

    def note_pool(_driver: object, entry: Any) -> None:
        entry.record_info.setdefault("born", (os.getpid(), pools[0]))

    def close_if_left_behind(driver: object, entry: Any) -> None:
        process, pool = entry.record_info.get("born", (None, None))
        if pool != pools[0] and driver is not None and process == os.getpid():
            entry.close()

    def count_pool(_engine: Engine) -> None:
        pools[0] += 1

    sqlalchemy.event.listen(engine, "connect", note_pool)
    sqlalchemy.event.listen(engine, "checkin", close_if_left_behind)
    sqlalchemy.event.listen(engine, "engine_disposed", count_pool)


def array_text(values: Sequence[Any]) -> str | None:
    """Without escapes, a JSON list differs from PostgreSQL's array only in its brackets. None if it has some."""
    listed = msgspec.json.encode(values).decode()
    return None if "\\" in listed else f"{{{listed[1:-1]}}}"


def upsert_changes(table: Table, new: Any, replace: Sequence[str], add: Sequence[str]) -> dict[str, Any]:
    return {name: new[name] for name in replace} | {name: table.c[name] + new[name] for name in add}


def on_conflict(statement: Any, replace: Sequence[str], add: Sequence[str]) -> Executable:
    """The upsert that PostgreSQL and SQLite share."""
    table = statement.table
    changes = upsert_changes(table, statement.excluded, replace, add)
    if not changes:
        return statement.on_conflict_do_nothing()  # type: ignore[no-any-return]
    return statement.on_conflict_do_update(index_elements=table.primary_key.columns, set_=changes)  # type: ignore[no-any-return]
