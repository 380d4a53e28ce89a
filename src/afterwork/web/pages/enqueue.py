"""The form for a new job."""

from fastapi import APIRouter, Request, Response

from afterwork.model.values import parse_payload
from afterwork.web import bodies
from afterwork.web.pages.forms import Form, read
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.problems import problem_of
from afterwork.web.site import Caller, Core

routes = APIRouter()


@routes.get("/jobs/new")
def new_job(request: Request, app: Core) -> Response:
    return render(request, "new_job", tasks=sorted(app.tasks), form={}, error=None)


@routes.post("/jobs/new")
def enqueue(request: Request, app: Core, user: Caller, form: Form) -> Response:
    try:
        tags = [tag.strip() for tag in form["tags"].split(",")] if "tags" in form else None
        new = read(bodies.NewJob, form, payload=parse_payload(form.get("payload", "{}")), tags=tags)
        job = app.jobs.enqueue(by=user.name, **new.as_keys())
    except ValueError as error:
        status, detail, _ = problem_of(error)
        return render(request, "new_job", status=status, tasks=sorted(app.tasks), form=form, error=detail)
    return go_to(request, f"/jobs/{job.id}", f"Enqueued in {job.queue}.")
