"""The processes of a chaos run. Each writes what it did to a ledger file that Afterwork never sees."""

import asyncio
import hashlib
import logging
import os
import time
from contextlib import suppress

from afterwork import AfterworkError, App, current_job
from afterwork.store import finished, jobs
from afterwork.worker import writer


def payload_for(key):
    return {"key": key, "text": hashlib.sha256(key.encode()).hexdigest() * 2}


def fails_once(key):
    return key.endswith("37")


def make_app(plan):
    settings = {
        "archive": {"archive_after": "0s", "check_interval": "never", "target": "warm"},
        "tiers": {
            "warm": {"url": plan.warm_url, "move_after": "3s", "target": "cold"},
            "cold": {"url": (plan.folder / "cold").as_uri()},
        },
    }
    app = App(plan.url, settings=settings)
    ledger = os.open(plan.folder / f"runs-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def run(key):
        job = current_job()
        os.write(ledger, f"{job.id} {job.attempt} {os.getpid()}\n".encode())
        if fails_once(key) and job.attempt == 1:
            raise ConnectionError("planned")
        return key

    @app.task(name="async", queue="a", backoff="0s", max_attempts=100)
    async def concurrent(key: str, text: str):
        result = run(key)
        if key.endswith("00"):  # so that every fault finds jobs under way
            await asyncio.sleep(1)
        return result

    @app.task(name="sync", queue="b", backoff="0s", max_attempts=100)
    def sync(key: str, text: str):
        return run(key)

    return app


def acknowledged(plan):
    return sum(path.stat().st_size for path in plan.folder.glob("acks-*")) // len(_ack("0" * 36, _key(0)))


def produce(plan, stop_file):
    app, made = make_app(plan), 0
    ledger = os.open(plan.folder / f"acks-{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    while not stop_file.exists():
        size = 1 if made % 3 == 0 else 500
        keys = [_key(made + n) for n in range(size)]
        made += size
        with suppress(AfterworkError):
            ids = app.tasks["async" if made % 4 else "sync"].enqueue_many(map(payload_for, keys))
            os.write(ledger, "".join(map(_ack, ids, keys)).encode())
        time.sleep(size / plan.rate)


def work(plan):
    logging.basicConfig(handlers=[logging.NullHandler()])
    if plan.without_fence:
        writer.end_claims = _unfenced(writer.end_claims)
    make_app(plan).run_worker(lease=f"{plan.lease}s", role="executor")


def archive(plan):
    app = make_app(plan)
    while True:
        with suppress(AfterworkError):
            app.archive.run_scheduled_pass()
        time.sleep(0.5)


def _key(number):
    return f"{os.getpid():08}-{number:09}"


def _ack(job_id, key):
    return f"{job_id} {key}\n"


def _unfenced(end_claims):
    """Writes a worker's outcomes even when its claim has ended."""

    def unfenced(database, batch):
        stale = [one.record for one in end_claims(database, batch) if one.record.finished_at]
        database.write(lambda tx: (jobs.remove(tx, [record.id for record in stale]), finished.add(tx, stale)))
        return ()

    return unfenced
