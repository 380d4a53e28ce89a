"""Counts, searches and SQL over a long history, beside SQL on the same jobs as plain rows in PostgreSQL."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from pathlib import Path

from afterwork import App, ArchivalPolicy
from afterwork.archive.retention.index import add_summary
from afterwork.model.instants import DAY, SECOND
from afterwork.store import catalog, finished
from benchmarks import baselines, history
from benchmarks.harness import heading, median_seconds, row, seconds
from workload import orders

_BATCH = 1000
_STEP = SECOND // 10
_PROCESSES = 2
_TASKS = [f"shop.{what}.{how}" for what in ("orders", "mail", "stock", "billing") for how in ("make", "send", "sync")]
_P95 = "SELECT task, {}(duration, 0.95) AS p95 FROM attempts GROUP BY task"
_THEIR_P95 = (
    "SELECT task, percentile_cont(0.95) WITHIN GROUP (ORDER BY finished_at - started_at) FROM jobs GROUP BY task"
)
_PEAK = """import atexit, sys, afterwork.cli
peak = lambda: next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM'))
atexit.register(lambda: print(peak(), file=sys.stderr))
afterwork.cli.main()"""


def shared_out(work, url, items):
    """Set-up is most of this section's time, so each of several processes takes a share."""
    with ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("spawn")) as processes:
        return [*processes.map(partial(work, url), [items[n::_PROCESSES] for n in range(_PROCESSES)])]


def add_batches(url, firsts, start):
    with App(url) as app, baselines.connect(url) as database:
        for first in firsts:
            calls = orders(_BATCH, first)
            batch = history.records(calls, start + first * _STEP, _STEP, tasks=_TASKS, dead_share=0.01)
            for record, call in zip(batch, calls, strict=True):
                record.tags = (f"customer:{call['customer']['id']}",)
            app.context.db.write(partial(finished.add, records=batch))
            baselines.add_records(database, batch)


def add_summaries(url, headers):
    """Returns the seconds of CPU."""
    with App(url) as app:
        started = time.process_time()
        for header in headers:
            add_summary(app.context, header)
        return time.process_time() - started


def settle(database):
    """So that neither side is timed while the server still writes out what was loaded."""
    database.execute("VACUUM ANALYZE")
    database.execute("CHECKPOINT")


@contextmanager
def loaded(bench, jobs):
    """The same jobs, as our finished rows and as plain ones, and an empty file of settings."""
    with (
        bench.database() as url,
        App(url) as app,
        baselines.connect(url) as database,
        tempfile.TemporaryDirectory() as folder,
    ):
        app.migrate()
        baselines.create(database)
        database.execute("ALTER TABLE jobs SET UNLOGGED")  # which is read no faster
        start = app.clock.micros() - DAY - jobs * _STEP
        shared_out(partial(add_batches, start=start), url, range(0, jobs, _BATCH))
        settle(database)
        config = Path(folder, "afterwork.toml")
        config.touch()
        yield url, app, database, config


def timed(work):
    """The answer and the milliseconds. The first run warms the caches, and is not timed."""
    return work(), 1000 * median_seconds(work, 3)


@cache
def timed_query(database, query, values):
    """The plain rows never change."""
    return timed(lambda: database.execute(query, values or None).fetchall())


def compare(database, work, ours, query, target=None, *values, size=len, beside="plain rows"):
    """Both must give as much."""
    (found, our_time), (rows, their_time) = timed(ours), timed_query(database, query, values)
    count = len(found) if size is len else found
    if not 0 < count == size(rows):
        raise ValueError(f"the two answers differ: {work}")
    row(work.format(count), our_time, beside, their_time, target, unit=" ms", lower_is_better=True)


def counts(app, database, state, target):
    count = partial(app.jobs.count, task=_TASKS[0])
    query = "SELECT count(*) FROM jobs WHERE task = %s"
    compare(database, f"Count one task, {state}", count, query, target, _TASKS[0], size=lambda rows: rows[0][0])
    query = "SELECT task, count(*) FROM jobs GROUP BY task"
    compare(database, f"Group by task, {state}", partial(app.jobs.group, "task"), query, target)


def searches(app, database, order, state, target):
    for work, path in [
        ("a person's name", "customer.name"),
        ("a reference", "reference"),
        ("a number", "customer.id"),
        ("a value of 0.01% of jobs", "branch"),
        ("a value of 0.09% of jobs", "campaign"),
    ]:
        value = order
        for key in path.split("."):
            value = value[key]
        query = f"SELECT * FROM jobs WHERE payload #>> '{{{path.replace('.', ',')}}}' = %s"
        ours = partial(app.jobs.list, where={path: value})
        compare(database, f"`where` on {work}, {state}, {{:,}} found", ours, query, target, str(value))
    ours = partial(app.jobs.list, where={"items.sku": order["items"][0]["sku"]})
    item = json.dumps({"items": [{"sku": order["items"][0]["sku"]}]})
    query = "SELECT * FROM jobs WHERE payload @> %s::jsonb"
    compare(database, f"`where` on a nested item, {state}, {{:,}} found", ours, query, target, item)


def tags(app, database, order):
    customer = order["customer"]["id"]
    ours, work = partial(app.jobs.list, tag=f"customer:{customer}"), "A rare tag, archived"
    compare(database, work, ours, "SELECT * FROM jobs WHERE payload #>> '{customer,id}' = %s", 20, str(customer))
    baselines.add_tags(database)
    query = "SELECT * FROM tagged WHERE tags @> ARRAY[%s]"
    compare(database, work, ours, query, None, f"customer:{customer}", beside="plain rows with a GIN index")


def p95(url, config, function, *more):
    """The seconds and the peak megabytes of the whole command."""
    started = time.perf_counter()
    line = [
        sys.executable,
        "-c",
        _PEAK,
        "sql",
        _P95.format(function),
        "-u",
        url,
        "--config",
        config,
        "--format",
        "json",
    ]
    run = subprocess.run([*line, *more], capture_output=True, check=True)
    if len(json.loads(run.stdout)) != len(_TASKS):
        raise ValueError("a task is missing")
    return time.perf_counter() - started, int(run.stderr.split()[-1]) / 1024


def bytes_added(database, jobs):
    sizes = {
        "Bodies": "sum(stored_bytes)",
        "Bloom filters of values": "sum(octet_length(value_bloom))",
        "Bloom filters of tags": "sum(octet_length(tag_bloom))",
        "Tallies of tasks": "sum(octet_length(tasks))",
        "The plain rows' GIN index of tags": "max(pg_relation_size('tagged_tags'))",
    }
    for name, size in sizes.items():
        total = database.execute(f"SELECT {size} FROM afterwork_segments").fetchone()[0]
        yield f"| {name} | {total / jobs:.1f} |"


def durations(bench, url, database, config, jobs, state, function="approx_quantile"):
    theirs = 1000 * jobs / timed_query(database, _THEIR_P95, ())[1]
    took, peak = sorted(p95(url, config, function) for _ in range(bench.rounds))[bench.rounds // 2]
    verdict = "" if jobs / took >= 400_000 else ", missed"
    row(f"p95 by task, `{function}`, {state}, jobs/s (400,000{verdict})", jobs / took, "plain rows", theirs)
    [(last,)] = timed_query(database, "SELECT max(finished_at) FROM jobs", ())[0]
    since = last - timedelta(microseconds=jobs * _STEP // 10)
    tenth = p95(url, config, function, "--finished-after", since.isoformat())[1]
    row("Its peak memory", peak, "a tenth of the jobs", tenth, unit=" MB", lower_is_better=True)


def measure(bench):
    jobs = bench.size(2_000_000) // _BATCH * _BATCH
    order = orders(_BATCH, jobs // 2 // _BATCH * _BATCH)[500]
    with loaded(bench, jobs) as (url, app, database, config):
        time_durations = partial(durations, bench, url, database, config, jobs)
        heading(f"Questions about {jobs:,} jobs")
        counts(app, database, "finished", 0.7)
        searches(app, database, order, "finished", None)
        time_durations("finished")
        archiving = seconds(lambda: app.archive.run(policy=ArchivalPolicy(archive_after="0s")))
        summing = sum(shared_out(add_summaries, url, [*catalog.headers(app.context.db)]))
        app.archive.run_scheduled_pass()
        settle(database)
        counts(app, database, "archived", 5)
        searches(app, database, order, "archived", 2)
        time_durations("archived")
        time_durations("archived", "quantile_cont")
        tags(app, database, order)
        print("\n| Stored | Bytes for each job |\n|---|--:|", *bytes_added(database, jobs), sep="\n")
    print(f"\nArchiving took {archiving / jobs * 1e6:.1f} µs a job, summaries {summing / jobs * 1e6:.1f} µs of CPU.")


def measure_parquet(bench):
    """A section of its own, since moving the jobs there takes as long as all other set-up."""
    jobs = bench.size(2_000_000) // _BATCH * _BATCH
    with loaded(bench, jobs) as (url, app, database, config):
        app.archive.run(policy=ArchivalPolicy(archive_after="0s"))
        cold = config.with_name("cold").as_uri()
        config.write_text(f'[archive]\ntarget = "cold"\n[tiers.cold]\nurl = "{cold}"\n')
        for words in (["migrate"], ["archive", "pass"]):
            line = [sys.executable, "-m", "afterwork", *words, "-u", url, "--config", config]
            subprocess.run(line, check=True, capture_output=True)
        if app.archive.stats().by_tier["cold"].jobs_archived != jobs:
            raise ValueError("not every job has reached Parquet")
        settle(database)
        heading(f"SQL on {jobs:,} jobs in Parquet")
        durations(bench, url, database, config, jobs, "in Parquet")
