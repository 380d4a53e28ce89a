"""A terminated schedule is stored like a finished job, so that it is archived, searched, erased and purged like one."""

from collections.abc import Iterable

from msgspec import Raw
from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.get import Hit
from afterwork.archive.query.search import Search
from afterwork.model.filter import Filter
from afterwork.model.record import Record
from afterwork.model.schedule import SCHEDULES_QUEUE, Definition


def to_record(definition: Definition, why: str, now: int) -> Record:
    template = definition.template
    # The arguments stay the record's payload, where search, erasure and encryption reach them.
    bare = replace(definition, template=Record(template.id, template.queue, template.task, why, 0, Raw(b"{}")))
    status, schedule = "completed" if why == "ended" else "cancelled", Raw(bare.encode())
    return replace(template, queue=SCHEDULES_QUEUE, status=status, finished_at=now, schedule=schedule)


def newest_first(context: ArchiveContext) -> Iterable[Hit]:
    return Search(context, Filter(queue=SCHEDULES_QUEUE), newest_first=True)
