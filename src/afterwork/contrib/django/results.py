"""Shows a job as Django's TaskResult."""

import builtins
import dataclasses
import re
from datetime import datetime
from typing import Any

from django.conf import settings
from django.utils import timezone

from afterwork.contrib.django.payloads import from_payload
from afterwork.contrib.django.tasks_api import Task, TaskError, TaskResult, TaskResultStatus
from afterwork.model.errors import JobFailed, MissingKey
from afterwork.model.job import Attempt, Job, Outcome, Status
from afterwork.queue.backoff import Fail

_STATUSES = {
    Status.PENDING: TaskResultStatus.READY,
    Status.RUNNING: TaskResultStatus.RUNNING,
    Status.COMPLETED: TaskResultStatus.SUCCESSFUL,
}
_STAND_INS = {Outcome.TIMED_OUT: "builtins.TimeoutError", Outcome.CANCELLED: "asyncio.CancelledError"}


def to_result(job: Job, task: Task, alias: str) -> TaskResult:
    if job.locked:
        raise MissingKey(f"Job {job.id} is encrypted with a key that this process does not have.")
    args, kwargs = from_payload(job.payload)
    errors = [_error(attempt) for attempt in job.attempts if attempt.error]
    if job.status == Status.CANCELLED and not errors:
        errors = [TaskError(exception_class_path=_STAND_INS[Outcome.CANCELLED], traceback="The job was cancelled.")]
    result = TaskResult(
        task=task,
        id=str(job.id),
        status=_STATUSES.get(job.status, TaskResultStatus.FAILED),
        enqueued_at=_local(job.created_at),
        started_at=_local(job.attempts[0].started_at) if job.attempts else None,
        last_attempted_at=_local(job.attempts[-1].started_at) if job.attempts else None,
        finished_at=_local(job.finished_at),
        args=args,
        kwargs=kwargs,
        backend=alias,
        errors=errors,
        worker_ids=[attempt.worker for attempt in job.attempts],
    )
    object.__setattr__(result, "_return_value", job.result)
    return result


def as_enqueued(task: Task, job: Job, alias: str) -> Task:
    """The task with the job's options. `using` would refuse an old job whose queue has left the settings."""
    values: dict[str, Any] = {field.name: getattr(task, field.name) for field in dataclasses.fields(task)}
    values |= {"backend": alias, "queue_name": job.queue, "priority": job.priority}
    values["run_after"] = None if job.run_at == job.created_at else _local(job.run_at)
    copy = object.__new__(type(task))
    for name, value in values.items():
        object.__setattr__(copy, name, value)
    return copy


def _local(moment: datetime | None) -> datetime | None:
    return moment if moment is None or settings.USE_TZ else timezone.make_naive(moment)


def _error(attempt: Attempt) -> TaskError:
    path = _STAND_INS.get(attempt.outcome) or _class_path(attempt)
    return TaskError(exception_class_path=path, traceback=attempt.traceback or attempt.error)


def _class_path(attempt: Attempt) -> str:
    """An attempt's error has the class's bare name, and its traceback the module too."""
    name = (attempt.error or "").partition(":")[0]
    if name == Fail.__name__ and "Fail: The result cannot be stored" in (attempt.traceback or ""):
        # That only keeps the job from running again; Django names what its own check of the result raised.
        return f"builtins.{['TypeError', *re.findall('(?m)^(TypeError|ValueError):', attempt.traceback or '')][-1]}"
    found = re.findall(rf"^(?:  \| )?((?:[\w<>]+\.)*{re.escape(name)})(?::|$)", attempt.traceback or "", re.MULTILINE)
    if found and "." in found[-1]:
        return str(found[-1])
    return f"builtins.{name}" if hasattr(builtins, name) else f"{JobFailed.__module__}.{JobFailed.__name__}"
