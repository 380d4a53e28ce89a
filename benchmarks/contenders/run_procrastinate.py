"""Procrastinate with psycopg and uvloop, 20 jobs at a time."""

import asyncio
import logging

import procrastinate
import psycopg
import uvloop

from workload import Finish, keyed_payloads, main, payloads, rate_of

logging.getLogger("procrastinate").setLevel(logging.ERROR)


def open_queue(url, body=None):
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))

    @app.task(name="work")
    async def work(**_):
        body()

    return app, work


async def set_up(url, _):
    async with open_queue(url)[0].open_async() as app:
        await app.schema_manager.apply_schema_async()
    return 0


async def bulk(url, jobs):
    app, task = open_queue(url)
    async with app.open_async():
        return await rate_of(jobs, task.batch_defer_async(*payloads(jobs)))


async def drain(url, jobs, calls=()):
    watcher, left = (
        psycopg.connect(url, autocommit=True),
        "SELECT 1 FROM procrastinate_jobs WHERE status <> 'succeeded'",
    )
    finish = Finish(jobs, lambda: not watcher.execute(left).fetchall())
    app, task = open_queue(url, finish.job_ran)
    async with app.open_async():
        locked = [task.configure(lock=f"customer:{call['customer']}").make_new_job(**call) for call in calls]
        if locked:
            await app.job_manager.batch_defer_jobs_async(locked)
        working = asyncio.create_task(app.run_worker_async(concurrency=20))
        rate = await asyncio.to_thread(finish.rate)
        working.cancel()
        await asyncio.wait([working])
        return rate


def ordered(url, jobs):
    return drain(url, jobs, keyed_payloads(jobs))


main({operation.__name__: operation for operation in (set_up, bulk, drain, ordered)}, uvloop.run)
