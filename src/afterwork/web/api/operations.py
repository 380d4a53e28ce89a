"""/api/operations: plans, from any process."""

from functools import partial

from fastapi import Request
from fastapi.concurrency import run_in_threadpool

from afterwork.web.api.routing import FOLLOWABLE, Items, Limit, Prefer, as_started, follow, router
from afterwork.web.operations import Operation, Run
from afterwork.web.replies import Json
from afterwork.web.site import Caller, Core, site_of

routes = router("operations")


@routes.get("/api/operations", response_model=Items[Operation])
def list_operations(app: Core, user: Caller, limit: Limit = 100) -> Json:
    """The previews and long operations of the last week, newest first."""
    return Json(Items([*map(Operation.of, app.plans.list(limit=limit, decrypt=user.admin))]))


@routes.get("/api/operations/{id}", response_model=Operation)
def show_operation(app: Core, user: Caller, id: str) -> Json:
    return Json(Operation.of(app.plans.get(id, decrypt=user.admin)))


@routes.post("/api/operations/{id}/confirm", response_model=Operation, responses=FOLLOWABLE)
async def confirm_operation(request: Request, app: Core, user: Caller, id: str, prefer: Prefer = "") -> Json:
    """Does exactly what a preview showed. A second confirmation does nothing, and gets the first one's result."""
    begin = partial(app.plans.begin_confirmed, id, by=user.name)
    return await _answer(request, id, await run_in_threadpool(site_of(request).operations.start, begin), prefer)


@routes.post("/api/operations/{id}/preview-again", response_model=Operation, responses=FOLLOWABLE)
async def preview_again(request: Request, app: Core, user: Caller, id: str, prefer: Prefer = "") -> Json:
    """A new preview of the same request, as for what an operation has left."""
    begin = partial(app.plans.begin_again, id, by=user.name)
    return await _answer(request, id, await run_in_threadpool(site_of(request).operations.start, begin), prefer)


async def _answer(request: Request, plan_id: str, run: Run | None, prefer: str) -> Json:
    operation, status = await follow(request, run.plan_id if run else plan_id, run, prefer)
    if status == 202:
        return as_started(request, operation)
    return Json(vars(operation) | ({"detail": operation.error} if operation.error else {}), status)
