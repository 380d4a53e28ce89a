"""Recognises the columns of a file, whatever their case, spacing or system of origin."""

import re
from collections.abc import Iterable, Mapping

from afterwork.archive.format.columns import COLUMNS
from afterwork.config import sources
from afterwork.model.errors import InvalidInput, unknown_name
from afterwork.transfer.layouts import DUMPS

REQUIRED = ("id", "task", "status", "finished_at")

Matched = dict[str, tuple[str, ...]]  # for each of our names, the file's columns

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
# What a job from another system can say. Any other column of its row is kept as a log line.
FOREIGN = {*sources.COLUMNS, "call"}


class Columns:
    def __init__(self, chosen: Mapping[str, str]) -> None:
        """`chosen` maps our column names to a file's own."""
        for name in chosen.keys() - _NAMES.keys():
            raise InvalidInput(unknown_name("column", name, _NAMES))
        self._chosen = chosen

    def match(self, written: Iterable[str]) -> Matched:
        by_key: dict[str, list[str]] = {}
        for name in written:
            by_key.setdefault(_key(name), []).append(name)
        wanted = {ours: [[theirs]] for ours, theirs in self._chosen.items()}
        known = {name: name for layout in DUMPS for name in layout.names if _key(name) in by_key}
        if not by_key.keys() & {"task", "taskname"} and (dump := next((d for d in DUMPS if not d.lacks(known)), None)):
            wanted |= {ours: [[*theirs]] for ours, theirs in dump.mapping(known).items() if ours not in wanted}
        wanted |= {ours: [[name] for name in names] for ours, names in _NAMES.items() if ours not in wanted}
        matched: Matched = {}
        for ours, choices in wanted.items():
            for names in next((names for names in choices if all(_key(name) in by_key for name in names)), ()):
                first, *more = by_key.pop(_key(names))
                if more:
                    raise InvalidInput(f"The column {first!r} appears twice.")
                matched[ours] = (*matched.get(ours, ()), first)
        return matched

    def missing(self, matched: Matched) -> list[str]:
        return [
            self._chosen.get(name, name) for name in dict.fromkeys([*REQUIRED, *self._chosen]) if name not in matched
        ]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
