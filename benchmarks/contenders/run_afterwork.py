"""Afterwork with its default settings, on uvloop, as its own workers are.

It keeps every job, with its payload, result, log lines and tracebacks. The database syncs each commit.
"""

import asyncio
import logging
import os
import statistics
import time
from functools import partial
from itertools import pairwise

import uvloop
from sqlalchemy import text

from afterwork import App, Backoff, Limit
from workload import AT_ONCE, WAIT, Finish, Latency, in_lanes, keyed_payloads, main, paced, payloads, rate_of, report


def task_of(app, body=None, sync=False, **options):
    def plain(kind: str, customer: int, email: str, reference: str, cents: int, note: str):
        body()

    async def concurrent(kind: str, customer: int, email: str, reference: str, cents: int, note: str):
        body()

    return app.task(name="work", **options)(plain if sync else concurrent)


def set_up(url, _):
    App(url).migrate()
    return 0


def bulk(url, jobs, **options):
    task, calls = task_of(app := App(url), **options), payloads(jobs)
    app.migrate()
    started = time.perf_counter()
    for start in range(0, jobs, 10_000):
        task.enqueue_many(calls[start : start + 10_000])
    return jobs / (time.perf_counter() - started)


def single(url, jobs):
    task, calls = task_of(app := App(url)), payloads(jobs)
    app.migrate()
    started = time.perf_counter()
    for call in calls:
        task.enqueue(**call)
    return jobs / (time.perf_counter() - started)


async def awaited(url, jobs, lanes):
    task, calls = task_of(app := App(url)), payloads(jobs)
    app.migrate()
    return await rate_of(jobs, in_lanes(calls, lanes, lambda call: task.aenqueue(**call)))


def watch(url, jobs):
    app, left = App(url), text("SELECT 1 FROM afterwork_jobs WHERE state IN (1, 2) LIMIT 1")
    return app, Finish(jobs, lambda: not app.context.db.probe(lambda tx: tx.rows(left)))


async def work_until(app, measure, **options):
    async with app.worker(**options):
        return await asyncio.to_thread(measure)


def drain(url, jobs, sync=False):
    app, finish = watch(url, jobs)
    task_of(app, finish.job_ran, sync)
    return work_until(app, finish.rate)


def real(url, jobs):
    app, finish = watch(url, jobs)

    @app.task(name="work")
    async def work(kind: str, customer: int, email: str, reference: str, cents: int, note: str):
        finish.job_ran()
        await asyncio.sleep(WAIT)
        return report(reference, cents)

    return work_until(app, finish.rate, concurrency=AT_ONCE)


def timed(url, jobs, timeout="30s"):
    """The tasks run in other processes, so only the database can say that they have."""
    app, finish = watch(url, jobs)
    task_of(app, lambda: None, sync=True, timeout=timeout)
    return work_until(app, partial(finish.rate, counted=False))


def failing(url, jobs, **options):
    """Each failure is also logged, to a file."""
    logging.basicConfig(filename=os.devnull)
    app, finish = watch(url, jobs)

    def charge():
        finish.job_ran()
        raise ConnectionError(f"The bank did not answer by {time.time()}.")

    task_of(app, charge, **options)
    return work_until(app, finish.rate)


async def whole(url, jobs, enqueue, **options):
    """The enqueue and the drain together."""
    app, calls = App(url), keyed_payloads(jobs)
    left = text("SELECT 1 FROM afterwork_jobs WHERE queue = 'default' AND state IN (1, 2, 3, 4) LIMIT 1")
    app.migrate()
    finish = Finish(jobs, lambda: not app.context.db.probe(lambda tx: tx.rows(left)))
    enqueue(app, task_of(app, finish.job_ran, **options), calls)
    async with app.worker():
        return await asyncio.to_thread(finish.rate)


def in_slices(_app, task, calls):
    for start in range(0, len(calls), 10_000):
        task.enqueue_many(calls[start : start + 10_000])


def as_batch(app, task, calls):
    with app.batch("run") as run:
        task.using(batch=run).enqueue_many(calls)
        app.task(name="follow_up")(lambda: None).using(after=run).enqueue()


def limited(**limit):
    return partial(whole, enqueue=in_slices, limit=Limit("customer:{customer}", **limit))


async def fill_key(url, jobs):
    """A key whose slots stay taken: its first jobs are let in, and their worker is gone."""
    app, started = App(url), asyncio.Semaphore(0)

    @app.task(name="full", queue="full", limit=Limit("full", concurrency=2))
    async def full():
        started.release()
        await asyncio.sleep(3600)

    for _ in range(0, jobs, 10_000):
        full.enqueue_many([{}] * min(jobs, 10_000))
    async with app.worker(lease="1h"):
        await started.acquire(), await started.acquire()
        print(0, flush=True)
        os._exit(0)


async def chain(url, jobs):
    """The median milliseconds from the start of one step to that of the next."""
    app, starts, last = App(url), [], []

    @app.task(name="step")
    async def step():
        starts.append(time.perf_counter())

    for _ in range(jobs):
        last = step.using(after=last).enqueue()
    async with app.worker():
        await app.jobs.await_job(last.id)
    return statistics.median(b - a for a, b in pairwise(starts)) * 1000


async def latency(url, _):
    app, waits = App(url), Latency()

    @app.task(name="ping")
    async def ping(sent: float):
        waits.job_ran(sent)

    async with app.worker():
        return await asyncio.to_thread(waits.median_ms)


async def idle(url, _):
    task_of(app := App(url))
    async with app.worker():
        await asyncio.sleep(2)
        started = time.process_time()
        await asyncio.sleep(5)
        return (time.process_time() - started) / 5 * 100


async def ping(url, _):
    task = App(url).task(name="ping")(lambda sent: None)
    async for _ in paced():
        task.enqueue(time.time())
    return 0


main(
    {operation.__name__: operation for operation in (set_up, bulk, single, drain, latency, idle, ping, fill_key, chain)}
    | {"plain": partial(whole, enqueue=in_slices), "batch": partial(whole, enqueue=as_batch)}
    | {"keys": limited(concurrency=2), "ordered": limited(ordered=True)}
    | {"single_async": lambda *given: awaited(*given, 1), "concurrent": lambda *given: awaited(*given, 100)}
    | {"drain_sync": lambda *given: drain(*given, sync=True), "real": real, "timed": timed}
    | {"failing": partial(failing, retry_on=()), "retrying": partial(failing, backoff=Backoff.exponential("1h"))}
    | {"timed_alone": partial(timed, timeout="0.99s")}  # too short a timeout for followers
    | {"bulk_unique": partial(bulk, unique_key="pay:{reference}")},
    uvloop.run,
)
