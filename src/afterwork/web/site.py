"""What every route can ask for, and where the app is mounted."""

import re
import zlib
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from fastapi import Depends, Request, Response

from afterwork.app import App
from afterwork.web.credentials import Tokens, User
from afterwork.web.operations import Operations

USER_KEY = "afterwork.user"
CSRF_KEY = "afterwork.csrf"

SESSION_COOKIE = "afterwork_session"
CSRF_COOKIE = "afterwork_csrf"


@dataclass(frozen=True)
class Site:
    app: App
    tokens: Tokens
    operations: Operations
    max_lag: timedelta


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


def user_of(request: Request) -> User:
    user: User = request.scope[USER_KEY]
    return user


def prefix_of(request: Request) -> str:
    return str(request.scope.get("root_path", "")).rstrip("/")


def path_of(request: Request) -> str:
    """The path within this app."""
    return str(request.scope["path"]).removeprefix(prefix_of(request))


def is_for_programs(request: Request) -> bool:
    return path_of(request).startswith(("/api/", "/metrics", "/health", "/openapi.json"))


def cookie_of(request: Request, name: str) -> str:
    return request.cookies.get(_own(request, name), "")


def set_cookie(request: Request, response: Response, name: str, value: str, seconds: int | None = None) -> None:
    """An empty value removes the cookie."""
    # Whoever forges this header only makes their own cookie stricter.
    secure = request.scope["scheme"] == "https" or _forwarded(request, "proto").lower() == "https"
    lasts, path = seconds if value else 0, prefix_of(request) or "/"
    response.set_cookie(_own(request, name), value, lasts, path=path, secure=secure, httponly=True, samesite="lax")


def _own(request: Request, name: str) -> str:
    """A browser sends a cookie to every port of its host, and to every path below its own."""
    port = re.search(r":[0-9]+$", _forwarded(request, "host") or request.headers.get("host", ""))
    place = (port[0] if port else "") + prefix_of(request)
    return f"{name}_{zlib.crc32(place.encode(errors='replace')):08x}" if place else name


def _forwarded(request: Request, part: str) -> str:
    return request.headers.get(f"x-forwarded-{part}", "").partition(",")[0].strip()


# These are async only to spare each request a hop to the thread pool.
async def _app(request: Request) -> App:
    return site_of(request).app


async def _user(request: Request) -> User:
    return user_of(request)


Core = Annotated[App, Depends(_app)]
Caller = Annotated[User, Depends(_user)]
