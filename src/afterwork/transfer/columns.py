"""Recognises the columns of a file, whatever their case, spacing or system of origin."""

import re
from collections.abc import Iterable, Mapping

from afterwork.archive.format.columns import COLUMNS
from afterwork.model.errors import InvalidInput, unknown_name

REQUIRED = ("id", "task", "status", "finished_at")

# For each column, the names that it goes by. The first that a file has wins.
_NAMES = {name: [name] for name in COLUMNS} | {
    "id": ["task_id", "job_id", "id", "uuid"],
    "task": ["task", "task_name"],
    "queue": ["queue", "queue_name"],
    "status": ["status", "state"],
    "created_at": ["created_at", "date_created", "enqueued_at", "inserted_at"],
    "started_at": ["started_at", "date_started"],
    "finished_at": ["finished_at", "date_done", "completed_at", "ended_at"],
    "payload": ["payload", "task_kwargs", "kwargs"],
    "args": ["task_args", "args"],
    "traceback": ["traceback"],
    "worker": ["worker"],
}


class Columns:
    def __init__(self, chosen: Mapping[str, str]) -> None:
        """`chosen` maps our column names to a file's own."""
        for name in chosen.keys() - _NAMES.keys():
            raise InvalidInput(unknown_name("column", name, _NAMES))
        self._names = {ours: [*map(_key, names)] for ours, names in _NAMES.items()}
        self._names = {ours: [_key(theirs)] for ours, theirs in chosen.items()} | {
            ours: names for ours, names in self._names.items() if ours not in chosen
        }
        self._chosen = chosen

    def match(self, written: Iterable[str]) -> dict[str, str]:
        """Maps each recognised name of a file to ours."""
        by_key: dict[str, list[str]] = {}
        for name in written:
            by_key.setdefault(_key(name), []).append(name)
        matched: dict[str, str] = {}
        for ours, keys in self._names.items():
            if names := next((by_key.pop(key) for key in keys if key in by_key), None):
                if len(names) > 1:
                    raise InvalidInput(f"The column {names[0]!r} appears twice.")
                matched[names[0]] = ours
        return matched

    def missing(self, matched: Mapping[str, str]) -> list[str]:
        return [
            self._chosen.get(name, name)
            for name in dict.fromkeys([*REQUIRED, *self._chosen])
            if name not in matched.values()
        ]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
