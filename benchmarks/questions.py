"""Counts, searches and SQL over a long history, beside SQL on the same jobs as plain rows in PostgreSQL."""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from afterwork import App, ArchivalPolicy
from afterwork.model.instants import DAY, SECOND
from afterwork.store import finished
from benchmarks import baselines, history
from benchmarks.harness import heading, median_seconds, row, seconds
from workload import orders

_BATCH = 1000
_TASKS = [f"shop.{what}.{how}" for what in ("orders", "mail", "stock", "billing") for how in ("make", "send", "sync")]
_P95 = "SELECT task, {}(duration, 0.95) AS p95 FROM attempts GROUP BY task"
_THEIR_P95 = (
    "SELECT task, percentile_cont(0.95) WITHIN GROUP (ORDER BY finished_at - started_at) FROM jobs GROUP BY task"
)
_PEAK = """import atexit, sys, afterwork.cli
peak = lambda: next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM'))
atexit.register(lambda: print(peak(), file=sys.stderr))
afterwork.cli.main()"""


def load(app, database, jobs):
    """The same jobs, as our finished rows and as plain ones. Returns the payload of one."""
    step = SECOND // 10
    start = app.clock.micros() - DAY - jobs * step
    baselines.create(database)
    for first in range(0, jobs, _BATCH):
        calls = orders(_BATCH, first)
        batch = history.records(calls, start + first * step, step, tasks=_TASKS, dead_share=0.01)
        for record, call in zip(batch, calls, strict=True):
            record.tags = (f"customer:{call['customer']['id']}",)
        app.context.db.write(partial(finished.add, records=batch))
        baselines.add_records(database, batch)
    database.execute("VACUUM ANALYZE")
    return orders(_BATCH, jobs // 2 // _BATCH * _BATCH)[500]


def compare(database, work, ours, query, target=None, *values, size=len):
    """Both must give as much."""

    def theirs():
        return database.execute(query, values or None).fetchall()

    found = ours()
    if not 0 < (len(found) if size is len else found) == size(theirs()):
        raise ValueError(f"the two answers differ: {work}")
    times = [1000 * median_seconds(one, 3) for one in (ours, theirs)]
    row(
        work.format(len(found) if size is len else found),
        times[0],
        "plain rows",
        times[1],
        target,
        unit=" ms",
        lower_is_better=True,
    )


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
    for name, column in (("Bloom filters of values", "value_bloom"), ("Tallies of tasks", "tasks"), ("Bodies", None)):
        size = f"octet_length({column})" if column else "stored_bytes"
        total = database.execute(f"SELECT sum({size}) FROM afterwork_segments").fetchone()[0]
        yield f"| {name} | {total / jobs:.1f} |"


def measure(bench):
    jobs = bench.size(2_000_000) // _BATCH * _BATCH
    with (
        bench.database() as url,
        App(url) as app,
        baselines.connect(url) as database,
        tempfile.TemporaryDirectory() as folder,
    ):
        app.migrate()
        order, config = load(app, database, jobs), Path(folder, "afterwork.toml")
        config.touch()
        theirs = jobs / median_seconds(lambda: database.execute(_THEIR_P95).fetchall(), 3)

        def durations(state, functions=("approx_quantile",)):
            for function in functions:
                took, peak = sorted(p95(url, config, function) for _ in range(3))[1]
                verdict = "" if jobs / took >= 400_000 else ", missed"
                row(f"p95 by task, `{function}`, {state}, jobs/s (400,000{verdict})", jobs / took, "plain rows", theirs)
                tenth = p95(url, config, function, "--finished-after", f"{DAY // SECOND + jobs // 100}s ago")[1]
                row("Its peak memory", peak, "a tenth of the jobs", tenth, unit=" MB", lower_is_better=True)

        heading(f"Questions about {jobs:,} jobs")
        counts(app, database, "finished", 0.7)
        searches(app, database, order, "finished", None)
        durations("finished")
        archiving = seconds(lambda: app.archive.run(policy=ArchivalPolicy(archive_after="0s")))
        summing = seconds(app.archive.run_scheduled_pass)
        database.execute("VACUUM ANALYZE")
        counts(app, database, "archived", 5)
        searches(app, database, order, "archived", 2)
        tag, query = order["customer"]["id"], "SELECT * FROM jobs WHERE payload #>> '{customer,id}' = %s"
        compare(database, "A rare tag, archived", partial(app.jobs.list, tag=f"customer:{tag}"), query, 20, str(tag))
        durations("archived", ("approx_quantile", "quantile_cont"))
        sizes = [*bytes_added(database, jobs)]
        config.write_text(f'[archive]\ntarget = "cold"\n[tiers.cold]\nurl = "{Path(folder, "cold").as_uri()}"\n')
        for words in (["migrate"], ["archive", "pass"]):
            line = [sys.executable, "-m", "afterwork", *words, "-u", url, "--config", config]
            subprocess.run(line, check=True, capture_output=True)
        if app.archive.stats().by_tier["cold"].jobs_archived != jobs:
            raise ValueError("not every job has reached Parquet")
        durations("in Parquet")
    print("\n| Stored | Bytes for each job |\n|---|--:|", *sizes, sep="\n")
    print(f"\nArchiving took {archiving / jobs * 1e6:.1f} µs a job, and summaries {summing / jobs * 1e6:.1f} µs.")
