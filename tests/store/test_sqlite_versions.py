import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from afterwork import ConfigError
from afterwork.store.dialects import sqlite_wal
from support import count, sql


@pytest.mark.parametrize(
    ("version", "affected"),
    {
        (3, 40, 1): True,
        (3, 44, 5): True,
        (3, 44, 6): False,
        (3, 45, 0): True,
        (3, 50, 6): True,
        (3, 50, 7): False,
        (3, 51, 2): True,
        (3, 51, 3): False,
    }.items(),
)
def test_only_an_affected_library_loses_its_automatic_checkpoints(make_app, monkeypatch, version, affected):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    assert sql(make_app("sqlite:///x.db"), "PRAGMA wal_autocheckpoint") == [(0 if affected else 1000,)]


def test_checkpoints_run_under_the_write_lock_and_keep_the_log_small(make_app, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 40, 1))
    os.symlink("real.db", "link.db")
    app, checkpoint, sizes = make_app("sqlite:///link.db"), sqlite_wal.checkpoint, []

    def while_no_other_can_write(path):
        with closing(sqlite3.connect(path, timeout=0)) as other, pytest.raises(sqlite3.Error, match="locked"):
            other.execute("BEGIN IMMEDIATE")
        checkpoint(path)

    def enqueue(_):
        task.enqueue("x" * 100_000)
        sizes.append(os.path.getsize("real.db-wal"))

    monkeypatch.setattr(sqlite_wal, "checkpoint", while_no_other_can_write)
    task = app.task(name="work")(lambda text: None)
    for n in range(100):
        enqueue(n)
    assert sqlite_wal.LOG_LIMIT < max(sizes) < 1000 * 4096
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(enqueue, range(100)))
    assert count(app, "jobs") == 200 and sql(app, "PRAGMA integrity_check") == [("ok",)]


def test_too_old_a_library_is_refused(make_app, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 22, 0))
    with pytest.raises(ConfigError, match=r"needs SQLite 3\.\d+ or newer"):
        make_app("sqlite:///x.db")
