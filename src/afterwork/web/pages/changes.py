"""Changes to single jobs and to a queue's limits, and exports."""

from contextlib import suppress

from fastapi import APIRouter, Request, Response

from afterwork.model.errors import Conflict, InvalidInput, JobNotFound
from afterwork.model.ids import parse_id
from afterwork.model.job import Status
from afterwork.model.text import counted
from afterwork.web import bodies, downloads
from afterwork.web.bodies import FilterQuery
from afterwork.web.pages.forms import Asked, Form, read
from afterwork.web.pages.paging import JobSearch
from afterwork.web.pages.rendering import go_to
from afterwork.web.site import Caller, Core

routes = APIRouter()

_PAGE = 50


@routes.post("/jobs/export")
def export(app: Core, user: Caller, asked: Asked, form: Form) -> Response:
    return downloads.export(app, user, read(bodies.Export, form, filter=read(FilterQuery, asked).pinned()))


@routes.post("/jobs/selected")
def change_selected(request: Request, app: Core, user: Caller, asked: Asked, form: Form) -> Response:
    ids, verb, changed = [*map(parse_id, form.getlist("id"))], form.get("verb"), 0
    if verb not in ("retry", "cancel") or len(ids) > _PAGE:
        raise InvalidInput(f"Choose retry or cancel, for at most {_PAGE} jobs.")
    back = read(JobSearch, asked).address()
    for job_id in ids:
        with suppress(Conflict, JobNotFound):
            app.jobs.retry(job_id, by=user.name) if verb == "retry" else app.jobs.cancel(job_id, by=user.name)
            changed += 1
    notice = f"{counted(changed)} will run again." if verb == "retry" else f"Cancelled {counted(changed)}."
    skipped = f" Skipped {len(ids) - changed}, whose state does not allow it." if changed < len(ids) else ""
    return go_to(request, "/jobs", notice + skipped, **back)


@routes.post("/jobs/{job_id}/{verb}")
def change_job(request: Request, app: Core, user: Caller, job_id: str, verb: str) -> Response:
    if verb == "cancel":
        job = app.jobs.cancel(job_id, by=user.name)
        notice = "Cancelled." if job.status == Status.CANCELLED else "Its worker was asked to stop it."
    elif verb in ("retry", "restore"):
        job = (app.jobs.retry if verb == "retry" else app.archive.restore)(job_id, by=user.name)
        notice = "The job will run again."
    else:
        raise InvalidInput("A job can be retried, restored or cancelled.")
    return go_to(request, f"/jobs/{job.id}", notice)


@routes.post("/queues/limits")
def limit(request: Request, app: Core, user: Caller, queue: str, form: Form) -> Response:
    # A field that was left as it is must not turn a configured limit into an operator's.
    shown = app.queues.get(queue)
    if changed := {name: value for name, value in read(bodies.Limits, form) if value != getattr(shown, name)}:
        app.queues.limit(queue, by=user.name, **changed)
    return go_to(request, "/queues", f"Saved the limits of {queue}.")
