"""A registered function, and the ways to enqueue a call of it."""

import asyncio
import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import update_wrapper
from pathlib import Path
from typing import Any, Generic, ParamSpec, Self, TypeVar
from uuid import UUID

from msgspec import Raw

from afterwork.model.errors import InvalidArguments, InvalidInput
from afterwork.model.ids import as_uuids, new_id
from afterwork.model.job import Job
from afterwork.model.record import Record, to_job
from afterwork.model.text import check_name
from afterwork.queue import tracing
from afterwork.queue.arguments import Arguments
from afterwork.queue.enqueue import Enqueuer
from afterwork.queue.options import EnqueueOptions, TaskOptions

P = ParamSpec("P")
R = TypeVar("R")


class Task(Generic[P, R]):
    def __init__(self, enqueuer: Enqueuer, function: Callable[P, R], name: str | None, options: TaskOptions) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.name = check_name(_default_name(function) if name is None else name, "A task name")
        self.options = options
        self.chosen = EnqueueOptions(queue=options.queue, priority=options.priority, max_attempts=options.max_attempts)
        # The same for a module that is imported twice, as a script that a worker also imports is.
        self.origin = _default_name(function), function.__qualname__
        self.is_async = inspect.iscoroutinefunction(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"{self.name} is a generator, so calling it would run nothing.")
        options.check_templates(self.name, function)
        self._enqueuer = enqueuer
        # Shared with the copies that `using` makes, and filled late, when annotations can be resolved.
        self._arguments: list[Arguments] = []

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    @property
    def arguments(self) -> Arguments:
        if not self._arguments:
            self._arguments.append(Arguments(self.name, self.function, self.options.encrypt))
        return self._arguments[0]

    def using(self, **options: Any) -> Self:
        """A copy of this task that enqueues with other options."""
        changed = copy.copy(self)
        changed.chosen = EnqueueOptions(**options).over(self.chosen)
        return changed

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        return self.enqueue_payload(self.arguments.by_name(args, kwargs) if args else kwargs)

    def enqueue_payload(self, payload: dict[str, Any]) -> Job:
        """Enqueues with the arguments by name, as in `job.payload`."""
        return self._job(self._enqueuer.add(self.new_record(payload), self.chosen.connection))

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        record = self.new_record(self.arguments.by_name(args, kwargs) if args else kwargs)
        return self._job(await self._enqueuer.aadd(record, self.chosen.connection))

    def enqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> list[UUID]:
        """Enqueues one job for each mapping of arguments: all of them, or none."""
        listed = self._listed(calls)
        if self.chosen.connection is None and not self.options.unique_key:
            return as_uuids(self._enqueuer.stream(lambda: self._records(listed)))
        stored = self._enqueuer.add_all(list(self._records(listed)), self.chosen.connection)
        return as_uuids([record.id for record in stored])

    async def aenqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> list[UUID]:
        listed = self._listed(calls)
        if self.chosen.connection is None:
            return await asyncio.to_thread(self.enqueue_many, listed)
        stored = await self._enqueuer.aadd_on(list(self._records(listed)), self.chosen.connection)
        return as_uuids([record.id for record in stored])

    def new_record(self, named: Mapping[str, Any]) -> Record:
        context = self._enqueuer.context
        return self._record(named, context.clock.micros(), context.settings.max_payload_size, tracing.carrier())

    def _listed(self, calls: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        if self.chosen.unique_key:
            raise InvalidInput("With one unique_key, enqueue_many would add one job; use a template on the task.")
        # The caller's generator runs to its end here, not inside our transaction.
        return list(calls)

    def _records(self, calls: list[Mapping[str, Any]]) -> Iterator[Record]:
        context = self._enqueuer.context
        now, max_size, trace = context.clock.micros(), context.settings.max_payload_size, tracing.carrier()
        for position, named in enumerate(calls):
            try:
                if type(named) is not dict:
                    if not isinstance(named, Mapping):
                        raise InvalidArguments(f"It must map argument names to values, not be {type(named)}.")
                    named = dict(named)
                yield self._record(named, now, max_size, trace)
            except InvalidInput as error:
                raise type(error)(f"Item {position}: {error}") from None

    def _record(self, named: Mapping[str, Any], now: int, max_size: int, trace: dict[str, str] | None) -> Record:
        options, chosen = self.options, self.chosen
        payload = Raw(self.arguments.encode(named, max_size))
        record = Record(new_id(), chosen.queue, self.name, "pending", now, payload)
        record.priority, record.max_attempts, record.trace = chosen.priority, chosen.max_attempts, trace
        record.run_at = now + chosen.delay if chosen.delay else chosen.run_at
        if options.tags or options.unique_key:
            record.tags, record.unique_key = options.labels(self.arguments.decode(payload), chosen)
        else:
            record.tags, record.unique_key = chosen.tags, chosen.unique_key
        return self._enqueuer.context.keyring.encrypt(record) if options.encrypt else record

    def _job(self, record: Record) -> Job:
        return self._enqueuer.context.keyring.to_job(record) if record.key_id else to_job(record)


def module_name(script: Path) -> tuple[Path, str]:
    """The folder that a file is imported from, and the name that it then has."""
    folder, name = script.absolute().parent, script.stem
    while (folder / "__init__.py").exists():
        folder, name = folder.parent, f"{folder.name}.{name}"
    return folder, name


def _default_name(function: Callable[..., Any]) -> str:
    module = function.__module__
    if module == "__main__":
        # A worker imports the script under its file's name, and must arrive at the same task name.
        main = sys.modules[module]
        module = main.__spec__.name if main.__spec__ else module_name(Path(getattr(main, "__file__", module)))[1]
    return f"{module}.{function.__name__}"
