"""The overview, and the queues with their controls."""

from fastapi import APIRouter, Request, Response

from afterwork.app import App
from afterwork.model.results import QueueInfo
from afterwork.web.pages.charts import RANGES, Chart, chart_of
from afterwork.web.pages.forms import Form
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.site import Caller, Core, site_of

routes = APIRouter()

_OVERVIEW_QUEUES = 12
# Each chart is a query of its own.
_CHARTED_QUEUES = 30


@routes.get("/")
def overview(request: Request, app: Core, last: str = "1h", queue: str | None = None) -> Response:
    status = app.status(site_of(request).max_lag)
    queues = _with_idle(app, status.queues)
    busiest = sorted(queues, key=lambda one: (not one.paused, -one.ready))[:_OVERVIEW_QUEUES]
    return render(
        request,
        "overview",
        system=status,
        queues=queues,
        rows=_charted(app, sorted(busiest, key=lambda one: one.name), last),
        chart=chart_of(app, last, queue),
        ranges=RANGES,
        last=last,
        queue=queue,
        stats=app.archive.stats(),
    )


@routes.get("/queues")
def queues_page(request: Request, app: Core) -> Response:
    status = app.status(site_of(request).max_lag)
    return render(request, "queues", system=status, rows=_charted(app, _with_idle(app, status.queues), "1h"))


@routes.post("/queues/pause")
def pause(request: Request, app: Core, user: Caller, form: Form) -> Response:
    app.queues.pause(form.get("queue", ""), by=user.name)
    return go_to(request, "/queues", f"Paused {form['queue']}. Jobs that are already running will finish.")


@routes.post("/queues/resume")
def resume(request: Request, app: Core, user: Caller, form: Form) -> Response:
    app.queues.resume(form.get("queue", ""), by=user.name)
    return go_to(request, "/queues", f"Resumed {form['queue']}.")


def _with_idle(app: App, busy: list[QueueInfo]) -> list[QueueInfo]:
    """A queue keeps its row while it is empty, so that the table does not jump about."""
    idle = {one.queue for one in app.monitor.durations()} | {task.options.queue for task in app.tasks.values()}
    queues = {name: QueueInfo(name) for name in idle} | {one.name: one for one in busy}
    return [queues[name] for name in sorted(queues)]


def _charted(app: App, queues: list[QueueInfo], last: str) -> list[tuple[QueueInfo, Chart | None]]:
    return [(one, chart_of(app, last, one.name) if n < _CHARTED_QUEUES else None) for n, one in enumerate(queues)]
