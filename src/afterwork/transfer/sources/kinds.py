"""What is particular to each kind of source."""

import base64
import pickletools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from afterwork.model.errors import SourceError
from afterwork.model.record import AttemptRecord, Record
from afterwork.transfer import cells, layouts
from afterwork.transfer.layouts import Layout


class Referrer(NamedTuple):
    """A table whose rows name jobs that the other queue still needs."""

    table: str
    column: str
    ids_in: Callable[[Any], Iterator[str]]


class Events(NamedTuple):
    """The child table that has a job's times."""

    table: str
    at: str
    column: str
    endings: tuple[str, ...]
    attempts: Callable[[Record, Sequence[tuple[str, int]]], None]


class Kind(NamedTuple):
    table: str
    layout: Layout
    children: Mapping[str, str] = {}  # by table, the column that has the job's id
    events: Events | None = None
    referrers: Sequence[Referrer] = ()
    needed_if: Mapping[str, Callable[[Any], object]] = {}  # by column
    pruner: str = "its own pruner"
    pruned_after: timedelta | None = None
    sends_zone: bool = False  # it writes times that have a zone into columns that have none


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _texts(member)


def _members_of_group(stored: Any) -> Iterator[str]:
    """Every text in it. A pickle's are read from its instructions, none of which is carried out."""
    with suppress(*cells.NOT_JSON):
        return _texts(cells.decode(stored))
    try:
        pickled = base64.b64decode(stored) if isinstance(stored, str) else stored
        return iter([text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)])
    except ValueError:
        raise SourceError("A saved group is neither JSON nor a pickle, so its members cannot be told.") from None


def _is_unique_in_oban(meta: Any) -> bool:
    return meta is not None and "uniq_bmp" in meta and bool(cells.unwrap(meta).get("uniq_bmp"))


_PROCRASTINATE_OUTCOMES = {
    "succeeded": "completed",
    "failed": "failed",
    "deferred_for_retry": "failed",
    "aborted": "cancelled",
    "cancelled": "cancelled",
}


def _procrastinate_attempts(record: Record, events: Sequence[tuple[str, int]]) -> None:
    [last], earlier, started = record.attempts, list[AttemptRecord](), None
    for event, at in events:
        if event == "started":
            started = at
        elif outcome := _PROCRASTINATE_OUTCOMES.get(event):
            earlier.append(AttemptRecord(len(earlier) + 1, "unknown", started or at, at, outcome))
            started = None
    last.number, last.started_at = len(earlier), earlier.pop().started_at
    record.attempts = (*earlier, last)


_DAY = timedelta(days=1)
KINDS = {
    "django-celery-results": Kind(
        "django_celery_results_taskresult",
        layouts.DJANGO_CELERY_RESULTS,
        referrers=[
            Referrer("django_celery_results_chordcounter", "sub_tasks", _members_of_group),
            Referrer("django_celery_results_groupresult", "result", _members_of_group),
        ],
        pruner="Celery's result_expires",
        pruned_after=_DAY,
    ),
    "celery": Kind(
        "celery_taskmeta",
        layouts.CELERY,
        referrers=[Referrer("celery_tasksetmeta", "result", _members_of_group)],
        sends_zone=True,
        pruner="Celery's result_expires",
        pruned_after=_DAY,
    ),
    "procrastinate": Kind(
        "procrastinate_jobs",
        layouts.PROCRASTINATE,
        children={"procrastinate_events": "job_id"},
        events=Events(
            "procrastinate_events",
            "at",
            "type",
            ("succeeded", "failed", "cancelled", "aborted"),
            _procrastinate_attempts,
        ),
        referrers=[Referrer("procrastinate_periodic_defers", "job_id", lambda job_id: iter([str(job_id)]))],
        pruner="remove_old_jobs",
    ),
    "django-tasks-db": Kind(
        "django_tasks_database_dbtaskresult", layouts.DJANGO_TASKS_DB, pruner="prune_db_task_results"
    ),
    "oban": Kind(
        "oban_jobs", layouts.OBAN, needed_if={"meta": _is_unique_in_oban}, pruner="Oban's max_age", pruned_after=_DAY
    ),
}
