"""Quick jobs with a timeout go to a child several at a time. None may run twice, or pay for another."""

import logging
import os
import random
import threading
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from afterwork import current_job
from afterwork.worker.executors import child, followers
from afterwork.worker.state import WorkerState
from samples.write import KEY
from support import outcomes, running_worker, wait_until


@pytest.fixture
def sent_along(monkeypatch):
    """The numbers of the jobs that went as followers. Every task counts as quick, however busy the machine is."""
    sent, take = [], followers.Followers.take

    def noting(self, first):
        jobs = take(self, first)
        sent.extend(job.payload["n"] for job in jobs)
        return jobs

    monkeypatch.setattr(followers.Followers, "take", noting)
    monkeypatch.setattr(followers, "_QUICK", 10**9)
    return sent


def task_of(app, timeout="60s"):
    @app.task(name="work", timeout=timeout, max_attempts=1)
    def work(n: int, does: str = ""):
        with open("runs", "a") as file:
            file.write(f"{n}\n")
        logging.getLogger("shop").warning("job %d", n)
        if does == "crash":
            os._exit(3)
        if does == "fail":
            raise ValueError(n)
        if does == "dawdle":
            time.sleep(n % 20 / 1000)
        while does == "hang" and not Path("go").exists():
            time.sleep(0.01)
        return [n, str(current_job().id)]

    return work


def runs():
    return [*map(int, Path("runs").read_text().split())] if Path("runs").exists() else []


@pytest.fixture(autouse=True)
def claims_ahead(monkeypatch):
    monkeypatch.setattr("afterwork.worker.appetite.Appetite._rate", lambda *_: 10_000)


@pytest.mark.parametrize("window", [0, 0.002, 0.01, 30])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_each_job_runs_once_and_keeps_its_own_outcome(sqlite_app, sent_along, monkeypatch, window, concurrency):
    monkeypatch.setattr(followers, "_WINDOW", window)
    deeds = random.Random(1).choices(["", "fail", "dawdle", "crash"], [85, 7, 6, 2], k=400)
    ids = task_of(sqlite_app).enqueue_many({"n": n, "does": does} for n, does in enumerate(deeds))
    sqlite_app.run_worker(drain=True, concurrency=concurrency, lease="10m")
    assert sent_along and Counter(runs()) == Counter(range(400))
    jobs = {job.id: job for job in sqlite_app.jobs.find()}
    for n, job in enumerate(map(jobs.get, ids)):
        [attempt] = job.attempts
        error = {"fail": f"ValueError: {n}", "crash": "The task's process exited with status 3."}.get(deeds[n])
        assert (attempt.error, job.result) == (error, None if error else [n, str(job.id)])
        assert [line.message for line in attempt.logs] == [f"job {n}"]
        assert attempt.started_at <= attempt.logs[0].at <= attempt.finished_at


def test_one_slot_keeps_the_order_though_followers_are_put_back(sqlite_app, sent_along, monkeypatch):
    monkeypatch.setattr("afterwork.worker.leases._LONGEST_WAIT", 600)
    task_of(sqlite_app).enqueue_many({"n": n, "does": "dawdle" if n % 20 == 19 else ""} for n in range(200))
    sqlite_app.run_worker(drain=True, concurrency=1)
    assert runs() == list(range(200)) and len(sent_along) > len(set(sent_along))


@pytest.mark.parametrize("end", ["released", "cancelled", "timed_out"])
def test_a_long_job_holds_up_no_follower_and_is_stopped_alone(sqlite_app, sent_along, end):
    task = task_of(sqlite_app, "5s" if end == "timed_out" else "60s")
    ids = task.enqueue_many({"n": n, "does": "hang" if n == 300 else ""} for n in range(600))
    with running_worker(sqlite_app, concurrency=2):
        wait_until(lambda: sqlite_app.jobs.count(status="completed") == 599)
        if end == "released":
            Path("go").touch()
        elif end == "cancelled":
            sqlite_app.jobs.cancel(ids[300])
        job = sqlite_app.jobs.wait(ids[300], timeout="60s")
        for later in task.enqueue_many({"n": n} for n in range(600, 700)):
            assert sqlite_app.jobs.wait(later, timeout="60s").status == "completed"
    assert outcomes(sqlite_app, job) == ["completed" if end == "released" else end]
    assert sent_along and Counter(runs()) == Counter(range(700))


def test_a_shutdown_gives_back_the_followers_that_have_not_started(sqlite_app, sent_along, monkeypatch):
    monkeypatch.setattr(followers, "_WINDOW", 2)
    monkeypatch.setattr("afterwork.worker.leases._LONGEST_WAIT", 600)
    task_of(sqlite_app).enqueue_many({"n": n, "does": "hang" if n == 10 else ""} for n in range(100))
    with running_worker(sqlite_app, concurrency=1, shutdown_timeout="3s"):
        wait_until(lambda: 10 in runs())
    assert runs() == list(range(11)) and 11 in sent_along
    left = [[one.outcome for one in job.attempts] for job in sqlite_app.jobs.find(status="pending")]
    assert left == [["interrupted"]] + [[]] * 89


@pytest.mark.parametrize("options", [{"timeout": "0.9s"}, {"timeout": "60s", "encrypt": True}])
def test_encrypted_jobs_and_those_with_a_short_timeout_go_alone(make_app, new_database, sent_along, options):
    app = make_app(new_database("sqlite"), keys=KEY)
    app.task(name="work", **options)(lambda n: n).enqueue_many({"n": n} for n in range(50))
    app.run_worker(drain=True, concurrency=1)
    assert [job.result for job in app.jobs.find()] == list(range(50)) and not sent_along


@pytest.fixture
def on_log():
    """Gives the tasks' logger a handler in the worker. It holds no lock, so it stops only the thread that calls it."""
    handler, logger = logging.Handler(), logging.getLogger("shop")
    logger.addHandler(handler)
    yield lambda handle: setattr(handler, "handle", handle)
    logger.removeHandler(handler)


def test_a_long_job_whose_log_handler_blocks_holds_up_no_follower(sqlite_app, sent_along, on_log):
    on_log(lambda record: record.msg == "job 300" and wait_until(Path("go").exists, 120))
    task_of(sqlite_app).enqueue_many({"n": n, "does": "hang" if n == 300 else ""} for n in range(600))
    with running_worker(sqlite_app, concurrency=2):
        try:
            wait_until(lambda: sqlite_app.jobs.count(status="completed") == 599)
        finally:
            Path("go").touch()
    assert sent_along and Counter(runs()) == Counter(range(600))


def test_a_cancel_does_not_wait_for_the_jobs_log_records_to_be_handled(sqlite_app, sent_along, on_log):
    handled = []

    @sqlite_app.task(timeout="60s")
    def work(n: int):
        if n == 10:
            for line in range(50):
                logging.getLogger("shop").warning("line %d", line)
            Path("logged").touch()
            time.sleep(60)

    def handle(record):
        handled.append(record.msg)
        if len(handled) == 1:
            wait_until(Path("logged").exists)
            sqlite_app.jobs.cancel(current_job().id)
            wait_until(lambda: current_job().should_stop)

    on_log(handle)
    ids = work.enqueue_many({"n": n} for n in range(100))
    sqlite_app.run_worker(drain=True, concurrency=1)
    assert sent_along and handled == ["line 0"] and outcomes(sqlite_app, sqlite_app.jobs.get(ids[10])) == ["cancelled"]


def test_jobs_whose_log_records_are_slow_to_handle_go_alone(sqlite_app, sent_along, on_log):
    """Or the child would run far ahead of the thread that watches its timeouts."""
    on_log(lambda _: time.sleep(0.02))
    task_of(sqlite_app).enqueue_many({"n": n} for n in range(20))
    sqlite_app.run_worker(drain=True, concurrency=1)
    assert runs() == list(range(20)) and not sent_along


def test_a_large_job_reaches_a_child_that_waits_to_send(sqlite_app, sent_along, monkeypatch):
    """A thread fills the socket just before the child says that it is too late for the followers."""

    def flood_first():
        threading.Thread(target=logging.getLogger("shop").warning, args=["x" * 5_000_000]).start()
        time.sleep(0.3)
        return time.monotonic()

    @sqlite_app.task(timeout="60s")
    def work(n: int, text: str = ""):
        time.sleep(0.05 * (n == 1))
        return len(text)

    def put_back_behind_a_large_job(self, entries):
        entries = [(turn + 10**9, place, job) for turn, place, job in entries]
        put_back(self, entries)

    put_back = WorkerState.put_back
    monkeypatch.setattr(WorkerState, "put_back", put_back_behind_a_large_job)
    monkeypatch.setattr("afterwork.worker.leases._LONGEST_WAIT", 600)
    monkeypatch.setattr(child, "time", SimpleNamespace(monotonic=flood_first))
    work.enqueue_many([{"n": 0}, {"n": 1}, {"n": 2}, {"n": 3, "text": "x" * 900_000}])
    with running_worker(sqlite_app, concurrency=1, shutdown_timeout="1s"):
        wait_until(lambda: sqlite_app.jobs.count(status="completed") == 4)
    assert sent_along


def test_only_jobs_of_quick_timed_tasks_follow(sqlite_app, sent_along):
    def note(n: int):
        with open("runs", "a") as file:
            file.write(f"{n}\n")

    async def note_on_loop(n: int):
        note(n)

    timed = sqlite_app.task(name="timed", timeout="60s")(note)
    others = sqlite_app.task(name="plain")(note), sqlite_app.task(name="async", timeout="60s")(note_on_loop)
    for n in range(100):
        (timed if n % 5 else others[n % 2]).enqueue(n=n)
    sqlite_app.run_worker(drain=True, concurrency=1)
    assert Counter(runs()) == Counter(range(100)) and sent_along and all(n % 5 for n in sent_along)
