"""A registered function, and the ways to enqueue a call of it."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, Self, TypeVar
from uuid import UUID

from msgspec import Raw

from afterwork.context.current import current
from afterwork.model.errors import InvalidArguments, InvalidInput
from afterwork.model.ids import as_uuids, new_id
from afterwork.model.job import Job
from afterwork.model.record import Record, to_job
from afterwork.model.text import check_name
from afterwork.queue import tracing
from afterwork.queue.arguments import Arguments
from afterwork.queue.enqueue import Enqueuer
from afterwork.queue.identity import default_name
from afterwork.queue.options import EnqueueOptions, TaskOptions

P = ParamSpec("P")
R = TypeVar("R")


class Task(Generic[P, R]):
    def __init__(self, enqueuer: Enqueuer, function: Callable[P, R], name: str | None, options: TaskOptions) -> None:
        update_wrapper(self, function, updated=())
        self.function = function
        self.name = check_name(default_name(function) if name is None else name, "A task name")
        self.options = options
        self.chosen = EnqueueOptions(queue=options.queue, priority=options.priority, max_attempts=options.max_attempts)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.needs_process = not self.is_async and options.timeout is not None  # a thread could not be stopped
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidInput(f"{self.name} is a generator, so calling it would run nothing.")
        options.check_templates(self.name, function)
        self._enqueuer = enqueuer
        self.has_links = False  # whether `using` has tied its jobs to others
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
        changed.has_links = changed.chosen.has_links
        return changed

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        return self.enqueue_payload(self.arguments.by_name(args, kwargs) if args else kwargs)

    def enqueue_payload(self, payload: dict[str, Any]) -> Job:
        """Enqueues with the arguments by name, as in `job.payload`."""
        return self._job(self._enqueuer.add(partial(self._one, payload), self.chosen)[0])

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Job:
        make = partial(self._one, self.arguments.by_name(args, kwargs) if args else kwargs)
        return self._job((await self._enqueuer.aadd(make, self.chosen))[0])

    def enqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> list[UUID]:
        """Enqueues one job for each mapping of arguments: all of them, or none."""
        make = partial(self._records, self._listed(calls))
        return as_uuids(self._enqueuer.add_many(make, self.chosen, bool(self.options.unique_key)))

    def enqueue_payloads(self, payloads: Iterable[Mapping[str, Any]]) -> list[Job]:
        """Like `enqueue_many`, but returns the jobs."""
        return [*map(self._job, self._enqueuer.add(partial(self._records, self._listed(payloads)), self.chosen))]

    async def aenqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> list[UUID]:
        make = partial(self._records, self._listed(calls))
        return as_uuids(await self._enqueuer.aadd_many(make, self.chosen, bool(self.options.unique_key)))

    def new_record(self, named: Mapping[str, Any]) -> Record:
        self._enqueuer.context.db.require_queue("enqueue")  # which reads its clock
        return self._one(named)[0]

    def _one(self, named: Mapping[str, Any]) -> list[Record]:
        return [self._record(named, *self._shared())]

    def _shared(self) -> tuple[int, int, dict[str, str] | None, str | None]:
        """What the jobs of one call have in common."""
        context, parent = self._enqueuer.context, current.get(None)
        return context.clock.micros(), context.settings.max_payload_size, tracing.carrier(), parent and parent.record.id

    def _listed(self, calls: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        if self.chosen.unique_key:
            raise InvalidInput("With one unique_key, enqueue_many would add one job; use a template on the task.")
        # The caller's generator runs to its end here, not inside our transaction.
        return list(calls)

    def _records(self, calls: list[Mapping[str, Any]]) -> Iterator[Record]:
        now, max_size, trace, parent_id = self._shared()
        for position, named in enumerate(calls):
            try:
                if type(named) is not dict:
                    if not isinstance(named, Mapping):
                        raise InvalidArguments(f"It must map argument names to values, not be {type(named)}.")
                    named = dict(named)
                yield self._record(named, now, max_size, trace, parent_id)
            except InvalidInput as error:
                raise type(error)(f"Item {position}: {error}") from None

    def _record(
        self, named: Mapping[str, Any], now: int, max_size: int, trace: dict[str, str] | None, parent_id: str | None
    ) -> Record:
        options, chosen = self.options, self.chosen
        payload = Raw(self.arguments.encode(named, max_size))
        record = Record(new_id(), chosen.queue, self.name, "pending", now, payload)
        record.priority, record.max_attempts, record.trace = chosen.priority, chosen.max_attempts, trace
        record.parent_id = parent_id
        record.run_at = now + chosen.delay if chosen.delay else chosen.run_at
        if options.tags or options.unique_key or options.limit:
            self._label(record)
        else:
            record.tags, record.unique_key = chosen.tags, chosen.unique_key
        if self.has_links:
            chosen.check_links(options)
            record.batch_id, record.depends_on = chosen.batch, chosen.after
            record.starts_when, record.needs_approval = chosen.when, chosen.needs_approval
        return self._enqueuer.context.keyring.encrypt(record) if options.encrypt else record

    def _label(self, record: Record) -> None:
        options, arguments = self.options, self.arguments.decode(record.payload)
        record.tags, record.unique_key, record.limit_key = options.labels(arguments, self.chosen)
        record.ordered = bool(options.limit and options.limit.ordered)
        if options.debounce:
            record.debounce = options.debounce
            record.run_at = max(record.run_at or 0, record.created_at + options.debounce)

    def _job(self, record: Record) -> Job:
        return self._enqueuer.context.keyring.to_job(record) if record.key_id else to_job(record)
