"""Times what other queues, schedules and distance add to a job that has nothing to do with them."""

import logging
import threading
import time
from contextlib import contextmanager

import psutil

from afterwork import App
from benchmarks.harness import number, seconds
from proxy import Proxy
from support import fill_queues, running_worker, wait_until


def _app(url, body=lambda: None):
    app = App(url)
    app.migrate()
    return app, app.task(name="work")(body)


def _names(queues):
    return [f"q{n}" for n in range(queues)]


@contextmanager
def _far(url, round_trip, body):
    with Proxy(url, round_trip) as proxy, _app(proxy.url, body)[0] as app:
        yield app


def _first_start(url, round_trip, **options):
    """In milliseconds from the start of a worker."""
    started = threading.Event()
    with _far(url, round_trip, started.set) as far:
        began = time.perf_counter()
        with running_worker(far, **options):
            started.wait()
            return (time.perf_counter() - began) * 1000


def _distant_rate(app, work, url):
    app.queues.limit("default", rate="100/s")
    work.enqueue_many([{}] * 500)
    starts = []
    with _far(url, 0.02, lambda: starts.append(time.perf_counter())) as far:
        far.run_worker(drain=True)
    return (len(starts) - 1) / (starts[-1] - starts[0])


def _drain_beside(limited):
    def drain(app, work, url):
        for n in range(limited):
            app.queues.limit(f"q{n}", rate="1/h")
        fill_queues(app, work, _names(limited), jobs=5)
        with running_worker(app):
            wait_until(lambda: app.jobs.count(status="completed") == limited)
            app.queues.pause("default")
            last = work.enqueue_many([{}] * 50_000)[-1]
            return 50_000 / seconds(lambda: (app.queues.resume("default"), app.jobs.result(last)))

    return drain


def _urgent_among_queues(app, work, url):
    started = threading.Event()
    urgent = app.task(name="urgent", queue="urgent", priority=1)(lambda: started.set())
    fill_queues(app, app.task(name="slow")(lambda: time.sleep(0.01)), _names(10_000), jobs=2)
    with running_worker(app):
        time.sleep(2)
        return seconds(lambda: (urgent.enqueue(), started.wait())) * 1000


def _beside_unserved_queues(app, work, url):
    fill_queues(app, work, _names(2000))
    work.enqueue()
    return _first_start(url, 0.002, queues=["default"])


def _beside_overdue_schedules(app, work, url):
    app.clock.set("2d ago")
    for n in range(600):
        app.schedules.create(work, "@daily", name=f"s{n}")
    return _first_start(url, 0.005)


def _idle_beside_unknown_jobs(app, work, url):
    def cpu_seconds():
        ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in ours)

    with App(url) as other:
        other.task(name="unknown")(lambda: None).enqueue_many([{}] * 60_000)
    with running_worker(app):
        time.sleep(3)
        before = cpu_seconds()
        time.sleep(10)
        return (cpu_seconds() - before) * 10


_CASES = {
    "A rate of 100/s, 20 ms from the database, jobs/s": _distant_rate,
    "Drain, jobs/s": _drain_beside(0),
    "The same while 200 rate-limited queues wait": _drain_beside(200),
    "An urgent job among 10,000 busy queues starts, ms": _urgent_among_queues,
    "A new worker's first job beside 2,000 queues of others, 2 ms away, ms": _beside_unserved_queues,
    "The same with 600 overdue schedules, 5 ms away, ms": _beside_overdue_schedules,
    "Idle beside 60,000 jobs of an unknown task, worker and server, % of a core": _idle_beside_unknown_jobs,
}


def measure(bench):
    def run(case, kind):
        with bench.database(kind) as url:
            app, work = _app(url)
            with app:
                return number(case(app, work, url))

    logging.getLogger("afterwork").setLevel(logging.ERROR)
    kinds = [kind for kind in bench.kinds if kind != "sqlite"]
    print(f"\nLimits and neighbours\n\n| | {' | '.join(kinds)} |\n|---|{'--:|' * len(kinds)}")
    for name, case in _CASES.items():
        print(f"| {name} | {' | '.join(run(case, kind) for kind in kinds)} |", flush=True)
