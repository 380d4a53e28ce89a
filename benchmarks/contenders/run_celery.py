"""Celery on Redis, with late acknowledgement, results kept, and a process for each core."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager

from celery import Celery, chord

from workload import main, payloads

URL = os.environ.get("BENCHMARK_URL") or sys.argv[2]
app = Celery("run_celery", broker=URL, backend=URL)
app.conf.update(task_acks_late=True, worker_prefetch_multiplier=100)


@app.task(name="work")
def work(**_):
    pass


@app.task(name="follow_up")
def follow_up(*_):
    pass


@contextmanager
def worker(*options):
    """Started and ready before the clock is."""
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=ERROR"]
    command = [sys.executable, "-m", "celery", "--quiet", "-A", "run_celery", "worker", *quiet, *options]
    environment = os.environ | {"BENCHMARK_URL": URL, "C_FORCE_ROOT": "1", "PYTHONWARNINGS": "ignore"}
    with subprocess.Popen(command, cwd=os.path.dirname(__file__), env=environment, stdout=sys.stderr) as process:
        try:
            follow_up.delay().get(timeout=60)
            yield
        finally:
            process.terminate()


def batch(_url, jobs):
    calls = payloads(jobs)
    with worker():
        started = time.perf_counter()
        chord(work.s(**call) for call in calls)(follow_up.s()).get()
        return jobs / (time.perf_counter() - started)


if __name__ == "__main__":
    main({"set_up": lambda *_: 0, "batch": batch})
