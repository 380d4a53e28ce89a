"""Handles signals for a while, and keeps that out of the processes that tasks fork."""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

_handled = False


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, object], object]) -> Iterator[None]:
    """Only the main thread gets signals. The program's own handlers are put back afterwards."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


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
