"""Taskiq on a Redis stream, its one Redis broker that acknowledges, with hiredis, uvloop and reads of 1,000.

It acknowledges once the result is saved. The stream keeps each message, and a key the result of a `real` job.
Log lines go to a file. It syncs only what its Redis does.
"""

import asyncio

import redis
import uvloop
from taskiq.acks import AcknowledgeType
from taskiq.receiver import Receiver
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from workload import AT_ONCE, WAIT, Finish, in_lanes, log_to_file, main, payloads, report


async def open_queue(url, finish=None, real=False):
    broker = RedisStreamBroker(url, consumer_id="0", xread_count=1000, xread_block=100)
    if real:
        broker = broker.with_result_backend(RedisAsyncResultBackend(url))

    @broker.task(task_name="work")
    async def work(kind: str, customer: int, email: str, reference: str, cents: int, note: str):
        finish.job_ran()
        if real:
            await asyncio.sleep(WAIT)
            return report(reference, cents)

    await broker.startup()
    return broker, work


async def bulk(url, jobs):
    _, task = await open_queue(url)
    await in_lanes(payloads(jobs), 20, lambda call: task.kiq(**call))
    return 0


async def drain(url, jobs, real=False):
    log_to_file()
    watcher, stop = redis.Redis.from_url(url), asyncio.Event()
    finish = Finish(jobs, lambda: not watcher.xpending("taskiq", "taskiq")["pending"])
    broker, _ = await open_queue(url, finish, real)
    limits = {"max_async_tasks": AT_ONCE, "max_prefetch": 1000}
    receiver = Receiver(broker, run_startup=False, ack_type=AcknowledgeType.WHEN_SAVED, **limits)
    working = asyncio.create_task(receiver.listen(stop))
    rate = await asyncio.to_thread(finish.rate)
    stop.set()
    await working
    return rate


main({"set_up": lambda *_: 0, "bulk": bulk, "drain": drain, "real": lambda *given: drain(*given, True)}, uvloop.run)
