"""The search over all jobs, and one job."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request, Response

from afterwork.model.errors import AfterworkError, InvalidInput
from afterwork.model.filter import parse_filter
from afterwork.model.ids import parse_id
from afterwork.model.job import Status
from afterwork.web.bodies import FilterQuery
from afterwork.web.pages.forms import Asked, read
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.problems import problem_of
from afterwork.web.site import Caller, Core

routes = APIRouter()

_PAGE = 50


class Search(FilterQuery):
    after: str | None = None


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


@routes.get("/jobs/{job_id}")
def job_page(request: Request, app: Core, user: Caller, job_id: str) -> Response:
    return render(request, "job", job=app.jobs.get(job_id, decrypt=user.admin))
