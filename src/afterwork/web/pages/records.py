"""Schedules, the journal and operational logs."""

from fastapi import APIRouter, Request, Response

from afterwork.context.oplog import LEVELS, SOURCES
from afterwork.store.journal import ACTIONS
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.site import Caller, Core

routes = APIRouter()

_PAGE = 50
_MOST_LOGS = 200
_MOST_TERMINATED = 100


@routes.get("/schedules")
def schedules_page(request: Request, app: Core, user: Caller, status: str = "active") -> Response:
    limit = None if status == "active" else _MOST_TERMINATED
    schedules = app.schedules.list(status, limit=limit, decrypt=user.admin)
    return render(request, "schedules", schedules=schedules, shown=status, limit=limit)


@routes.post("/schedules/{schedule_id}/cancel")
def cancel_schedule(request: Request, app: Core, user: Caller, schedule_id: str) -> Response:
    return go_to(request, "/schedules", f"Cancelled {app.schedules.cancel(schedule_id, by=user.name).name}.")


@routes.get("/journal")
def journal_page(request: Request, app: Core, action: str = "", offset: int = 0) -> Response:
    entries = app.archive.history(limit=_PAGE + 1, offset=offset, action=action or None)
    older = offset + _PAGE if len(entries) > _PAGE else None
    shown = {"action": action, "actions": ACTIONS, "offset": offset, "older": older}
    return render(request, "journal", status=200, entries=entries[:_PAGE], **shown)


@routes.get("/logs")
def logs_page(request: Request, app: Core, level: str = "info", source: str = "") -> Response:
    entries = app.monitor.logs(level=level, source=source or None, limit=_MOST_LOGS)
    shown = {"level": level, "levels": LEVELS, "source": source, "sources": SOURCES, "limit": _MOST_LOGS}
    return render(request, "logs", status=200, entries=entries, **shown)
