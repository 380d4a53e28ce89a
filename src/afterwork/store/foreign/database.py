"""A connection to another queue's database. It changes no setting there, and makes no file."""

import socket
import sqlite3
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from sqlalchemy import event

from afterwork.model.clock import Clock
from afterwork.model.errors import AfterworkError, SourceError
from afterwork.store.database import Database
from afterwork.store.dialects import sqlite_wal
from afterwork.store.dialects.base import LOCK_WAIT, Dialect, Mode
from afterwork.store.dialects.sqlite import SQLite
from afterwork.store.transaction import Tx

_T = TypeVar("_T")

# Its own workers must not queue up behind a lock that we are waiting for.
_LOCK_WAIT = 5.0
# The seconds of silence after which a source is given up, as MySQL's driver does by itself.
PATIENCE = 300.0
_PLAIN_TEXT = {
    "postgresql": "SET LOCAL timezone = 'UTC'; SET LOCAL datestyle = 'ISO'; "
    f"SET LOCAL statement_timeout = '{PATIENCE + 10:.0f}s'",  # or it would work on after we have left
    "mysql": "SET time_zone = '+00:00'",
}


class _ForeignSQLite(SQLite):
    def prepare_connection(self, driver: sqlite3.Connection) -> None:
        if sqlite_wal.has_reset_bug(sqlite3.sqlite_version_info):
            driver.execute("PRAGMA wal_autocheckpoint=0")
        self._checkpoints_by_hand = False  # its owner does that
        driver.execute("PRAGMA synchronous=FULL")
        driver.create_function("crc32", 1, lambda text: zlib.crc32(str(text).encode()), deterministic=True)


class ForeignDatabase(Database):
    """Whatever goes wrong there is a `SourceError`, so that nobody takes it for trouble with the queue's own."""

    def __init__(self, url: str) -> None:
        super().__init__(url, Clock(), "archive")
        self._sockets: list[socket.socket] = []
        self._heard_at, self._given_up = 0.0, False
        if self.dialect.name == "postgresql":
            event.listen(self.engine, "connect", self._note_socket, insert=True)

    def note_answer(self) -> None:
        """For a transaction that may take long."""
        self._heard_at = time.monotonic()

    def close(self) -> None:
        super().close()
        while self._sockets:
            self._sockets.pop().close()

    def _note_socket(self, driver: Any, _entry: object) -> None:
        self._sockets.append(socket.socket(fileno=socket.dup(driver.fileno())))
        if self._given_up:
            self._hang_up()

    def _hang_up(self) -> None:
        self._given_up = True
        for one in self._sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """libpq waits for ever on a server or pooler that is there but says nothing."""

        def watch() -> None:
            while not done.wait(self._heard_at + PATIENCE - time.monotonic()):
                if time.monotonic() - self._heard_at >= PATIENCE:
                    return self._hang_up()

        done = threading.Event()
        self.note_answer()
        if self.dialect.name == "postgresql":
            threading.Thread(target=watch, name="afterwork-source-watch", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _choose_dialect(self, dialect: Dialect) -> Dialect:
        return _ForeignSQLite(dialect.url) if dialect.name == "sqlite" else dialect

    def translate(self, error: Exception) -> AfterworkError:
        if self._given_up:
            return SourceError(f"{self.label} has not answered for {PATIENCE:.0f} seconds.")
        cause = " ".join(self.dialect.cause(error).split()).rstrip(".?")
        return SourceError(f"Cannot use {self.label}: {cause}.")

    def _run_when_ready(self, work: Callable[[Tx], _T], mode: Mode | None, lock_wait: float = LOCK_WAIT) -> _T:
        def prepared(tx: Tx) -> _T:
            if statement := _PLAIN_TEXT.get(self.dialect.name):
                self.dialect.run(tx, statement)
            try:
                return work(tx)
            except sqlite3.OperationalError as error:
                if "Could not decode" not in str(error):
                    raise
            # SQLite takes any bytes for text. Reading them so is slower, and seldom needed.
            tx.driver.text_factory = lambda data: data.decode(errors="backslashreplace")
            return work(tx)

        if not self.dialect.exists():
            raise SourceError(f"{self.label} does not exist.")
        with self._watched():
            return self._run_once(prepared, mode or "snapshot", _LOCK_WAIT)
