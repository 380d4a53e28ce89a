"""Writes a sample of a queue, its archive database and its Parquet tier: `python tests/samples/write.py KIND FOLDER`.

KIND is sqlite, postgresql or mysql. Samples never change, and each is written by the release whose format it holds.
"""

import multiprocessing
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import msgspec
from sqlalchemy import make_url

sys.path.append(str(Path(__file__).resolve().parents[1]))

from afterwork import App, ArchivalConfig, ArchivalPolicy
from servers import KINDS, find_program
from support import add_finished, folder_url, passes, sql, tiers_to

KEY = "sample:" + "A" * 43

# Compiled under a name of its own, so that no traceback holds a real path.
TASKS = """
import logging, os, signal
from afterwork import Fail, Retry, current_job

def work(n):
    logging.warning("é %s", n)
    if n == -1:
        raise Fail("refused")
    if n == -2:
        raise Retry(after="50y")
    if n == -3:
        os.kill(os.getpid(), signal.SIGKILL)
    return n / (current_job().attempt - 1)
"""


def add_history(app, plain, secret):
    def run_some(*more):
        jobs = [plain.enqueue(7), secret.enqueue(8), *map(plain.using(max_attempts=5).enqueue, more)]
        app.run_worker(drain=True)
        return jobs

    def run_badly():
        plain.enqueue(-1), secret.using(max_attempts=1).enqueue(9)
        app.jobs.cancel(plain.enqueue(10).id)
        add_finished(app, status="timed_out", task="plain", payload={"n": 11}, error="Timed out.")

    app.schedules.cancel(app.schedules.create(plain, "@yearly", name="ended", payload={"n": 1}).id)
    plain.using(queue="audit").enqueue(12), plain.using(queue="kept").enqueue(13)
    run_badly()
    # Two passes on one day make a merged segment, and the third takes it on to t2.
    for more, wait in (((20, 21), "1h"), ((22,), "2d"), ((23,), "1h")):
        run_some(*more)
        passes(app)
        app.clock.advance(wait)
    assert app.jobs.erase(where={"n": 20}, reason="sample", by="sample").complete
    assert app.jobs.erase(where={"n": 21}, redact=True, reason="sample", by="sample").complete
    for n, compression in enumerate(("zstd", "gzip", "none"), 24):
        *_, last = run_some(n)
        app.archive.run(config=ArchivalConfig(compression=compression), by="sample")
    run_badly()
    run_some()
    return last


def add_unfinished(app, plain, secret, archived):
    plain.enqueue(-2)
    app.run_worker(drain=True)
    plain.enqueue(-3)
    worker = multiprocessing.get_context("fork").Process(target=app.run_worker, kwargs={"drain": True})
    worker.start()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL
    sql(app, "DELETE FROM afterwork_workers")  # its row expires by the database's clock, which was not set back
    app.archive.restore(archived.id, by="sample")
    plain.enqueue(30), secret.enqueue(31)
    plain.using(run_at="2100-01-01").enqueue(32)
    plain.using(unique_key="only").enqueue(33)
    plain.using(queue="paused").enqueue(34), plain.using(queue="limited").enqueue(35)
    app.schedules.create(plain, "@yearly", name="plain-yearly", payload={"n": 2})
    app.schedules.create(secret, "@yearly", name="secret-yearly", payload={"n": 3})


def fill(app):
    exec(compile(TASKS, "tasks.py", "exec"), scope := {"__name__": "tasks"})
    plain = app.task(name="plain", backoff="0s")(scope["work"]).using(tags=["t"], priority=2)
    secret = app.task(name="secret", backoff="0s", encrypt=True)(scope["work"])
    app.clock.set("2026-06-01")
    app.migrate()
    add_unfinished(app, plain, secret, add_history(app, plain, secret))
    app.holds.add(where={"n": 7}, reason="sample", by="sample")
    app.archive.set_floor("100y", queue="audit", reason="sample", by="sample")
    app.archive.set_policy(ArchivalPolicy(delete_after="never"), queue="kept")
    app.queues.pause("paused")
    app.queues.limit("limited", concurrency=2, rate="10/s")


def contents(app):
    controls = ("name", "paused", "concurrency", "rate")
    return {
        "jobs": app.jobs.list(),
        "holds": app.holds.list(),
        "floors": {queue: int(floor.total_seconds()) for queue, floor in app.archive.floors().items()},
        "schedules": app.schedules.list(),
        "queues": [{key: getattr(queue, key) for key in controls} for queue in app.queues.list()],
        "journal": app.archive.history(),
    }


def dump(server, kind, url):
    place = make_url(url)
    if kind == "sqlite":
        with closing(sqlite3.connect(place.database)) as database:
            return "\n".join(database.iterdump()) + "\n"
    if kind == "postgresql":
        command = [server.find_programs() / "pg_dump", "--inserts", "--no-owner", "--no-privileges", url]
    else:
        command = [find_program("mariadb-dump"), "--no-defaults", "-uroot", f"-h{place.host}", f"-P{place.port}"]
        command += ["--hex-blob", "--compact", "--skip-extended-insert", place.database]
    text = subprocess.check_output(command, encoding="utf-8")
    text = re.sub(r"(?m)^(--.*|\\.*|/\*.*|SET .*|SELECT pg_catalog\..*|)\n", "", text)
    # As in the migration, because a server may lack lz4.
    tolerant = r"DO $$ BEGIN EXECUTE '\1'; EXCEPTION WHEN feature_not_supported OR syntax_error THEN NULL; END $$;"
    return re.sub(r"(?m)^(ALTER TABLE .* SET COMPRESSION lz4);", tolerant, text)


def write(kind, folder):
    os.makedirs(folder)
    os.chdir(folder)
    with (
        KINDS[kind]() as server,
        patch("socket.gethostname", lambda: "sample"),
        patch("getpass.getuser", lambda: "sample"),
    ):
        queue, warm = server.new_database(), server.new_database()
        with App(queue, settings=tiers_to(warm, folder_url()), keys=KEY) as app:
            fill(app)
            Path("expected.json").write_bytes(msgspec.json.encode(contents(app)) + b"\n")
        for name, url in (("queue", queue), ("warm", warm)):
            text = dump(server, kind, url).replace(url, f"{kind}:///{name}")  # workers log the URL when they start
            Path(f"{name}.sql").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write(*sys.argv[1:])
