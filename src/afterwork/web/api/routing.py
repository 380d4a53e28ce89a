"""What the API's routes have in common."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Generic, TypeVar
from uuid import UUID

from fastapi import APIRouter, Depends, Header, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPBearer
from pydantic import Field

from afterwork.app import App
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.model.job import JobSummary
from afterwork.web.bodies import FilterQuery
from afterwork.web.commands import Command
from afterwork.web.credentials import User
from afterwork.web.operations import Operation, Run
from afterwork.web.problems import problem_of
from afterwork.web.replies import Json
from afterwork.web.site import prefix_of, site_of, user_of

MAX_PAGE = 1000
# Skipped jobs are read all the same, so going deeper takes `after`.
MAX_OFFSET = 100_000

_T = TypeVar("_T")

Limit = Annotated[int, Field(ge=1, le=MAX_PAGE)]
Offset = Annotated[int, Field(ge=0, le=MAX_OFFSET)]
Prefer = Annotated[str, Header(description="`respond-async` answers at once, with an operation to follow.")]
IdempotencyKey = Annotated[str | None, Header(max_length=200, description="A repeat with this key adds nothing.")]

FOLLOWABLE: dict[int | str, dict[str, Any]] = {202: {"model": Operation, "description": "Started; see `Location`."}}


@dataclass
class Error:
    detail: str


@dataclass
class Items(Generic[_T]):
    items: list[_T]


@dataclass
class JobList:
    """`next_after` is the next page's `after`. `unreadable` counts encrypted jobs that could not be searched."""

    items: list[JobSummary]
    next_after: UUID | None
    unreadable: int


class PageQuery(FilterQuery):
    limit: Limit = 50
    offset: Offset = 0
    after: str | None = Field(default=None, description="The `next_after` of the page before.")
    newest_first: bool = False

    def read(self, app: App, user: User) -> Json:
        page = app.jobs.page(
            limit=self.limit,
            offset=self.offset,
            after=self.after,
            newest_first=self.newest_first,
            decrypt=user.admin,
            **self.as_keys(),
        )
        return Json(vars(page) | {"items": [job.summary() for job in page.items]})


def once_for(user: User, key: str | None) -> str | None:
    return f"{user.name}\n{key}" if key else None


def router(tag: str) -> APIRouter:
    return APIRouter(
        tags=[tag],
        # The access check has checked the token by now; HTTPBearer only tells OpenAPI about it.
        dependencies=[Depends(HTTPBearer(auto_error=False)), Depends(_refuse_undeclared_query)],
        responses={code: {"model": Error, "description": "Says why in one sentence."} for code in ("4XX", "5XX")},
        generate_unique_id_function=lambda route: route.name,
    )


async def perform(request: Request, command: Command, prefer: str) -> Json:
    site, by = site_of(request), user_of(request).name
    begin = partial(site.app.plans.begin, command.kind, by=by, **command.asked())
    run = await run_in_threadpool(site.operations.start, begin)
    assert run
    operation, status = await follow(request, run.plan_id, run, prefer)
    if status == 202:
        return as_started(request, operation)
    words = {"plan_id": operation.id, "summary": operation.summary, "left": operation.left}
    return Json(({"detail": operation.error} if operation.error else {}) | (operation.result or {}) | words, status)


async def follow(request: Request, plan_id: str, run: Run | None, prefer: str) -> tuple[Operation, int]:
    """The plan, once the work has ended or the caller will not wait, and the status for it."""
    failure = await run.wait() if run and "respond-async" not in prefer.lower() else None
    operation = Operation.of(await run_in_threadpool(site_of(request).app.plans.get, plan_id))
    if operation.state == "running" or "respond-async" in prefer.lower():
        return operation, 202
    return operation, problem_of(failure).status if failure else 503 if operation.error else 200


def as_started(request: Request, operation: Operation) -> Json:
    return Json(operation, 202, {"Location": f"{prefix_of(request)}/api/operations/{operation.id}"})


async def _refuse_undeclared_query(request: Request) -> None:
    """A misspelt or repeated filter would otherwise widen the answer without a word."""
    if not request.query_params:
        return
    described = request.app.openapi()["paths"][request.scope["route"].path_format][request.method.lower()]
    schemas = {one["name"]: one["schema"] for one in described.get("parameters", ()) if one["in"] == "query"}
    for name in request.query_params:
        if name not in schemas:
            raise InvalidInput(unknown_name("query parameter", name[:60], schemas))
        if len(request.query_params.getlist(name)) > 1 and schemas[name].get("type") != "array":
            raise InvalidInput(f"The query parameter {name} may be given only once.")
