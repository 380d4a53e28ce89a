"""The processes of a chaos run."""

import logging
import mmap
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from sqlalchemy.exc import DBAPIError

from afterwork import AfterworkError, Conflict, InvalidInput, NotFound
from afterwork.store import finished, tables
from afterwork.worker import writer
from producer import Producer
from tasks import ANY_KEY, acks, make_app, open_ledger

SKEW = struct.Struct("q")  # nanoseconds
ROUND = 0.25  # seconds


def act(part, plan, url, skew_file):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    logging.basicConfig(filename=os.devnull)
    with open(skew_file, "r+b") as file:
        skew, true_time = mmap.mmap(file.fileno(), SKEW.size), time.time_ns
    time.time_ns = lambda: true_time() + SKEW.unpack(skew)[0]
    time.time = lambda: time.time_ns() / 1e9
    part(plan, url)


def acknowledged(plan):
    return sum(path.stat().st_size for path in plan.folder.glob("acks-*")) // len(acks([("0" * 36, ANY_KEY)]))


def produce(plan, url):
    with make_app(plan, url) as app, ThreadPoolExecutor() as threads:
        rounds = Producer(plan, app).plain_rounds(), Producer(plan, app).tied_rounds()
        # A stale write would release nothing, and the run would wait for ever.
        list(threads.map(partial(_enqueue_until_stopped, plan), rounds[:1] if plan.without_fence else rounds))


def work(plan, url):
    if plan.without_fence:
        writer.end_claims = _unfenced(writer.end_claims)
    with suppress(AfterworkError):  # it may start during an outage
        make_app(plan, url).run_worker(lease=f"{plan.lease}s", shutdown_timeout=f"{plan.lease}s", role="executor")


def archive(plan, url):
    app = make_app(plan, url)
    while True:
        with suppress(AfterworkError):
            if app.archive.run_scheduled_pass().ok:
                (plan.folder / f"passed-{os.getpid()}").touch()
        time.sleep(0.5)


def _enqueue_until_stopped(plan, rounds):
    ledger, refusals = open_ledger(plan, "acks"), open_ledger(plan, "refusals")
    while not (plan.folder / "stop").exists():
        began = time.monotonic()
        for enqueue in next(rounds):
            promised = []
            with suppress(AfterworkError, DBAPIError):
                try:
                    promised.extend(enqueue())
                except (Conflict, NotFound, InvalidInput) as error:  # no fault excuses these
                    os.write(refusals, f"{error}\n".encode())
            os.write(ledger, acks(promised))
        time.sleep(max(0, began + ROUND - time.monotonic()))


def _unfenced(end_claims):
    """Writes a worker's outcomes even when its claim has ended."""

    def overwrite(tx, stale):
        for table in tables.jobs, tables.finished:
            tx.delete(table, [record.id for record in stale])
        finished.add(tx, stale)

    def unfenced(database, batch, lock_wait):
        unwritten = end_claims(database, batch, lock_wait)
        stale = [one.record for one in unwritten.refused if one.record.finished_at]
        database.write(lambda tx: overwrite(tx, stale))
        return unwritten

    return unfenced
