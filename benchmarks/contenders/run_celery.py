"""Celery on Redis, with late acknowledgement, hiredis, and no gossip, mingling or heartbeats.

Batches and timed tasks get a process for each core, empty tasks the solo pool, and `real` ones 50 threads, which beat
greenlets and processes. It keeps the results of batches and `real` jobs for a day, and nothing else. Log lines go
to a file. It syncs only what its Redis does.
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from celery import Celery, chord, signals, uuid
from redis import Redis

from workload import WAIT, log_to_file, main, payloads, report

URL = os.environ.get("BENCHMARK_URL") or sys.argv[2]
app = Celery("run_celery", broker=URL, backend=URL)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=100)
signals.setup_logging.connect(lambda **_: log_to_file(), weak=False)
SHAPE = os.environ.get("BENCHMARK_SHAPE") or sys.argv[1]
POOLS = {"drain": ["--pool=solo"], "real": ["--pool=threads", "--concurrency=50"], "timed": ["--time-limit=30"]}


@app.task(name="work", ignore_result=SHAPE in ("drain", "timed"))
def work(reference, cents, **_):
    if SHAPE == "real":
        time.sleep(WAIT)
        return report(reference, cents)


@app.task(name="follow_up")
def follow_up(*_):
    pass


@contextmanager
def worker(*options):
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
    command = [sys.executable, "-m", "celery", "--quiet", "-A", "run_celery", "worker", *quiet, *options]
    environment = os.environ | {
        "BENCHMARK_URL": URL,
        "BENCHMARK_SHAPE": SHAPE,
        "C_FORCE_ROOT": "1",
        "PYTHONWARNINGS": "ignore",
    }
    with subprocess.Popen(
        command, cwd=os.path.dirname(__file__), env=environment, stdout=subprocess.DEVNULL
    ) as process:
        try:
            yield
        finally:
            process.terminate()


def batch(_url, jobs):
    calls = payloads(jobs)
    with worker():
        follow_up.delay().get(timeout=60)  # ready before the clock starts
        started = time.perf_counter()
        chord(work.s(**call) for call in calls)(follow_up.s()).get()
        return jobs / (time.perf_counter() - started)


def bulk(_url, jobs):
    with app.producer_or_acquire() as producer:
        for call in payloads(jobs):
            # A message that says whether its result is wanted would overrule the worker.
            app.amqp.send_task_message(producer, "work", _message(call), queue="celery")
    return 0


def _message(call):
    message = app.amqp.create_task_message(uuid(), "work", kwargs=call)
    del message.headers["ignore_result"]
    return message


def drain(url, jobs):
    """Timed from the worker's first fetch to its last acknowledgement."""
    watcher = Redis.from_url(url)
    with worker(*POOLS[SHAPE]):
        while watcher.llen("celery") == jobs:
            time.sleep(0.005)
        started = time.perf_counter()
        while watcher.exists("celery", "unacked"):
            time.sleep(0.01)
        return jobs / (time.perf_counter() - started)


if __name__ == "__main__":
    main({"set_up": lambda *_: 0, "batch": batch, "bulk": bulk} | dict.fromkeys(POOLS, drain))
