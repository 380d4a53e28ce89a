"""Stores recurring schedules, and ends them."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from afterwork.context import Context
from afterwork.model.errors import AfterworkError, InvalidInput, MissingKey
from afterwork.model.instants import DAY
from afterwork.model.record import Record
from afterwork.model.schedule import Definition
from afterwork.model.text import MAX_NAME_LENGTH, check_name
from afterwork.queue.options import ScheduleOptions
from afterwork.queue.task import Task
from afterwork.schedules import terminated
from afterwork.schedules.cron import Cron
from afterwork.store import finished, journal, schedules, workers
from afterwork.store.journal import Operation
from afterwork.store.schedules import Row
from afterwork.store.transaction import Tx


def schedule_tag(name: str) -> str:
    return f"schedule:{name}"


def define(task: Task[..., Any], when: ScheduleOptions, name: str | None, payload: Mapping[str, Any]) -> Definition:
    Cron(str(when.cron), when.timezone)
    name = check_name(task.name if name is None else name, "A schedule name", MAX_NAME_LENGTH - len(schedule_tag("")))
    if task.has_links:
        raise InvalidInput("A schedule's jobs take no batch, after or approval; let its task enqueue such a job.")
    template = task.new_record(dict(payload))
    template.tags, template.run_at = (*template.tags, schedule_tag(name)), None
    template.trace = template.parent_id = None
    template.debounce = 0
    return Definition(name, str(when.cron), when.timezone, template, skip_overlap=when.overlap == "skip")


class Scheduler:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Made late, so that importing a module with a schedule needs neither a key nor the clock.
        self.declared: dict[str, Callable[[], Definition]] = {}
        self._reported: set[str] = set()

    def declare(self, task: Task[..., Any]) -> None:
        Cron(str(task.options.cron), task.options.timezone)
        task.arguments.encode({}, self._context.settings.max_payload_size)
        self.declared[task.name] = lambda: replace(define(task, task.options, None, {}), declared=True)

    def put(self, definition: Definition, operation: Operation | None = None) -> Row:
        """Stores a schedule. Storing the same one again changes nothing; a different one replaces it."""
        self._context.db.require_queue("hold schedules")
        now = self._context.clock.micros()
        fresh = Row(definition, Cron(definition.cron, definition.timezone).next_after(now), None)

        def store(tx: Tx) -> Row:
            schedules.put(tx, fresh, replace=False)
            old = schedules.lock(tx, definition.name) or fresh
            if operation and (
                old.definition.template.id == definition.template.id or not self._same(old.definition, definition)
            ):
                journal.record(tx, operation)
            if old.terminated != "removed" and self._same(old.definition, definition):
                return old
            if not old.terminated:
                self.terminate(tx, old, "replaced")
            # A tick that fell due during a deploy still fires, under the new definition.
            overdue = now - DAY < old.next_at <= now and old.terminated != "cancelled"
            new = fresh._replace(next_at=old.next_at) if overdue else fresh
            schedules.put(tx, new)
            return new

        return self._context.db.write(store)

    def store_declared(self, *, only_removed: bool = False) -> None:
        """`only_removed` brings back what others ended while this worker could not show that it was alive."""
        database = self._context.db
        names = self.declared.keys() & database.read(schedules.removed) if only_removed else self.declared.keys()
        stored = {row.definition.name: row.definition for row in database.read(schedules.active)} if names else {}
        for name in names:
            try:
                definition = self.declared[name]()
                if name not in stored or not self._same(stored[name], definition):
                    self.put(definition)
            except MissingKey as error:
                self.report(name, error)

    def retire_undeclared(self) -> None:
        """Ends the schedules from code that neither this process nor any live worker declares."""

        def undeclared(tx: Tx) -> list[str]:
            names = [row.definition.name for row in schedules.active(tx) if row.definition.declared]
            known = {name for worker in (workers.alive(tx) if names else ()) for name in worker.schedules}
            return [name for name in names if name not in known and name not in self.declared]

        for name in self._context.db.read(undeclared):
            if self.end(name, "removed"):
                self._context.log.write(logging.WARNING, "schedule", f"Schedule {name} is gone from the code.")

    def end(self, name: str, why: str, operation: Operation | None = None) -> Record | None:
        def work(tx: Tx) -> Record | None:
            row = schedules.lock(tx, name)
            if row is None or row.terminated:
                return None
            if operation:
                journal.record(tx, operation)
            return self.terminate(tx, row, why)

        return self._context.db.write(work)

    def terminate(self, tx: Tx, row: Row, why: str) -> Record:
        definition = row.definition
        record = terminated.to_record(definition, why, self._context.clock.micros())
        finished.add(tx, [record])
        if definition.declared:
            schedules.put(tx, row._replace(terminated=why))
        else:
            schedules.remove(tx, definition.name)
        return record

    def _same(self, one: Definition, other: Definition) -> bool:
        def essence(definition: Definition) -> bytes:
            template = replace(self._context.keyring.decrypt(definition.template), id="", created_at=0, extra=None)
            return msgspec.json.encode(
                [replace(definition, template=template, extra=None), bool(definition.template.key_id)]
            )

        try:
            return essence(one) == essence(other)
        except MissingKey:  # its key was retired
            return False

    def report(self, name: str, error: AfterworkError) -> None:
        if name not in self._reported:
            self._reported.add(name)
            self._context.log.note(logging.ERROR, "schedule", f"Schedule {name} cannot fire here. {error}")
