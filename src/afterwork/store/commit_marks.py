"""For tests: learns which points of a caller's transaction commit, in a database that has none of our tables.

Each point is a row in a temporary table, so the database itself says what a rollback or a savepoint has undone.
"""

import os
import re
import secrets
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any

from sqlalchemy import Connection, event, text
from sqlalchemy.exc import DBAPIError

from afterwork.store.session import Plan, Session

_NAME = "afterwork_sandbox"
_CREATE = f"CREATE TEMPORARY TABLE IF NOT EXISTS {_NAME} (mark BIGINT)"
_SELECT = f"SELECT mark FROM {_NAME}"
_COMMITS_IN_MYSQL = re.compile(r"(?i)\s*(COMMIT|BEGIN|START\s+TRANSACTION)\b")
_NO_SUCH_SAVEPOINT = 1305


class CommitMarks:
    def __init__(self) -> None:
        self._committed: set[int] = set()
        self._files: dict[str, int] = {}  # each with the last row that was read from it
        self._watched: dict[int, Any] = {}  # kept, so that no other object gets the same id
        self._undo: list[Callable[[], object]] = []

    def committed(self) -> set[int]:
        for path, last in [*self._files.items()]:
            with closing(sqlite3.connect(path)) as reader:
                marks = dict(reader.execute(f"SELECT rowid, mark FROM {_NAME} WHERE rowid > ?", [last]))
            self._committed.update(marks.values())
            self._files[path] = max(marks, default=last)
        return self._committed

    def watch_plan(self, backend: str, connection: Any, given: Any) -> Plan[None]:
        """`given` may be the Session around the connection."""
        if backend == "sqlite":
            yield from self._attach()
        else:
            yield text(_CREATE), None
            self._watch(connection)
        if isinstance(bound := getattr(given, "bind", None), Connection) and self._is_new(given):
            self._listen(given, "after_commit", partial(self._note_session_commit, bound))

    def standing_plan(self) -> Plan[set[int]]:
        """The marks that a watched connection sees."""
        return {mark for (mark,) in (yield text(_SELECT), None)}

    def add_plan(self, backend: str, connection: Any) -> Plan[int]:
        mark, driver = secrets.randbits(63), _driver(connection)
        yield text(f"INSERT INTO {_NAME} VALUES ({mark})"), None
        if backend == "postgresql" and hasattr(driver, "add_notify_handler"):
            yield text(f"LISTEN {_NAME}"), None
            yield text(f"NOTIFY {_NAME}, '{mark}'"), None
        elif backend == "postgresql":
            self._committed.update([mark] if driver.autocommit else [])
        elif backend == "mysql" and (yield text("SELECT @@autocommit"), None)[0][0]:
            self._committed.update([] if driver is connection and _has_begun(driver) else [mark])
        return mark

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()

    def _attach(self) -> Plan[None]:
        """A file, which can be read after the connection has closed. Later sandboxes find it attached."""
        attached = {name: path for _, name, path in (yield text("PRAGMA database_list"), None)}
        if not (path := attached.get(_NAME)):
            path = os.path.join(_folder().name, f"{secrets.token_hex(8)}.db")
            with closing(sqlite3.connect(path)) as maker:
                maker.executescript(f"PRAGMA journal_mode = WAL; CREATE TABLE {_NAME} (mark BIGINT)")
            yield text(f"ATTACH :path AS {_NAME}").bindparams(path=path), None
        self._files.setdefault(path, 0)

    def _watch(self, connection: Any) -> None:
        driver = _driver(connection)
        if hasattr(driver, "add_notify_handler"):  # psycopg, which hears its own NOTIFY as it commits
            if self._is_new(driver):
                driver.add_notify_handler(self._note_notice)
                self._undo.append(partial(driver.remove_notify_handler, self._note_notice))
        elif isinstance(connection, Connection):
            if self._is_new(connection):
                self._listen(connection, "commit", self._note_visible)
        elif self._is_new(driver):
            for name in ("commit", "begin", "query"):
                setattr(driver, name, partial(self._call_mysql, driver, name))
                self._undo.append(partial(delattr, driver, name))

    def _is_new(self, watched: Any) -> bool:
        is_new, self._watched[id(watched)] = id(watched) not in self._watched, watched
        return is_new

    def _listen(self, target: Any, name: str, listener: Callable[..., None]) -> None:
        event.listen(target, name, listener)
        self._undo.append(partial(event.remove, target, name, listener))

    def _note_notice(self, notice: Any) -> None:
        if notice.channel == _NAME:
            self._committed.add(int(notice.payload))

    def _note_visible(self, connection: Connection) -> None:
        with suppress(DBAPIError):  # a transaction that has failed commits nothing
            if connection.dialect.name != "sqlite":
                connection.execute(text(_CREATE))  # a rollback may have dropped it
            self._committed.update(Session(connection).column(text(_SELECT)))

    def _note_session_commit(self, connection: Connection, session: Any) -> None:
        """A test may bind its Session to a transaction that never commits. The Session's own commit then counts."""
        if connection.in_transaction() and not session.in_nested_transaction():
            self._note_visible(connection)

    def _call_mysql(self, driver: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        marks: Sequence[Any] = ()
        if name != "query" or _COMMITS_IN_MYSQL.match(_start_of(args[0])):
            marks = _run(driver, _SELECT)
        result = getattr(type(driver), name)(driver, *args, **kwargs)
        self._committed.update(row["mark"] if isinstance(row, dict) else row[0] for row in marks)
        return result


def _driver(connection: Any) -> Any:
    if not isinstance(connection, Connection):
        return connection
    driver = connection.connection.driver_connection
    return driver if hasattr(driver, "add_notify_handler") else connection.connection.dbapi_connection


def _start_of(statement: str | bytes) -> str:
    return statement[:100] if isinstance(statement, str) else bytes(statement[:100]).decode("latin-1")


def _run(driver: Any, statement: str) -> Sequence[Any]:
    with closing(driver.cursor()) as cursor:
        cursor.execute(statement)
        return list(cursor.fetchall())


def _has_begun(driver: Any) -> bool:
    """Outside a transaction, MySQL forgets a savepoint at once."""
    _run(driver, f"SAVEPOINT {_NAME}")
    try:
        _run(driver, f"RELEASE SAVEPOINT {_NAME}")
    except driver.Error as error:
        if error.args[0] != _NO_SUCH_SAVEPOINT:
            raise
        return False
    return True


@cache
def _folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="afterwork-")
