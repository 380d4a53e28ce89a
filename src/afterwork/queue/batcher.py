"""Writes awaited enqueues on a thread. Those that arrive during one write share the next."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from afterwork.model.forks import at_fork
from afterwork.model.record import Record

_LARGEST_BATCH = 1000
_IDLE_EXIT = 2.0

_Answer = tuple["asyncio.Future[Record]", Record | Exception]

_batchers: "weakref.WeakSet[Batcher]" = weakref.WeakSet()


class Batcher:
    def __init__(self, write: Callable[[Sequence[Record]], Sequence[Record]]) -> None:
        self._write = write
        self.reset()
        _batchers.add(self)

    def reset(self) -> None:
        self._waiting: SimpleQueue[tuple[Record, asyncio.Future[Record]]] = SimpleQueue()
        self._lock = threading.Lock()
        self._running = False

    def add(self, record: Record) -> "asyncio.Future[Record]":
        future: asyncio.Future[Record] = asyncio.get_running_loop().create_future()
        with self._lock:
            if not self._running:
                threading.Thread(target=self._run, name="afterwork-enqueuer", daemon=True).start()
                self._running = True
            self._waiting.put((record, future))
        return future

    def _run(self) -> None:
        while True:
            try:
                batch = [self._waiting.get(timeout=_IDLE_EXIT)]
            except Empty:
                with self._lock:
                    if self._waiting.empty():
                        self._running = False
                        return
                continue
            batch += [self._waiting.get() for _ in range(min(self._waiting.qsize(), _LARGEST_BATCH - 1))]
            outcomes: Sequence[Any]
            try:
                outcomes = self._write([record for record, _ in batch])
            except Exception as error:
                outcomes = [error] * len(batch)
            by_loop: dict[asyncio.AbstractEventLoop, list[_Answer]] = {}
            for (_, future), outcome in zip(batch, outcomes, strict=True):
                by_loop.setdefault(future.get_loop(), []).append((future, outcome))
            for loop, answers in by_loop.items():
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(_answer, answers)


def _answer(answers: list[_Answer]) -> None:
    for future, outcome in answers:
        if not future.done():
            future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)


def _forget_the_parents_work() -> None:
    for batcher in _batchers:
        batcher.reset()


at_fork(after_in_child=_forget_the_parents_work)
