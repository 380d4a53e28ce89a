"""Archiving, purging and moving, beside the usual methods."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from afterwork import App, ArchivalPolicy
from afterwork.model.instants import SECOND
from afterwork.store import finished
from benchmarks import baselines, history
from benchmarks.harness import heading, row, run, seconds
from workload import payloads

AT_ONCE = ArchivalPolicy(archive_after="0s")
_PEAK = """import sys, afterwork
afterwork.App(sys.argv[1], settings=eval(sys.argv[2])).archive.run_scheduled_pass()
print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"""


def finished_jobs(url, jobs):
    """Really enqueued and run."""
    run("afterwork", "bulk", url, jobs)
    run("afterwork", "drain", url, jobs)
    if url.startswith("postgresql"):
        with baselines.connect(url) as database:
            database.execute("VACUUM ANALYZE")


def ours(bench, kind, jobs):
    with bench.database(kind) as url, App(url) as app:
        finished_jobs(url, jobs)
        figures = {"archive": jobs / seconds(lambda: app.archive.run(policy=AT_ONCE))}
        if kind == "postgresql":
            figures["bytes"] = baselines.bytes_on_disk(url) / jobs
        return figures | {"purge": jobs / seconds(lambda: app.archive.purge(older_than="0s"))}


def usual(bench, method, payload_type, jobs):
    with bench.database() as url, baselines.connect(url) as database:
        baselines.load(database, payloads(jobs), payload_type)
        figures = {"archive": jobs / seconds(lambda: method(database)), "bytes": baselines.bytes_on_disk(url) / jobs}
        return figures | {"purge": jobs / seconds(lambda: baselines.purge(database))}


def peak_megabytes(bench, jobs, with_tier):
    with bench.database() as url, tempfile.TemporaryDirectory() as folder:
        settings = {"archive": {"archive_after": "0s"}}
        if with_tier:
            settings = {
                "archive": settings["archive"] | {"target": "cold"},
                "tiers": {"cold": {"url": Path(folder).as_uri()}},
            }
        with App(url, settings=settings) as app:
            app.migrate()
            history.add_finished(app, jobs)
        return int(subprocess.check_output([sys.executable, "-c", _PEAK, url, repr(settings)])) / 1024


def quiet_month(bench):
    """One job a second over five queues, with a pass each hour."""
    hours, queues = bench.size(720_000) // 1000, [f"queue{n}" for n in range(5)]
    with bench.database() as url, App(url, settings={"archive": {"archive_after": "0s"}}) as app:
        app.migrate()
        for hour in range(hours):
            batch = history.records(payloads(3600, hour), app.clock.micros(), SECOND, queues)
            app.context.db.write(lambda tx: finished.add(tx, batch))  # noqa: B023
            app.clock.advance("1h")
            app.archive.run_scheduled_pass()
        return baselines.bytes_on_disk(url) / app.jobs.count()


def measure(bench):
    jobs = bench.size(200_000)
    m = bench.medians(
        {
            "ours": partial(ours, bench, "postgresql", jobs),
            "rows": partial(usual, bench, baselines.archive_row_by_row, "bytea", jobs),
            "statement": partial(usual, bench, baselines.archive_in_one_statement, "jsonb", jobs),
            "mariadb": partial(ours, bench, "mysql", jobs),
        }
    )
    heading("Archiving")
    row("Archive, jobs/s", m["ours", "archive"], "gzip and INSERT each row", m["rows", "archive"], 10)
    row("Archive, jobs/s", m["ours", "archive"], "one uncompressed statement a batch", m["statement", "archive"], 1.5)
    row("Archive on MariaDB, jobs/s", m["mariadb", "archive"], "Afterwork on PostgreSQL", m["ours", "archive"], 0.6)
    row("Purge, jobs/s", m["ours", "purge"], "batched DELETE", m["rows", "purge"], 20)
    smaller = partial(row, lower_is_better=True)
    smaller("Bytes on disk per job", m["ours", "bytes"], "gzipped rows", m["rows", "bytes"], 4)
    smaller("The same, a month of quiet traffic", quiet_month(bench), "gzipped rows", m["rows", "bytes"], 3)
    for work, with_tier in (("archiving", False), ("moving to Parquet", True)):
        large, small = (peak_megabytes(bench, size, with_tier) for size in (jobs, jobs // 10))
        smaller(f"Peak memory, {work} {jobs:,}", large, f"{jobs // 10:,} jobs", small, unit=" MB")


def measure_moves(bench):
    jobs = bench.size(200_000)
    print("\nMoves\n\n| Move | jobs/s | Bytes per job left in the queue's database |\n|---|--:|--:|")
    for kind in ("postgresql", "mysql", "sqlite"):
        with bench.database() as url, bench.database(kind) as warm, tempfile.TemporaryDirectory() as folder:
            tiers = {
                "warm": {"url": warm, "move_after": "1d", "target": "cold"},
                "cold": {"url": Path(folder).as_uri()},
            }
            with App(url, settings={"archive": {"target": "warm"}, "tiers": tiers}) as app:
                app.migrate()
                finished_jobs(url, jobs)
                app.archive.run(policy=AT_ONCE)
                for move in (f"postgresql to {kind}", f"{kind} to Parquet"):
                    result = app.archive.run_scheduled_pass()
                    rate, left = (
                        result.jobs_moved / result.duration.total_seconds(),
                        baselines.bytes_on_disk(url) / jobs,
                    )
                    print(f"| {move} | {rate:,.0f} | {left:.1f} |", flush=True)
                    app.clock.advance("2d")
