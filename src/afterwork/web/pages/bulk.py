"""Every bulk change is previewed, then confirmed, then followed."""

from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.datastructures import QueryParams

from afterwork.app import App
from afterwork.model.durations import parse_duration
from afterwork.model.instants import span, to_datetime
from afterwork.model.text import check_choice
from afterwork.web.bodies import FilterQuery, Policy
from afterwork.web.commands import ArchiveCommand, CancelCommand, Command, EraseCommand, PurgeCommand, RetryCommand
from afterwork.web.operations import Run
from afterwork.web.pages.forms import Asked, Form, read
from afterwork.web.pages.rendering import render
from afterwork.web.site import Core, site_of, user_of

routes = APIRouter()

_COMMANDS: dict[str, type[Command]] = {
    kind.kind: kind for kind in (ArchiveCommand, PurgeCommand, RetryCommand, CancelCommand, EraseCommand)
}
# Seconds. Most work ends sooner, and so shows its result without a progress bar in between.
_PATIENCE = 1.0


@routes.post("/operations/{kind}/preview")
async def preview(request: Request, app: Core, kind: str, asked: Asked, form: Form) -> Response:
    return await _start(request, _from_form(app, _command_type(kind), asked, form))


@routes.post("/operations/{kind}/confirm")
async def confirm(request: Request, kind: str, form: Form) -> Response:
    previewed = _command_type(kind).model_validate_json(form.get("command", ""))
    return await _start(request, previewed.model_copy(update={"dry_run": False}))


@routes.get("/operations/{operation_id}")
async def operation_page(request: Request, operation_id: str) -> Response:
    return _show(request, site_of(request).operations.get(operation_id))


def _command_type(kind: str) -> type[Command]:
    return _COMMANDS[check_choice(kind, "operation", _COMMANDS)]


def _from_form(app: App, kind: type[Command], asked: QueryParams, form: QueryParams) -> Command:
    fields: dict[str, Any] = {"dry_run": True}
    if kind is ArchiveCommand:
        fields["policy"] = Policy(archive_after=form["policy"]) if "policy" in form else None
    elif kind is PurgeCommand:
        age = span(parse_duration(form.get("older_than", ""), "The age"))
        fields["older_than"] = to_datetime(app.clock.micros() - age).isoformat()
    else:
        fields["filter"] = read(FilterQuery, asked).pinned()
    return read(kind, form, **fields)


async def _start(request: Request, command: Command) -> Response:
    run = site_of(request).operations.start(command, user_of(request))
    await run.wait(_PATIENCE)
    return _show(request, run)


def _show(request: Request, run: Run) -> Response:
    command = run.command
    return render(
        request,
        "operation",
        # A copy, since its thread may finish it while the page is being written.
        operation=vars(run.operation).copy(),
        scope=command.model_dump(exclude_unset=True, exclude={"dry_run"}),
        command=command.model_dump_json(exclude_unset=True),
    )
