"""Writes awaited enqueues on a thread. Those that arrive during one write share the next."""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from afterwork.model.errors import DatabaseTimeout, RowRefused
from afterwork.model.forks import at_fork
from afterwork.model.record import Record
from afterwork.model.segment import BATCH_BYTES
from afterwork.store.dialects.base import LOCK_WAIT, NO_WAIT

_LARGEST_BATCH = 1000
_IDLE_EXIT = 2.0
_LONGEST_PAUSE = 0.25  # in seconds

_Write = Callable[[Sequence[Record], float], Sequence[Record]]
_Answer = tuple["asyncio.Future[Record]", Record | Exception]

_batchers: "weakref.WeakSet[Batcher]" = weakref.WeakSet()


class Batchers:
    """Jobs with a unique key may have to wait for a lock, so they are written apart from the others."""

    def __init__(self, write: _Write) -> None:
        self._plain, self._keyed = Batcher(write), Batcher(write)

    async def add(self, record: Record) -> Record:
        if not record.unique_key:
            return await self._plain.add(record)
        started = time.monotonic()
        while True:
            try:
                return await self._keyed.add(record)
            except DatabaseTimeout:
                if (waited := time.monotonic() - started) > LOCK_WAIT:
                    raise
                await asyncio.sleep(min(waited, _LONGEST_PAUSE))


class Batcher:
    def __init__(self, write: _Write) -> None:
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
            size = 0
            while len(batch) < _LARGEST_BATCH and size < BATCH_BYTES and not self._waiting.empty():
                batch.append(self._waiting.get())
                size += len(batch[-1][0].payload)
            outcomes = self._write_apart([record for record, _ in batch])
            by_loop: dict[asyncio.AbstractEventLoop, list[_Answer]] = {}
            for record, future in batch:
                by_loop.setdefault(future.get_loop(), []).append((future, outcomes[record.id]))
            for loop, answers in by_loop.items():
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(_answer, answers)

    def _write_apart(self, records: list[Record]) -> dict[str, Record | Exception]:
        """Halves a batch that one of its rows may have failed, until that row fails alone."""
        try:
            # It gives up on a locked key at once, and only that key's callers try again.
            return dict(zip([record.id for record in records], self._write(records, NO_WAIT), strict=True))
        except Exception as error:
            locked = isinstance(error, DatabaseTimeout) and len({record.unique_key for record in records}) > 1
            if len(records) == 1 or not (locked or isinstance(error, RowRefused)):
                return dict.fromkeys([record.id for record in records], error)
        records = sorted(records, key=lambda record: record.unique_key or "")
        return self._write_apart(records[: len(records) // 2]) | self._write_apart(records[len(records) // 2 :])


def _answer(answers: list[_Answer]) -> None:
    for future, outcome in answers:
        if not future.done():
            future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)


def _forget_the_parents_work() -> None:
    for batcher in _batchers:
        batcher.reset()


at_fork(after_in_child=_forget_the_parents_work)
