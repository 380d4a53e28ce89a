"""Batches, with their progress and their failures."""

from fastapi import APIRouter, Request, Response

from afterwork.model.gaps import Gaps
from afterwork.model.job import FAILED_STATUSES
from afterwork.model.text import counted
from afterwork.web.pages.forms import Asked, read
from afterwork.web.pages.graph import graph_of_batch
from afterwork.web.pages.paging import Place
from afterwork.web.pages.rendering import go_to, render
from afterwork.web.site import Caller, Core

routes = APIRouter()

_MOST_FAILURES = 20


class BatchSearch(Place):
    unfinished: bool = False


@routes.get("/batches")
def batches_page(request: Request, app: Core, asked: Asked) -> Response:
    query = read(BatchSearch, asked)
    wanted = {"unfinished": "yes"} if query.unfinished else {}
    if (sheet := query.sheet(app.batches.list(unfinished=query.unfinished, **query.window()))) is None:
        return go_to(request, "/batches", **wanted)
    return render(request, "batches", sheet=sheet, wanted=wanted)


@routes.get("/batches/{batch_id}")
def batch_page(request: Request, app: Core, user: Caller, batch_id: str) -> Response:
    batch, gaps = app.batches.get(batch_id), Gaps()
    return render(
        request,
        "batch",
        batch=batch,
        failures=app.batches.failures(batch, limit=_MOST_FAILURES, decrypt=user.admin, gaps=gaps),
        gaps=gaps,
        graph=graph_of_batch(app, batch),
        retried={"batch": batch.id, "status": FAILED_STATUSES},
    )


@routes.post("/batches/{batch_id}/cancel")
def cancel_batch(request: Request, app: Core, user: Caller, batch_id: str) -> Response:
    result = app.batches.cancel(batch := app.batches.get(batch_id), by=user.name)
    stopping = f" Asked {counted(result.stopping, 'running job')} to stop." if result.stopping else ""
    return go_to(request, f"/batches/{batch.id}", f"Cancelled {counted(result.cancelled)}.{stopping}")
