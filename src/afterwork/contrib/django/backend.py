"""The class that the TASKS setting names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from django.utils import timezone

from afterwork.app import App
from afterwork.contrib.django.bridge import Bridge, bridge_of
from afterwork.contrib.django.checks import check_backend
from afterwork.contrib.django.discovery import declare, declared
from afterwork.contrib.django.payloads import to_payload
from afterwork.contrib.django.results import as_enqueued, to_result
from afterwork.contrib.django.tasks_api import BaseTaskBackend, Task, TaskResult, TaskResultDoesNotExist, signals
from afterwork.model.errors import InvalidInput, JobNotFound
from afterwork.model.ids import parse_id
from afterwork.model.job import Job
from afterwork.queue.task import Task as CoreTask


@dataclass
class _Uncommitted:
    """Waits among the on_commit callbacks, which Django drops with the transaction or savepoint that made them."""

    job: Job

    def __call__(self) -> None:
        """From now on the database has the job."""


class AfterworkBackend(BaseTaskBackend):  # type: ignore[misc]
    """The base class runs `aenqueue` on the thread that holds the caller's transaction."""

    is_afterwork = True
    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    @property
    def app(self) -> App:
        return bridge_of(self.alias).app

    def validate_task(self, task: Task) -> None:
        super().validate_task(task)
        declare(task)

    def enqueue(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TaskResult:
        self.validate_task(task)
        bridge = bridge_of(self.alias)
        target = bridge.app.tasks[task.module_path].using(queue=task.queue_name, priority=int(task.priority))
        if when := task.run_after:
            target = target.using(run_at=when if timezone.is_aware(when) else timezone.make_aware(when))
        job = _add(bridge, target, to_payload(target, args, kwargs))
        result = to_result(job, task, self.alias)
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> TaskResult:
        job = _find(bridge_of(self.alias), result_id)
        runner = self.app.parts.runnable.get(job.task)  # which knows a task by its aliases too
        if runner is None or runner.name not in declared:
            raise TaskResultDoesNotExist(f"Job {job.id} is of {job.task}, which is not a Django task of this project.")
        return to_result(job, as_enqueued(declared[runner.name], job, self.alias), self.alias)

    def check(self, **_: Any) -> list[Any]:
        return list(check_backend(self.alias, self.queues))


def _add(bridge: Bridge, task: CoreTask[..., Any], payload: dict[str, Any]) -> Job:
    with bridge.lend_connection() as driver:
        if driver is None:
            return task.enqueue_payload(payload)
        job = task.using(connection=driver).enqueue_payload(payload)
    if bridge.connection.in_atomic_block:
        bridge.connection.on_commit(_Uncommitted(job))
    return job


def _find(bridge: Bridge, result_id: str) -> Job:
    try:
        job_id = parse_id(result_id)
    except InvalidInput as error:
        raise TaskResultDoesNotExist(str(error)) from None
    try:
        return bridge.app.jobs.get(job_id)
    except JobNotFound as error:
        for _, callback, _ in bridge.connection.run_on_commit:
            if isinstance(callback, _Uncommitted) and str(callback.job.id) == job_id:
                return callback.job
        raise TaskResultDoesNotExist(str(error)) from None
