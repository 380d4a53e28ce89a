"""The search over all jobs, failures by error, one job, and a new one."""

import re
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from afterwork.model.errors import AfterworkError, Conflict, InvalidInput, JobNotFound
from afterwork.model.filter import parse_filter
from afterwork.model.ids import parse_id
from afterwork.model.job import Status
from afterwork.model.text import counted
from afterwork.model.values import parse_payload
from afterwork.web import bodies, downloads
from afterwork.web.bodies import FilterQuery
from afterwork.web.pages.forms import Asked, Form, read
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.problems import problem_of
from afterwork.web.site import Caller, Core

routes = APIRouter()

_PAGE = 50
_MOST_GROUPS = 200
_FAILED = ["failed", "dead", "timed_out"]
_RECENT = "24h ago"


class Search(FilterQuery):
    after: str | None = None


class Grouping(FilterQuery):
    by: str = "error"


@routes.get("/find")
def find(request: Request, q: str = "") -> Response:
    """The search box on every page takes an id, PATH=VALUE or a tag."""
    with suppress(InvalidInput):
        return go_to(request, f"/jobs/{parse_id(q)}")
    return go_to(request, "/jobs", **{"where" if "=" in q else "tag": q.strip()})


@routes.get("/jobs")
def search(request: Request, app: Core, user: Caller, asked: Asked) -> Response:
    query = read(Search, asked)
    shown: dict[str, Any] = {"wanted": query.written(), "after": query.after}
    try:
        keys = query.as_keys()
        wanted = parse_filter(**keys)
        if wanted.status and not any(Status(one).is_final for one in wanted.status):
            keys.setdefault("archived", False)
        page = app.jobs.page(limit=_PAGE, after=query.after, newest_first=True, decrypt=user.admin, **keys)
    except AfterworkError as error:
        status, detail, _ = problem_of(error, admin=user.admin)
        return render(request, "jobs", status=status, error=detail, page=None, live=False, **shown)
    # A search that may read much of the history is not repeated every few seconds.
    cheap = shown["wanted"].keys() <= {"queue", "status", "archived"} and not query.after
    return render(request, "jobs", error=None, page=page, live=cheap, **shown)


@routes.get("/failures")
def failures(request: Request, app: Core, user: Caller, asked: Asked) -> Response:
    if not asked:  # grouping reads every matching job, so all history has to be asked for
        return go_to(request, "/failures", finished_after=_RECENT)
    query = read(Grouping, asked)
    shown: dict[str, Any] = {"wanted": query.written(), "by": query.by}
    query.status = query.status or _FAILED
    try:
        groups = app.jobs.group(query.by, decrypt=user.admin, **query.as_keys())
    except AfterworkError as error:
        status, detail, _ = problem_of(error, admin=user.admin)
        return render(request, "failures", status=status, error=detail, **shown)
    rows = [(group, _filter_of(query, group.key)) for group in groups[:_MOST_GROUPS]]
    totals = {"total": sum(group.count for group in groups), "groups": len(groups)}
    return render(request, "failures", error=None, rows=rows, **totals, **shown)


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


@routes.post("/jobs/export")
def export(app: Core, user: Caller, asked: Asked, form: Form) -> Response:
    return downloads.export(app, user, read(bodies.Export, form, filter=read(FilterQuery, asked).pinned()))


@routes.post("/jobs/selected")
def change_selected(request: Request, app: Core, user: Caller, asked: Asked, form: Form) -> Response:
    ids, verb, changed = [*map(parse_id, form.getlist("id"))], form.get("verb"), 0
    if verb not in ("retry", "cancel") or len(ids) > _PAGE:
        raise InvalidInput(f"Choose retry or cancel, for at most {_PAGE} jobs.")
    back = read(FilterQuery, asked).written()
    for job_id in ids:
        with suppress(Conflict, JobNotFound):
            app.jobs.retry(job_id, by=user.name) if verb == "retry" else app.jobs.cancel(job_id, by=user.name)
            changed += 1
    notice = f"{counted(changed)} will run again." if verb == "retry" else f"Cancelled {counted(changed)}."
    skipped = f" Skipped {len(ids) - changed}, whose state does not allow it." if changed < len(ids) else ""
    return go_to(request, "/jobs", notice + skipped, **back)


@routes.get("/jobs/{job_id}")
def job_page(request: Request, app: Core, user: Caller, job_id: str) -> Response:
    return render(request, "job", job=app.jobs.get(job_id, decrypt=user.admin))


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


def _filter_of(query: Grouping, key: str) -> dict[str, Any] | None:
    """The search for a group's jobs. In an error's key, # stands for what varies, so its longest fixed part serves."""
    if query.by != "error":
        return query.written() | {query.by: key}
    fixed = max(key.split("#"), key=len).strip()
    return query.written() | {"error_contains": fixed} if fixed and not re.fullmatch(r"\(\w+\)", key) else None
