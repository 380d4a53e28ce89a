"""Sends several statements to PostgreSQL in one write, which ends with their Sync.

psycopg's own pipeline writes each by itself, and a Flush after the Sync. Only straight after a Sync does the server
count a transaction as idle, so a client that froze then would keep its locks for ever.
"""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, cast

import psycopg

# The methods below are private to psycopg, so any other release gets a round trip more.
_KNOWN_RELEASES = ("3.2.", "3.3.")


class _Pipeline(psycopg.Pipeline):
    def _communicate_gen(self) -> Generator[Any, Any, None]:
        yield from ()

    def send_gen(self) -> Generator[Any, Any, None]:
        if self.command_queue:
            self._enqueue_sync()
            while self.command_queue:
                self.command_queue.popleft()()
            yield from psycopg.generators.send(self.pgconn)

    def _exit_gen(self) -> Generator[Any, Any, None]:
        yield from self.send_gen()
        yield from self._fetch_gen(flush=False)


def is_known_release() -> bool:
    return psycopg.__version__.startswith(_KNOWN_RELEASES)


def has_pipeline() -> bool:
    return is_known_release() and psycopg.capabilities.has_pipeline()  # libpq 13 has none


@contextmanager
def one_round_trip(driver: psycopg.Connection[Any]) -> Iterator[Callable[[], None]]:
    """The block's end sends, raises the first error and fills the cursors. It gives a function that sends sooner."""
    with driver.pipeline() as pipeline:
        pipeline.__class__ = _Pipeline
        yield lambda: driver.wait(cast(_Pipeline, pipeline).send_gen())


def execute_many(cursor: psycopg.Cursor[Any], statement: Any, rows: Any, _context: object) -> bool:
    """In place of SQLAlchemy's call, for which psycopg would open a pipeline of its own."""
    with one_round_trip(cursor.connection):
        cursor.executemany(statement, rows)
    return True
