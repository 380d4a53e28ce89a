"""The quick changes that the API and the dashboard share, each logged under its caller's name."""

import shutil
import tempfile
from pathlib import Path
from typing import Any, Literal

from fastapi.responses import FileResponse
from pydantic import Field
from starlette.types import Receive, Scope, Send

from afterwork.app import App
from afterwork.model.errors import InvalidInput, NotFound, unknown_name
from afterwork.model.job import Job
from afterwork.model.results import QueueInfo
from afterwork.model.schedule import Schedule
from afterwork.web.commands import Body
from afterwork.web.credentials import User
from afterwork.web.filters import FilterBody

EXPORT_TYPES = {"jsonl": "application/x-ndjson", "csv": "text/csv", "parquet": "application/vnd.apache.parquet"}


class NewJob(Body):
    task: str
    payload: dict[str, Any] = Field(default={}, description="The arguments by name.")
    queue: str | None = None
    priority: int | None = None
    delay: str | None = Field(default=None, examples=["5m"])
    tags: list[str] | None = None
    unique_key: str | None = None


class Limits(Body):
    """Both hold over all workers. One that is left out is lifted."""

    concurrency: int | None = None
    rate: str | None = Field(default=None, examples=["5/s"])


class Export(Body):
    filter: FilterBody = FilterBody()
    format: Literal["jsonl", "csv", "parquet"] = "jsonl"


class _Download(FileResponse):
    """Removes its folder afterwards, also when the client hangs up."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            shutil.rmtree(Path(self.path).parent)


def enqueue(app: App, user: User, new: NewJob) -> Job:
    app.require_tasks()
    if new.task not in app.tasks:
        raise InvalidInput(unknown_name("task", new.task, app.tasks))
    options: Any = {key: value for key, value in new if value is not None and key not in ("task", "payload")}
    job = app.tasks[new.task].using(**options).enqueue_payload(new.payload)
    _log(app, user, f"enqueued job {job.id}")
    return job


def cancel(app: App, user: User, job_id: str) -> Job:
    job = app.jobs.cancel(job_id)
    _log(app, user, f"cancelled job {job.id}")
    return job


def export(app: App, user: User, wanted: Export) -> FileResponse:
    """The file is whole before its first byte is sent, so that a failure cannot pass for a short export."""
    path = Path(tempfile.mkdtemp(prefix="afterwork-export-")) / f"jobs.{wanted.format}"
    try:
        written = app.jobs.export(path, **wanted.filter.as_keys())
    except BaseException:
        shutil.rmtree(path.parent)
        raise
    _log(app, user, f"exported {written:,} job(s)")
    return _Download(path, media_type=EXPORT_TYPES[wanted.format], filename=path.name)


def set_paused(app: App, user: User, queue: str, paused: bool) -> QueueInfo:
    (app.queues.pause if paused else app.queues.resume)(queue)
    _log(app, user, f"{'paused' if paused else 'resumed'} queue {queue}")
    return _queue(app, queue)


def set_limits(app: App, user: User, queue: str, limits: Limits) -> QueueInfo:
    app.queues.limit(queue, concurrency=limits.concurrency, rate=limits.rate)
    _log(app, user, f"changed the limits of queue {queue}")
    return _queue(app, queue)


def cancel_schedule(app: App, user: User, name: str) -> Schedule:
    schedule = app.schedules.cancel(name)
    _log(app, user, f"cancelled schedule {schedule.id}")
    return schedule


def _queue(app: App, name: str) -> QueueInfo:
    for queue in app.queues.list():
        if queue.name == name:
            return queue
    raise NotFound(f"There is no queue {name}.")


def _log(app: App, user: User, deed: str) -> None:
    app.monitor.log("info", "api", f"{user.name} {deed}.")
