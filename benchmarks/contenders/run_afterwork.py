"""Afterwork with its default settings, on uvloop, as its own workers are."""

import asyncio
import time

import uvloop
from sqlalchemy import text

from afterwork import App
from workload import Finish, Latency, in_lanes, main, paced, payloads, rate_of


def task_of(app, body=None, sync=False):
    def plain(kind: str, customer: int, email: str, reference: str, cents: int, note: str):
        body()

    async def concurrent(kind: str, customer: int, email: str, reference: str, cents: int, note: str):
        body()

    return app.task(name="work")(plain if sync else concurrent)


def set_up(url, _):
    App(url).migrate()
    return 0


def bulk(url, jobs):
    task, calls = task_of(app := App(url)), payloads(jobs)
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


async def drain(url, jobs, sync=False):
    app = App(url)
    left = text("SELECT 1 FROM afterwork_jobs WHERE state IN (1, 2) LIMIT 1")
    finish = Finish(jobs, lambda: not app.context.db.probe(lambda tx: tx.rows(left)))
    task_of(app, finish.job_ran, sync)
    async with app.worker():
        return await asyncio.to_thread(finish.rate)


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
    {operation.__name__: operation for operation in (set_up, bulk, single, drain, latency, idle, ping)}
    | {"single_async": lambda *given: awaited(*given, 1), "concurrent": lambda *given: awaited(*given, 100)}
    | {"drain_sync": lambda *given: drain(*given, sync=True)},
    uvloop.run,
)
