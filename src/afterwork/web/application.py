"""Puts the routes, the access check and the OpenAPI description together."""

from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from afterwork.app import App
from afterwork.web.access import AccessCheck
from afterwork.web.api import archive, batches, controls, jobs, monitoring, operations, sources
from afterwork.web.credentials import Authenticate, Tokens
from afterwork.web.operations import Operations
from afterwork.web.pages import archive as archive_pages
from afterwork.web.pages import batches as batch_pages
from afterwork.web.pages import bulk, changes, enqueue, failures, holds, login, overview, records
from afterwork.web.pages import jobs as job_pages
from afterwork.web.replies import error_reply
from afterwork.web.site import Site


def assemble(app: App, tokens: Tokens, authenticate: Authenticate | None, max_lag: timedelta, lifespan: Any) -> FastAPI:
    web = FastAPI(
        title="Afterwork",
        version=version("afterwork"),
        lifespan=lifespan,
        # FastAPI's own documentation pages load their scripts from another host.
        docs_url=None,
        redoc_url=None,
        # Traces would hold the login link, and whatever people search for. A FastAPI that makes none ignores this.
        telemetry={"tracing": False, "logs": False},
    )
    # An older FastAPI learns where it is mounted only after it has cached the description.
    described = web.openapi
    web.openapi = lambda: described() | ({"servers": web.servers} if web.servers else {})  # type: ignore[method-assign]
    web.state.site = Site(app, tokens, Operations(app), max_lag)
    web.add_middleware(AccessCheck, authenticate=authenticate)
    for kind in (HTTPException, RequestValidationError):
        web.add_exception_handler(kind, error_reply)
    for part in (archive, jobs, batches, controls, monitoring, operations, sources):
        web.include_router(part.routes)
    for part in (
        login,
        overview,
        bulk,
        enqueue,
        job_pages,
        batch_pages,
        changes,
        failures,
        archive_pages,
        holds,
        records,
    ):
        web.include_router(part.routes, include_in_schema=False)
    web.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    return web
