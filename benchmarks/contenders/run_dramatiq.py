"""Dramatiq on Redis, with hiredis and a prefetch of 1,000. It acknowledges a message once its actor has ended.

It keeps nothing of a finished job but the result of a `real` one, for ten minutes. Log lines go to a file.
It syncs only what its Redis does. Its time limit cannot end a blocked call, so it has no timed run.
"""

import os
import time

os.environ["dramatiq_queue_prefetch"] = "1000"  # noqa: SIM112

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend
from redis import BlockingConnectionPool, Redis

from workload import WAIT, Finish, log_to_file, main, payloads, report

# More threads than this only slow it down.
THREADS = {"drain": 4, "real": 50}


def open_queue(url, body=None, **options):
    client = Redis(connection_pool=BlockingConnectionPool.from_url(url, max_connections=1000))
    broker = RedisBroker(client=client)
    broker.add_middleware(Results(backend=RedisBackend(client=client)))
    return broker, dramatiq.actor(lambda **call: body(call), actor_name="work", broker=broker, **options)


def bulk(url, jobs):
    _, actor = open_queue(url)
    for call in payloads(jobs):
        actor.send(**call)
    return 0


def drain(url, jobs, shape="drain"):
    def work(call):
        finish.job_ran()
        if shape == "real":
            time.sleep(WAIT)
            return report(call["reference"], call["cents"])

    log_to_file()
    broker, _ = open_queue(url, work, store_results=shape == "real")
    finish = Finish(jobs, lambda: not broker.client.hlen("dramatiq:default.msgs"))
    worker = dramatiq.Worker(broker, worker_threads=THREADS[shape], worker_timeout=100)
    worker.start()
    rate = finish.rate()
    worker.stop()
    return rate


main({"set_up": lambda *_: 0, "bulk": bulk, "drain": drain, "real": lambda *given: drain(*given, "real")})
