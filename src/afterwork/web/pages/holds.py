"""Legal holds."""

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams

from afterwork.web.bodies import FilterQuery
from afterwork.web.pages.forms import Asked, Form, read
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.site import Caller, Core

routes = APIRouter()


@routes.get("/holds")
def holds_page(request: Request, app: Core) -> Response:
    return render(request, "holds", holds=app.holds.list(), floors=app.archive.floors())


@routes.post("/holds")
def add_hold(request: Request, app: Core, user: Caller, asked: Asked, form: Form) -> Response:
    """The filter comes from the search in the URL, or from the form."""
    parts = QueryParams([*asked.multi_items(), *(item for item in form.multi_items() if item[0] != "reason")])
    hold = app.holds.add(reason=form.get("reason", ""), by=user.name, **read(FilterQuery, parts).as_keys())
    return go_to(request, "/holds", "The hold is in force." if hold.filter else "The hold covers every job.")


@routes.post("/holds/{hold_id}/release")
def release_hold(request: Request, app: Core, user: Caller, hold_id: str) -> Response:
    app.holds.release(hold_id, by=user.name)
    return go_to(request, "/holds", "Released. Its jobs can be deleted again.")
