"""The class of the tasks that Django's decorator makes for this backend."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from asgiref.sync import sync_to_async

from afterwork.contrib.django.options import ONE_TASKS_KEYS
from afterwork.contrib.django.tasks_api import InvalidTask, Task, TaskResult
from afterwork.model.keys import keys_of
from afterwork.queue.options import EnqueueOptions, TaskOptions

# Django has its own words for these, and its own connection.
_ENQUEUE_KEYS = keys_of(EnqueueOptions).keys() - {"queue", "priority", "delay", "run_at", "connection"}


@dataclass(frozen=True, init=False)
class AfterworkTask(Task):  # type: ignore[misc]
    """Django's Task, whose decorator and `using` take Afterwork's options too."""

    # Not compared, so that a result equals the one that is read back.
    declared_options: dict[str, Any] = field(compare=False, repr=False)
    chosen_options: dict[str, Any] = field(compare=False, repr=False)

    def __init__(self, **given: Any) -> None:
        declared = _take(given, ONE_TASKS_KEYS)
        if declared:
            TaskOptions(**declared)
        object.__setattr__(self, "declared_options", given.pop("declared_options", declared))
        object.__setattr__(self, "chosen_options", given.pop("chosen_options", {}))
        super().__init__(**given)

    def using(self, **options: Any) -> Self:
        chosen = EnqueueOptions(**_take(options, _ENQUEUE_KEYS)).given
        task: Self = super().using(**options)
        return replace(task, chosen_options=self.chosen_options | chosen) if chosen else task

    def get_backend(self) -> Any:
        backend = super().get_backend()
        if self.chosen_options and not getattr(backend, "is_afterwork", False):
            raise InvalidTask(f"Backend {self.backend!r} does not support {', '.join(self.chosen_options)}.")
        return backend

    def enqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> list[TaskResult]:
        """Enqueues one job for each mapping of arguments: all of them, or none. Other backends get them one by one."""
        backend = self.get_backend()
        if getattr(backend, "is_afterwork", False):
            return list(backend.enqueue_many(self, list(calls)))
        return [backend.enqueue(self, (), dict(named)) for named in calls]

    async def aenqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> list[TaskResult]:
        return await sync_to_async(self.enqueue_many)(calls)


def _take(options: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: options.pop(key) for key in sorted(options.keys() & keys)}
