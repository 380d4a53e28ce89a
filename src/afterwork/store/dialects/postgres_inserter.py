"""Repeats one INSERT straight on libpq, from a thread or from an event loop."""

from asyncio import AbstractEventLoop
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import psycopg
from psycopg import generators
from psycopg.waiting import Ready, Wait
from sqlalchemy import LargeBinary, Table

from afterwork.store.dialects.base import Finish

_DONE = psycopg.pq.ExecStatus.COMMAND_OK


def check(result: Any) -> None:
    if error := _error_of(result):
        raise error


def _error_of(result: Any) -> BaseException | None:
    if result.status == _DONE:
        return None
    error = psycopg.errors.error_from_result(result)
    return error if error.sqlstate else psycopg.OperationalError(str(error))


class PostgresInserter:
    """Nothing else may use the connection, because the next statement of any kind replaces the unnamed one."""

    def __init__(self, driver: psycopg.Connection[Any], table: Table, columns: tuple[str, ...]) -> None:
        self._driver = driver
        self._sql, self._formats = _statement(table, columns)
        self._encoding = ""  # known once the statement has been sent

    def insert(self, row: Sequence[Any]) -> None:
        check(self._driver.wait(self._send(row))[0])

    def start(self, row: Sequence[Any], loop: AbstractEventLoop, finish: Finish) -> bool:
        exchange = _Exchange(loop, self._driver.pgconn.socket, partial(self._send, row), finish)
        try:
            exchange.watch(Wait.R)
        except NotImplementedError:  # the usual loop of Windows
            return False
        exchange.step(None)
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
        return generators.execute(driver.pgconn)


class _Exchange:
    """Callbacks drive it, not the caller's task, so it goes on to its end if that is cancelled."""

    def __init__(self, loop: AbstractEventLoop, socket: int, send: Callable[[], Any], finish: Finish) -> None:
        self._loop, self._socket, self._send, self._finish = loop, socket, send, finish
        self._waits: Any = None
        self._is_writing = False

    def watch(self, wanted: int) -> None:
        self._loop.add_reader(self._socket, self.step, Ready.R)
        self._is_writing = wanted != Wait.R
        if self._is_writing:
            self._loop.add_writer(self._socket, self.step, Ready.W)

    def step(self, ready: Ready | None) -> None:
        try:
            self._waits = self._waits or self._send()
            wanted = self._waits.send(ready)
            if ready or wanted != Wait.R:
                # Anew each time, because uvloop calls only once for a socket that was reset.
                self._unwatch()
                self.watch(wanted)
            return
        except StopIteration as stop:
            failure = _error_of(stop.value[0])
        except BaseException as error:
            failure = error
        self._unwatch()
        self._finish(failure)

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
