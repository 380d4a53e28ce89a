"""Batches, keys and chains, beside our own plain jobs and the peers. Each figure covers the enqueue and the drain."""

from functools import partial

from benchmarks.harness import heading, result_of, row, run, start


def _whole(bench, contender, kind, operation, jobs):
    with bench.database(kind) as url:
        run(contender, "set_up", url)
        return {"figure": run(contender, operation, url, jobs)}


def _beside_full_key(bench, backlog, jobs):
    with bench.database() as url:
        run("afterwork", "set_up", url)
        run("afterwork", "fill_key", url, backlog)
        return {"figure": run("afterwork", "keys", url, jobs)}


def _latency(bench):
    with bench.database() as url:
        run("afterwork", "set_up", url)
        worker = start("afterwork", "latency", url)
        run("afterwork", "ping", url)
        return {"figure": result_of(worker)}


def measure(bench):
    jobs, few = bench.size(100_000), bench.size(5000)
    runs = {name: ("afterwork", "postgresql", name, jobs) for name in ("plain", "batch", "keys", "ordered")}
    runs |= {
        "chain": ("afterwork", "postgresql", "chain", 1000),
        "celery": ("celery", "redis", "batch", few),
        "dbos": ("dbos", "postgresql", "batch", few // 2),
        "procrastinate": ("procrastinate", "postgresql", "ordered", few),
    }
    contenders = {name: partial(_whole, bench, *how) for name, how in runs.items()}
    contenders["beside"] = partial(_beside_full_key, bench, bench.size(1_000_000), jobs)
    contenders["latency"] = partial(_latency, bench)
    m = {name: figure for (name, _), figure in bench.medians(contenders).items()}
    heading("Batches and keys on PostgreSQL, enqueued and drained, in jobs/s")
    batch, keys, ordered = f"A batch of {jobs:,} with a follow-up", "1,000 keys, concurrency 2", "1,000 keys, ordered"
    for work, ours, beside, theirs, target in [
        (batch, "batch", "Plain jobs", "plain", 0.7),
        (batch, "batch", "A Celery chord on Redis", "celery", 50),
        (batch, "batch", "DBOS", "dbos", 50),
        (keys, "keys", "Plain jobs", "plain", 0.4),
        (keys, "keys", "Procrastinate's locks", "procrastinate", 15),
        (ordered, "ordered", "Plain jobs", "plain", 0.4),
        (ordered, "ordered", "Procrastinate's locks", "procrastinate", 15),
        (f"{keys}, beside a full key with {bench.size(1_000_000):,} jobs", "beside", "Without it", "keys", 0.9),
    ]:
        row(work, m[ours], beside, m[theirs], target)
    row(
        "One step of a chain of 1,000",
        m["chain"],
        "Enqueue to start",
        m["latency"],
        0.5,
        unit=" ms",
        lower_is_better=True,
    )
