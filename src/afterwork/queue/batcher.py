"""Writes awaited enqueues. One that is alone may be sent from its event loop; the others share writes on a thread."""

import asyncio
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from afterwork.model.errors import DatabaseTimeout, RowRefused
from afterwork.model.forks import at_fork
from afterwork.model.record import Record
from afterwork.model.segment import BATCH_BYTES
from afterwork.store.dialects.base import LOCK_WAIT, NO_WAIT, Finish

_LARGEST_BATCH = 1000
_IDLE_EXIT = 2.0
_LONGEST_PAUSE = 0.25  # in seconds

_Write = Callable[[Sequence[Record], float], Sequence[Record]]
# As `lone_jobs.start_adding`.
_Start = Callable[[Record, Finish, Callable[[], None]], bool]
_Answer = tuple["asyncio.Future[Record]", Record | BaseException]

_batchers: "weakref.WeakSet[Batcher]" = weakref.WeakSet()


class Batchers:
    """Jobs with a unique key may have to wait for a lock, so they are written apart from the others."""

    def __init__(self, write: _Write, start: _Start) -> None:
        self._plain, self._keyed, self._start = Batcher(write), Batcher(write), start
        self._latest: Callable[[], asyncio.Future[Record] | None] = lambda: None

    def add(self, record: Record) -> Awaitable[Record]:
        if record.unique_key:
            return self._add_keyed(record)
        future: asyncio.Future[Record] = asyncio.get_running_loop().create_future()
        earlier, self._latest = self._latest(), weakref.ref(future)
        hand_over = partial(self._plain.add, record, future)
        is_alone = earlier is None or earlier.done()
        if not (is_alone and self._start(record, lambda error: _answer([(future, error or record)]), hand_over)):
            hand_over()
        return future

    async def _add_keyed(self, record: Record) -> Record:
        started = time.monotonic()
        while True:
            future: asyncio.Future[Record] = asyncio.get_running_loop().create_future()
            self._keyed.add(record, future)
            try:
                return await future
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

    def add(self, record: Record, future: "asyncio.Future[Record]") -> None:
        with self._lock:
            if not self._running:
                threading.Thread(target=self._run, name="afterwork-enqueuer", daemon=True).start()
                self._running = True
            self._waiting.put((record, future))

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
            size = len(batch[0][0].payload)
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
            future.set_exception(outcome) if isinstance(outcome, BaseException) else future.set_result(outcome)


def _forget_the_parents_work() -> None:
    for batcher in _batchers:
        batcher.reset()


at_fork(after_in_child=_forget_the_parents_work)
