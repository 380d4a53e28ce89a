"""Failures by error, task, queue or status."""

from typing import Any

from fastapi import APIRouter, Request, Response

from afterwork.model.error_groups import ENCRYPTED, OTHER
from afterwork.model.errors import AfterworkError
from afterwork.web.bodies import FilterQuery
from afterwork.web.pages.forms import Asked, read
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.problems import problem_of
from afterwork.web.site import Caller, Core

routes = APIRouter()

_MOST_GROUPS = 200
_FAILED = ["failed", "dead", "timed_out"]
_RECENT = "24h ago"


class Grouping(FilterQuery):
    by: str = "error"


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


def _filter_of(query: Grouping, key: str) -> dict[str, Any] | None:
    if query.by != "error":
        return query.written() | {query.by: key}
    return None if key in (ENCRYPTED, OTHER) else query.written() | {"error_group": key}
