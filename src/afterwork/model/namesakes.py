"""Tells jobs from elsewhere apart by their times. Two tables may each have a job 7 of one task, made in one second."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from afterwork.model.ids import is_on_a_second, retimed
from afterwork.model.instants import SECOND
from afterwork.model.matching import SOURCE_TAG, is_imported
from afterwork.model.record import Record

MILLISECOND = 1000

_UNIQUE_LENGTH = 20  # a UUID, a ULID and an ObjectId are all longer


class ErasedTimes(NamedTuple):
    """What is kept of an erased job from elsewhere. It tells nothing of its contents."""

    id: str  # that a row of that job would give
    job_id: str
    times: tuple[int, ...]


def erased_times(records: Iterable[Record]) -> Iterator[ErasedTimes]:
    for record in filter(is_imported, records):
        ids = {record.id, _id_at(record, record.created_at)}
        if _is_unique(record):  # its id tells all, so its times are not kept
            yield from (ErasedTimes(one, record.id, ()) for one in ids - {record.id})
        else:
            yield from (ErasedTimes(one, record.id, times_of(record)) for one in sorted(ids))


def ids_given_up(record: Record) -> set[str]:
    """Those that the row of a job may give, if that job was set apart under another."""
    if is_imported(record) and not is_on_a_second(record.id):
        return {_id_at(record, at) for at in (record.created_at, record.finished_at or 0)}
    return set()


def _id_at(record: Record, at: int) -> str:
    return retimed(record.id, max(at, 0) // SECOND * SECOND)


def times_of(record: Record) -> tuple[int, ...]:
    times = {record.created_at, *(at for one in record.attempts for at in (one.started_at, one.finished_at) if at)}
    if any(record.created_at in (one.started_at, one.finished_at) for one in record.attempts[:1]):
        # Its row may not have said when it was made, so the whole second may be its own.
        times.add(record.created_at // SECOND * SECOND)
    return tuple(sorted(times))


def is_same_instant(one: int | None, other: int | None) -> bool:
    """A dump or a spreadsheet may have cut or rounded either."""
    if one is None or other is None:
        return False
    unit = next((unit for unit in (SECOND, MILLISECOND) if not (one % unit and other % unit)), 1)
    return abs(one - other) < unit


def is_numbered(record: Record) -> bool:
    return old_id(record).isdecimal()


def _is_unique(record: Record) -> bool:
    return len(old_id(record)) >= _UNIQUE_LENGTH and not is_numbered(record)


def is_surely(record: Record, times: Iterable[int]) -> bool:
    """Whether it is the job that has its id and these times, beyond any coincidence."""
    if _is_unique(record):
        return True
    fine = {at for at in times_of(record) if at % SECOND}
    shared = fine.intersection(times)
    return any(at % MILLISECOND for at in shared) or len(shared) == len(fine) > 1


def is_surely_not(record: Record, times: Iterable[int]) -> bool:
    own = times_of(record)
    return is_numbered(record) and not any(is_same_instant(one, other) for other in times for one in own)


def old_id(record: Record) -> str:
    return record.tags[0].removeprefix(SOURCE_TAG)
