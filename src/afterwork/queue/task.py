"""A registered function, and the ways to enqueue a call of it."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, Self, TypeVar
from uuid import UUID

from msgspec import Raw
from msgspec.structs import replace

from afterwork.context.current import current
from afterwork.model.errors import InvalidArguments, InvalidInput
from afterwork.model.ids import as_uuids, new_id
from afterwork.model.job import Job
from afterwork.model.record import NULL, Record, to_job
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
        return as_uuids(self._enqueuer.add_many(make, self.chosen, self.options))

    def enqueue_payloads(self, payloads: Iterable[Mapping[str, Any]]) -> list[Job]:
        """Like `enqueue_many`, but returns the jobs."""
        return [*map(self._job, self._enqueuer.add(partial(self._records, self._listed(payloads)), self.chosen))]

    async def aenqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> list[UUID]:
        make = partial(self._records, self._listed(calls))
        return as_uuids(await self._enqueuer.aadd_many(make, self.chosen, self.options))

    def new_record(self, named: Mapping[str, Any]) -> Record:
        self._enqueuer.context.db.require_queue("enqueue")  # which reads its clock
        return self._one(named)[0]

    def _one(self, named: Mapping[str, Any]) -> list[Record]:
        return [self._maker()(named)]

    def _listed(self, calls: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        if self.chosen.unique_key:
            raise InvalidInput("With one unique_key, enqueue_many would add one job; use a template on the task.")
        # The caller's generator runs to its end here, not inside our transaction.
        return list(calls)

    def _records(self, calls: list[Mapping[str, Any]]) -> Iterator[Record]:
        make = self._maker()
        for position, named in enumerate(calls):
            try:
                if type(named) is not dict:
                    if not isinstance(named, Mapping):
                        raise InvalidArguments(f"It must map argument names to values, not be {type(named)}.")
                    named = dict(named)
                yield make(named)
            except InvalidInput as error:
                raise type(error)(f"Item {position}: {error}") from None

    def _maker(self) -> Callable[[Mapping[str, Any]], Record]:
        """Makes the jobs of one call, from what they have in common."""
        context, options, chosen = self._enqueuer.context, self.options, self.chosen
        shared, encode, max_size = self._shared(), self.arguments.encode_and_read, context.settings.max_payload_size
        labels = options.labels if options.tags or options.unique_key or options.limit else None
        encrypt = context.keyring.encrypt if options.encrypt else None

        def make(named: Mapping[str, Any]) -> Record:
            payload, arrived = encode(named, max_size)
            record = replace(shared, id=new_id(), payload=Raw(payload))
            if labels:
                record.tags, record.unique_key, record.limit_key = labels(arrived, chosen)
            return encrypt(record) if encrypt else record

        return make

    def _shared(self) -> Record:
        options, chosen, parent = self.options, self.chosen, current.get(None)
        now = self._enqueuer.context.clock.micros()
        record = Record("", chosen.queue, self.name, "pending", now, NULL)
        record.priority, record.max_attempts, record.trace = chosen.priority, chosen.max_attempts, tracing.carrier()
        record.tags, record.unique_key, record.parent_id = chosen.tags, chosen.unique_key, parent and parent.record.id
        record.run_at = now + chosen.delay if chosen.delay else chosen.run_at
        record.ordered = bool(options.limit and options.limit.ordered)
        if options.debounce:
            record.debounce, record.run_at = options.debounce, max(record.run_at or 0, now + options.debounce)
        if self.has_links:
            chosen.check_links(options)
            record.batch_id, record.depends_on = chosen.batch, chosen.after
            record.starts_when, record.needs_approval = chosen.when, chosen.needs_approval
        return record

    def _job(self, record: Record) -> Job:
        return self._enqueuer.context.keyring.to_job(record) if record.key_id else to_job(record)
