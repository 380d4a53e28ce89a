"""/api/batches and /api/limits"""

from dataclasses import dataclass

from afterwork.model.results import CancelResult
from afterwork.model.status import Batch, Failure, KeyInfo
from afterwork.web.api.routing import Items, Limit, router
from afterwork.web.replies import Json
from afterwork.web.site import Caller, Core

routes = router("batches")


@dataclass
class BatchWithFailures(Batch):
    failures: list[Failure]


@routes.get("/api/batches", response_model=Items[Batch])
def list_batches(app: Core, unfinished: bool = False, after: str | None = None, limit: Limit = 100) -> Json:
    """The newest first. `after` is the id of the last batch of the page before."""
    return Json(Items(app.batches.list(limit=limit, after=after, unfinished=unfinished)))


@routes.get("/api/batches/{id}", response_model=BatchWithFailures)
def show_batch(app: Core, user: Caller, id: str, limit: Limit = 20) -> Json:
    """Its counts, and the first `limit` members that ended without completing."""
    batch, failures = app.batches.get(id), app.batches.failures(id, limit=limit, decrypt=user.admin)
    return Json(BatchWithFailures(**vars(batch), failures=[*map(Failure.of, failures)]))


@routes.post("/api/batches/{id}/cancel", response_model=CancelResult)
def cancel_batch(app: Core, user: Caller, id: str) -> Json:
    """Cancels its unfinished members, and lets it take no more. If it was cut short, send it again."""
    return Json(app.batches.cancel(id, by=user.name))


@routes.get("/api/limits", response_model=Items[KeyInfo])
def list_keys(app: Core, limit: Limit = 20) -> Json:
    """The keys with the most unfinished jobs, the fullest first."""
    return Json(Items(app.limits.list(limit=limit)))
