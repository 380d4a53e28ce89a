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

from afterwork import App, current_job

LIMITED, LIMIT = "limited", 2
_STEP = 0.02


def payload_for(key, seconds=0, lane="-"):
    """Runs in one lane may overlap only as far as their unique key or their queue's limit allows."""
    return {"key": key, "text": hashlib.sha256(key.encode()).hexdigest() * 2, "seconds": seconds, "lane": lane}


def fails_once(key):
    return key.endswith("37")


def open_ledger(plan, kind):
    return os.open(plan.folder / f"{kind}-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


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

    @contextmanager
    def run(key, lane):
        job = current_job()
        head = f"{job.id} {job.attempt} {worker} {lane}"
        os.write(ledger, f"{head} start {time.monotonic()}\n".encode())
        try:
            if fails_once(key) and job.attempt == 1:
                raise ConnectionError("planned")
            yield
        finally:
            if lane != "-":
                os.write(ledger, f"{head} end {time.monotonic()}\n".encode())

    @app.task(name="async", queue="a", **retried)
    async def concurrent(key: str, text: str, seconds: float, lane: str):
        with run(key, lane):
            if seconds:
                await asyncio.sleep(seconds)
        return key

    @app.task(name="sync", queue="b", **retried)
    def sync(key: str, text: str, seconds: float, lane: str):
        with run(key, lane):
            print(key, flush=True)
            for _ in range(int(seconds / _STEP)):
                _use_what_has_locks(key)
                time.sleep(_STEP)
        return key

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
