"""Runs a plan on the caller's own connection, inside the caller's transaction."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, CursorResult, Executable, text

from afterwork.model.errors import InvalidInput
from afterwork.store import migrations
from afterwork.store.database import Database
from afterwork.store.session import Params, Plan, Session, Step

_T = TypeVar("_T")

_DRIVERS = {"sqlite3": "sqlite", "psycopg": "postgresql", "pymysql": "mysql", "MySQLdb": "mysql"}


class Caller(NamedTuple):
    backend: str
    connection: Any
    given: Any  # that, or the Session around it


# The test sandbox gives one. It gets the checked plan, and returns what to run instead, on any database.
Divert = Callable[[Plan[_T], Caller], Plan[_T]]


def is_async(connection: Any) -> bool:
    return inspect.iscoroutinefunction(getattr(connection, "commit", None))


def run(database: Database, connection: Any, plan: Plan[_T], divert: Divert[_T] | None = None) -> _T:
    given = connection
    if is_async(connection):
        raise InvalidInput("An async connection needs `await task.aenqueue(...)`.")
    if _package(connection) == "sqlalchemy":
        if hasattr(connection, "get_bind"):  # a Session
            connection = connection.connection()
        if isinstance(connection, Connection):
            return _CallersSession(connection).run(_plan_for(database, connection, given, plan, divert))
    plan = _plan_for(database, connection, given, plan, divert)
    cursor, rows = _tuple_cursor(connection), None
    try:
        while True:
            step = plan.send(rows)  # type: ignore[arg-type]
            with _planned_anew(connection, step[0]):
                _call(database, cursor, step)
            rows = cursor.fetchall() if cursor.description else []
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    finally:
        cursor.close()


async def run_async(database: Database, connection: Any, plan: Plan[_T], divert: Divert[_T] | None = None) -> _T:
    if _package(connection) == "sqlalchemy":
        if not hasattr(connection, "run_sync"):  # an async_scoped_session
            connection = connection()
        return await connection.run_sync(lambda inner: run(database, inner, plan, divert))  # type: ignore[no-any-return]
    plan = _plan_for(database, connection, connection, plan, divert)
    async with _tuple_cursor(connection) as cursor:
        rows = None
        try:
            while True:
                step = plan.send(rows)  # type: ignore[arg-type]
                with _planned_anew(connection, step[0]):
                    await _call(database, cursor, step)
                rows = await cursor.fetchall() if cursor.description else []
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]


def other_file_plan(database: Database) -> Plan[str | None]:
    """Where a SQLite connection is, unless that is the queue's own file."""
    path = (yield text("PRAGMA database_list"), None)[0][2]
    return None if os.path.realpath(path) == os.path.realpath(str(database.dialect.url.database)) else path or "memory"


def _plan_for(database: Database, connection: Any, given: Any, plan: Plan[_T], divert: Divert[_T] | None) -> Plan[_T]:
    backend = connection.dialect.name if isinstance(connection, Connection) else _backend(connection)
    backend = backend.replace("mariadb", "mysql")
    checked = _checked(database, backend, plan)
    return divert(checked, Caller(backend, connection, given)) if divert else checked


def _checked(database: Database, backend: str, plan: Plan[_T]) -> Plan[_T]:
    """Uses only the caller's connection, because on SQLite one of ours would wait for the caller's lock."""
    dialect = database.dialect
    if backend != dialect.name:
        raise InvalidInput(f"The connection is to {backend}, but the queue is in {database.label}.")
    if backend == "sqlite" and (other := (yield from other_file_plan(database))):
        raise InvalidInput(f"The connection is to {other}, but the queue is in {database.label}.")
    if (identity := database.fresh_identity) is None:
        found = yield from migrations.read_identity(dialect)
        if database.migrates_itself(found):
            yield from migrations.upgrade(dialect, "queue", database.label)
            found = yield from migrations.read_identity(dialect)
        yield from database.synchronise()
        # On SQLite the caller may yet roll a migration back, so nothing is remembered.
        identity = migrations.require_current(found, database.label) if backend == "sqlite" else database.accept(found)
    identity.require_queue(database.label, "enqueue")
    return (yield from plan)


class _CallersSession(Session):
    def execute(self, statement: Executable, params: Params | Sequence[Params] | None = None) -> CursorResult[Any]:
        with _planned_anew(self.connection.connection.driver_connection, statement):
            return super().execute(statement, params)


@contextmanager
def _planned_anew(driver: Any, statement: Executable) -> Iterator[None]:
    """psycopg prepares what it runs often, and the server would go on scanning a table that was small then."""
    threshold = getattr(driver, "prepare_threshold", None)
    if threshold is None or not statement.is_select:
        yield
        return
    driver.prepare_threshold = None
    try:
        yield
    finally:
        driver.prepare_threshold = threshold


def _call(database: Database, cursor: Any, step: Step) -> Any:
    statement, params = step
    if isinstance(params, Sequence):
        return cursor.executemany(database.dialect.compile(statement, params[0]).sql, params)
    compiled = database.dialect.compile(statement)
    return cursor.execute(compiled.sql, {**compiled.defaults, **(params or {})})


def _package(connection: object) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(connection).__mro__)
    return next((package for package in packages if package in _DRIVERS or package == "sqlalchemy"), "")


def _backend(connection: object) -> str:
    if _package(connection) not in _DRIVERS or not hasattr(connection, "cursor"):
        raise InvalidInput(
            "connection= takes a sqlite3, psycopg 3, PyMySQL or mysqlclient connection, or a SQLAlchemy "
            f"connection or session, not {type(connection).__module__}.{type(connection).__name__}."
        )
    return _DRIVERS[_package(connection)]


def _tuple_cursor(connection: Any) -> Any:
    """A cursor that gives plain tuples, whatever the connection's own row factory is."""
    package = _package(connection)
    if package == "psycopg":
        return connection.cursor(row_factory=sys.modules["psycopg.rows"].tuple_row)
    if package == "sqlite3":
        cursor = connection.cursor()
        cursor.row_factory = None
        return cursor
    return connection.cursor(sys.modules[f"{package}.cursors"].Cursor)
