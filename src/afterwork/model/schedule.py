"""Recurring schedules, as stored and as users see them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self
from uuid import UUID

from msgspec import Raw, Struct
from msgspec.structs import replace

from afterwork.model.job import Archived
from afterwork.model.record import Record, encode_record
from afterwork.model.unknown_fields import decode_keeping, encode_keeping

# A terminated schedule is kept as a record in this queue, so that retention treats it like a job.
SCHEDULES_QUEUE = "@schedules"


def is_schedules(queue: Any) -> Any:
    """Whether a queue's records are terminated schedules. It takes a name, or a column of names."""
    return queue == SCHEDULES_QUEUE


class Count(NamedTuple):
    jobs: int
    schedules: int

    @classmethod
    def of(cls, queue: str, records: int = 1) -> Self:
        return cls(0, records) if is_schedules(queue) else cls(records, 0)


class Definition(Struct, omit_defaults=True, forbid_unknown_fields=True):
    name: str
    cron: str
    timezone: str
    template: Record  # each tick's job is a copy; its id and created_at are the schedule's own
    declared: bool = False  # in code, rather than created at run time
    skip_overlap: bool = False
    ends_at: int | None = None
    extra: str | None = None  # see unknown_fields

    def encode(self) -> bytes:
        return encode_keeping(replace(self, template=Raw(encode_record(self.template))))

    @classmethod
    def decode(cls, data: Any) -> Self:
        return decode_keeping(data, cls)


def queue_served(record: Record) -> str:
    """A job's own queue, or the one that a terminated schedule made jobs for."""
    return Definition.decode(record.schedule).template.queue if is_schedules(record.queue) else record.queue


@dataclass(slots=True)
class Schedule:
    id: UUID
    name: str
    task: str
    queue: str
    cron: str
    timezone: str
    payload: Any
    overlap: Literal["allow", "skip"]
    declared: bool
    created_at: datetime
    ends_at: datetime | None
    status: Literal["active", "terminated"]
    next_at: datetime | None = None
    terminated_at: datetime | None = None
    termination: Literal["cancelled", "ended", "removed", "replaced"] | None = None
    archived: Archived | None = None
