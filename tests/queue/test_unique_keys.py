"""Unique keys inside a caller's transaction, and callers that share a write."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from sqlalchemy import text

from afterwork import DatabaseError, DatabaseUnavailable, InvalidInput
from afterwork.queue.lifecycle import cancel
from proxy import Proxy
from support import count, other_session, outcomes, passes, refuse_inserts, running_worker, sql, wait_until

on_servers = pytest.mark.parametrize("kind", ["postgresql", "mysql"])


@on_servers
@pytest.mark.parametrize("holder", ["running", "finished", "none"])
def test_an_open_transaction_that_met_a_key_holds_up_nothing_else(app, holder):
    release, runs = threading.Event(), []

    @app.task
    def work(name: str):
        runs.append(name)
        release.wait(60 if name == "holder" else 0)

    keyed = work.using(unique_key="key")
    with running_worker(app, lease="1s"), running_worker(app, lease="1s"), other_session(app) as session:
        session.execute(text("SELECT COUNT(*) FROM afterwork_jobs"))
        first = keyed.enqueue("holder") if holder != "none" else None
        wait_until(lambda: runs or not first)
        if holder == "finished":
            release.set(), app.jobs.wait(first.id, "30s")
        met = keyed.using(connection=session).enqueue("second")
        assert (met.status, met.id == (first and first.id)) == (
            "running" if holder == "running" else "pending",
            holder == "running",
        )
        others = [work.enqueue("plain"), *(work.using(unique_key=str(n)).enqueue("other") for n in range(20))]
        time.sleep(4.5 if holder == "running" else 0)
        release.set()
        for job in filter(None, [*others, first]):
            assert app.jobs.wait(job.id, "20s").status == "completed"
        session.commit()
        app.jobs.wait(met.id, "30s")
    assert (runs.count("holder"), runs.count("second")) == (holder != "none", holder != "running")
    passes(app)
    assert count(app, "unique_keys") == 0


@on_servers
@pytest.mark.parametrize("jobs", [2, 30])
def test_an_uncommitted_job_holds_up_no_batch_of_outcomes(app, jobs):
    work = app.task(name="work", unique_key="k{n}")(lambda n: None)
    ids = work.enqueue_many({"n": n} for n in range(jobs))
    with other_session(app) as session:
        work.using(connection=session).enqueue(-1)
        assert app.context.db.write(lambda tx: cancel(tx, [*map(str, ids)], 1), lock_wait=1) == (jobs, 0)
    assert count(app, "jobs") == count(app, "unique_keys") == 0


@on_servers
@pytest.mark.parametrize("level", ["READ UNCOMMITTED", "READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_at_any_isolation_level_a_transaction_locks_only_its_keys(app, level):
    work = app.task(name="work", unique_key="k{n}")(lambda n: None)
    holder = work.enqueue(1)
    with other_session(app) as session:
        mine = work.using(connection=session.execution_options(isolation_level=level))
        own = mine.enqueue(2)
        assert [mine.enqueue(n).id for n in (1, 2)] == [holder.id, own.id] and count(app, "jobs") == 1
        others = [work.new_record({"n": n}) for n in range(4, 36)]
        write = partial(app.context.db.write, lock_wait=1)
        write(lambda tx: (app.enqueuer.add_in(tx, others[:16]), cancel(tx, [str(holder.id)], 1)))
        with session.begin_nested() as savepoint:
            undone = mine.enqueue(3)
            savepoint.rollback()
        assert mine.enqueue(3).id != undone.id
        if session.dialect.name == "mysql" and not session.dialect.is_mariadb and not level.startswith("READ"):
            session.commit()  # InnoDB has locked the gaps that the undone rows left, as the docs say
        write(lambda tx: app.enqueuer.add_in(tx, others[16:]))
        session.commit()
    assert count(app, "jobs") == 34


def test_a_pending_holder_starts_only_after_the_transaction_that_met_it(app):
    sql(app, "CREATE TABLE orders (id INTEGER)")
    work = app.task(name="work", unique_key="sum")(lambda: sql(app, "SELECT COUNT(*) FROM orders")[0][0])
    job = work.enqueue()
    app.queues.pause("default")
    with running_worker(app), other_session(app) as session:
        session.execute(text("INSERT INTO orders VALUES (1)"))
        assert work.using(connection=session).enqueue().id == job.id
        with ThreadPoolExecutor(1) as thread:
            thread.submit(app.queues.resume, "default")
            time.sleep(1.5)
            session.commit()
        assert app.jobs.result(job.id, "30s") == 1
    assert outcomes(app, job) == ["completed"]


@on_servers
def test_an_old_snapshot_neither_hides_a_holder_nor_keeps_a_finished_one(app):
    work = app.task(name="work", unique_key="k{n}")(lambda n: None)
    finished = work.enqueue(1)
    with other_session(app) as session:
        session.execute(text("SELECT COUNT(*) FROM afterwork_jobs"))
        app.run_worker(drain=True)
        unseen, mine = work.enqueue(2), work.using(connection=session)
        again = mine.enqueue(1)
        assert (mine.enqueue(1).id, mine.enqueue(2).id) == (again.id, unseen.id) and again.id != finished.id
        session.commit()
    assert count(app, "jobs") == 2


@pytest.mark.parametrize("mode", ["transaction", "autocommit", "own"])
def test_racing_callers_add_one_job_for_each_key(app, mode):
    work, together = app.task(name="work", unique_key="k{n}")(lambda n: None), threading.Barrier(4)

    def race(_):
        with other_session(app) as session:
            session.execution_options(**{"isolation_level": "AUTOCOMMIT"} if mode == "autocommit" else {})
            mine, found = work if mode == "own" else work.using(connection=session), []
            for n in range(25):
                together.wait(60)
                found.append(mine.enqueue(n).id)
                session.commit()
            return tuple(found)

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(race, range(4)))) == 1
    assert count(app, "jobs") == 25


@pytest.mark.parametrize("kind", ["mysql"])
def test_a_transaction_begun_by_hand_under_autocommit_still_rolls_back(app):
    with other_session(app) as session:
        session.execution_options(isolation_level="AUTOCOMMIT").execute(text("BEGIN"))
        app.task(name="work", unique_key="k")(lambda: None).using(connection=session).enqueue()
        session.execute(text("ROLLBACK"))
    assert count(app, "jobs") == count(app, "unique_keys") == 0


@on_servers
def test_only_the_awaited_enqueues_that_meet_a_locked_key_wait(app):
    work = app.task(name="work")(lambda: None)

    async def main(session):
        held = work.using(unique_key="key", connection=session).enqueue()
        blocked = asyncio.gather(*(work.using(unique_key="key").aenqueue() for _ in range(30)))
        await asyncio.sleep(0.1)
        others = [work.aenqueue(), *(work.using(unique_key=str(n)).aenqueue() for n in range(30))]
        await asyncio.wait_for(asyncio.gather(*others), 40)
        assert not blocked.done()
        session.commit()
        assert {job.id for job in await blocked} == {held.id}

    with other_session(app) as session:
        asyncio.run(main(session))
    assert count(app, "jobs") == 32


@pytest.mark.parametrize("unique_key", [None, "k{n}"])
def test_a_row_that_the_database_refuses_fails_only_its_own_caller(app, unique_key):
    work = app.task(name="work", unique_key=unique_key)(lambda n: None)
    refuse_inserts(app, "jobs", "record", "refuse me")

    async def main():
        return await asyncio.gather(
            *(work.aenqueue("refuse me" if n == 20 else n) for n in range(50)), return_exceptions=True
        )

    assert [n for n, job in enumerate(asyncio.run(main())) if isinstance(job, DatabaseError)] == [20]
    assert count(app, "jobs") == 49


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_an_enqueue_whose_answer_was_lost_may_be_repeated_under_its_key(make_app, url):
    app = make_app(url)
    with Proxy(url) as proxy, make_app(proxy.url) as far:
        work = far.task(name="work", unique_key="once")(lambda: None)
        proxy.breaks = lambda: count(app, "jobs")
        with pytest.raises(DatabaseUnavailable):
            work.enqueue()
        proxy.breaks = lambda: False
        assert [work.enqueue().id] == [job.id for job in app.jobs.find()]


def test_a_bulk_enqueue_may_mix_held_unused_and_repeated_keys(app):
    work = app.task(name="work", unique_key="{n}")(lambda n: None)
    held = work.enqueue(1).id
    ids = work.enqueue_many({"n": n} for n in (0, 1, 2, 0, 1))
    assert (ids[1], ids[3], ids[4], len(set(ids)), count(app, "jobs")) == (held, ids[0], held, 3, 3)
    assert work.enqueue_many([{"n": 2}, {"n": 0}]) == [ids[2], ids[0]]


def test_a_bulk_of_several_chunks_keeps_its_order_and_adds_all_or_nothing(app, monkeypatch):
    monkeypatch.setattr("afterwork.queue.insertion._ROWS_AT_ONCE", 4)
    work = app.task(name="work", unique_key="{n}")(lambda n: None)
    held = work.enqueue_many({"n": n} for n in (4, 5, 6, 7))
    for good in (5, 7):  # the bad one is made while the keys are taken, or while the rows are
        with pytest.raises(InvalidInput, match=f"Item {good}"):
            work.enqueue_many([*({"n": n} for n in range(good)), {"m": 0}])
    numbers = [*range(13), 0, 12]
    ids = work.enqueue_many({"n": n} for n in numbers)
    assert ids[4:8] == held and [app.jobs.get(one).payload["n"] for one in ids] == numbers
    in_turn = [str(one) for (one,) in sql(app, "SELECT id FROM afterwork_jobs ORDER BY turn")]
    assert in_turn == [str(one) for one in (*held, *ids[:4], *ids[8:13])]
