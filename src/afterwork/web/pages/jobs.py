"""The search over all jobs, and one job."""

import re
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from afterwork.model.errors import AfterworkError, Conflict, InvalidInput, NotFound
from afterwork.model.filter import parse_filter, unquoted
from afterwork.model.gaps import Gaps
from afterwork.model.ids import parse_id
from afterwork.model.job import Status
from afterwork.web.pages.forms import Asked, read
from afterwork.web.pages.graph import graph_of_job
from afterwork.web.pages.paging import JobSearch
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.pages.wording import waits
from afterwork.web.problems import problem_of
from afterwork.web.site import Caller, Core

routes = APIRouter()

# A line of a payload, as a job's page shows it.
_JSON_MEMBER = re.compile(r'"([^"]+)":\s*(.+?),?')


@routes.get("/find")
def find(request: Request, app: Core, user: Caller, q: str = "") -> Response:
    """The search box on every page takes an id or a short one, PATH=VALUE or a tag."""
    if member := _JSON_MEMBER.fullmatch(q.strip()):
        return go_to(request, "/jobs", where=f"{member[1]}={member[2]}")
    text = unquoted(q.strip())
    with suppress(InvalidInput, NotFound):
        return go_to(request, f"/batches/{app.batches.get(text).id}")
    with suppress(InvalidInput):
        return go_to(request, f"/jobs/{parse_id(text)}")
    with suppress(InvalidInput):
        if len(jobs := app.jobs.with_short_id(text, decrypt=user.admin)) > 1:
            return render(request, "found", jobs=jobs)
        if jobs:
            return go_to(request, f"/jobs/{jobs[0].id}")
    return go_to(request, "/jobs", **{"where" if "=" in text else "tag": text})


@routes.get("/jobs")
def search(request: Request, app: Core, user: Caller, asked: Asked) -> Response:
    query = read(JobSearch, asked)
    shown: dict[str, Any] = {"wanted": query.written(), "address": query.address()}
    try:
        keys = query.as_keys()
        wanted = parse_filter(**keys)
        if wanted.status and not any(Status(one).is_final for one in wanted.status):
            keys.setdefault("archived", False)
        shown["gaps"] = gaps = Gaps()
        page = app.jobs.page(gaps=gaps, decrypt=user.admin, **query.window(), **keys)
    except AfterworkError as error:
        status, detail, _ = problem_of(error, admin=user.admin)
        return render(request, "jobs", status=status, error=detail, page=None, live=False, **shown)
    if (sheet := query.sheet(page.items)) is None:
        return go_to(request, "/jobs", **query.written())
    # A search that may read much of the history is not repeated every few seconds.
    cheap = shown["address"].keys() <= {"queue", "status", "archived"}
    return render(request, "jobs", error=None, page=page, sheet=sheet, live=cheap, **shown)


@routes.get("/jobs/{job_id}")
def job_page(request: Request, app: Core, user: Caller, job_id: str) -> Response:
    job = app.jobs.get(job_id, decrypt=user.admin)
    return render(request, "job", job=job, graph=graph_of_job(app, job))


@routes.post("/jobs/{job_id}/run-now")
def run_now(request: Request, app: Core, user: Caller, job_id: str) -> Response:
    try:
        job = app.jobs.run_now(job_id, by=user.name)
        notice = f"It is due now, but waits for {waits(job.waiting_for)}." if job.waiting_for else "It is due now."
    except Conflict as refusal:
        notice = str(refusal)
    return go_to(request, f"/jobs/{parse_id(job_id)}", notice)


@routes.post("/jobs/{job_id}/approve")
def approve(request: Request, app: Core, user: Caller, job_id: str) -> Response:
    try:
        job = app.jobs.approve(job_id, by=user.name)
        notice = f"Approved. It still waits for {waits(job.waiting_for)}." if job.waiting_for else "Approved."
    except Conflict as refusal:  # as after a second click
        notice = str(refusal)
    return go_to(request, f"/jobs/{parse_id(job_id)}", notice)
