"""/api/jobs"""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from fastapi import Query, Request
from fastapi.responses import FileResponse

from afterwork.model.job import Job
from afterwork.model.reports import unless_too_late
from afterwork.model.results import CancelResult, EraseResult, Group, RetryResult
from afterwork.web import bodies, downloads
from afterwork.web.api.routing import (
    FOLLOWABLE,
    IdempotencyKey,
    Items,
    JobList,
    Limit,
    Offset,
    PageQuery,
    Prefer,
    once_for,
    perform,
    router,
)
from afterwork.web.bodies import FilterQuery
from afterwork.web.commands import CancelCommand, EraseCommand, RetryCommand
from afterwork.web.replies import Json
from afterwork.web.site import Caller, Core

routes = router("jobs")


class JobsQuery(PageQuery):
    newest_first: bool = True


class GroupQuery(FilterQuery):
    by: Literal["error", "task", "queue", "status"] = "error"
    limit: Limit = 50
    offset: Offset = 0


@dataclass
class Count:
    count: int


@routes.get("/api/jobs", response_model=JobList)
def list_jobs(app: Core, user: Caller, query: Annotated[JobsQuery, Query()]) -> Json:
    """Matching jobs, live and archived, without payloads."""
    return query.read(app, user)


@routes.post(
    "/api/jobs",
    response_model=Job,
    status_code=201,
    responses={200: {"model": Job, "description": "Nothing was added, and this is the job that was there."}},
)
def enqueue_job(app: Core, user: Caller, new: bodies.NewJob, idempotency_key: IdempotencyKey = None) -> Json:
    """Enqueues a job, after checking its arguments against the task. `message` says what happened."""
    change = app.jobs.try_enqueue(by=user.name, once=once_for(user, idempotency_key), **new.as_keys())
    return _with_message(change.job, change.message, 201 if change.changed else 200)


@routes.get("/api/jobs/count", response_model=Count)
def count_jobs(app: Core, user: Caller, query: Annotated[FilterQuery, Query()]) -> Json:
    """Any filter but `queue`, `status` and `archived` reads the jobs."""
    return Json(Count(app.jobs.count(decrypt=user.admin, **query.as_keys())))


@routes.get("/api/jobs/groups", response_model=Items[Group])
def group_jobs(app: Core, user: Caller, query: Annotated[GroupQuery, Query()]) -> Json:
    """Counts by group, the largest first. It reads every matching job."""
    groups = app.jobs.group(query.by, decrypt=user.admin, **query.as_keys())
    return Json(Items(groups[query.offset :][: query.limit]))


@routes.post("/api/jobs/retry", response_model=RetryResult, responses=FOLLOWABLE)
async def retry_jobs(request: Request, command: RetryCommand, prefer: Prefer = "") -> Json:
    """Runs matching finished jobs again. Completed and cancelled ones only if the filter names that status."""
    return await perform(request, command, prefer)


@routes.post("/api/jobs/cancel", response_model=CancelResult, responses=FOLLOWABLE)
async def cancel_jobs(request: Request, command: CancelCommand, prefer: Prefer = "") -> Json:
    """Cancels matching unfinished jobs."""
    return await perform(request, command, prefer)


@routes.post("/api/jobs/erase", response_model=EraseResult, responses=FOLLOWABLE)
async def erase_jobs(request: Request, command: EraseCommand, prefer: Prefer = "") -> Json:
    """Removes matching jobs from every tier, or blanks their contents. Check `complete` in the reply."""
    return await perform(request, command, prefer)


@routes.post(
    "/api/jobs/export",
    response_class=FileResponse,
    responses={200: {"content": {kind: {} for kind in (*downloads.EXPORT_TYPES.values(), downloads.ZIP)}}},
)
def export_jobs(app: Core, user: Caller, wanted: bodies.Export) -> FileResponse:
    """Matching jobs, whole, as a file. Encrypted jobs stay so without `plain_text`."""
    return downloads.export(app, user, wanted)


@routes.get("/api/jobs/{id}", response_model=Job)
def show_job(app: Core, user: Caller, id: str) -> Json:
    """One job with all its attempts, wherever it is. An encrypted one is `locked` for a read-only caller."""
    return Json(app.jobs.get(id, decrypt=user.admin))


@routes.post("/api/jobs/{id}/retry", response_model=Job)
def retry_job(app: Core, user: Caller, id: str) -> Json:
    """Makes a finished job pending again, whether it is archived or not."""
    return Json(app.jobs.retry(id, by=user.name))


@routes.post("/api/jobs/{id}/run-now", response_model=Job)
def run_job_now(app: Core, user: Caller, id: str) -> Json:
    """Makes a delayed or backing-off job due."""
    return Json(app.jobs.run_now(id, by=user.name))


@routes.post("/api/jobs/{id}/approve", response_model=Job)
def approve_job(app: Core, user: Caller, id: str) -> Json:
    """Lets a job that needs approval start. The approver is the authenticated caller."""
    return Json(app.jobs.approve(id, by=user.name))


@routes.post("/api/jobs/{id}/cancel", response_model=Job)
def cancel_job(app: Core, user: Caller, id: str) -> Json:
    """A waiting job is cancelled at once; a running one when its worker has stopped it."""
    change = app.jobs.try_cancel(id, by=user.name)
    return _with_message(unless_too_late(change), change.message)


def _with_message(job: Job, message: str, status: int = 200) -> Json:
    return Json({field.name: getattr(job, field.name) for field in fields(job)} | {"message": message}, status)
