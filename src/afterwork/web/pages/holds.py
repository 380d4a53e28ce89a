"""Legal holds."""

from typing import Any

from fastapi import APIRouter, Request, Response

from afterwork.model.errors import NotFound
from afterwork.web.bodies import FilterQuery
from afterwork.web.pages import dialogs
from afterwork.web.pages.forms import Asked, Form, read
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.pages.submitting import submit
from afterwork.web.site import Caller, Core

routes = APIRouter()


@routes.get("/holds")
def holds_page(request: Request, app: Core, user: Caller, warn: str = "") -> Response:
    holds = app.holds.list(decrypt=user.admin)
    idle = [hold for hold in holds if str(hold.id) == warn]
    return render(request, "holds", holds=holds, idle=idle, floors=app.archive.floors())


@routes.post("/holds")
def add_hold(request: Request, app: Core, user: Caller, asked: Asked, form: Form) -> Response:
    """The filter comes from the search in the URL, or from the form."""

    def add(fields: dict[str, Any]) -> Response:
        # Whoever asks for the very same hold again, while it stands, has only clicked twice.
        once = f"{user.name}\n{asked}\n{form}"
        made = app.holds.try_add(by=user.name, once=once, **read(FilterQuery, asked).as_keys() | fields)
        return go_to(request, "/holds", made.message, warn=made.hold.id if made.is_idle else None)

    return submit(request, dialogs.HOLD_MATCHES if asked else dialogs.HOLD, form, add)


@routes.post("/holds/{hold_id}/release")
def release_hold(request: Request, app: Core, user: Caller, hold_id: str) -> Response:
    try:
        app.holds.release(hold_id, by=user.name)
    except NotFound:
        return go_to(request, "/holds", "That hold is no longer in force.")
    return go_to(request, "/holds", "Released. Its jobs can be deleted again, unless another hold covers them.")
