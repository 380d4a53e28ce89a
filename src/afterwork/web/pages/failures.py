"""Failures by error, task, queue or status."""

from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response

from afterwork.app import App
from afterwork.model.error_groups import ENCRYPTED, OTHER
from afterwork.model.errors import AfterworkError
from afterwork.model.filter import parse_filter
from afterwork.model.gaps import Gaps
from afterwork.model.job import FAILED_STATUSES, Status
from afterwork.model.results import Group
from afterwork.web.bodies import FilterQuery
from afterwork.web.credentials import User
from afterwork.web.pages.forms import Asked, read
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.problems import problem_of
from afterwork.web.site import Caller, Core

routes = APIRouter()

_MOST_GROUPS = 200
_RECENT = "24h ago"
_EVER = "1970-01-01"


class Grouping(FilterQuery):
    by: str = "error"


@dataclass
class Section:
    title: str
    can_retry: bool
    rows: list[tuple[Group, dict[str, Any] | None]]  # each with the search for exactly its jobs
    jobs: int
    groups: int


@routes.get("/failures")
def failures(request: Request, app: Core, user: Caller, asked: Asked) -> Response:
    if not asked:  # grouping reads every matching job, so all history has to be asked for
        return go_to(request, "/failures", finished_after=_RECENT)
    query, gaps = read(Grouping, asked), Gaps()
    shown: dict[str, Any] = {"wanted": query.written(), "by": query.by, "here": f"/failures?{asked}"}
    since = {"failed_after": query.failed_after or query.finished_after or _EVER}
    try:
        statuses = [*map(Status, parse_filter(status=query.status or FAILED_STATUSES).status)]
        ended, unfinished = ([str(one) for one in statuses if one.is_final == final] for final in (True, False))
        sections = []
        if (unfinished or not query.status) and not (query.archived or query.finished_before):
            # Such a job has no time of finishing, so the range is that of its errors.
            parts = {"status": unfinished or ["pending", "running"], "finished_after": None, "archived": False}
            sections.append(_section(app, user, "Still being tried", query.model_copy(update=parts | since), gaps))
        if ended:
            sections.append(_section(app, user, "Ended", query.model_copy(update={"status": ended}), gaps))
    except AfterworkError as error:
        status, detail, _ = problem_of(error, admin=user.admin)
        return render(request, "failures", status=status, error=detail, **shown)
    recovered = shown["wanted"] | since | {"status": ["completed", "cancelled"]}
    sections = [one for one in sections if one.rows]
    return render(request, "failures", error=None, sections=sections, gaps=gaps, recovered=recovered, **shown)


def _section(app: App, user: User, title: str, query: Grouping, gaps: Gaps) -> Section:
    groups = app.jobs.group(query.by, decrypt=user.admin, gaps=gaps, **query.as_keys())
    rows = [(group, _filter_of(query, group.key)) for group in groups[:_MOST_GROUPS]]
    return Section(title, Status(query.status[0]).is_final, rows, sum(group.count for group in groups), len(groups))


def _filter_of(query: Grouping, key: str) -> dict[str, Any] | None:
    if query.by != "error":
        return query.written() | {query.by: key}
    return None if key in (ENCRYPTED, OTHER) else query.written() | {"error_group": key}
