"""Reads Afterwork's entries of the TASKS setting."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string

from afterwork.config.settings import keys_in
from afterwork.model.errors import ConfigError, unknown_name
from afterwork.model.keys import keys_of
from afterwork.queue.options import ScheduleOptions, TaskOptions

_SCHEDULE_KEYS = keys_of(ScheduleOptions).keys()
# Django's own decorator sets the queue and the priority.
_TASK_KEYS = keys_of(TaskOptions).keys() - _SCHEDULE_KEYS - {"queue", "priority"}
ONE_TASKS_KEYS = _TASK_KEYS | _SCHEDULE_KEYS
_APP_KEYS = keys_in("").keys() - {"app", "database"}
_OWN_KEYS = {"database", "modules", "autodiscover", "tasks"}


class BackendOptions:
    def __init__(self, alias: str) -> None:
        given = _table(settings.TASKS[alias].get("OPTIONS", {}), "OPTIONS", _TASK_KEYS | _APP_KEYS | _OWN_KEYS)
        self.database: str = given.get("database", "default")
        if self.database not in settings.DATABASES:
            raise ConfigError(unknown_name("database", self.database, settings.DATABASES))
        self.autodiscover = bool(given.get("autodiscover", True))
        self.modules: list[str] = given.get("modules", [])
        if not isinstance(self.modules, list | tuple) or not all(isinstance(name, str) for name in self.modules):
            raise ConfigError("`modules` must be a list of dotted module names.")
        self.app_settings = {key: given[key] for key in given.keys() & _APP_KEYS}
        # Django runs a task once, so a task that is not written for retries gets none.
        self._for_all = {"max_attempts": 1} | {key: given[key] for key in given.keys() & _TASK_KEYS}
        TaskOptions(**self._for_all)
        self.tasks = {
            name: _table(table, f"The options of {name}", ONE_TASKS_KEYS)
            for name, table in _table(given.get("tasks", {}), "`tasks`").items()
        }

    def of_task(self, name: str, in_decorator: dict[str, Any]) -> dict[str, Any]:
        return self._for_all | in_decorator | self.tasks.get(name, {})


def aliases(*, may_import: bool = True) -> list[str]:
    """The entries of TASKS whose backend is Afterwork's, or a subclass of it, which only an import can tell."""
    entries = getattr(settings, "TASKS", {}).items()
    return [alias for alias, entry in entries if _is_afterwork(str(entry.get("BACKEND")), may_import)]


def _is_afterwork(path: str, may_import: bool) -> bool:
    if not may_import and path.rpartition(".")[0] not in sys.modules:
        return False
    try:
        return bool(getattr(import_string(path), "is_afterwork", False))
    except ImportError:  # Django says so to whoever uses that backend
        return False


def choose_alias(alias: str | None) -> str:
    known = aliases()
    if not known:
        raise ConfigError('No entry of the TASKS setting has the BACKEND "afterwork.contrib.django.AfterworkBackend".')
    if alias is not None and alias not in known:
        raise ConfigError(unknown_name("Afterwork backend", alias, known))
    return alias or known[0]


def _table(value: object, what: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ConfigError(f"{what} must be a dict.")
    for key in value:
        if keys is not None and key not in keys:
            raise ConfigError(unknown_name("option", key, keys))
    return dict(value)
