"""Stands before every route, so that none can forget a check: credential, role, body size, CSRF and headers."""

import inspect
import secrets
from urllib.parse import parse_qs

from fastapi import HTTPException, Request
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from afterwork.web.credentials import Authenticate, User, same_secret
from afterwork.web.replies import error_reply
from afterwork.web.site import CSRF_COOKIE, CSRF_KEY, SESSION_COOKIE, USER_KEY, cookie_of, path_of, site_of

_READING = ("GET", "HEAD")
_MAX_BODY = 256 << 10
# These also carry a payload. A form's percent-encoding may triple it.
_ENQUEUEING = {"/api/jobs": 1, "/jobs/new": 3}
# These change no job, and give an auditor what they came for.
_AUDITING = {
    "/jobs/export",
    "/api/jobs/export",
    "/archive/checkpoint",
    "/api/archive/checkpoint",
    "/api/archive/verify",
}

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


class AccessCheck:
    def __init__(self, app: ASGIApp, authenticate: Authenticate | None) -> None:
        self._inner = app
        self._authenticate = authenticate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._inner(scope, receive, send)
        request, started = Request(scope, receive), False
        static = path_of(request).startswith("/static/")
        scope[CSRF_KEY] = cookie_of(request, CSRF_COOKIE) or secrets.token_urlsafe()

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                MutableHeaders(scope=message).update(_HEADERS | {"Cache-Control": "no-cache" if static else "no-store"})
            await send(message)

        try:
            unread = [] if static else [await self._admit(request)]

            async def replay() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            await self._inner(scope, replay, send_with_headers)
        except ClientDisconnect:
            return
        except Exception as error:
            if started:
                raise
            await (await error_reply(request, error))(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> bytes:
        """Returns the body, or raises."""
        path, changing = path_of(request), request.method not in _READING
        if path != "/login":
            user = request.scope[USER_KEY] = await self._identify(request)
            _require_role(user, path, changing)
        payload_room = _ENQUEUEING.get(path, 0) * site_of(request).app.settings.max_payload_size
        body = await _read_body(request, _MAX_BODY + payload_room)
        # A browser never adds a bearer token by itself, as it does cookies and Basic credentials.
        if changing and _bearer_token(request) is None:
            _check_csrf(request, body)
        return body

    async def _identify(self, request: Request) -> User:
        site, token = site_of(request), _bearer_token(request)
        if token is None:
            session = cookie_of(request, SESSION_COOKIE)
            user = site.tokens.user_of_session(session, site.app.clock.now().timestamp())
        else:
            user = site.tokens.user_of(token)
        if user is None and self._authenticate:
            found = await run_in_threadpool(self._authenticate, request)
            user = await found if inspect.isawaitable(found) else found
            if not isinstance(user, User | None):
                raise TypeError(f"authenticate must return a User or None, not {type(user).__name__}")
        if user is None:
            why = "This needs a credential: a login, or Authorization: Bearer TOKEN."
            raise HTTPException(401, why if token is None else "That token is wrong.", {"WWW-Authenticate": "Bearer"})
        return user


def _require_role(user: User, path: str, changing: bool) -> None:
    if changing and path in _AUDITING:
        if not user.may_export:
            raise HTTPException(403, "You have read-only access, and this needs an auditor or an admin.")
    # A form is refused when it is opened, not after it has been filled in.
    elif ((changing and path != "/logout") or path == "/jobs/new") and not user.admin:
        raise HTTPException(403, "You have read-only access, and this needs an admin.")


def _bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else None


async def _read_body(request: Request, limit: int) -> bytes:
    # Counted as it arrives, since a chunked body declares no length.
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The body is over the limit of {limit:,} bytes.")
    return bytes(body)


def _check_csrf(request: Request, body: bytes) -> None:
    # A sibling site can plant a cookie, but cannot make the browser lie about where a request came from.
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(403, "Another site may not make changes here.")
    sent = request.headers.get("x-csrf-token") or parse_qs(body.decode("latin-1")).get("csrf", [""])[0]
    if not same_secret(sent, request.scope[CSRF_KEY]):
        raise HTTPException(403, "The CSRF token is missing or stale; reload the page and try again.")
