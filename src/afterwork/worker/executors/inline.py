"""Runs due jobs one by one in the calling thread, through the same steps as a worker. It serves tests."""

import asyncio
import secrets
from collections.abc import Generator
from functools import partial

from afterwork.model.instants import DAY
from afterwork.model.job import Job, Outcome
from afterwork.model.record import decode_record
from afterwork.queue.admission import admit_due
from afterwork.queue.key_limits import sweep_keys
from afterwork.queue.lifecycle import Release, end_claims
from afterwork.store import heads, schedules
from afterwork.store.claims import ClaimQuery, Terms
from afterwork.store.heads import Head, HeadQueries
from afterwork.store.jobs import LAST_TURN
from afterwork.store.transaction import Tx
from afterwork.worker.attempts import Attempts, Ending
from afterwork.worker.parts import Parts
from afterwork.worker.running_job import Claim, RunningJob, capture_logs
from afterwork.worker.screening import Screening

_NAME = "inline"


def drain_inline(parts: Parts, queue: str | None) -> Generator[RunningJob, Ending, list[Job]]:
    """Yields each job for the caller to call, so that it works with or without a running loop."""
    context, database = parts.context, parts.context.db
    attempts = Attempts(context, parts.hooks)
    tasks = parts.runnable
    queries = HeadQueries(database.dialect, [queue] if queue else [], list(tasks), context.keyring.ids)
    query = ClaimQuery(database.dialect, queries.runnable)
    screening = Screening(tasks, context.clock, lead=0)

    def claim(head: Head, terms: Terms, tx: Tx) -> list[tuple[int, bytes]]:
        rows = query.claim(tx, head, LAST_TURN, 1, terms)
        return [] if screening.screen(tx, rows, terms.token).put_aside else rows

    capture_logs()
    parts.scheduler.store_declared()
    parts.ticks.fire_due()
    ran: list[Job] = []
    while True:
        while admit_due(context)[0]:
            pass
        sweep_keys(database)
        now, token = context.clock.micros(), secrets.randbits(63)
        reading = database.probe(lambda tx: queries.read_all(tx, True, context.clock.offset))
        if not (found := [*reading.full, *(head for head, _ in reading.heads)]):
            return ran
        terms = Terms(token, _NAME, now, context.clock.offset + DAY)
        for _, line in database.write(partial(claim, min(found), terms)):
            record = decode_record(line)
            job = RunningJob(record, tasks[record.task], Claim(token, _NAME, context.clock))
            job.record = context.keyring.decrypt(record)
            ending = yield job
            if ending.outcome == "postponed":
                end_claims(database, [Release(token, record, "postponed", ending.error)])
                continue
            record = attempts.conclude(job, ending, now, context.clock.micros())
            end_claims(database, [Release(token, record)])
            ran.append(context.keyring.to_job(record))


def next_event(parts: Parts) -> int | None:
    """When the next tick, delay or retry is due."""
    due = parts.context.db.read(lambda tx: (schedules.next_due(tx, 0), heads.next_due(tx)))
    return min(filter(None, due), default=None)


async def call_with_timeout(attempts: Attempts, job: RunningJob) -> Ending:
    call = asyncio.create_task(attempts.acall(job))
    job.interrupt = lambda _: call.cancel()
    if not (await asyncio.wait([call], timeout=job.definition.options.timeout))[0]:
        job.stop(Outcome.TIMED_OUT)
    return await call
