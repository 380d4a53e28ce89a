"""Oban on Python 3.12 or newer, with uvloop and a limit of 1,000 jobs at once, or 500 `real` ones.

It marks a job as completed after it ran, and keeps its row, with the result, until the pruner deletes it. Log lines
go to a file. PostgreSQL syncs each commit.
"""

import asyncio

import psycopg
import uvloop
from oban import Oban, Record, worker
from oban.schema import install

from workload import AT_ONCE, WAIT, Finish, in_lanes, log_to_file, main, payloads, report


@worker()
class Work:
    finish, real = None, False

    async def process(self, job):
        self.finish.job_ran()
        if self.real:
            await asyncio.sleep(WAIT)
            return Record(report(job.args["reference"], job.args["cents"]))


async def set_up(url, _):
    async with await Oban.create_pool(url) as pool:
        await install(pool)
    return 0


async def bulk(url, jobs):
    async with await Oban.create_pool(url) as pool:
        made = [Work.new(call) for call in payloads(jobs)]
        await in_lanes([made[at : at + 1000] for at in range(0, jobs, 1000)], 1, Oban(pool=pool).enqueue_many)
    return 0


async def drain(url, jobs, real=False):
    log_to_file()
    watcher = psycopg.connect(url, autocommit=True)
    left = "SELECT 1 FROM oban_jobs WHERE state IN ('available', 'executing') LIMIT 1"
    async with await Oban.create_pool(url) as pool:
        Work.finish, Work.real = Finish(jobs, lambda: not watcher.execute(left).fetchall()), real
        # The stager wakes the queue, and would otherwise take a second to.
        async with Oban(pool=pool, queues={"default": AT_ONCE if real else 1000}, stager={"interval": 0.1}):
            return await asyncio.to_thread(Work.finish.rate)


main({"set_up": set_up, "bulk": bulk, "drain": drain, "real": lambda *given: drain(*given, True)}, uvloop.run)
