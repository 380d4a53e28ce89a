"""Turns any error into a status and one sentence."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from afterwork.app import App
from afterwork.model import errors
from afterwork.model.text import storable

_logger = logging.getLogger("afterwork.web")

# The first that fits wins.
_STATUSES: dict[type[Exception], int] = {
    errors.PayloadTooLarge: 413,
    errors.MissingDependency: 501,
    errors.ConfigError: 409,
    errors.InvalidInput: 422,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.MissingKey: 409,
    errors.VerificationFailed: 409,
    errors.TierUnavailable: 503,
    errors.DatabaseUnavailable: 503,
    errors.DatabaseBusy: 503,
    errors.DatabaseTimeout: 503,
    errors.NotMigrated: 503,
    errors.AfterworkError: 500,
}


class Problem(NamedTuple):
    status: int
    detail: str
    headers: Mapping[str, str] | None = None


def problem_of(error: Exception, *, admin: bool = True) -> Problem:
    if isinstance(error, HTTPException):
        return Problem(error.status_code, str(error.detail), error.headers)
    if isinstance(error, RequestValidationError | ValidationError):
        return Problem(422, storable(_describe(error.errors()[0]), 500))
    if isinstance(error, errors.MissingKey) and not admin:
        return Problem(403, "This search would have to read encrypted jobs, which only an admin may do.")
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return Problem(status, storable(str(error), 2000))
    return Problem(500, "Something went wrong inside Afterwork; the server's log has the traceback.")


def log_server_error(app: App, what: str, error: Exception) -> None:
    """The stored line names only the error's type, since its text may quote a payload."""
    app.monitor.log("error", "api", f"{what} failed with {type(error).__name__}.")
    if not isinstance(error, errors.AfterworkError):
        _logger.error("%s failed", what, exc_info=error)


def _describe(fault: Mapping[str, Any]) -> str:
    path = fault["loc"][1:] if fault["loc"][:1] in (("body",), ("query",), ("path",)) else fault["loc"]
    name = ".".join(map(str, path))
    match fault["type"]:
        case "json_invalid":
            return f"The body is not valid JSON: {fault['ctx']['error']}."
        case "value_error":
            return str(fault["ctx"]["error"])
        case "string_unicode":
            return "Text with a lone surrogate is not valid JSON."
        case _ if not name:
            return "The body must be a JSON object, sent with Content-Type: application/json."
        case "missing":
            return f"{name} is required."
        case "extra_forbidden":
            return f"Unknown key {name!r}."
    return f"{name}: {fault['msg']}."
