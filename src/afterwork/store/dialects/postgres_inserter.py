"""Repeats one INSERT straight on libpq, from a thread or from an event loop."""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from functools import cache, partial
from selectors import EVENT_READ, EVENT_WRITE  # which psycopg waits for too
from typing import Any

import psycopg
from sqlalchemy import LargeBinary, Table

from afterwork.store.dialects.base import Finish

_DONE = psycopg.pq.ExecStatus.COMMAND_OK


def check(*results: Any) -> None:
    """Every one, because the server answers an INSERT before it commits, and a failed commit is a second result."""
    for result in results:
        if result.status != _DONE:
            error = psycopg.errors.error_from_result(result)
            raise error if error.sqlstate else psycopg.OperationalError(str(error))


class PostgresInserter:
    """Nothing else may use the connection, because the next statement of any kind replaces the unnamed one.

    It uses what psycopg does not document, so it is only for a release that `is_known_release`.
    """

    def __init__(self, driver: psycopg.Connection[Any], table: Table, columns: tuple[str, ...]) -> None:
        self._driver = driver
        self._sql, self._formats = _statement(table, columns)
        self._encoding = ""  # known once the statement has been sent
        self._able_loop: type | None = None

    def insert(self, row: Sequence[Any]) -> None:
        check(*self._driver.wait(self._send(row)))

    def start(self, row: Sequence[Any], loop: AbstractEventLoop, finish: Finish) -> bool:
        socket = self._driver.pgconn.socket
        if type(loop) is not self._able_loop:
            try:
                loop.add_reader(socket, lambda: None)
            except NotImplementedError:  # the usual loop of Windows
                return False
            loop.remove_reader(socket)
            self._able_loop = type(loop)
        _Exchange(loop, socket, partial(self._send, row), finish).step(None)
        return True

    def _send(self, row: Sequence[Any]) -> Any:
        driver = self._driver
        # Behind a pooler, each statement may reach another session.
        is_parsed = self._encoding and driver.prepare_threshold is not None
        self._encoding = encoding = self._encoding or driver.info.encoding
        values = [one if one is None or type(one) is bytes else f"{one}".encode(encoding) for one in row]
        if is_parsed:
            driver.pgconn.send_query_prepared(b"", values, self._formats)
        else:
            driver.pgconn.send_query_params(self._sql, values, None, self._formats)
        return psycopg.generators.execute(driver.pgconn)


class _Exchange:
    """Callbacks drive it, not the caller's task, so it goes on to its end if that is cancelled."""

    def __init__(self, loop: AbstractEventLoop, socket: int, send: Callable[[], Any], finish: Finish) -> None:
        self._loop, self._socket, self._send, self._finish = loop, socket, send, finish
        self._waits: Any = None
        self._is_writing = False

    def step(self, ready: int | None) -> None:
        try:
            # First, because libpq closes a socket that it finds broken, and a loop cannot let go of a closed one.
            if ready:
                self._unwatch()
            self._waits = self._waits or self._send()
            try:
                return self._watch(self._waits.send(ready))
            except StopIteration as stop:
                results = stop.value
            check(*results)
        except BaseException as error:
            return self._finish(error)
        self._finish(None)

    def _watch(self, wanted: int) -> None:
        self._loop.add_reader(self._socket, self.step, EVENT_READ)
        self._is_writing = bool(wanted & EVENT_WRITE)
        if self._is_writing:
            self._loop.add_writer(self._socket, self.step, EVENT_WRITE)

    def _unwatch(self) -> None:
        self._loop.remove_reader(self._socket)
        if self._is_writing:
            self._loop.remove_writer(self._socket)


@cache
def _statement(table: Table, columns: tuple[str, ...]) -> tuple[bytes, list[int]]:
    """The SQL, and which parameters are binary."""
    sql = insert_sql(table.name, columns) % tuple(f"${place + 1}" for place in range(len(columns)))
    return sql.encode(), [isinstance(table.c[name].type, LargeBinary) for name in columns]


@cache
def insert_sql(table: str, columns: tuple[str, ...]) -> str:
    return f"INSERT INTO {table} ({','.join(columns)}) VALUES ({','.join(['%s'] * len(columns))})"
