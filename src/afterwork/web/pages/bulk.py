"""Every bulk change is previewed, then confirmed, then followed."""

from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qs, urlencode

from fastapi import APIRouter, Request, Response

from afterwork.api.plans.work import Work
from afterwork.model.errors import AfterworkError, Conflict, InvalidInput
from afterwork.model.text import check_choice
from afterwork.web.bodies import FilterQuery
from afterwork.web.pages import dialogs
from afterwork.web.pages.forms import Asked, Form, read
from afterwork.web.pages.plan_view import PlanView
from afterwork.web.pages.rendering import go_to, link, render
from afterwork.web.pages.submitting import submit
from afterwork.web.site import Caller, Core, site_of, user_of

routes = APIRouter()

_DIALOGS = {
    "archive": dialogs.ARCHIVE,
    "purge": dialogs.PURGE,
    "retry": dialogs.RETRY,
    "cancel": dialogs.CANCEL,
    "erase": dialogs.ERASE,
}
# Seconds. Most work ends sooner, and so shows its result without a progress bar in between.
_PATIENCE = 1.0


@routes.post("/operations/{kind}/preview")
def preview(request: Request, app: Core, user: Caller, kind: str, asked: Asked, form: Form) -> Response:
    kind = check_choice(kind, "operation", _DIALOGS)

    def start(fields: dict[str, Any]) -> Response:
        begin = partial(app.plans.begin, kind, by=user.name, **read(FilterQuery, asked).as_keys() | fields)
        return _start(request, begin, form.get("back") or (f"/jobs?{asked}" if asked else ""))

    return submit(request, _DIALOGS[kind], form, start)


@routes.post("/jobs/selected")
def preview_selected(request: Request, app: Core, user: Caller, asked: Asked, form: Form) -> Response:
    kind, ids = check_choice(form.get("verb"), "action", ("retry", "cancel")), form.getlist("id")
    if not ids:
        raise InvalidInput("No job is selected.")
    # Only on the list of their status are completed and cancelled jobs asked for by name.
    named = asked.getlist("status") if kind == "retry" else None
    return _start(
        request, partial(app.plans.begin, kind, by=user.name, ids=ids, status=named or None), f"/jobs?{asked}"
    )


@routes.post("/operations/{plan_id}/confirm")
def confirm(request: Request, app: Core, user: Caller, plan_id: str, back: str = "") -> Response:
    try:
        return _start(request, partial(app.plans.begin_confirmed, plan_id, by=user.name), back, plan_id)
    except Conflict as refusal:
        return _show(request, plan_id, back, str(refusal))


@routes.post("/operations/{plan_id}/again")
def preview_again(request: Request, app: Core, user: Caller, plan_id: str, back: str = "") -> Response:
    return _start(request, partial(app.plans.begin_again, plan_id, by=user.name), back)


@routes.get("/operations")
def operations_page(request: Request, app: Core) -> Response:
    return render(request, "operations", views=[*map(PlanView, app.plans.list(decrypt=False))])


@routes.get("/operations/{plan_id}")
def operation_page(request: Request, plan_id: str, back: str = "") -> Response:
    return _show(request, plan_id, back)


def _start(request: Request, begin: Callable[[], Work | None], back: str, plan_id: str = "") -> Response:
    """The plan has an address of its own, so that neither a reload nor Back sends a form again."""
    if run := site_of(request).operations.start(begin):
        plan_id = run.plan_id
        if wait([run.ended], _PATIENCE).done and isinstance(failure := run.ended.result(), InvalidInput):
            raise failure
    return go_to(request, f"/operations/{plan_id}", back=back)


def _show(request: Request, plan_id: str, back: str, refusal: str | None = None) -> Response:
    app, user, examples = site_of(request).app, user_of(request), []
    view = PlanView(app.plans.get(plan_id, decrypt=user.admin))
    for job_id in view.plan.example_ids if view.plan.can_confirm else ():
        with suppress(AfterworkError):  # it is gone, or in a tier that is down
            examples.append(app.jobs.get(job_id, decrypt=user.admin))
    path, _, query = (back or view.section).partition("?")
    # With one leading slash, and the rest quoted, it cannot name another host.
    way_back = link(request, f"/{path.lstrip('/')}") + (f"?{urlencode(parse_qs(query), doseq=True)}" if query else "")
    shown = {"view": view, "plan": view.plan, "examples": examples, "back": back, "way_back": way_back}
    return render(request, "operation", status=409 if refusal else 200, refusal=refusal, **shown)
