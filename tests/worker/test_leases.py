"""Leases tell a death from a stall and from a shutdown."""

import asyncio
import threading
import time
from contextlib import ExitStack

import pytest
from sqlalchemy import text

from afterwork import current_job
from proxy import Proxy
from support import count, other_session, outcomes, running_worker, sql, table_locked, wait_until

on_servers = pytest.mark.parametrize("kind", ["postgresql", "mysql"])


@pytest.mark.parametrize("mode", ["ACCESS EXCLUSIVE", "SHARE"])
def test_a_table_lock_longer_than_the_lease_doubles_no_job(app, mode):
    release, runs = threading.Event(), []

    @app.task
    def work(n: int):
        runs.append(n)
        release.wait(60)

    work.enqueue_many({"n": n} for n in range(5))
    with ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(running_worker(app, lease="1s", concurrency=3))
        wait_until(lambda: len(runs) == 5)
        with table_locked(app, "jobs", mode):
            time.sleep(4.5)
        time.sleep(1)
        release.set()
    assert sorted(runs) == [*range(5)] and {len(job.attempts) for job in app.jobs.find()} == {1}


@on_servers
def test_one_locked_row_holds_up_no_other_outcome_and_is_not_rescued(app):
    gates, runs = [threading.Event(), threading.Event()], []

    @app.task
    def work(n: int):
        runs.append(n)
        gates[n].wait(60)

    first, second = work.enqueue(0), work.enqueue(1)
    with running_worker(app, lease="1s"), running_worker(app, lease="1s"):
        wait_until(lambda: len(runs) == 2)
        with other_session(app) as session:
            session.execute(text(f"SELECT 1 FROM afterwork_jobs WHERE id = '{first.id}' FOR UPDATE"))
            gates[0].set()
            time.sleep(4.5)
            gates[1].set()
            app.jobs.wait(second.id, "30s")
        app.jobs.wait(first.id, "30s")
    assert (outcomes(app, first), sorted(runs)) == (["completed"], [0, 1])


@on_servers
@pytest.mark.parametrize(
    ("style", "promise"), [("async", "unique_key"), ("thread", "concurrency"), ("child", "unique_key")]
)
def test_a_job_that_must_run_alone_stops_when_its_worker_is_cut_off(make_app, url, style, promise):
    def beat():
        with open("beats", "a") as beats:
            beats.write(str(current_job().attempt))

    def sync():
        while current_job().attempt == 1:
            beat(), time.sleep(0.02)
        for _ in range(20):
            beat(), time.sleep(0.02)

    async def concurrent():
        while current_job().attempt == 1:
            beat(), await asyncio.sleep(0.02)
        await asyncio.to_thread(sync)

    def beats():
        with open("beats", "a+") as file:
            return file.seek(0) or file.read()

    options = {"name": "work", "timeout": "100s" if style == "child" else None}
    with Proxy(url) as proxy:
        app, far = make_app(url), make_app(proxy.url)
        work, _ = (one.task(**options)(concurrent if style == "async" else sync) for one in (app, far))
        app.queues.limit("default", concurrency=1 if promise == "concurrency" else None)
        job = work.using(unique_key="only" if promise == "unique_key" else None).enqueue()
        with running_worker(far, lease="1s", shutdown_timeout="0s"):
            wait_until(beats)
            proxy.held.add("requests")
            with running_worker(app, lease="1s"):
                try:
                    app.jobs.wait(job.id, "90s")
                finally:
                    proxy.held.clear()
        far.close()
    assert outcomes(app, job) == ["lost", "completed"] and beats().lstrip("1") == "2" * 20


def test_deploys_during_long_sync_jobs_cost_nothing(app):
    release, starts = threading.Event(), []

    @app.task(max_attempts=1)
    def long(blocks: bool):
        starts.append(blocks)
        while not release.wait(100 if blocks else 0.01):
            pass

    jobs = [long.enqueue(blocks) for blocks in (True, True, False)]
    for deploy in range(1, 4):
        with running_worker(app, lease="1s", shutdown_timeout="0s"):
            wait_until(lambda: len(starts) == 3 * deploy)  # noqa: B023
    release.set()
    app.run_worker(drain=True, lease="1s")
    assert [outcomes(app, job) for job in jobs] == [["interrupted"] * 3 + ["completed"]] * 3


def test_a_lost_attempt_is_counted_and_logged_with_its_rescue(app, monkeypatch):
    job = app.task(lambda: None).enqueue()
    claimed = "state = 2, claim_token = 1, worker = 'gone', claimed_at = created_at, lease_until = 0"
    sql(app, f"UPDATE afterwork_jobs SET {claimed}")
    monkeypatch.setattr(type(app.context.log), "flush", lambda _: None)  # as if this worker died next
    with running_worker(app, role="coordinator"):
        wait_until(lambda: outcomes(app, job) == ["lost"])
        assert [(one.outcome, one.attempts) for one in app.monitor.durations()] == [("lost", 1)]
        assert [line.job_id for line in app.monitor.logs(source="job")] == [job.id]


@on_servers
def test_a_worker_whose_writes_stall_stops_starting_jobs(app):
    ran = []

    @app.task
    def report():
        ran.append(1)
        return "x" * 900_000

    with running_worker(app, concurrency=4):
        with table_locked(app, "finished"):
            report.enqueue_many([{}] * 120)
            wait_until(lambda: len(ran) > 60)
            time.sleep(3)
            assert len(ran) < 85
        wait_until(lambda: count(app, "jobs") == 0, 90)
    assert len(ran) == 120
