"""Whether history slows anything down."""

import random

import psycopg

from afterwork import App
from benchmarks import baselines, history
from benchmarks.harness import heading, median_seconds, row, run
from workload import payloads


def drain(url, jobs):
    with baselines.connect(url) as database:
        database.execute("VACUUM afterwork_jobs")
        database.execute("CHECKPOINT")
    run("afterwork", "bulk", url, jobs)
    return {"rate": run("afterwork", "drain", url, jobs)}


def drain_empty(bench, jobs, old_snapshot=False):
    with bench.database() as url, psycopg.connect(url) as session:
        run("afterwork", "set_up", url)
        if old_snapshot:
            session.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            session.execute("SELECT 1")
        return drain(url, jobs)


def archive_of(url, jobs):
    """Returns the median milliseconds of `jobs.get` in it."""
    with App(url) as app, baselines.connect(url) as database:
        app.migrate()
        calls = [payloads(1000, seed) for seed in range(50)]
        sample = history.add_archived(app, [calls[n % 50] for n in range(jobs // 1000)], late_share=0.01)
        database.execute("VACUUM ANALYZE")
        return 1000 * median_seconds(lambda: app.jobs.get(random.choice(sample)), 500)


def measure(bench):
    heading("Scale")
    many, jobs = bench.size(10_000_000), bench.size(200_000)
    with bench.database() as small, bench.database() as large:
        times = archive_of(large, many), f"among {many // 100:,}", archive_of(small, max(1000, many // 100))
        row(f"`jobs.get` among {many:,} archived", *times, 0.5, unit=" ms", lower_is_better=True)
        with App(large) as app:
            app.archive.run_scheduled_pass()  # else the worker's own pass would sieve years of segments at once
            history.add_finished(app, many // 10)
        m = bench.medians({"full": lambda: drain(large, jobs), "empty": lambda: drain_empty(bench, jobs)})
        row(
            f"Drain beside those and {many // 10:,} finished, jobs/s",
            m["full", "rate"],
            "empty database",
            m["empty", "rate"],
            0.9,
        )
    jobs = bench.size(500_000)
    m = bench.medians({"held": lambda: drain_empty(bench, jobs, True), "free": lambda: drain_empty(bench, jobs)})
    row(f"Drain of {jobs:,} behind an old snapshot, jobs/s", m["held", "rate"], "no snapshot", m["free", "rate"], 0.7)
