"""PgQueuer with durable tables, asyncpg, uvloop and batches of 1000. Its payloads go through msgspec.

It deletes a job after it ran, and keeps a log row for each change of status, but no payload or result. Log lines go
to a file. PostgreSQL syncs each commit. For 500 jobs at once, its largest allowed batch is 250.
"""

import asyncio
import time

import asyncpg
import psycopg
import uvloop
from msgspec.json import decode, encode
from pgqueuer import AsyncpgDriver, AsyncpgPoolDriver, Queries, QueueManager

from workload import AT_ONCE, WAIT, Finish, Latency, in_lanes, log_to_file, main, paced, payloads, rate_of, report


async def on_connection(url):
    return Queries(AsyncpgDriver(await asyncpg.connect(url)))


async def on_pool(url):
    return Queries(AsyncpgPoolDriver(await asyncpg.create_pool(url)))


async def set_up(url, _):
    await (await on_connection(url)).install()
    return 0


async def bulk(url, jobs):
    queries, calls = await on_connection(url), payloads(jobs)

    def send(batch):
        return queries.enqueue(["work"] * len(batch), [encode(call) for call in batch], [0] * len(batch))

    return await rate_of(jobs, in_lanes([calls[at : at + 10_000] for at in range(0, jobs, 10_000)], 1, send))


async def single(url, jobs):
    queries = await on_connection(url)
    return await rate_of(jobs, in_lanes(payloads(jobs), 1, lambda call: queries.enqueue("work", encode(call))))


async def concurrent(url, jobs):
    queries = await on_pool(url)
    return await rate_of(jobs, in_lanes(payloads(jobs), 100, lambda call: queries.enqueue("work", encode(call))))


async def work_until(manager, measure, batch_size=1000, **limits):
    running = asyncio.create_task(manager.run(batch_size=batch_size, **limits))
    result = await asyncio.to_thread(measure)
    manager.shutdown.set()
    await running
    return result


async def drain(url, jobs, waits=False):
    manager, watcher = QueueManager(await on_pool(url)), psycopg.connect(url, autocommit=True)
    finish = Finish(jobs, lambda: not watcher.execute("SELECT 1 FROM pgqueuer LIMIT 1").fetchall())

    @manager.entrypoint("work")
    async def work(job):
        call = decode(job.payload)
        finish.job_ran()
        if waits:
            await asyncio.sleep(WAIT)
            report(call["reference"], call["cents"])

    limits = {"batch_size": AT_ONCE // 2, "max_concurrent_tasks": AT_ONCE} if waits else {}
    return await work_until(manager, finish.rate, **limits)


def real(url, jobs):
    log_to_file()
    return drain(url, jobs, waits=True)


async def latency(url, _):
    manager, waits = QueueManager(await on_pool(url)), Latency()

    @manager.entrypoint("ping")
    async def run(job):
        waits.job_ran(decode(job.payload))

    return await work_until(manager, waits.median_ms)


async def ping(url, _):
    queries = await on_connection(url)
    async for _ in paced():
        await queries.enqueue("ping", encode(time.time()))
    return 0


main(
    {operation.__name__: operation for operation in (set_up, bulk, single, concurrent, drain, real, latency, ping)},
    uvloop.run,
)
