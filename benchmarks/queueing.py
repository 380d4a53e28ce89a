"""Enqueueing and draining, beside the peers."""

from contextlib import nullcontext
from functools import partial

from benchmarks import baselines, chart
from benchmarks.harness import heading, result_of, row, run, start
from proxy import Proxy


def drain(bench, contender, kind, operation, jobs, round_trip=0):
    with bench.database(kind) as url:
        run(contender, "set_up", url)
        bulk = run(contender, "bulk", url, jobs)
        if kind == "postgresql":
            with baselines.connect(url) as database:
                database.execute("VACUUM ANALYZE")  # PgQueuer drains at little over half its rate without it
        with Proxy(url, round_trip) if round_trip else nullcontext() as proxy:
            return {"bulk": bulk, "drain": run(contender, operation, proxy.url if proxy else url, jobs)}


def enqueue(bench, contender, operations):
    figures = {}
    for operation in operations:
        with bench.database() as url:
            run(contender, "set_up", url)
            worker = start(contender, operation, url, bench.size(30_000 if operation == "concurrent" else 10_000))
            if operation == "latency":
                run(contender, "ping", url)
            figures[operation] = result_of(worker)
    return figures


def measure(bench):
    jobs = bench.size(200_000)
    drains = {
        "async": ("afterwork", "postgresql", "drain", jobs),
        "pgqueuer": ("pgqueuer", "postgresql", "drain", jobs),
        "sync": ("afterwork", "postgresql", "drain_sync", jobs),
        "procrastinate": ("procrastinate", "postgresql", "drain", jobs // 50),
        "sqlite async": ("afterwork", "sqlite", "drain", jobs),
        "huey": ("huey", "sqlite", "drain", jobs // 10),
        "sqlite sync": ("afterwork", "sqlite", "drain_sync", jobs),
        "mariadb": ("afterwork", "mysql", "drain", jobs),
    }
    m = bench.medians({name: partial(drain, bench, *how) for name, how in drains.items()})
    heading("Queueing, in jobs/s")
    for work, ours, beside, theirs, target in [
        ("Drain, async tasks, PostgreSQL", "async", "PgQueuer", "pgqueuer", 2),
        ("Drain, async tasks, PostgreSQL", "async", "Procrastinate", "procrastinate", None),
        ("Drain, sync tasks, PostgreSQL", "sync", "PgQueuer, async", "pgqueuer", 1),
        ("Drain, async tasks, SQLite", "sqlite async", "huey", "huey", 5),
        ("Drain, sync tasks, SQLite", "sqlite sync", "huey", "huey", 2.5),
        ("Drain, async tasks, MariaDB", "mariadb", "Afterwork on PostgreSQL", "async", 0.6),
    ]:
        row(work, m[ours, "drain"], beside, m[theirs, "drain"], target)
    row("Bulk enqueue", m["async", "bulk"], "PgQueuer", m["pgqueuer", "bulk"], 3)
    shared = ("single", "concurrent", "latency")
    e = bench.medians(
        {
            "ours": partial(enqueue, bench, "afterwork", (*shared, "single_async")),
            "theirs": partial(enqueue, bench, "pgqueuer", shared),
        }
    )
    row("Single enqueue, sequential", e["ours", "single"], "PgQueuer", e["theirs", "single"], 1.2)
    row("Single enqueue, sequential, awaited", e["ours", "single_async"], "PgQueuer", e["theirs", "single"], 1.2)
    row("Single enqueue from 100 coroutines", e["ours", "concurrent"], "PgQueuer", e["theirs", "concurrent"], 2)
    latencies = e["ours", "latency"], "PgQueuer", e["theirs", "latency"]
    row("Enqueue to start, idle worker", *latencies, 1, unit=" ms", lower_is_better=True)
    chart.draw(
        {
            "Drain on PostgreSQL": {
                "Afterwork": m["async", "drain"],
                "PgQueuer": m["pgqueuer", "drain"],
                "Procrastinate": m["procrastinate", "drain"],
            },
            "Drain on SQLite": {"Afterwork": m["sqlite async", "drain"], "huey": m["huey", "drain"]},
            "Bulk enqueue": {"Afterwork": m["async", "bulk"], "PgQueuer": m["pgqueuer", "bulk"]},
            "Enqueue from 100 coroutines": {
                "Afterwork": e["ours", "concurrent"],
                "PgQueuer": e["theirs", "concurrent"],
            },
        }
    )


def measure_idle(bench):
    print("\nAn idle worker\n\n| Database | Enqueue to start, median | CPU of the worker |\n|---|--:|--:|")
    for kind in bench.kinds:
        with bench.database(kind) as url:
            run("afterwork", "set_up", url)
            worker = start("afterwork", "latency", url)
            run("afterwork", "ping", url)
            print(f"| {kind} | {result_of(worker):.1f} ms | {run('afterwork', 'idle', url):.1f}% |", flush=True)
