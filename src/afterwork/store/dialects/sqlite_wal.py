"""Keeps clear of SQLite's WAL-reset bug (https://sqlite.org/wal.html#walresetbug).

If one connection's commit starts the write-ahead log afresh just as another's checkpoint begins, a later checkpoint
skips committed pages. No commit can do that while we hold the write lock, so we checkpoint only then.
"""

import os
import sqlite3
from contextlib import closing

# Below the 1,000 pages at which the application's own connections would checkpoint, without the lock.
LOG_LIMIT = 3 << 20


def has_reset_bug(version: tuple[int, ...]) -> bool:
    return not (version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51) or (3, 44, 6) <= version < (3, 45))


def stop_automatic_checkpoints(driver: sqlite3.Connection) -> None:
    driver.execute("PRAGMA wal_autocheckpoint=0")
    # A log that starts afresh is cut to this size, so a larger file means that a checkpoint is due.
    driver.execute(f"PRAGMA journal_size_limit={LOG_LIMIT}")


def checkpoint_is_due(path: str) -> bool:
    try:
        return os.stat(f"{path}-wal").st_size > LOG_LIMIT
    except FileNotFoundError:
        return False


def checkpoint(path: str) -> None:
    """Call it while another connection holds the write lock.

    The modes that take that lock themselves will not do: when it is busy, they go on without it.
    """
    with closing(sqlite3.connect(path)) as driver:
        driver.execute("PRAGMA synchronous=FULL")
        driver.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
