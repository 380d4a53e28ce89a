"""/api/queues, /api/schedules and /api/holds"""

from dataclasses import dataclass
from typing import Literal

from pydantic import Field

from afterwork.model.results import Hold
from afterwork.model.schedule import Schedule
from afterwork.model.status import QueueInfo
from afterwork.web import bodies
from afterwork.web.api.routing import IdempotencyKey, Items, Limit, Offset, once_for, router
from afterwork.web.bodies import Body, FilterBody
from afterwork.web.replies import Json
from afterwork.web.site import Caller, Core

routes = router("controls")


@dataclass
class CountedHold(Hold):
    jobs: int = 0
    message: str = ""


class NewHold(Body):
    filter: FilterBody = Field(description="An empty filter holds every job.")
    reason: str


@routes.get("/api/queues", response_model=Items[QueueInfo])
def list_queues(app: Core) -> Json:
    """Every queue that has unfinished jobs, or was ever paused or limited."""
    return Json(Items(app.queues.list()))


@routes.post("/api/queues/{name:path}/pause", response_model=QueueInfo)
def pause_queue(app: Core, user: Caller, name: str) -> Json:
    app.queues.pause(name, by=user.name)
    return Json(app.queues.get(name))


@routes.post("/api/queues/{name:path}/resume", response_model=QueueInfo)
def resume_queue(app: Core, user: Caller, name: str) -> Json:
    app.queues.resume(name, by=user.name)
    return Json(app.queues.get(name))


@routes.put("/api/queues/{name:path}/limits", response_model=QueueInfo)
def limit_queue(app: Core, user: Caller, name: str, limits: bodies.Limits) -> Json:
    app.queues.limit(name, by=user.name, **limits.given())
    return Json(app.queues.get(name))


@routes.get("/api/schedules", response_model=Items[Schedule])
def list_schedules(
    app: Core,
    user: Caller,
    status: Literal["active", "terminated"] | None = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Json:
    """The active schedules by name, then the terminated ones, newest first."""
    return Json(Items(app.schedules.list(status, limit=offset + limit, decrypt=user.admin)[offset:]))


@routes.post("/api/schedules/{name:path}/cancel", response_model=Schedule)
def cancel_schedule(app: Core, user: Caller, name: str) -> Json:
    """Terminates a schedule, by name or id."""
    return Json(app.schedules.cancel(name, by=user.name))


@routes.get("/api/schedules/{name:path}", response_model=Schedule)
def show_schedule(app: Core, user: Caller, name: str) -> Json:
    """The active schedule of that name or id, or else the latest terminated one."""
    return Json(app.schedules.get(name, decrypt=user.admin))


@routes.get("/api/holds", response_model=Items[Hold])
def list_holds(app: Core, user: Caller) -> Json:
    """Only an admin sees the values that a hold looks for."""
    return Json(Items(app.holds.list(decrypt=user.admin)))


@routes.post("/api/holds", response_model=CountedHold, status_code=201)
def add_hold(app: Core, user: Caller, new: NewHold, idempotency_key: IdempotencyKey = None) -> Json:
    """Keeps every job that the filter matches, now or later, from being deleted, erased or redacted."""
    made = app.holds.try_add(
        reason=new.reason, by=user.name, once=once_for(user, idempotency_key), **new.filter.as_keys()
    )
    return Json(CountedHold(**vars(made.hold), jobs=made.jobs, message=made.message), 201 if made.added else 200)


@routes.delete("/api/holds/{id}", response_model=Hold)
def release_hold(app: Core, user: Caller, id: str) -> Json:
    return Json(app.holds.release(id, by=user.name))
