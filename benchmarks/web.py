"""Times every page and API list that scans no payloads, on a small archive and on a large one."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from fastapi.testclient import TestClient

from afterwork import App
from afterwork.model.ids import new_id
from afterwork.model.instants import DAY, SECOND
from afterwork.store import activity, logs
from afterwork.web import create_app
from benchmarks import history
from workload import payloads

SIZES = (20_000, 2_000_000)
JOBS_A_DAY = 10_000
LIVE_JOBS = 2000
ROUNDS = 25
TOKEN = "only-for-this-benchmark"
QUEUES = ("emails", "webhooks", "reports")

# {oldest} is the id of the first job ever, and {middle} that of one halfway through the archive. {live} is
# a job that is not archived yet, and {line} the log line in the middle.
PATHS = (
    *("/", "/queues", "/schedules", "/archive", "/holds", "/journal", "/logs", "/failures"),
    *("/jobs", "/jobs?archived=yes", "/jobs?queue=emails&archived=yes", "/jobs?status=dead", "/jobs?status=running"),
    *("/jobs?status=cancelled", "/jobs?after={middle}", "/jobs/{oldest}", "/schedules?status=terminated"),
    *("/?last=7d", "/tasks", "/tasks?last=7d", "/workers", "/logs?after={line}", "/logs?before={line}"),
    *("/jobs?before={middle}", "/jobs/{middle}", "/jobs/{live}", "/api/tasks", "/api/workers", "/api/logs"),
    *("/batches", "/batches/{batch}", "/jobs/{waiting}", "/batches?unfinished=yes", "/find?q={short}"),
    *("/api/jobs", "/api/jobs/{oldest}", "/api/archive/jobs", "/api/archive/jobs?after={middle}"),
    *("/api/archive/stats", "/api/journal", "/api/queues", "/api/status", "/health", "/metrics"),
)


def run(url_factory: Callable[[], str], sizes: Sequence[int] = SIZES) -> dict[str, list[float]]:
    """Prints, and returns, each path's median milliseconds at each size. `url_factory` makes an empty database."""
    with ExitStack() as stack:
        sites = []
        for size in sizes:
            app = stack.enter_context(App(url_factory()))
            ids = _fill(app, size)
            client = TestClient(create_app(app, token=TOKEN), headers={"Authorization": f"Bearer {TOKEN}"})
            sites.append((stack.enter_context(client), ids))
        print(f"{'median ms, by archived jobs':<36}{''.join(f'{size:>12,}' for size in sizes)}{'ratio':>8}")
        medians = {}
        for path in PATHS:
            # The sizes take turns, so that a busy moment on the machine slows them alike.
            rounds = [[_time(client, path.format(**ids)) for client, ids in sites] for _ in range(ROUNDS)]
            times = medians[path] = [statistics.median(column) for column in zip(*rounds, strict=True)]
            print(f"{path:<36}{''.join(f'{ms:>12.1f}' for ms in times)}{times[-1] / times[0]:>8.2f}")
        return medians


def _time(client: TestClient, path: str) -> float:
    started = time.perf_counter()
    client.get(path).raise_for_status()
    return (time.perf_counter() - started) * 1000


def _fill(app: App, size: int) -> dict[str, str]:
    """Both archives grow at one rate, so the larger one is the longer history."""
    app.migrate()
    batches = [payloads(1000)] * (size // 1000)
    ids = history.add_archived(app, batches, step=DAY // JOBS_A_DAY, queues=QUEUES, dead_share=0.01)
    history.add_finished(app, LIVE_JOBS)
    _add_counts(app)
    found = {"oldest": ids[0], "middle": ids[len(ids) // 2], "live": str(app.jobs.list(archived=False, limit=1)[0].id)}
    return found | {"short": ids[0][-8:], "line": _add_logs(app, size // 10)} | _add_batches(app, size // 10_000)


def _add_batches(app: App, batches: int) -> dict[str, str]:
    """One for each day of history. The last has failures, and a job that waits for it."""
    task = app.task(name="member", queue="payroll", max_attempts=1)(lambda n: 1 / n)
    for _ in range(batches):
        with app.batch("payroll"):
            pass
    with app.batch("payroll") as last:
        task.using(batch=last).enqueue_many({"n": n % 10} for n in range(100))
    waiting = task.using(after=last).enqueue(1)
    app.run_worker(drain=True)
    return {"batch": str(last.id), "waiting": str(waiting.id)}


def _add_counts(app: App) -> None:
    """Those of the last eight days, which is all that is kept however long the history."""
    calls, now, hour = payloads(JOBS_A_DAY // 24), app.clock.micros(), DAY // 24
    for start in range(now - activity.KEPT, now, hour):
        tally = activity.Tally()
        tally.count(history.records(calls, start, hour // len(calls), QUEUES, dead_share=0.01))
        app.context.db.write(partial(activity.add, tally=tally, now=start + hour))


def _add_logs(app: App, lines: int) -> str:
    now = app.clock.micros()
    rows = [(new_id(), now - n * SECOND, logging.WARNING, "job", f"Line {n}", None) for n in range(lines)]
    app.context.db.write(partial(logs.add, rows=rows))
    return rows[lines // 2][0]


def measure(bench) -> None:
    run(bench.server("postgresql").new_database, (SIZES[0], max(SIZES[0], bench.size(SIZES[1]))))
