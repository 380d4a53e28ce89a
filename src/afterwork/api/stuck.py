"""Finds work that waits for a worker which is not there, or for a job that has failed."""

from collections.abc import Iterator
from functools import partial

from afterwork.context import Context
from afterwork.model.durations import roughly
from afterwork.model.instants import SECOND
from afterwork.model.record import DELETED
from afterwork.model.status import AwaitedFailure, QueueInfo, WorkerInfo
from afterwork.model.text import counted
from afterwork.queue.lifecycle import LONGEST_POSTPONEMENT, WAITS_FOR
from afterwork.store import jobs, schedules
from afterwork.store.tables import State

# Seconds. A deploy may take this long to bring the worker that the work is waiting for.
_DEPLOY = 600
_MOST_WARNINGS = 5


def stuck_work(context: Context, queues: list[QueueInfo], alive: list[WorkerInfo], allowed: float) -> Iterator[str]:
    """`allowed` is how many seconds work may wait while no worker serves it at all."""
    database, now, patience = context.db, context.clock.micros(), min(_DEPLOY, allowed)
    unseen = database.probe(lambda tx: jobs.unseen(tx, now - int(patience * SECOND)))
    for queue in [queue for queue in queues if not queue.paused]:
        serving = workers_of(queue, alive)
        limit = patience if serving else allowed
        # With no worker, a job that waits for others has missed nothing.
        lacks = [
            (task, since, _lack(serving, task, key_id) or "has looked at them")
            for name, state, task, key_id, since in unseen
            if name == queue.name and (serving or state != State.WAITING)
        ]
        if queue.ready and queue.oldest_wait_seconds > limit:
            ready = database.probe(partial(jobs.waiting_since, queue=queue.name))
            lacks += [(task, since, lack) for task, key_id, since in ready if (lack := _lack(serving, task, key_id))]
        earliest = {(task, lack): since for task, since, lack in sorted(lacks, reverse=True)}
        for (task, lack), since in sorted(earliest.items()):
            if now - since > limit * SECOND:
                waited = roughly((now - since) / SECOND)
                yield f"Jobs of {task} have waited in queue {queue.name} for {waited}, and no live worker {lack}."
    for task, reason, since in database.probe(lambda tx: jobs.postponed(tx, now + LONGEST_POSTPONEMENT)):
        if now - since > patience * SECOND:
            yield f"Jobs of {task} have waited {roughly((now - since) / SECOND)} for a worker that {WAITS_FOR[reason]}."
    if any(worker.role != "executor" for worker in alive):
        for row in database.read(lambda tx: schedules.active(tx, now - _DEPLOY * SECOND)):
            late = roughly((now - row.next_at) / SECOND)
            yield f"Schedule {row.definition.name} is {late} overdue; `afterwork logs --source schedule` says why."


def failure_warnings(failures: list[AwaitedFailure]) -> Iterator[str]:
    for one in failures[:_MOST_WARNINGS]:
        example = f"{one.example_id} of {one.example_task}"
        who = f"Job {example} waits"
        if one.jobs > 1 or not one.counted_all:
            who = f"{'' if one.counted_all else 'At least '}{counted(one.jobs)}, such as {example}, wait"
        retry = "retry its failed members, or " if one.target.kind == "batch" else "retry it, or "
        yield f"{who} for {one.target}; {'' if one.target.outcome == DELETED else retry}cancel what waits."
    if len(failures) > _MOST_WARNINGS:
        yield f"Jobs wait for at least {len(failures) - _MOST_WARNINGS:,} more that did not complete."


def _lack(workers: list[WorkerInfo], task: str, key_id: str | None) -> str | None:
    if not (able := [worker for worker in workers if task in worker.tasks]):
        return "has that task; if it was renamed, list this name in its `aliases`"
    if key_id and not any(key_id in worker.key_ids for worker in able):
        return f"has their encryption key {key_id!r}"
    return None


def workers_of(queue: QueueInfo, alive: list[WorkerInfo]) -> list[WorkerInfo]:
    return [one for one in alive if one.role != "coordinator" and (not one.queues or queue.name in one.queues)]
