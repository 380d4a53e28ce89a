"""How many jobs there are of one kind, and when. The catalog keeps this for each task of a segment."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec

# The number of jobs, the earliest time, the latest, and the id of a job that has the latest.
Tally = tuple[int, int, int, str]

# Kept for a segment with more tasks than `_MOST_TASKS`, which is read instead.
TOO_MANY_TASKS = "null"
_MOST_TASKS = 250

decode_tallies = msgspec.json.Decoder(dict[str, Tally]).decode


class Counted(Protocol):
    id: str
    task: str
    created_at: int
    finished_at: int | None


def tally_of(job: Counted) -> Tally:
    at = job.created_at if job.finished_at is None else job.finished_at
    return 1, at, at, job.id


def merged(tallies: Sequence[Tally]) -> Tally:
    counts, firsts, lasts, ids = zip(*tallies, strict=True)
    return sum(counts), min(firsts), *max(zip(lasts, ids, strict=True))


def encode_tallies(jobs: Iterable[Counted]) -> str:
    by_task: dict[str, list[Tally]] = {}
    for job in jobs:
        by_task.setdefault(job.task, []).append(tally_of(job))
    if len(by_task) > _MOST_TASKS:
        return TOO_MANY_TASKS
    return msgspec.json.encode({task: merged(by_task[task]) for task in sorted(by_task)}).decode()
