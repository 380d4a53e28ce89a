"""A worker inside the test's own process."""

import asyncio
import contextvars
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from afterwork import Backoff, Conflict, Fail, JobFailed, Retry, current_job
from afterwork.model.record import decode_record
from afterwork.queue.lifecycle import Release, end_claims
from afterwork.worker import claimer, writer
from support import AT_ONCE, count, refuse_inserts, running_worker, sql, wait_until


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]


def test_all_five_final_statuses(app):
    @app.task(backoff="0s", max_attempts=2, timeout="0.2s")
    async def act(how: str):
        if how == "fail":
            raise Fail("no such account")
        if how == "die" or (how == "flaky" and current_job().attempt == 1):
            raise ValueError("bad")
        await asyncio.sleep(30 if how == "hang" else 0)
        return how

    jobs = {how: act.enqueue(how) for how in ("flaky", "fail", "die", "hang", "cancel")}
    app.jobs.cancel(jobs["cancel"].id)
    app.run_worker(drain=True)
    jobs = {how: app.jobs.get(job.id) for how, job in jobs.items()}
    assert {how: (job.status, outcomes(job)) for how, job in jobs.items()} == {
        "flaky": ("completed", ["failed", "completed"]),
        "fail": ("failed", ["failed"]),
        "die": ("dead", ["failed", "failed"]),
        "hang": ("timed_out", ["timed_out", "timed_out"]),
        "cancel": ("cancelled", []),
    }
    attempt = jobs["die"].attempts[1]
    assert (attempt.number, attempt.error, jobs["flaky"].result) == (2, "ValueError: bad", "flaky")
    assert 'raise ValueError("bad")' in attempt.traceback and "attempts.py" not in attempt.traceback
    assert count(app, "jobs") == 0


def test_priority_then_age_decide_the_order_across_queues(app):
    ran = []

    @app.task
    def sync(n: int):
        ran.append(n)

    @app.task(queue="other")
    async def concurrent(n: int):
        ran.append(n)

    sync.using(priority=-5).enqueue(7)
    sync.enqueue_many({"n": n} for n in (3, 4, 5))
    concurrent.using(priority=-1).enqueue(6)
    concurrent.using(priority=5).enqueue(2)
    sync.using(priority=10).enqueue(1)
    app.run_worker(drain=True, concurrency=1)
    assert ran == [1, 2, 3, 4, 5, 6, 7]


def test_jobs_that_were_given_back_keep_their_turn(app, monkeypatch):
    def slowly(database, batch, wait):
        time.sleep(0.3 * any(release.kind == "unstarted" for release in batch))
        return end_claims(database, batch, wait)

    monkeypatch.setattr(writer, "end_claims", slowly)
    ran = []

    @app.task
    def work(n: int):
        ran.append(n)
        time.sleep(0.35 * (n % 40 == 39))

    work.enqueue_many({"n": n} for n in range(200))
    app.run_worker(drain=True, concurrency=1)
    assert ran == [*range(200)]


def test_delays_and_backoff_wait_for_their_time(app):
    @app.task(backoff=Backoff.fixed("1m", "1h"), retry_on=ConnectionError)
    def call(error: str):
        raise {"net": ConnectionError(), "bug": KeyError(), "busy": Retry(after="2d")}[error]

    jobs = [call.using(delay="5m").enqueue(error) for error in ("net", "bug", "busy")]
    history = []
    for jump in ("4m", "1m", "1m", "59m", "1m", "2d"):
        app.clock.advance(jump)
        app.run_worker(drain=True)
        history.append([len(app.jobs.get(job.id).attempts) for job in jobs])
    assert history == [[0, 0, 0], [1, 1, 1], [2, 1, 1], [2, 1, 1], [3, 1, 1], [3, 1, 2]]
    assert [app.jobs.get(job.id).status for job in jobs] == ["dead", "failed", "pending"]


def test_the_default_backoff_doubles_with_jitter_up_to_an_hour():
    delay = Backoff.exponential()
    assert all(2.5 <= delay(1).total_seconds() <= 5 and 10 <= delay(3).total_seconds() <= 20 for _ in range(100))
    assert len({delay(1) for _ in range(20)}) > 1
    assert 1800 <= delay(1000).total_seconds() <= 3600


def test_an_error_with_nul_and_a_lone_surrogate_is_stored_escaped(app):
    @app.task(backoff="0s")
    def broken():
        logging.warning("log \0")
        raise ValueError("a\0b\ud800")

    job = broken.enqueue()
    app.run_worker(drain=True)
    app.archive.run(policy=AT_ONCE)
    job = app.jobs.get(job.id)
    assert (job.status, len(job.attempts), job.error) == ("dead", 3, "ValueError: a\\x00b\\ud800")
    assert job.archived and job.attempts[0].logs[0].message == "log \\x00"


def test_a_result_that_cannot_be_stored_fails_that_job_alone(app):
    @app.task
    def give(n: int):
        return {3: object(), 4: float("nan"), 5: "x" * (1 << 20), 6: "refused by the database"}.get(n, n)

    refuse_inserts(app, "finished", "record", "refused by the database")
    ids = give.enqueue_many({"n": n} for n in range(200))
    app.run_worker(drain=True)
    failed = app.jobs.list(status="failed")
    assert [job.id for job in failed] == ids[3:7]
    assert all("result cannot be stored" in job.error and len(job.attempts) == 1 for job in failed)
    assert app.jobs.count(status="completed") == 196


def test_exits_and_stray_cancellations_fail_only_their_job(sqlite_app):
    @sqlite_app.task(max_attempts=1)
    async def rude(how: str):
        if how == "cancel":
            asyncio.current_task().cancel()
            await asyncio.sleep(1)
        elif how == "exit":
            raise SystemExit(3)
        await asyncio.sleep(0)

    ids = rude.enqueue_many({"how": how} for how in ("cancel", "fine", "exit", "fine"))
    sqlite_app.run_worker(drain=True, concurrency=1)
    assert [sqlite_app.jobs.get(one).status for one in ids] == ["dead", "completed", "dead", "completed"]


def test_context_variables_never_pass_from_job_to_job(sqlite_app):
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    @sqlite_app.task
    async def concurrent(n: int):
        seen.append(tenant.get())
        tenant.set(n)
        await asyncio.sleep(0.001)
        assert (tenant.get(), current_job().payload) == (n, {"n": n})

    @sqlite_app.task
    def sync(n: int):
        seen.append(tenant.get())
        tenant.set(n)

    for task in (concurrent, sync):
        task.enqueue_many({"n": n} for n in range(30))
    sqlite_app.run_worker(drain=True, concurrency=3)
    assert (seen, sqlite_app.jobs.count(status="completed")) == ([None] * 60, 60)
    with pytest.raises(Conflict):
        current_job()


def test_concurrency_bounds_sync_and_async_jobs_together(sqlite_app):
    active, peaks = [], []

    @sqlite_app.task
    def sync():
        active.append(1)
        peaks.append(len(active))
        time.sleep(0.03)
        active.pop()

    @sqlite_app.task
    async def concurrent():
        await asyncio.to_thread(sync)

    for _ in range(15):
        sync.enqueue(), concurrent.enqueue()
    sqlite_app.run_worker(drain=True, concurrency=4)
    assert (max(peaks), len(peaks)) == (4, 30)


def test_a_sync_timeout_kills_the_work_and_what_it_started(app):
    @app.task(timeout="0.5s", backoff="0s", max_attempts=2)
    def slow():
        logging.warning("started")
        assert not any(Path(f"/proc/{old.name}").exists() for old in Path().glob("[0-9]*"))
        Path(str(os.getpid())).touch()
        subprocess.Popen(["sh", "-c", "sleep 1.2; touch late"])
        time.sleep(1.2)
        Path("late").touch()

    job = slow.enqueue()
    app.run_worker(drain=True)
    time.sleep(1.2)
    job = app.jobs.get(job.id)
    assert (job.status, outcomes(job), Path("late").exists()) == ("timed_out", ["timed_out"] * 2, False)
    assert [line.message for line in job.attempts[0].logs] == ["started"]


def test_the_child_process_is_reused_and_may_use_the_app(app):
    @app.task(timeout="20s", max_attempts=1)
    def work(n: int):
        if n == 3:
            os._exit(9)
        if n < 5:
            work.enqueue(n + 1)
        return os.getpid()

    work.enqueue(0)
    app.run_worker(drain=True, concurrency=1)
    *done, crashed = app.jobs.list()
    assert len(done) == 3 and len({job.result for job in done} - {os.getpid()}) == 1
    assert crashed.error == "The task's process exited with status 9."


@pytest.mark.parametrize("style", ["async", "child", "thread"])
def test_cancelling_stops_a_running_job(app, style):
    async def concurrent():
        Path("started").touch()
        await asyncio.sleep(100)

    def sync():
        Path("started").touch()
        while not current_job().should_stop:
            time.sleep(0.01)
        raise Fail("stopping")

    job = app.task(timeout="100s" if style == "child" else None)(concurrent if style == "async" else sync).enqueue()
    with running_worker(app):
        wait_until(Path("started").exists)
        running = app.jobs.cancel(job.id)
        assert (running.status, outcomes(running)) == ("running", ["running"])
        assert outcomes(app.jobs.wait(job.id, "20s")) == ["cancelled"]
    assert app.jobs.get(job.id).status == "cancelled"


def test_waiting_for_results_inside_a_host_loop(app):
    @app.task(max_attempts=1)
    async def divide(n: int):
        return 6 // n

    async def main():
        async with app.worker():
            assert await app.jobs.aresult((await divide.aenqueue(2)).id, "20s") == 3
            with pytest.raises(JobFailed, match="ZeroDivisionError"):
                await app.jobs.aresult((await divide.aenqueue(0)).id, "20s")
        with pytest.raises(TimeoutError):
            await app.jobs.await_job((await divide.aenqueue(1)).id, "50ms")
        return [job.status async for job in app.jobs.afind()]

    assert asyncio.run(main()) == ["completed", "dead", "pending"]


def test_hooks_see_errors_but_cannot_hide_them(sqlite_app):
    seen = []

    @sqlite_app.around_job
    @contextmanager
    def track(job):
        with suppress(ValueError):
            try:
                yield
            except ValueError as error:
                seen.append((job.task, job.attempt, str(error)))
                raise

    job = sqlite_app.task(name="t", max_attempts=1)(lambda: int("x")).enqueue()
    sqlite_app.run_worker(drain=True)
    assert seen == [("t", 1, "invalid literal for int() with base 10: 'x'")]
    assert sqlite_app.jobs.get(job.id).status == "dead"


def test_task_logs_stay_with_their_attempt_within_a_limit(app, caplog):
    caplog.set_level(logging.INFO)

    @app.task
    async def chatty(name: str, lines: int):
        for n in range(lines):
            logging.getLogger("shop").info("%s %d", name, n)
            await asyncio.sleep(0)

    short, long = chatty.enqueue("short", 2), chatty.enqueue("long", 3000)
    app.run_worker(drain=True)
    assert [(x.level, x.logger, x.message) for x in app.jobs.get(short.id).attempts[0].logs] == [
        ("info", "shop", "short 0"),
        ("info", "shop", "short 1"),
    ]
    lines = app.jobs.get(long.id).attempts[0].logs
    assert 1000 < len(lines) < 1200 and "over the limit" in lines[-1].message
    assert app.monitor.logs(source="job") == []


def test_a_long_history_of_failures_stays_bounded(sqlite_app):
    @sqlite_app.task(max_attempts=60, backoff="0s")
    def broken():
        raise ValueError("x" * 100_000)

    job = broken.enqueue()
    sqlite_app.run_worker(drain=True)
    attempts = sqlite_app.jobs.get(job.id).attempts
    assert [bool(attempts[n].traceback) for n in (0, 58, 59)] == [True, False, True]
    assert sql(sqlite_app, "SELECT LENGTH(record) FROM afterwork_finished")[0][0] < 600_000


def test_a_filter_may_replace_a_line_before_it_is_kept(sqlite_app, monkeypatch):
    def redact(entry):
        return entry.msg != "dropped" and logging.makeLogRecord(vars(entry) | {"args": ("***",)})

    def handle(handler, entry):  # as from Python 3.12 on
        return (entry := handler.filters[0](entry) if handler.filters else entry) and handler.emit(entry)

    if sys.version_info < (3, 12):
        monkeypatch.setattr(logging.Handler, "handle", handle)
    monkeypatch.setattr("afterwork.worker.running_job._handler.filters", [redact])
    job = sqlite_app.task(lambda: (logging.warning("dropped"), logging.warning("card %s", "4242"))).enqueue()
    sqlite_app.run_worker(drain=True)
    assert [line.message for line in sqlite_app.jobs.get(job.id).attempts[0].logs] == ["card ***"]


def test_failures_are_logged_without_their_text(app):
    job = app.task(max_attempts=1)(lambda: int("secret")).enqueue()
    app.run_worker(drain=True)
    [entry] = app.monitor.logs(level="error")
    assert (entry.source, entry.job_id) == ("job", job.id)
    assert "now dead" in entry.message and "secret" not in entry.message
    assert [(point.outcome, point.attempts) for point in app.monitor.activity()] == [("failed", 1)]


def test_a_job_of_an_unknown_task_waits_at_no_cost(make_app, url):
    newer, older = make_app(url), make_app(url)
    job = newer.task(name="new")(lambda: 1).enqueue()
    other = older.task(name="old")(lambda: 2).enqueue()
    older.run_worker(drain=True)
    assert (older.jobs.get(job.id), older.jobs.get(other.id).result) == (job, 2)
    assert "does not know that task" in older.monitor.logs(level="warning")[0].message
    newer.run_worker(drain=True)
    assert outcomes(newer.jobs.get(job.id)) == ["completed"]


def test_pause_resume_and_the_choice_of_queues(app):
    task = app.task(lambda: None)
    for queue in "abc":
        task.using(queue=queue).enqueue()
    app.queues.pause("a")
    app.run_worker(drain=True, queues=["a", "b"])
    assert [(q.name, q.ready, q.paused) for q in app.queues.list()] == [("a", 1, True), ("c", 1, False)]
    app.queues.resume("a")
    app.run_worker(drain=True)
    assert count(app, "jobs") == 0


def test_queue_limits_hold_across_workers(app):
    active, peaks = [], []

    @app.task(queue="few")
    def few():
        active.append(1)
        peaks.append(len(active))
        time.sleep(0.1)
        active.pop()

    gentle = app.task(queue="gentle")(lambda: None)
    app.queues.limit("few", concurrency=2)
    app.queues.limit("gentle", rate="10/s")
    few.enqueue_many([{}] * 12)
    started = app.clock.now()
    gentle.enqueue_many([{}] * 12)
    with running_worker(app), running_worker(app), running_worker(app):
        wait_until(lambda: count(app, "jobs") == 0)
    assert max(peaks) == 2
    starts = sorted(job.attempts[0].started_at for job in app.jobs.find(queue="gentle"))
    assert all((at - started).total_seconds() >= n / 10 for n, at in enumerate(starts))


def test_a_busy_worker_gives_back_what_it_claimed_ahead(app):
    release, ran = threading.Event(), []

    @app.task
    def work(n: int):
        ran.append(n)
        if n == 1500:
            release.wait(60)

    work.enqueue_many({"n": n} for n in range(3000))
    with running_worker(app, concurrency=1):
        wait_until(lambda: 1500 in ran)
        with running_worker(app):
            wait_until(lambda: count(app, "jobs") == 1)
        release.set()
    assert sorted(ran) == list(range(3000))
    assert all(len(job.attempts) == 1 for job in app.jobs.find())


def test_an_urgent_job_does_not_wait_behind_a_claimed_batch(app):
    ran = []

    @app.task
    def work(n: int):
        ran.append(n)
        if n == 1500:
            work.using(priority=10).enqueue(-1)
        if n >= 1500 and -1 not in ran:  # a slow job: it lasts until those behind it were given back
            wait_until(lambda: app.queues.get("default").running == 1)

    work.enqueue_many({"n": n} for n in range(3000))
    app.run_worker(drain=True, concurrency=1)
    assert ran.index(-1) - ran.index(1500) <= 2  # one claim may have been under way
    assert sorted(ran) == [*range(-1, 3000)]


def test_a_stale_attempt_changes_nothing_after_the_job_was_archived(app):
    release, calls = threading.Event(), []

    @app.task
    def work():
        calls.append(current_job().claim.token)
        if len(calls) == 1:
            release.wait(60)
        return len(calls)

    job = work.enqueue()
    with running_worker(app, concurrency=1, lease="1h"):
        wait_until(lambda: calls)
        stale = decode_record(sql(app, "SELECT record FROM afterwork_jobs")[0][0])
        sql(app, "UPDATE afterwork_jobs SET lease_until = 0")
        app.run_worker(drain=True)
        app.archive.run(policy=AT_ONCE)
        archived = app.jobs.get(job.id)
        release.set()
    assert outcomes(archived) == ["lost", "completed"]
    assert len(end_claims(app.context.db, [Release(calls[0], stale)]).refused) == 1
    assert (app.jobs.list(), count(app, "finished"), count(app, "jobs")) == ([archived], 0, 0)


def test_a_stale_attempt_cannot_finish_a_job_that_runs_elsewhere(app):
    gates, calls = [threading.Event(), threading.Event()], []

    @app.task
    def work():
        calls.append(attempt := len(calls))
        gates[attempt].wait(60)
        return attempt

    job = work.enqueue()
    with running_worker(app, concurrency=1, lease="1h"):
        wait_until(lambda: calls)
        sql(app, "UPDATE afterwork_jobs SET lease_until = 0")
        with running_worker(app):
            wait_until(lambda: len(calls) == 2)
            gates[0].set()
            wait_until(lambda: any("dropped" in entry.message for entry in app.monitor.logs()))
            gates[1].set()
    assert app.jobs.get(job.id).result == 1


def test_leaving_interrupts_what_outlasts_the_timeout_at_no_cost(app):
    @app.task(max_attempts=1)
    async def slow():
        Path("started").touch()
        await asyncio.sleep(100 if current_job().attempt == 1 else 0)

    job = slow.enqueue()
    with running_worker(app, shutdown_timeout="0.1s"):
        wait_until(Path("started").exists)
    app.run_worker(drain=True)
    assert outcomes(app.jobs.get(job.id)) == ["interrupted", "completed"]


def test_roles(make_app, url):
    app = make_app(url, settings={"archive": {"archive_after": "0s", "check_interval": "0.1s"}})
    job = app.task(cron="* * * * * *")(lambda: None).enqueue()
    with running_worker(app, role="executor"):
        app.jobs.wait(job.id, "20s")
        time.sleep(1.2)
        assert (app.jobs.count(), app.jobs.count(archived=True)) == (1, 0)
    with running_worker(app, role="coordinator"):
        wait_until(lambda: app.jobs.count(status="pending") >= 2 and app.jobs.get(job.id).archived)
        assert [worker.role for worker in app.status().workers] == ["coordinator"]
    assert app.jobs.count(status="completed") == 1
    assert (app.jobs.get(job.id).archived.by, app.jobs.get(job.id).archived.reason) == ("worker_pool", "automatic")
    ticks = [one.run_at for one in app.jobs.find(status="pending")]
    assert all(earlier < later for earlier, later in pairwise(ticks))


def test_an_outcome_waits_out_an_error_that_is_not_its_fault(app):
    job = app.task(lambda: "paid").enqueue()
    sql(app, "ALTER TABLE afterwork_finished RENAME COLUMN task TO renamed")
    with running_worker(app):
        wait_until(lambda: app.monitor.logs(source="database"))
        sql(app, "ALTER TABLE afterwork_finished RENAME COLUMN renamed TO task")
        assert app.jobs.result(job.id, "20s") == "paid"


def test_an_error_that_breaks_when_examined_fails_only_its_job(sqlite_app):
    class Odd(Retry):
        after = "not a timedelta"

        def __init__(self): ...

    @sqlite_app.task(max_attempts=1)
    def work(odd: bool):
        if odd:
            raise Odd

    ids = work.enqueue_many([{"odd": True}, {"odd": False}])
    sqlite_app.run_worker(drain=True, concurrency=1)
    assert [sqlite_app.jobs.get(one).status for one in ids] == ["dead", "completed"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("timeout", [None, "20s"])
def test_a_task_can_terminate_a_process_of_its_own(sqlite_app, timeout):
    @sqlite_app.task(timeout=timeout)
    def work():
        helper = multiprocessing.get_context("fork").Process(target=lambda: (Path("up").touch(), time.sleep(60)))
        helper.start()
        wait_until(Path("up").exists)
        Path("up").unlink()
        helper.terminate()
        helper.join()
        return helper.exitcode

    work.enqueue_many([{}] * 2)
    sqlite_app.run_worker(drain=True, concurrency=1)
    assert [job.result for job in sqlite_app.jobs.find()] == [-15, -15]


def test_draining_works_inside_a_running_loop(sqlite_app):
    async def notebook():
        sqlite_app.run_worker(drain=True)

    task = sqlite_app.task(lambda: 1)
    task.enqueue()
    asyncio.run(notebook())
    assert [job.result for job in sqlite_app.jobs.find(task=task)] == [1]


def test_an_urgent_job_in_a_limited_queue_passes_a_backlog_of_short_ones(app):
    ran = []

    @app.task
    def work(n: int):
        ran.append(n)
        if n == 3000:
            work.using(queue="limited", priority=1).enqueue(-1)
        if n >= 3000 and -1 not in ran:
            time.sleep(0.001)

    app.queues.limit("limited", concurrency=1)
    work.enqueue_many({"n": n} for n in range(6000))
    app.run_worker(drain=True, concurrency=1)
    assert ran.index(-1) < 4500


def test_an_urgent_job_is_seen_while_whole_batches_follow_each_other(app, monkeypatch):
    monkeypatch.setattr(claimer, "BATCH", 10)
    monkeypatch.setattr(claimer.Appetite, "wanted", lambda *_: 10)
    ran = []

    @app.task
    async def work(n: int):
        ran.append(n)
        if n == 0:
            await work.using(queue="other", priority=1).aenqueue(-1)
            arrived.set()

    def slowly(*arguments):
        if next(claims):
            arrived.wait(30)
        time.sleep(0.005)
        return take(*arguments)

    arrived, claims, take = threading.Event(), iter(range(1000)), claimer.Claimer._write_claim
    monkeypatch.setattr(claimer.Claimer, "_write_claim", slowly)
    work.enqueue_many({"n": n} for n in range(600))
    app.run_worker(drain=True)
    assert ran.index(-1) < 400
