import asyncio
import sqlite3
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from itertools import pairwise

import pytest
from sqlalchemy import text

from afterwork import Conflict, InvalidInput, Limit, Retry, Snooze, Wait, current_job
from afterwork.model.keyring import new_key
from afterwork.store.tables import State
from afterwork.testing import Sandbox
from support import count, other_session, run_inline, running_worker, sql, wait_until


def no_rows_left(app):
    return [count(app, table) for table in ("jobs", "limit_keys", "key_places")] == [0, 0, 0]


def test_tasks_and_workers_share_a_keys_concurrency(app):
    running, most, lock = Counter(), Counter(), threading.Lock()

    async def work(tenant):
        with lock:
            running[tenant] += 1
            most[tenant] = max(most[tenant], running[tenant])
        await asyncio.sleep(0.03)
        while most[tenant] < 2:  # however slow the claims are, a second job must come to run beside the first
            await asyncio.sleep(0.01)
        with lock:
            running[tenant] -= 1

    limit = Limit("tenant:{tenant}", concurrency=2)
    tasks = [app.task(name=queue, queue=queue, limit=limit)(work) for queue in ("a", "b")]
    for task in tasks:
        task.enqueue_many({"tenant": n % 3} for n in range(24))
    assert [(key.key, key.waiting) for key in sorted(app.limits.list(), key=lambda key: key.key)] == [
        (f"tenant:{n}", 16) for n in range(3)
    ]
    with running_worker(app), running_worker(app):
        wait_until(lambda: app.jobs.count(status="completed") == 48)
    assert max(most.values()) == 2 and no_rows_left(app)


def test_a_paused_queue_a_delay_and_a_backoff_hold_no_slot(app):
    @app.task(limit=Limit("one", concurrency=1), backoff="1h")
    def work(fails=False):
        if fails:
            raise ValueError

    app.queues.pause("paused")
    work.using(queue="paused").enqueue(), work.using(delay="1h").enqueue(), work.enqueue(True)
    work.enqueue_many([{}] * 3)
    app.run_worker(drain=True)
    assert app.jobs.count(status="completed") == 3
    app.jobs.cancel_matching(task=work)
    assert no_rows_left(app)


def test_an_ordered_job_keeps_its_place_while_it_retries_snoozes_or_waits(app):
    ran = []

    @app.task(limit=Limit("endpoint:{url}", ordered=True))
    def deliver(url, n):
        ran.append((url, n))
        if (url, n) == ("a", 1) and current_job().attempt < 3:
            raise Retry(after="1h") if current_job().attempt == 1 else Snooze("1h")

    first = deliver.enqueue("a", 1)
    second = deliver.using(priority=9, queue="other").enqueue("a", 2)
    third = deliver.using(needs_approval=True).enqueue("a", 3)
    deliver.enqueue_many([{"url": "a", "n": 4}, {"url": "a", "n": 5}, {"url": "b", "n": 1}])
    assert app.jobs.get(first.id).waiting_for == []
    assert app.jobs.run_now(second.id).waiting_for == [Wait("key", key="endpoint:a")]
    for _ in range(3):
        app.run_worker(drain=True)
        app.clock.advance("2h")
    assert sorted(ran[:2]) == [("a", 1), ("b", 1)] and ran[2:] == [("a", 1), ("a", 1), ("a", 2)]
    app.jobs.retry(first.id), app.jobs.cancel(third.id)
    app.run_worker(drain=True)
    assert ran[5:] == [("a", 4), ("a", 5), ("a", 1)] and no_rows_left(app)


def test_keys_are_served_in_turn(sqlite_app):
    ran = []
    work = sqlite_app.task(name="work", limit=Limit("{key}", concurrency=1))(lambda key: ran.append(key))
    with Sandbox(sqlite_app) as sandbox:
        work.enqueue_many({"key": key} for key in "a" * 20 + "bbcc")
        sandbox.drain()
    assert sorted(ran[:6]) == list("aabbcc")


def test_a_rate_spaces_the_starts_of_each_key_and_a_drain_waits_for_them(app):
    work = app.task(name="work", limit=Limit("{key}", rate="10/s"))(lambda key: None)
    work.enqueue_many({"key": key} for key in "aaaabbbb")
    before = app.clock.now()
    app.run_worker(drain=True)
    for key in "ab":
        starts = sorted(job.attempts[0].started_at for job in app.jobs.find(where={"key": key}))
        assert len(starts) == 4 and all((at - before).total_seconds() >= n * 0.099 for n, at in enumerate(starts))
    app.clock.advance("1s")
    app.run_worker(drain=True)
    assert no_rows_left(app)


def test_a_rate_holds_after_a_backlog_and_while_the_key_is_empty(sqlite_app):
    work = sqlite_app.task(name="work", limit=Limit("key", rate="1/m", concurrency=5))(lambda: None)
    with Sandbox(sqlite_app) as sandbox:
        work.enqueue_many([{}] * 4)
        sandbox.advance("1h")
        ran = sandbox.run_for("190s")
        work.enqueue()
        ran += sandbox.run_for("5m")
    gaps = [(b.attempts[0].started_at - a.attempts[0].started_at).total_seconds() for a, b in pairwise(ran)]
    assert [round(gap) for gap in gaps] == [60] * 4


def test_a_job_is_let_in_if_its_key_is_freed_inside_the_callers_transaction(app, kind):
    work = app.task(name="work", limit=Limit("key", ordered=True))(lambda: None)
    work.enqueue()
    with other_session(app) as session:
        work.using(connection=session).enqueue_many([{}, {}])
        if kind != "sqlite":
            app.run_worker(drain=True)
            assert count(app, "limit_keys") == 0
        session.commit()
    app.run_worker(drain=True)
    assert app.jobs.count(status="completed") == 3 and no_rows_left(app)


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_locked_key_holds_up_no_job_without_one(app, monkeypatch, caplog):
    monkeypatch.setattr("afterwork.worker.writer._LOCKED_REPORT", 0)
    release = threading.Event()
    keyed = app.task(name="keyed", limit=Limit("key", concurrency=1))(lambda: release.wait(30) and None)
    plain = app.task(name="plain")(lambda: None)
    first, second = keyed.enqueue(), keyed.enqueue()
    with running_worker(app):
        wait_until(lambda: app.jobs.get(first.id).status == "running")
        with other_session(app) as session:
            session.execute(text("SELECT id FROM afterwork_limit_keys FOR UPDATE"))
            release.set()
            keyed.enqueue()
            app.jobs.wait(plain.using(delay="0.1s").enqueue().id, "30s")
            assert app.jobs.get(second.id).status == "pending"
            wait_until(lambda: f"such as {first.id}, cannot be written" in caplog.text, 10)
        wait_until(lambda: app.jobs.count(status="completed") == 4)


def test_debounce_replaces_arguments_and_moves_the_start_only_so_far(make_app, url):
    app = make_app(url, keys=new_key("k"))
    work = app.task(name="work", unique_key="e:{e}", debounce="1h", tags=["v:{v}"], encrypt=True)(lambda e, v: v)
    first = work.enqueue(1, 0)
    for value in range(1, 13):
        app.clock.advance("55m")
        job = work.enqueue(1, value)
    assert (job.id, job.payload["v"], job.tags) == (first.id, 12, ["v:12"]) and app.jobs.get(first.id) == job
    assert (job.run_at - first.created_at).total_seconds() == 36_000
    assert len(set(work.enqueue_many({"e": 2, "v": value} for value in (1, 2)))) == 1
    app.clock.advance("2h")
    app.run_worker(drain=True)
    assert [job.result for job in app.jobs.find()] == [12, 2]


@pytest.mark.parametrize("limit", [None, Limit("e", concurrency=3)])
def test_a_change_during_a_debounced_run_gets_one_more_run(app, limit):
    seen, turns = [], threading.Semaphore(0)

    @app.task(unique_key="e", debounce="0.01s", limit=limit)
    def work(value):
        seen.append(value)
        turns.acquire(timeout=30)

    with running_worker(app), ExitStack() as stack:
        stack.callback(turns.release, 9)
        work.enqueue(0)
        for value in (10, 20):
            wait_until(lambda: seen[-1:] == [value - 10])  # noqa: B023
            with other_session(app) as session:
                jobs = [work.enqueue(value - 2), *(work.using(connection=session).enqueue(value + n) for n in (-1, 0))]
                session.commit()
            time.sleep(0.05)
            assert len({job.id for job in jobs}) == 1 and seen[-1] == value - 10
            turns.release()
        turns.release()
        wait_until(lambda: not count(app, "jobs"))
    assert seen == [0, 10, 20]


def test_a_limit_that_cannot_work_is_refused(sqlite_app):
    for make, why in [
        (lambda: Limit("k"), "needs concurrency"),
        (lambda: Limit("k", ordered=True, concurrency=2), "one job at a time"),
        (lambda: sqlite_app.task(limit="k"), "takes a Limit"),
        (lambda: sqlite_app.task(name="a", limit=Limit("{tenat}", rate="1/s"))(lambda tenant: None), "tenant"),
        (lambda: sqlite_app.task(name="b", debounce="1s")(lambda: None), "needs a unique_key"),
    ]:
        with pytest.raises(InvalidInput, match=why):
            make()


def test_a_full_key_keeps_its_backlog_out_of_the_way_of_other_keys(app):
    release = threading.Event()
    work = app.task(name="work", limit=Limit("{key}", concurrency=2))(lambda key: key != "full" or release.wait(60))
    work.enqueue_many([{"key": "full"}] * 500)
    with running_worker(app), ExitStack() as stack:
        stack.callback(release.set)
        stack.callback(app.queues.pause, "default")
        work.enqueue_many({"key": str(n % 3)} for n in range(12))
        wait_until(lambda: (app.jobs.count(status="completed"), app.jobs.count(status="running")) == (12, 2))
        # Neither a claim nor the look for due jobs reads these.
        assert sql(app, f"SELECT COUNT(*) FROM afterwork_jobs WHERE state = {State.BLOCKED:d} AND due_at IS NULL") == [
            (498,)
        ]


def test_a_key_keeps_its_order_when_a_clock_goes_back(app, monkeypatch):
    ran, true_time = [], time.time_ns
    work = app.task(name="work", limit=Limit("key", ordered=True))(lambda n: ran.append(n))
    for n, days in enumerate([1, 0, -1]):
        with monkeypatch.context() as skewed:
            skewed.setattr(time, "time_ns", lambda: true_time() + days * 86_400 * 10**9)  # noqa: B023
            work.enqueue(n)
    app.run_worker(drain=True)
    assert ran == [0, 1, 2]


def test_a_key_keeps_its_order_on_a_drivers_own_connection(sqlite_app):
    ran = []
    work = sqlite_app.task(name="work", limit=Limit("key", ordered=True))(lambda n: ran.append(n))
    with closing(sqlite3.connect(sqlite_app.context.db.dialect.url.database)) as connection, connection:
        for n in range(3):
            work.using(connection=connection).enqueue(n)
            sqlite_app.clock.set("1d ago")
    sqlite_app.clock.advance("4d")
    sqlite_app.run_worker(drain=True)
    assert ran == [0, 1, 2]


def test_a_debounced_job_is_not_retried_beside_its_successor(sqlite_app):
    @sqlite_app.task(unique_key="e", debounce="1h")
    def work():
        successors.append(work.enqueue())

    successors, first = [], work.enqueue()
    for _ in range(2):  # they take turns at two keys
        sqlite_app.clock.advance("2h")
        run_inline(sqlite_app)
        with pytest.raises(Conflict, match="unique key"):
            sqlite_app.jobs.retry([first, *successors][-2].id)
    sqlite_app.jobs.cancel(successors[-1].id)
    assert sqlite_app.jobs.retry_matching(status="completed").retried == 1


@pytest.mark.parametrize("was", [None, 1])
def test_a_task_gets_a_free_slot_while_another_task_holds_one(make_app, url, was):
    def deploy(concurrency):
        app, limit = make_app(url), Limit("tenant", concurrency=concurrency)

        @app.task(name="long", limit=limit)
        def long():
            app.tasks["short"].enqueue()
            run_inline(app)
            ran.append("long")

        @app.task(name="short", limit=limit)
        def short(later=False):
            if later:
                raise Retry(after="1h")
            ran.append("short")

        return app

    ran = []
    if was:  # a job in its backoff keeps the key, and what it knows of the old limit
        old = deploy(was)
        old.tasks["short"].enqueue(True)
        run_inline(old)
    app = deploy(2)
    app.tasks["long"].enqueue()
    run_inline(app)
    assert ran == ["short", "long"]


@pytest.mark.parametrize("on_theirs", [False, True])
def test_a_debounced_bulk_does_what_its_enqueues_would_one_by_one(app, on_theirs, monkeypatch):
    monkeypatch.setattr("afterwork.queue.debounce._KEYS_AT_ONCE", 3)

    @app.task(unique_key="{key}", debounce="1h", limit=Limit("all", concurrency=9))
    def work(key, value):
        seen.append((key, value))
        if value == "starts":
            work.enqueue("pending", 0)
            calls = [{"key": key, "value": value} for value in (1, 2) for key in keys]
            with other_session(app) as session:
                raw = session.connection.dbapi_connection
                returned.extend((work.using(connection=raw) if on_theirs else work).enqueue_many(calls))
                raw.commit()
            rows.extend(count(app, table) for table in ("jobs", "key_places", "unique_keys"))

    keys, seen, returned, rows = ["running", "pending", "new", "z", "é"], [], [], []
    first = work.enqueue("running", "starts")
    for _ in range(2):
        app.clock.advance("2h")
        run_inline(app)
    assert rows == [6, 5, 6 * app.context.db.dialect.concurrent_writers]
    assert returned[:5] == returned[5:] and len({first.id, *returned}) == 6
    assert sorted(seen[1:]) == [(key, 2) for key in sorted(keys)] and no_rows_left(app)
    assert [app.jobs.get(one).payload["key"] for one in returned] == keys * 2
    assert app.jobs.get(returned[0]).unique_key == "running (next)" and app.jobs.get(first.id).status == "completed"
