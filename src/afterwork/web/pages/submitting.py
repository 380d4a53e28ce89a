"""Acts on a form, or shows it again as it was typed."""

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import Request, Response
from starlette.datastructures import QueryParams

from afterwork.model.errors import AfterworkError
from afterwork.web.pages.dialogs import Dialog, Mistakes
from afterwork.web.pages.rendering import link, render
from afterwork.web.problems import log_server_error, problem_of
from afterwork.web.site import path_of, site_of, user_of


def submit(
    request: Request,
    dialog: Dialog,
    form: QueryParams,
    act: Callable[[dict[str, Any]], Response],
    *,
    page: str = "form",
    **shown: Any,
) -> Response:
    try:
        return act(dialog.read(form))
    except AfterworkError as error:
        status, detail, _ = problem_of(error, admin=user_of(request).admin)
        if status >= 500:
            log_server_error(site_of(request).app, f"A form ({dialog.title})", error)
        mistakes = error.by_field if isinstance(error, Mistakes) else {}
        return show_form(request, dialog, form, mistakes, None if mistakes else detail, status, page, **shown)


def show_form(
    request: Request,
    dialog: Dialog,
    typed: Mapping[str, Any],
    mistakes: Mapping[str, str],
    error: str | None = None,
    status: int = 200,
    page: str = "form",
    **shown: Any,
) -> Response:
    query = {name: request.query_params.getlist(name) for name in request.query_params}
    values = {"dialog": dialog, "typed": typed, "mistakes": mistakes, "error": error, "about": query} | shown
    return render(request, page, status=status, action=link(request, path_of(request), **query), **values)
