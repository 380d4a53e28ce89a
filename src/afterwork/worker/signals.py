"""Keeps a worker's signal handling out of the processes that its tasks fork."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_handled = False


@contextmanager
def handled_here() -> Iterator[None]:
    """Without this, a task's `Process.terminate()` would spare that process, and reach the worker's loop."""
    global _handled
    _watch_forks()
    _handled = True
    try:
        yield
    finally:
        _handled = False


def _restore_defaults() -> None:
    global _handled
    if _handled:
        _handled = False
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)


@cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_restore_defaults)
