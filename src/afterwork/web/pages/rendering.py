"""Renders templates, and sends the browser on after a change."""

from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse

from afterwork.model.durations import format_duration, roughly
from afterwork.model.ids import short_id
from afterwork.model.job import FINAL_STATUSES, Status
from afterwork.model.results import LEFT_BECAUSE
from afterwork.model.text import counted, for_terminal, size_text
from afterwork.schedules.scheduler import schedule_tag
from afterwork.web.pages import dialogs, first_steps, wording
from afterwork.web.site import (
    CSRF_COOKIE,
    CSRF_KEY,
    SESSION_COOKIE,
    USER_KEY,
    cookie_of,
    prefix_of,
    set_cookie,
    site_of,
)

_NOTICE_COOKIE = "afterwork_notice"
_NOTICE_SECONDS = 30
_MOST_NOTICE = 300
_COMMANDS: tuple[Any, ...] = first_steps.command_line, first_steps.worker_command, first_steps.example_commands


def _printable(value: object) -> object:
    # Direction overrides and control codes could make one text pass for another.
    return for_terminal(value) if type(value) is str else "" if value is None else value


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("afterwork.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_printable,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals.update(
    LEFT_BECAUSE=LEFT_BECAUSE, STATUSES=[*map(str, Status)], FINAL_STATUSES=[*map(str, FINAL_STATUSES)]
)
_templates.globals.update(dialogs=dialogs)
_templates.filters.update(
    size=size_text,
    counted=counted,
    roughly=roughly,
    duration=format_duration,
    schedule_tag=schedule_tag,
    short_id=short_id,
)
for _name in (
    "number",
    "figure",
    "percent",
    "batch_state",
    "share_ended",
    "waits",
    "words",
    "relative",
    "between",
    "json_tokens",
    "json_start",
    "as_query",
    "pairs",
):
    _templates.filters[_name] = getattr(wording, _name)


def link(request: Request, path: str, **query: Any) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "", [])}
    return quote(prefix_of(request) + path) + (f"?{urlencode(given, doseq=True)}" if given else "")


def render(request: Request, page: str, /, *, status: int = 200, **values: Any) -> HTMLResponse:
    user, notice = request.scope.get(USER_KEY), unquote(cookie_of(request, _NOTICE_COOKIE))
    html = _templates.get_template(f"{page}.html").render(
        link=partial(link, request),
        user=user,
        admin=bool(user and user.admin),
        has_keys=bool(site_of(request).app.context.keyring.ids),
        logged_in=bool(cookie_of(request, SESSION_COOKIE)),
        csrf=request.scope[CSRF_KEY],
        now=site_of(request).app.clock.now(),
        notice=notice,
        http_status=status,
        **{one.__name__: partial(one, site_of(request).app) for one in _COMMANDS},
        **values,
    )
    response = HTMLResponse(html, status)
    if not cookie_of(request, CSRF_COOKIE):
        set_cookie(request, response, CSRF_COOKIE, request.scope[CSRF_KEY])
    if notice:
        set_cookie(request, response, _NOTICE_COOKIE, "")
    return response


def go_to(request: Request, path: str, notice: str = "", **query: Any) -> RedirectResponse:
    """The notice is shown once, on the next page."""
    response = RedirectResponse(link(request, path, **query), 303)
    if notice:
        set_cookie(request, response, _NOTICE_COOKIE, quote(notice[:_MOST_NOTICE]), _NOTICE_SECONDS)
    return response
