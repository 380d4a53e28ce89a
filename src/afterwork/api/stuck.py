"""Finds work that waits for a worker which is not there."""

from collections.abc import Iterator
from functools import partial

from afterwork.context import Context
from afterwork.model.durations import roughly
from afterwork.model.instants import SECOND
from afterwork.model.results import QueueInfo, WorkerInfo
from afterwork.queue.lifecycle import LONGEST_POSTPONEMENT, WAITS_FOR
from afterwork.store import jobs, schedules

# Seconds. A deploy may take this long to bring the worker that the work is waiting for.
_DEPLOY = 600


def stuck_work(context: Context, queues: list[QueueInfo], alive: list[WorkerInfo], allowed: float) -> Iterator[str]:
    """`allowed` is how many seconds work may wait while no worker serves it at all."""
    database, now, patience = context.db, context.clock.micros(), min(_DEPLOY, allowed)
    for queue in queues:
        serving = workers_of(queue, alive)
        limit = patience if serving else allowed
        if queue.ready and not queue.paused and queue.oldest_wait_seconds > limit:
            for task, key_id, since in database.probe(partial(jobs.waiting_since, queue=queue.name)):
                if now - since > limit * SECOND and (lack := _lack(serving, task, key_id)):
                    waited = roughly((now - since) / SECOND)
                    yield f"Jobs of {task} have waited in queue {queue.name} for {waited}, and no live worker {lack}."
    for task, reason, since in database.probe(lambda tx: jobs.postponed(tx, now + LONGEST_POSTPONEMENT)):
        if now - since > patience * SECOND:
            yield f"Jobs of {task} have waited {roughly((now - since) / SECOND)} for a worker that {WAITS_FOR[reason]}."
    if any(worker.role != "executor" for worker in alive):
        for row in database.read(lambda tx: schedules.active(tx, now - _DEPLOY * SECOND)):
            late = roughly((now - row.next_at) / SECOND)
            yield f"Schedule {row.definition.name} is {late} overdue; `afterwork logs --source schedule` says why."


def _lack(workers: list[WorkerInfo], task: str, key_id: str | None) -> str | None:
    if not (able := [worker for worker in workers if task in worker.tasks]):
        return "has that task; if it was renamed, list this name in its `aliases`"
    if key_id and not any(key_id in worker.key_ids for worker in able):
        return f"has their encryption key {key_id!r}"
    return None


def workers_of(queue: QueueInfo, alive: list[WorkerInfo]) -> list[WorkerInfo]:
    return [one for one in alive if one.role != "coordinator" and (not one.queues or queue.name in one.queues)]
