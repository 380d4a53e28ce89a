"""A connection to another queue's database. It changes no setting there, and makes no file."""

import sqlite3
import zlib
from collections.abc import Callable
from typing import TypeVar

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
_PLAIN_TEXT = {
    "postgresql": "SET LOCAL timezone = 'UTC'; SET LOCAL datestyle = 'ISO'",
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
        super().__init__(url.removeprefix("db+"), Clock(), "archive")  # as Celery writes a URL

    def _choose_dialect(self, dialect: Dialect) -> Dialect:
        return _ForeignSQLite(dialect.url) if dialect.name == "sqlite" else dialect

    def translate(self, error: Exception) -> AfterworkError:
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
        return self._run_once(prepared, mode or "snapshot", _LOCK_WAIT)
