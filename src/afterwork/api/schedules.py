"""`app.schedules`: recurring schedules, active and terminated."""

import builtins
from collections.abc import Mapping
from itertools import islice
from typing import Any
from uuid import UUID

from afterwork.archive.context import ArchiveContext
from afterwork.model.async_wrappers import to_async
from afterwork.model.errors import Conflict, InvalidInput, NotFound
from afterwork.model.instants import Instant, to_datetime, to_micros
from afterwork.model.job import Archived
from afterwork.model.keyring import Keyring
from afterwork.model.record import Record
from afterwork.model.schedule import Definition, Schedule
from afterwork.model.text import MAX_COUNT, check_choice, check_int
from afterwork.queue.options import ScheduleOptions
from afterwork.queue.task import Task
from afterwork.schedules import terminated
from afterwork.schedules.scheduler import Scheduler, define, schedule_tag
from afterwork.store import schedules
from afterwork.store.schedules import Row


class Schedules:
    def __init__(self, context: ArchiveContext, scheduler: Scheduler) -> None:
        self._context = context
        self._scheduler = scheduler

    def create(
        self,
        task: Task[..., Any],
        cron: str,
        *,
        name: str | None = None,
        payload: Mapping[str, Any] | None = None,
        ends_at: Instant | None = None,
        by: str | None = None,
        **when: Any,
    ) -> Schedule:
        """Creating the same schedule again changes nothing; another one under its name replaces it."""
        definition = define(task, ScheduleOptions(cron=cron, **when), name, payload or {})
        if definition.name in self._scheduler.declared:
            raise Conflict(f"Schedule {definition.name} is declared in code; give this one another name.")
        if ends_at is not None:
            definition.ends_at = to_micros(ends_at, "ends_at")
            if definition.ends_at <= self._context.clock.micros():
                raise InvalidInput("ends_at is in the past, so the schedule would never fire.")
        operation = self._context.operation(
            "schedule", by, definition.template.queue, schedule_id=definition.template.id
        )
        return self._active(self._scheduler.put(definition, operation), self._context.keyring)

    def list(
        self, status: str | None = None, *, limit: int | None = None, decrypt: bool = True
    ) -> builtins.list[Schedule]:
        """The active schedules by name, then the terminated ones, newest first, from every tier."""
        wanted = None if status is None else check_choice(status, "status", ("active", "terminated"))
        most = MAX_COUNT if limit is None else check_int(limit, "limit", 0, MAX_COUNT)
        keyring = self._context.keys(decrypt)
        rows = self._context.db.read(schedules.active) if wanted != "terminated" else []
        found = [self._active(row, keyring) for row in rows[:most]]
        if wanted != "active":
            ended = islice(terminated.newest_first(self._context), most - len(found))
            found += [self._terminated(hit.record, hit.archived, keyring) for hit in ended]
        return found

    def get(self, name_or_id: str | UUID, *, decrypt: bool = True) -> Schedule:
        """The active schedule of that name or id, or else the latest terminated one."""
        key = str(name_or_id)
        for schedule in self.list("active", decrypt=decrypt):
            if key in (schedule.name, str(schedule.id)):
                return schedule
        for hit in terminated.newest_first(self._context):
            if key == hit.record.id or schedule_tag(key) in hit.record.tags:
                return self._terminated(hit.record, hit.archived, self._context.keys(decrypt))
        raise NotFound(f"There is no schedule {key!r:.80}.")

    def cancel(self, name_or_id: str | UUID, *, by: str | None = None) -> Schedule:
        """Ends a schedule. One that is declared in code stays cancelled until its declaration changes."""
        schedule = self.get(name_or_id)
        operation = self._context.operation("unschedule", by, schedule.queue, schedule_id=schedule.id)
        record = self._scheduler.end(schedule.name, "cancelled", operation) if schedule.status == "active" else None
        if record is None:
            raise Conflict(f"Schedule {schedule.name} is already terminated.")
        return self._terminated(record, None, self._context.keyring)

    alist = to_async(list)
    aget = to_async(get)

    def _active(self, row: Row, keyring: Keyring) -> Schedule:
        schedule, ends_at = _describe(row.definition, row.definition.template, keyring), row.definition.ends_at
        schedule.next_at = to_datetime(row.next_at) if ends_at is None or row.next_at <= ends_at else None
        return schedule

    def _terminated(self, record: Record, archived: Archived | None, keyring: Keyring) -> Schedule:
        definition = Definition.decode(record.schedule)
        schedule = _describe(definition, record, keyring)
        schedule.status, schedule.terminated_at = "terminated", to_datetime(record.finished_at)
        schedule.termination, schedule.archived = definition.template.status, archived  # type: ignore[assignment]
        return schedule


def _describe(definition: Definition, record: Record, keyring: Keyring) -> Schedule:
    job = keyring.to_job(record)
    return Schedule(
        job.id,
        definition.name,
        job.task,
        definition.template.queue,
        definition.cron,
        definition.timezone,
        job.payload,
        "skip" if definition.skip_overlap else "allow",
        definition.declared,
        job.created_at,
        to_datetime(definition.ends_at),
        "active",
    )
