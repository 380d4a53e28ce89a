"""Whether a job from another system can run here, and in what form."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from afterwork.context import Context
from afterwork.model.errors import InvalidInput
from afterwork.model.matching import is_partly_unread
from afterwork.model.record import Record
from afterwork.model.reprs import CUT_END, NOT_CUT
from afterwork.queue.task import Task
from afterwork.store import workers


class Imported:
    def __init__(self, context: Context, tasks: Iterable[Task[..., Any]]) -> None:
        self._context = context
        self._tasks = {name: task for task in tasks for name in (task.name, *task.options.aliases)}

    @cached_property
    def _known_to_workers(self) -> set[str]:
        return {name for worker in self._context.db.read(workers.alive) for name in worker.tasks}

    def fit(self, record: Record) -> Record | str:
        """The job as its task here takes it, or else why it cannot run."""
        task = self._tasks.get(record.task)
        if task is None and record.task not in self._known_to_workers:
            return "no_task"
        stored, record = record, self._context.keyring.opened(record)
        if record.key_id:
            return "key"
        if is_partly_unread(record) or _may_be_cut(record):
            return "arguments"
        named = msgspec.json.decode(record.payload)
        if task is None:  # only its signature could name the arguments that were given by position
            return "no_task" if "args" in named else stored
        calls: list[tuple[list[Any], dict[str, Any]]] = [([], named)]
        if isinstance(positional := named.get("args"), list):
            rest = {name: value for name, value in named.items() if name != "args"}
            apart = rest.keys() == {"kwargs"} and isinstance(rest["kwargs"], dict) and "args" in rest["kwargs"]
            calls.append((positional, rest["kwargs"] if apart else rest))
        for args, kwargs in calls:
            try:
                payload = msgspec.json.encode(task.arguments.by_name(args, kwargs))
                task.arguments.decode(payload)
            except (InvalidInput, msgspec.ValidationError):
                continue
            if stored.key_id and not args:
                return stored
            fitted = replace(record, payload=msgspec.Raw(payload)) if args else record
            return self._context.keyring.encrypt(fitted) if task.options.encrypt or stored.key_id else fitted
        return "arguments"


def _may_be_cut(record: Record) -> bool:
    logs = (line.message for attempt in record.attempts for line in attempt.logs)
    return CUT_END in bytes(record.payload) and NOT_CUT not in logs
