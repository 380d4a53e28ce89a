"""The processes of a chaos run."""

import logging
import mmap
import os
import random
import struct
import time
from contextlib import suppress
from itertools import count

from sqlalchemy import NullPool, create_engine, text
from sqlalchemy.exc import DBAPIError

from afterwork import AfterworkError
from afterwork.worker import writer
from tasks import LIMITED, make_app, open_ledger, payload_for

SKEW = struct.Struct("q")  # nanoseconds
ROUND = 0.25  # seconds


def own_engine(url):
    """As the application would connect."""
    return create_engine(
        url.replace("mysql:", "mysql+pymysql:").replace("postgresql:", "postgresql+psycopg:"), poolclass=NullPool
    )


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
    return sum(path.stat().st_size for path in plan.folder.glob("acks-*")) // len(_ack("0" * 36, _key(0)))


def produce(plan, url):
    app, ledger, engine = make_app(plan, url), open_ledger(plan, "acks"), own_engine(url)
    keys, chance = map(_key, count()), random.Random(plan.seed + os.getpid())

    def any_task():
        return app.tasks[chance.choice(["async", "sync", "timed"])]

    def any_length():
        return plan.lease * 1.5 if chance.random() < 0.2 else chance.choice([0, 0.1])

    def in_bulk():
        batch = [next(keys) for _ in range(max(1, int(plan.rate * ROUND)))]
        return zip(
            app.tasks[chance.choice(["async", "async", "sync"])].enqueue_many(map(payload_for, batch)),
            batch,
            strict=True,
        )

    def by_itself():
        key = next(keys)
        return [(any_task().enqueue(**payload_for(key, any_length())).id, key)]

    def under_a_limit():
        key, seconds = next(keys), any_length() if chance.random() < 0.1 else 0.02
        return [(any_task().using(queue=LIMITED).enqueue(**payload_for(key, seconds, LIMITED)).id, key)]

    def under_a_unique_key():
        name = chance.choice(["async", "sync", "timed"])
        lane = f"{name}-{chance.randrange(2)}"
        job = app.tasks[name].using(unique_key=lane).enqueue(**payload_for(next(keys), any_length(), lane))
        return [(job.id, ANY_KEY)]

    def in_a_transaction():
        key, commits = "t" + next(keys)[1:], chance.random() < 0.7
        with engine.connect() as connection:
            connection.execute(text("INSERT INTO orders VALUES (:key)"), {"key": key})
            job = any_task().using(connection=connection).enqueue(**payload_for(key))
            time.sleep(chance.choice([0, 0.02]))
            (connection.commit if commits else connection.rollback)()
        return [(job.id, key)] if commits else []

    while not (plan.folder / "stop").exists():
        began = time.monotonic()
        for enqueue in in_bulk, by_itself, under_a_limit, under_a_unique_key, in_a_transaction:
            with suppress(AfterworkError, DBAPIError):
                os.write(ledger, "".join([_ack(*pair) for pair in enqueue()]).encode())
        time.sleep(max(0, began + ROUND - time.monotonic()))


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


def _key(number):
    return f"{os.getpid():09}-{number:09}"


ANY_KEY = "*" * len(_key(0))  # the job may be an earlier one with the same unique key


def _ack(job_id, key):
    return f"{job_id} {key}\n"


def _unfenced(end_claims):
    """Writes a worker's outcomes even when its claim has ended."""
    from afterwork.store import finished, jobs

    def unfenced(database, batch):
        unwritten = end_claims(database, batch)
        stale = [one.record for one in unwritten.refused if one.record.finished_at]
        database.write(lambda tx: (jobs.remove(tx, [record.id for record in stale]), finished.add(tx, stale)))
        return unwritten

    return unfenced
