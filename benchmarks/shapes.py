"""Jobs shaped like real work, beside the queues that a user would pick instead.

Every contender has one worker and acknowledges a job only after it ran. The slower ones get fewer jobs, so that
each takes a few seconds. The peers' Redis does not sync, which favours them; PostgreSQL syncs every commit.
"""

from functools import partial

from benchmarks.harness import heading, row, run
from benchmarks.queueing import drain

JOBS = 200_000
# Each peer's name, server and share of the jobs.
PEERS = {
    "pgqueuer": ("PgQueuer", "postgresql", 1),
    "oban": ("Oban", "postgresql", 1 / 20),
    "taskiq": ("Taskiq", "unsynced redis", 1 / 25),
    "dramatiq": ("Dramatiq", "unsynced redis", 1 / 40),
    "celery": ("Celery", "unsynced redis", 1 / 64),
}
DISTANCES = (2, 20)  # in milliseconds, there and back


def measure(bench):
    def contender(name, operation, distance=0):
        _, kind, share = PEERS.get(name, ("Afterwork", "postgresql", 1))
        return partial(drain, bench, name, kind, operation, bench.size(JOBS * share), distance / 1000)

    runs = [(name, operation) for operation in ("drain", "real") for name in ("afterwork", *PEERS)]
    runs += [("afterwork", "timed"), ("afterwork", "timed_alone"), ("celery", "timed")]
    runs += [("afterwork", "failing"), ("afterwork", "retrying")]
    runs += [(name, "drain", distance) for distance in DISTANCES for name in ("afterwork", "pgqueuer")]
    m = bench.medians({how: contender(*how) for how in runs} | {"unique": partial(_unique, bench)})

    def rate(*how):
        return m[how, "drain"]

    heading("Real work on PostgreSQL, in jobs/s")
    for work, operation in [("Empty tasks", "drain"), ("Wait 5 ms, log a line, return a result", "real")]:
        for name, (title, _, _) in PEERS.items():
            row(work, rate("afterwork", operation), title, rate(name, operation), 2)
    for work, operation in [("Empty sync tasks with a timeout", "timed"), ("The same, one at a time", "timed_alone")]:
        row(work, rate("afterwork", operation), "Celery", rate("celery", "timed"), 3)
    for work, operation in [("Every job fails for good", "failing"), ("Every job fails, to be retried", "retrying")]:
        row(work, rate("afterwork", operation), "Our empty tasks", rate("afterwork", "drain"), 0.5)
    for distance in DISTANCES:
        ours, theirs = rate("afterwork", "drain", distance), rate("pgqueuer", "drain", distance)
        row(f"Empty tasks, {distance} ms to the database and back", ours, "PgQueuer", theirs, 2)
    row("Bulk enqueue with unique keys", m["unique", "bulk"], "Without keys", m[("afterwork", "drain"), "bulk"], 0.5)


def _unique(bench):
    with bench.database() as url:
        run("afterwork", "set_up", url)
        return {"bulk": run("afterwork", "bulk_unique", url, bench.size(JOBS))}
