"""The HTTP API and the dashboard, as one ASGI app. Importing this needs no extra; `create_app` does."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING

from afterwork.app import App
from afterwork.model.durations import Duration, parse_duration
from afterwork.model.errors import ConfigError, needs_extra
from afterwork.web.credentials import TOKEN_VARIABLE, TOKEN_VARIABLES, Authenticate, Tokens, User

if TYPE_CHECKING:
    from fastapi import FastAPI

__all__ = ["User", "create_app"]


def create_app(
    app: App,
    *,
    token: str | None = None,
    read_token: str | None = None,
    audit_token: str | None = None,
    authenticate: Authenticate | None = None,
    max_lag: Duration = "6h",
    lifespan: Callable[["FastAPI"], AbstractAsyncContextManager[None]] | None = None,
) -> "FastAPI":
    """An ASGI app to serve, or to mount under any prefix.

    The tokens default to AFTERWORK_WEB_TOKEN, AFTERWORK_WEB_READ_TOKEN and AFTERWORK_WEB_AUDIT_TOKEN.
    `authenticate` takes a request that carries none of them, and returns its User or None. `max_lag` is how far
    retention may be behind and still be healthy.
    """
    with needs_extra("web", "The web app"):
        from afterwork.web.application import assemble
    given = zip((token, read_token, audit_token), TOKEN_VARIABLES, strict=True)
    tokens = Tokens(*(one or os.environ.get(variable) for one, variable in given))
    if not tokens and authenticate is None:
        raise ConfigError(f"Nobody could log in; set {TOKEN_VARIABLE}, or give token= or authenticate=.")
    return assemble(app, tokens, authenticate, parse_duration(max_lag, "max_lag"), lifespan)
