"""The form for a new job."""

import inspect
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from fastapi import APIRouter, Request, Response

from afterwork.app import App
from afterwork.model.errors import InvalidArguments, PayloadTooLarge
from afterwork.queue.annotations import parameters_of
from afterwork.web.pages.dialogs import NEW_JOB, Mistakes
from afterwork.web.pages.forms import Form
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.pages.submitting import show_form, submit
from afterwork.web.site import Caller, Core

routes = APIRouter()


class Argument(NamedTuple):
    """Without its default, which may be a secret."""

    name: str
    type: str
    required: bool


@routes.get("/jobs/new")
def new_job(request: Request, app: Core, task: str = "", once: str = "") -> Response:
    if not task:
        tasks = {name: _arguments(one.function) for name, one in sorted(app.tasks.items())}
        return render(request, "choose_task", tasks=tasks)
    shown = _about(app, task)
    if not once:  # it is in the address, so that Back leads to the same form and not to a new one
        return go_to(request, "/jobs/new", task=task, once=secrets.token_urlsafe(12))
    blank = msgspec.json.encode({one.name: None for one in shown["arguments"] if one.required})
    typed = {"task": task, "once": once, "payload": msgspec.json.format(blank).decode()}
    return show_form(request, NEW_JOB, typed, {}, page="new_job", **shown)


@routes.post("/jobs/new")
def enqueue(request: Request, app: Core, user: Caller, form: Form) -> Response:
    task = form.get("task", "")

    def add(fields: dict[str, Any]) -> Response:
        # With what was typed, since the same form may be used for another job.
        once = str(form) if "once" in form else None
        try:
            change = app.jobs.try_enqueue(task, fields.pop("payload", {}), by=user.name, once=once, **fields)
        except (InvalidArguments, PayloadTooLarge) as error:
            raise Mistakes({"payload": str(error)}) from None
        return go_to(request, f"/jobs/{change.job.id}", change.message)

    return submit(request, NEW_JOB, form, add, page="new_job", **_about(app, task))


def _about(app: App, name: str) -> dict[str, Any]:
    task = app.jobs.task_named(name)
    function = task.function
    purpose = (inspect.getdoc(function) or "").partition("\n\n")[0] if inspect.isroutine(function) else ""
    return {"task": task, "purpose": purpose, "arguments": _arguments(function)}


def _arguments(function: Callable[..., Any]) -> list[Argument]:
    def described(one: inspect.Parameter) -> Argument:
        kind = one.annotation
        text = "any" if kind is one.empty else kind if isinstance(kind, str) else inspect.formatannotation(kind)
        if one.kind is one.VAR_KEYWORD:
            return Argument("any other name", text, False)
        if one.kind is one.VAR_POSITIONAL:
            return Argument(one.name, f"list[{text}]", False)
        return Argument(one.name, text, one.default is one.empty)

    return [*map(described, parameters_of(function))]
