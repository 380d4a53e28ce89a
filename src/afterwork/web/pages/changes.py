"""Changes to single jobs and to a queue's limits, and exports."""

from typing import Any

from fastapi import APIRouter, Request, Response

from afterwork.model.errors import Conflict, JobNotFound
from afterwork.web import bodies, downloads
from afterwork.web.bodies import FilterQuery
from afterwork.web.pages import dialogs
from afterwork.web.pages.forms import Asked, Form, read
from afterwork.web.pages.rendering import go_to
from afterwork.web.pages.submitting import show_form, submit
from afterwork.web.site import Caller, Core

routes = APIRouter()

_LIMITS = {field.name: field.label for row in dialogs.LIMITS.rows for field in row}


@routes.post("/jobs/export")
def export(request: Request, app: Core, user: Caller, asked: Asked, form: Form) -> Response:
    def download(fields: dict[str, Any]) -> Response:
        return downloads.export(app, user, bodies.Export(filter=read(FilterQuery, asked).pinned(), **fields))

    return submit(request, dialogs.EXPORT_WITH_KEYS if user.admin else dialogs.EXPORT, form, download)


@routes.post("/jobs/{job_id}/cancel")
def cancel_job(request: Request, app: Core, user: Caller, job_id: str) -> Response:
    change = app.jobs.try_cancel(job_id, by=user.name)
    return go_to(request, f"/jobs/{change.job.id}", change.message)


@routes.post("/jobs/{job_id}/retry")
@routes.post("/jobs/{job_id}/restore")
def run_again(request: Request, app: Core, user: Caller, job_id: str, form: Form) -> Response:
    """The form says which ending of the job it showed, so that a second click does not retry the retry."""
    revive = app.jobs.retry if request.url.path.endswith("/retry") else app.archive.restore

    def has_run_again() -> bool:
        return "finished_at" in form and form["finished_at"] != str(app.jobs.get(job_id).finished_at)

    notice = "The job was already made to run again, so nothing more was done."
    try:
        if not has_run_again():
            revive(job_id, by=user.name)
            notice = "The job will run again."
    except (Conflict, JobNotFound):
        if not has_run_again():
            raise
    return go_to(request, f"/jobs/{job_id}", notice)


@routes.post("/queues/limits")
def limit(request: Request, app: Core, user: Caller, queue: str, form: Form) -> Response:
    """Only what was changed in the dialog is saved: the rest may be the settings', or a colleague's newer choice."""

    def save(fields: dict[str, Any]) -> Response:
        before = app.queues.get(queue)
        now = {name: str(getattr(before, name) or "") for name in _LIMITS}
        shown = {name: form.get(f"shown_{name}", "") for name in _LIMITS}
        changed = {
            name: fields.get(name) for name in _LIMITS if str(fields.get(name, "")) not in (shown[name], now[name])
        }
        if overtaken := [name for name in changed if shown[name] != now[name]]:
            typed = {name: form.get(name, "") if name in changed else now[name] for name in _LIMITS}
            typed |= {f"shown_{name}": now[name] for name in _LIMITS}
            mistakes = {
                name: f"“{_LIMITS[name]}” has meanwhile become {now[name] or 'blank'}; save again to replace that."
                for name in overtaken
            }
            return show_form(request, dialogs.LIMITS, typed, mistakes, status=409)
        if not changed:
            return go_to(request, "/queues", f"Nothing was changed for {queue}.")
        app.queues.limit(queue, by=user.name, **changed)
        saved = app.queues.get(queue)
        limits = f"{saved.concurrency or 'any number'} at once, at {saved.rate or 'any rate'}"
        return go_to(request, "/queues", f"Saved the limits of {queue}: {limits}.")

    return submit(request, dialogs.LIMITS, form, save)
