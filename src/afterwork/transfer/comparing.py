"""Compares a job that is here with one that arrives."""

from contextlib import suppress
from typing import Any

from afterwork.model.matching import is_kept_as_text
from afterwork.model.namesakes import is_numbered, is_same_instant, is_surely, times_of
from afterwork.model.record import Record
from afterwork.model.reprs import misread
from afterwork.transfer import cells


def has_run(old: Record, new: Record) -> bool:
    return any(is_same_instant(attempt.finished_at, new.finished_at) for attempt in old.attempts)


def continues(old: Record, new: Record) -> bool:
    before, now = ([(one.started_at, one.outcome) for one in record.attempts] for record in (old, new))
    return now[: len(before)] == before


def is_same_job(old: Record, new: Record) -> bool:
    """Two databases may each have a job 7 of one task, made within the same second."""
    if not (old.attempts and new.attempts):
        return False
    first, other = old.attempts[0], new.attempts[0]
    undated = old.created_at == first.finished_at or new.created_at == other.finished_at
    return (
        undated
        or is_same_instant(old.created_at, new.created_at)
        or is_same_instant(first.started_at, other.started_at)
    )


def is_other_work(old: Record, new: Record) -> bool:
    """Of two that finished together. A file may lack the arguments, and a run here may have named them."""
    return (
        is_numbered(new)
        and not (old.revivals or is_surely(new, times_of(old)) or is_same_call(old, new))
        and all(len(one.payload) > len(b"{}") and not is_kept_as_text(one) for one in (old, new))
    )


def says_all_of(old: Record, new: Record) -> bool:
    if not is_same_instant(old.finished_at, new.finished_at):
        return not is_other_work(old, new)  # it has run since
    kept, last = old.attempts[-1], new.attempts[-1]
    return (
        (old.status, old.result, kept.error, kept.traceback) == (new.status, new.result, last.error, last.traceback)
        and has_same_payload(old, new)
        and {*old.tags} >= {*new.tags}
        and {line.message for line in kept.logs} >= {line.message for line in last.logs}
    )


def is_same_call(old: Record, new: Record) -> bool:
    """An earlier import may have taken the backslashes in Celery's arguments for escapes."""
    if has_same_payload(old, new):
        return True
    with suppress(*cells.NOT_JSON):
        return b"\\\\" in bytes(new.payload) and _may_be_misread(cells.decode(old.payload), cells.decode(new.payload))
    return False


def _may_be_misread(old: Any, new: Any) -> bool:
    if type(old) is type(new) is dict:
        return _may_be_misread([*map(list, old.items())], [*map(list, new.items())])
    if type(old) is type(new) is list:
        return len(old) == len(new) and all(map(_may_be_misread, old, new))
    return bool(old == new or (type(new) is str and old == misread(new)))


def has_same_payload(old: Record, new: Record) -> bool:
    """In whatever order its keys are."""
    with suppress(*cells.NOT_JSON):
        return old.payload == new.payload or bool(cells.decode(old.payload) == cells.decode(new.payload))
    return False
