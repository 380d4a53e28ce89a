"""A worker's duties beside its jobs: showing that it is alive, schedules and retention."""

import time
from collections.abc import Callable

from afterwork.model.instants import SECOND
from afterwork.model.status import WorkerInfo
from afterwork.queue.key_limits import sweep_keys
from afterwork.store import migrations, schedules, workers
from afterwork.worker.options import WorkerOptions
from afterwork.worker.parts import Parts

# In seconds.
INTERVAL = 1.0
_CHECK_IN_INTERVAL = 5.0


class Chores:
    def __init__(self, parts: Parts, options: WorkerOptions, name: str, running: Callable[[], int]) -> None:
        self._parts, self._context, self._options = parts, parts.context, options
        self._name, self._running = name, running

    def begin(self) -> None:
        self._started_at = self._context.clock.now()
        self._check_in()
        if self._options.coordinates:
            self._parts.scheduler.store_declared()
            self._retire_schedules()
            if self._options.drain:  # which has no scheduler beside it
                self._parts.ticks.fire_due()

    def check_in_if_due(self) -> None:
        if time.monotonic() - self._checked_in_at > _CHECK_IN_INTERVAL:
            self._check_in()
            sweep_keys(self._context.db)
            if self._options.coordinates:
                self._parts.scheduler.store_declared(only_removed=True)
                self._retire_schedules()
                self._parts.ticks.take_back_future_ticks()

    def fire_schedules(self) -> float:
        now = self._context.clock.micros()
        self._parts.ticks.fire_due()
        due = self._context.db.read(lambda tx: schedules.next_due(tx, now))
        return INTERVAL if due is None else min(INTERVAL, max(0, (due - self._context.clock.micros()) / SECOND))

    def check_out(self) -> None:
        self._context.db.write(lambda tx: workers.check_out(tx, self._name))
        sweep_keys(self._context.db)

    def _check_in(self) -> None:
        options, self._checked_in_at = self._options, time.monotonic()
        info = WorkerInfo(
            self._name,
            options.role,
            list(options.queues),
            options.concurrency,
            self._running(),
            list(self._parts.scheduler.declared),
            self._started_at,
            self._context.clock.now(),
            migrations.VERSION,
            list(self._parts.runnable_now()),
            list(self._context.keyring.ids),
        )
        valid_for = int((options.lease + 2 * _CHECK_IN_INTERVAL) * SECOND)
        self._context.db.write(lambda tx: workers.check_in(tx, info, valid_for))

    def _retire_schedules(self) -> None:
        if self._parts.runnable:  # a process with no code loaded cannot tell what is gone from it
            self._parts.scheduler.retire_undeclared()
