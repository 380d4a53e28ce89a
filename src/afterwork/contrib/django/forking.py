"""Keeps a forked process away from the Django connections of its parent."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db.backends.signals import connection_created

# At-fork hooks run last one first, and the queue's own must not hold up heartbeats while the gate here waits.
import afterwork.store.dialects.sqlite  # noqa: F401
from afterwork.contrib.django.databases import is_in_memory
from afterwork.worker.running_job import current


class _Inheritance:
    """A child forgets inherited connections but never frees them: a driver may say goodbye on the parent's socket."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._opened: weakref.WeakSet[Any] = weakref.WeakSet()
        self._at_fork: list[Any] = []
        self._kept: list[object] = []
        connection_created.connect(self._note, weak=False)
        os.register_at_fork(before=self._hold, after_in_parent=self._let_go, after_in_child=self._disown)

    def _note(self, connection: Any, **_: object) -> None:
        if not is_in_memory(connection):  # of which a child has its own copy
            with self._lock:
                self._opened.add(connection)

    def _hold(self) -> None:
        self._lock.acquire()
        # The child drops the other threads' locals before any hook runs in it.
        self._at_fork = list(self._opened)

    def _let_go(self) -> None:
        self._at_fork = []
        self._lock.release()

    def _disown(self) -> None:
        for connection in self._at_fork:
            pools = getattr(connection, "_connection_pools", {})  # PostgreSQL's `pool` option
            self._kept += [connection.connection, *pools.values()]
            connection.connection = None
            pools.clear()
        self._at_fork, self._lock = [], threading.RLock()


class _SQLiteGate:
    """Makes the worker's fork for a task with a timeout wait for the jobs that may have a SQLite file open.

    A child inherits SQLite's memory of its file locks but not the locks. It would wait for ever for
    a transaction that is not its own, or write while believing that it holds a lock.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._reset)

    @contextmanager
    def job(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._jobs += 1
        try:
            yield
        finally:
            with self._changed:
                self._jobs -= 1
                self._changed.notify_all()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._forking: set[int] = set()
        self._jobs = 0

    def _close(self) -> None:
        # A fork that a task makes itself would wait for that very task.
        if threading.current_thread().name == "afterwork-job" and current.get(None) is None:
            with self._changed:
                self._forking.add(threading.get_ident())
                self._changed.wait_for(lambda: not self._jobs)

    def _open(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()


_inheritance = _Inheritance()
sqlite_gate = _SQLiteGate()
