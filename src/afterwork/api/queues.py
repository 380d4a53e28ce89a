"""`app.queues`: depths, pausing, and the limits that hold across workers."""

import builtins
from typing import Any

from afterwork.config.settings import MAX_QUEUE_CONCURRENCY
from afterwork.context import Context
from afterwork.model.async_wrappers import to_async
from afterwork.model.durations import parse_rate
from afterwork.model.instants import SECOND
from afterwork.model.results import QueueInfo
from afterwork.model.text import check_int, check_queue
from afterwork.store import jobs, queues
from afterwork.store.tables import State


class Queues:
    def __init__(self, context: Context) -> None:
        self._context = context

    def list(self) -> builtins.list[QueueInfo]:
        """Every queue that has unfinished jobs, or was ever paused or limited."""
        controls, depths = self._context.db.read(lambda tx: (queues.read_all(tx), jobs.depths(tx)))
        found = {
            row.name: QueueInfo(row.name, paused=bool(row.paused), concurrency=row.concurrency, rate=row.rate)
            for row in controls
        }
        for name, state, count, since in depths:
            info = found.setdefault(name, QueueInfo(name))
            setattr(info, {State.SCHEDULED: "scheduled", State.READY: "ready", State.CLAIMED: "running"}[state], count)
            # A scheduled job may be overdue too: only a live worker makes it ready.
            if state != State.CLAIMED and since is not None:
                waited = (self._context.clock.micros() - since) / SECOND
                info.oldest_wait_seconds = max(info.oldest_wait_seconds, waited)
        return sorted(found.values(), key=lambda info: info.name)

    alist = to_async(list)

    def pause(self, queue: str) -> None:
        """Workers claim no more of its jobs. Those already claimed still run."""
        self._put(queue, paused=1)

    def resume(self, queue: str) -> None:
        self._put(queue, paused=0)

    def limit(self, queue: str, *, concurrency: int | None = None, rate: str | None = None) -> None:
        """Sets both limits; None lifts one."""
        if concurrency is not None:
            check_int(concurrency, "concurrency", 1, MAX_QUEUE_CONCURRENCY)
        self._put(queue, concurrency=concurrency, rate=None if rate is None else parse_rate(rate).text)

    def _put(self, queue: str, **values: Any) -> None:
        name = check_queue(queue)
        self._context.db.require_queue("control queues")
        self._context.db.write(lambda tx: queues.put(tx, name, values))
