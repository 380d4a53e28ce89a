"""Checks what ties jobs together: batches, dependencies, ordered keys and debounce."""

import math
from collections import Counter, defaultdict
from typing import NamedTuple

from support import side_rows
from tasks import DEBOUNCED, ORDERED, TENANT, entries


class Seen(NamedTuple):
    """By the tasks' own notes, on the machine's monotonic clock."""

    payload: dict
    started: float  # its first run
    ended: float  # the run that counted


class Call(NamedTuple):
    began: float
    returned: float
    job_id: str
    key: str


def check(plan, app, seen, harms):
    """Returns the figures, and every broken promise. `seen` has the jobs with ties or a lane, by id."""
    calls, groups = defaultdict(list), defaultdict(dict)
    for job_id, key, lane, began, returned in entries(plan, "calls"):
        if job_id in seen:  # else it is reported as lost
            calls[lane].append(Call(float(began), float(returned), job_id, key))
    for job_id, job in seen.items():
        groups[job.payload.get("ties", {}).get("group")][job_id] = job
    groups.pop(None, None)
    broken = [*_early(plan, seen, groups), *_miscounted(app, groups, harms)]
    for lane, its_calls in calls.items():
        broken += _out_of_order(its_calls, seen) if lane.startswith(ORDERED) else _unanswered(its_calls, seen)
    broken += [f"{rows} rows are left in {table}" for table, rows in side_rows(app).items()]
    return _figures(seen), broken


def _figures(seen):
    ties = [job.payload.get("ties", {}) for job in seen.values()]
    lanes = Counter(job.payload["lane"][:-1] for job in seen.values())
    counted = {"members": "size", "added members": "parent", "follow-ups": "after"}
    figures = {name: sum(bool(one.get(field)) for one in ties) for name, field in counted.items()}
    return figures | {lane.strip("-"): lanes[lane] for lane in (TENANT, ORDERED, DEBOUNCED)}


def _early(plan, seen, groups):
    added = {job_id: float(at) for job_id, at in entries(plan, "additions")}

    def counts(job_id):
        """A run whose claim has ended may add a member when it is too late."""
        parent = seen[job_id].payload["ties"].get("parent")
        return not parent or (parent in seen and added.get(job_id, math.inf) <= seen[parent].ended and counts(parent))

    for job_id, job in seen.items():
        for group in job.payload.get("ties", {}).get("after", ()):
            for other in [other for other, one in groups[group].items() if one.ended > job.started and counts(other)]:
                yield f"{job_id} started before {other} had ended, which it waits for"


def _miscounted(app, groups, harms):
    for group, members in groups.items():
        sizes = [size for job in members.values() if (size := job.payload["ties"].get("size"))]
        if sizes and len(sizes) != sizes[0]:
            yield f"batch {group} has {len(sizes)} of its {sizes[0]} first members"
    restored = max([harm.began for harm in harms if harm.kind == "restore"], default=0)
    for batch in app.batches.list(limit=1_000_000):
        ends = Counter(job.payload["ties"].get("ends", "completed") for job in groups.get(batch.name, {}).values())
        counted = (batch.completed, batch.failed) == (ends["completed"], ends["failed"])
        # A backup knows nothing of the members that were added after it.
        if batch.unfinished or not batch.finished_at or not (counted or batch.created_at.timestamp() < restored):
            yield f"{batch} has members that ended as {dict(ends)}"


def _out_of_order(calls, seen):
    """One call's jobs have an order, and so have two calls if one returned before the other began."""
    for place, call in enumerate(calls):
        for earlier_place, earlier in enumerate(calls):
            ahead = earlier.returned < call.began or (earlier.began == call.began and earlier_place < place)
            if ahead and seen[earlier.job_id].ended > seen[call.job_id].started:
                yield f"{call.job_id} started before {earlier.job_id} had ended, which is ahead of it in its key"
                break


def _unanswered(calls, seen):
    returned = {call.key: call.returned for call in calls}
    for call in calls:
        job = seen[call.job_id]
        if job.started < call.began or returned.get(job.payload["key"], math.inf) < call.began:
            yield f"{call.job_id} answered the debounced enqueue of {call.key}, but ran before it or with older values"
