"""Turns the ticks of recurring schedules into jobs, many to a transaction."""

import logging
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from afterwork.context import Context
from afterwork.model.errors import InvalidInput, MissingKey, RowRefused
from afterwork.model.ids import new_id
from afterwork.model.instants import MINUTE
from afterwork.model.record import Record
from afterwork.model.schedule import Definition
from afterwork.queue.enqueue import Enqueuer
from afterwork.schedules.cron import Cron
from afterwork.schedules.scheduler import Scheduler, schedule_tag
from afterwork.store import schedules
from afterwork.store.transaction import Tx

_BATCH = 100


class Ticks:
    """A schedule that cannot fire here is reported and left due, for another worker. It holds up no other."""

    def __init__(self, context: Context, enqueuer: Enqueuer, scheduler: Scheduler) -> None:
        self._context = context
        self._enqueuer = enqueuer
        self._scheduler = scheduler

    def fire_due(self) -> None:
        database, now = self._context.db, self._context.clock.micros()
        after, limit = "", _BATCH if database.read(lambda tx: schedules.any_due(tx, now)) else 0
        while limit:
            names: list[str] = []
            try:
                notices = database.write(partial(self._fire, after=after, limit=limit, names=names))
            except RowRefused as error:
                if len(names) > 1:
                    limit = 1
                    continue
                self._scheduler.report(names[0], error)
                notices = []
            for notice in notices:
                self._context.log.note(logging.WARNING, "schedule", notice)
            after, limit = (names[-1], limit) if len(names) == limit else ("", 0)
        self._context.log.flush()

    def take_back_future_ticks(self) -> None:
        """After the database's own clock was ahead for a while, schedules would wait for it to catch up."""
        database, now = self._context.db, self._context.clock.micros()
        for (definition, _, _), tick in database.read(lambda tx: schedules.fired_after(tx, now + MINUTE)):
            with suppress(InvalidInput):
                next_at = {definition.name: Cron(definition.cron, definition.timezone).next_after(max(now, tick))}
                database.write(partial(schedules.advance, next_at=next_at, now=now, fired=False))

    def _fire(self, tx: Tx, after: str, limit: int, names: list[str]) -> list[str]:
        now, next_at, jobs, notices = self._context.clock.micros(), {}, {}, {}
        rows = schedules.lock_due(tx, now, after, limit)
        names[:] = [row.definition.name for row in rows]
        for row in rows:
            definition, name, following = row.definition, row.definition.name, row.next_at
            if definition.ends_at is None or row.next_at <= definition.ends_at:
                try:
                    cron = Cron(definition.cron, definition.timezone)
                    jobs[name] = self._job_for(definition, row.next_at, now)
                except (InvalidInput, MissingKey) as error:
                    self._scheduler.report(name, error)
                    continue
                following = cron.next_after(now)
                if cron.next_after(row.next_at) <= now:
                    notices[name] = f"Schedule {name} missed several ticks; one job stands for them all."
            if definition.ends_at is None or following <= definition.ends_at:
                next_at[name] = following
            elif now < definition.ends_at:
                next_at[name] = definition.ends_at + 1
            else:
                self._scheduler.terminate(tx, row._replace(next_at=following), "ended")
        for (name, job), stored in zip(jobs.items(), self._enqueuer.add_in(tx, [*jobs.values()]), strict=True):
            if stored.id != job.id:
                notices[name] = f"Schedule {name} skipped a tick, because its last job has not finished."
        schedules.advance(tx, next_at, now)
        return list(notices.values())

    def _job_for(self, definition: Definition, tick: int, now: int) -> Record:
        keyring, template = self._context.keyring, definition.template
        job = replace(keyring.decrypt(template), id=new_id(), created_at=now, run_at=tick)
        if definition.skip_overlap:
            job.unique_key = job.unique_key or schedule_tag(definition.name)
        return keyring.encrypt(job) if template.key_id else job
