"""Schedules, the journal and operational logs."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from afterwork.context.oplog import LEVELS, SOURCES
from afterwork.model.errors import InvalidInput
from afterwork.store.journal import ACTIONS
from afterwork.web.pages.forms import Asked, read
from afterwork.web.pages.paging import PAGE, Place, Sheet, sheet_at
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.site import Caller, Core

routes = APIRouter()

Offset = Annotated[int, Query(ge=0, le=1_000_000)]


class LogSearch(Place):
    level: str = "info"
    source: str | None = None
    text: str | None = None
    since: str | None = None
    until: str | None = None


@routes.get("/schedules")
def schedules_page(request: Request, app: Core, user: Caller, status: str = "active", offset: Offset = 0) -> Response:
    schedules = app.schedules.list(status, limit=offset + PAGE + 1, decrypt=user.admin)
    return render(request, "schedules", sheet=sheet_at(offset, schedules[offset:]), shown=status, offset=offset or None)


@routes.post("/schedules/{schedule_id}/cancel")
def cancel_schedule(request: Request, app: Core, user: Caller, schedule_id: str, offset: Offset = 0) -> Response:
    cancelled = app.schedules.cancel(schedule_id, by=user.name)
    return go_to(request, "/schedules", f"Cancelled {cancelled.name}.", offset=offset or None)


@routes.get("/journal")
def journal_page(request: Request, app: Core, action: str = "", offset: Offset = 0) -> Response:
    entries = app.archive.history(limit=PAGE + 1, offset=offset, action=action or None)
    return render(request, "journal", sheet=sheet_at(offset, entries), action=action, actions=ACTIONS)


@routes.get("/logs")
def logs_page(request: Request, app: Core, asked: Asked) -> Response:
    query = read(LogSearch, asked)
    wanted = query.model_dump(exclude_defaults=True, exclude=set(Place.model_fields))
    shown: dict[str, Any] = {"wanted": wanted, "levels": LEVELS, "sources": SOURCES}
    try:
        sheet = query.sheet(app.monitor.logs(**wanted, **query.window()))
    except InvalidInput as error:
        return render(request, "logs", status=422, error=str(error), sheet=Sheet([], None, None), live=False, **shown)
    if sheet is None:
        return go_to(request, "/logs", **wanted)
    # A search for text may read every line, and is not repeated every few seconds.
    return render(request, "logs", error=None, sheet=sheet, live=not (query.cursor() or query.text), **shown)
