"""The App of a chaos run. Its tasks write down each run in a file that Afterwork never sees."""

import asyncio
import hashlib
import importlib
import logging
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count

from sqlalchemy.exc import DBAPIError

from afterwork import AfterworkError, App, Fail, Limit, current_job
from support import other_session

LIMITED, LIMIT = "limited", 2
TENANT, ORDERED, DEBOUNCED = "tenant-", "ordered-", "debounced-"  # with a digit, each names a lane
_STEP = 0.02


def new_key(number):
    return f"{os.getpid():09}-{number:09}"


ANY_KEY = "*" * len(new_key(0))  # the job may be an earlier one with the same unique key


def payload_for(key, seconds=0, lane="-", **ties):
    """Runs in one lane may overlap only as far as their unique key or their limit allows.

    A job may be in a `group`, come `after` groups, say how it `ends`, and as a batch's member say how many it `adds`.
    """
    payload = {"key": key, "text": hashlib.sha256(key.encode()).hexdigest() * 2, "seconds": seconds, "lane": lane}
    return payload | {"ties": ties} if ties else payload


def fails_once(key):
    return key.endswith("37")


def open_ledger(plan, kind):
    return os.open(plan.folder / f"{kind}-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def entries(plan, kind):
    for path in plan.folder.glob(f"{kind}-*"):
        yield from (line.split() for line in path.read_text().splitlines(keepends=True) if line.endswith("\n"))


def acks(promised):
    return "".join([f"{job_id} {key}\n" for job_id, key in promised]).encode()


def make_app(plan, url):
    settings = {
        "archive": {"archive_after": "0s", "check_interval": "never", "target": "warm"},
        "tiers": {
            "warm": {"url": plan.warm_url, "move_after": "3s", "target": "cold"},
            "cold": {"url": (plan.folder / "cold").as_uri()},
        },
    }
    app, ledger, worker = App(url, settings=settings), open_ledger(plan, "runs"), os.getpid()
    retried = {"backoff": "0s", "max_attempts": 100}
    numbers, additions = count(), open_ledger(plan, "additions")

    @contextmanager
    def run(key, lane, ties=None):
        job = current_job()
        head = f"{job.id} {job.attempt} {worker} {lane}"
        os.write(ledger, f"{head} start {time.monotonic()}\n".encode())
        try:
            if fails_once(key) and job.attempt == 1:
                raise ConnectionError("planned")
            yield
            if ties and ties.get("ends") == "failed":
                raise Fail("planned")
        finally:
            if lane != "-" or ties:
                os.write(ledger, f"{head} end {time.monotonic()}\n".encode())

    def add_members(ties):
        """Two are added in a transaction of the task's own, and each of those adds one more."""
        job, adds = current_job(), ties["adds"]
        members = [
            payload_for(new_key(next(numbers)), 0.1, group=ties["group"], parent=str(job.id), adds=adds - 1)
            for _ in range(adds)
        ]
        task = app.tasks["async"].using(batch=job.batch_id)
        # A failure here would be a retry that the ledger has not planned.
        with suppress(AfterworkError, DBAPIError):
            if adds == 1:
                added = task.enqueue_many(members)
            else:
                with other_session(app) as connection:
                    added = task.using(connection=connection).enqueue_many(members)
                    connection.commit()
            os.write(additions, "".join([f"{job_id} {time.monotonic()}\n" for job_id in added]).encode())

    async def concurrent(key: str, text: str, seconds: float, lane: str, ties: dict | None = None):
        with run(key, lane, ties):
            if seconds:
                await asyncio.sleep(seconds)
            if ties and ties.get("adds"):
                await asyncio.to_thread(add_members, ties)
        return key

    def sync(key: str, text: str, seconds: float, lane: str, ties: dict | None = None):
        with run(key, lane, ties):
            print(key, flush=True)
            for _ in range(int(seconds / _STEP)):
                _use_what_has_locks(key)
                time.sleep(_STEP)
            if ties and ties.get("adds"):
                add_members(ties)
        return key

    limits = {"": None, TENANT: Limit("{lane}", concurrency=LIMIT), ORDERED: Limit("{lane}", ordered=True)}
    for kind, limit in limits.items():
        app.task(name=f"{kind}async", queue="a", limit=limit, **retried)(concurrent)
        app.task(name=f"{kind}sync", queue="b", limit=limit, **retried)(sync)
    app.task(name=DEBOUNCED, queue="a", unique_key="{lane}", debounce="0.1s", **retried)(concurrent)

    @app.task(name="timed", queue="c", timeout="20s", **retried)
    def timed(key: str, text: str, seconds: float, lane: str):
        with run(key, lane):
            _use_what_has_locks(key)
            subprocess.run(["sleep", str(seconds)], check=True)
        return key

    return app


def _use_what_has_locks(key):
    print(key * 100, flush=True)
    logging.getLogger("chaos").warning("Working on %s", key)
    sys.modules.pop("colorsys", None)
    with suppress(KeyError):  # a neighbour has just removed it
        importlib.import_module("colorsys")
