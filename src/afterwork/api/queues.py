"""`app.queues`: depths, pausing, and the limits that hold across workers."""

import builtins
from typing import Any

from afterwork.config.sections import QueueLimits
from afterwork.context import Context
from afterwork.model.async_wrappers import to_async
from afterwork.model.instants import SECOND
from afterwork.model.status import QueueInfo
from afterwork.model.text import check_new_queue, check_queue
from afterwork.store import jobs, journal, queues
from afterwork.store.tables import State
from afterwork.store.transaction import Tx


class Queues:
    def __init__(self, context: Context) -> None:
        self._context = context

    def list(self) -> builtins.list[QueueInfo]:
        """Every queue that has unfinished jobs, or was ever paused or limited."""
        return sorted(self._read().values(), key=lambda info: info.name)

    alist = to_async(list)

    def get(self, queue: str) -> QueueInfo:
        return self._read(check_queue(queue)).get(queue, QueueInfo(queue))

    def _read(self, only: str | None = None) -> dict[str, QueueInfo]:
        controls, depths = self._context.db.read(lambda tx: (queues.read_all(tx), jobs.depths(tx, only)))
        found = {
            row.name: QueueInfo(row.name, paused=bool(row.paused), concurrency=row.concurrency, rate=row.rate)
            for row in controls
        }
        for name, state, count, since in depths:
            info = found.setdefault(name, QueueInfo(name))
            setattr(info, "running" if state == State.CLAIMED else state.name.lower(), count)
            # A scheduled job may be overdue too: only a live worker makes it ready.
            if state not in (State.CLAIMED, State.WAITING) and since is not None:
                waited = (self._context.clock.micros() - since) / SECOND
                info.oldest_wait_seconds = max(info.oldest_wait_seconds, waited)
        return found

    def pause(self, queue: str, *, by: str | None = None) -> None:
        """Workers claim no more of its jobs. Those already claimed still run."""
        self._put("pause", queue, by, paused=1)

    def resume(self, queue: str, *, by: str | None = None) -> None:
        self._put("resume", queue, by, paused=0)

    def limit(self, queue: str, *, by: str | None = None, **limits: Any) -> None:
        """Sets `concurrency`, `rate` or both, over the configured ones. None lifts one, and giving neither, both."""
        self._put("limit", queue, by, **QueueLimits(**limits or dict.fromkeys(queues.LIMITS)).given)

    def _put(self, action: str, queue: str, by: str | None, **values: Any) -> None:
        name = check_new_queue(queue) if any(values.values()) else check_queue(queue)
        operation = self._context.operation(action, by, name, **(values if action == "limit" else {}))

        def work(tx: Tx) -> None:
            queues.put(tx, name, values)
            journal.record(tx, operation)

        self._context.db.write(work)
