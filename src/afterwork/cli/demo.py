"""`afterwork demo`: the whole life of some jobs, on a scratch SQLite file."""

import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from afterwork.app import App
from afterwork.cli.archive import archived_text
from afterwork.cli.demo_data import BUSY_SHOP_CONFIG, BusyShop, Shop
from afterwork.cli.job_view import show_job
from afterwork.cli.options import command
from afterwork.cli.output import say, table
from afterwork.cli.web import LOOPBACK, Port, Server
from afterwork.config.policy import ArchivalPolicy
from afterwork.model.durations import roughly
from afterwork.model.text import counted, size_text


@command()
def demo(
    jobs: Annotated[int, Option(min=1000, max=1_000_000, help="How many jobs to run.")] = 10_000,
    web: Annotated[bool, Option("--web", help="Open the dashboard on a busy shop instead.")] = False,
    port: Port = 8080,
) -> None:
    # The demo's failures are meant, and are shown from the history rather than as they happen.
    logging.basicConfig(level=logging.INFO, handlers=[logging.NullHandler()])
    if web:
        return _dashboard(jobs, port)
    folder = Path(tempfile.mkdtemp(prefix="afterwork-demo-"))
    config = folder / "afterwork.toml"
    config.write_text('[database]\nurl = "sqlite:///demo.db"\n')
    with App(f"sqlite:///{folder}/demo.db", config=config) as app:
        _tour(app, Shop(app), jobs)
    say("\nThe database is still there. Try next:")
    for words in ("archive stats", "jobs list --tag employee:4711", "jobs list --group-by error", "archive history"):
        say(f"  afterwork {words} --config {config}")


def _dashboard(jobs: int, port: int) -> None:
    with tempfile.TemporaryDirectory(prefix="afterwork-demo-") as folder:
        config = Path(folder) / "afterwork.toml"
        config.write_text(BUSY_SHOP_CONFIG)
        with App(f"sqlite:///{folder}/demo.db", config=config) as app:
            shop = BusyShop(app)
            server = Server(app, LOOPBACK, port, lifespan=shop.working)
            say("Running a year of a small shop's jobs on scratch SQLite files...")
            app.migrate()
            shop.make_history(jobs)
            server.run(open_browser=sys.stdout.isatty())


def _tour(app: App, shop: Shop, jobs: int) -> None:
    app.migrate()
    say("1. Enqueue and run emails, webhooks and salaries")
    started = time.perf_counter()
    shop.enqueue(jobs)
    enqueued = time.perf_counter()
    app.run_worker(drain=True)
    say(f"Enqueued {counted(jobs)} at {jobs / (enqueued - started):,.0f} jobs/s.")
    say(f"Ran them at {jobs / (time.perf_counter() - enqueued):,.0f} jobs/s, with every commit synced to disk.")
    table(("status", "jobs"), [(group.key, group.count) for group in app.jobs.group("status")])

    say("\n2. Archive them")
    archived = app.archive.run(policy=ArchivalPolicy(archive_after="0s"), by="demo")
    say(archived_text(archived))
    rate = archived.jobs_archived / archived.duration.total_seconds()
    say(f"That is {rate:,.0f} jobs/s, and {archived.bytes_archived / jobs:.0f} bytes for each job with its attempts.")

    say("\n3. Look up a dead job in the archive")
    dead = app.archive.list(status="dead", limit=1)[0]
    started = time.perf_counter()
    job = app.jobs.get(dead.id)
    say(f"Found by its id in {roughly(time.perf_counter() - started)}.\n")
    show_job(job)

    say("\n4. Restore it")
    job = app.archive.restore(job.id, by="demo")
    say(f"Job {job.id} is {job.status} again, and keeps its {len(job.attempts)} attempts.")

    say("\n5. Purge the completed emails")
    started = time.perf_counter()
    purged = app.archive.purge(older_than="0s", queue="emails", status="completed", by="demo")
    took = roughly(time.perf_counter() - started)
    say(f"Purged {counted(purged.jobs_purged)} ({size_text(purged.bytes_freed)}) in {took}.")
    table(("action", "jobs", "by"), [(entry.action, entry.jobs, entry.by) for entry in reversed(app.archive.history())])
