"""The class that the TASKS setting names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from django.utils import timezone

from afterwork.app import App
from afterwork.contrib.django.bridge import Bridge, bridge_of
from afterwork.contrib.django.checks import check_backend
from afterwork.contrib.django.discovery import declare, declared
from afterwork.contrib.django.payloads import to_payload, to_payloads
from afterwork.contrib.django.results import as_enqueued, to_result
from afterwork.contrib.django.task import AfterworkTask
from afterwork.contrib.django.tasks_api import BaseTaskBackend, Task, TaskResult, TaskResultDoesNotExist, signals
from afterwork.model.errors import InvalidInput, JobNotFound
from afterwork.model.ids import parse_id
from afterwork.model.job import Job
from afterwork.queue.task import Task as CoreTask


class AfterworkBackend(BaseTaskBackend):  # type: ignore[misc]
    """The base class runs `aenqueue` on the thread that holds the caller's transaction."""

    is_afterwork = True
    task_class = AfterworkTask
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
        with self._target(task) as target:
            job = target.enqueue_payload(to_payload(target, args, kwargs))
        return self._announce(job, task)

    def enqueue_many(self, task: Task, calls: Sequence[Mapping[str, Any]]) -> list[TaskResult]:
        with self._target(task) as target:
            jobs = target.enqueue_payloads(to_payloads(target, calls))
        return [self._announce(job, task) for job in jobs]

    def get_result(self, result_id: str) -> TaskResult:
        job = _find(bridge_of(self.alias), result_id)
        runner = self.app.parts.runnable.get(job.task)  # which knows a task by its aliases too
        if runner is None or runner.name not in declared:
            raise TaskResultDoesNotExist(f"Job {job.id} is of {job.task}, which is not a Django task of this project.")
        return to_result(job, as_enqueued(declared[runner.name], job, self.alias), self.alias)

    def check(self, **_: Any) -> list[Any]:
        return list(check_backend(self.alias, self.queues))

    @contextmanager
    def _target(self, task: Task) -> Iterator[CoreTask[..., Any]]:
        self.validate_task(task)
        bridge = bridge_of(self.alias)
        options = {"queue": task.queue_name, "priority": int(task.priority), **getattr(task, "chosen_options", {})}
        if when := task.run_after:
            options["run_at"] = when if timezone.is_aware(when) else timezone.make_aware(when)
        target = bridge.app.tasks[task.module_path].using(**options)
        # A batch's block adds its jobs itself, when it ends.
        with nullcontext() if bridge.app.enqueuer.block_for(target.chosen) else bridge.lend_connection() as driver:
            yield target if driver is None else target.using(connection=driver)

    def _announce(self, job: Job, task: Task) -> TaskResult:
        result = to_result(job, task, self.alias)
        signals.task_enqueued.send(type(self), task_result=result)
        return result


def _find(bridge: Bridge, result_id: str) -> Job:
    try:
        job_id = parse_id(result_id)
    except InvalidInput as error:
        raise TaskResultDoesNotExist(str(error)) from None
    try:
        return bridge.app.jobs.get(job_id)
    except JobNotFound as error:
        if record := bridge.app.enqueuer.uncommitted(job_id):
            return bridge.app.context.keyring.to_job(record)
        raise TaskResultDoesNotExist(str(error)) from None
