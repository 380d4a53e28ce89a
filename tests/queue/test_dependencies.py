import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select, text

from afterwork import ArchivalPolicy, Conflict, Fail, InvalidInput, JobNotFound, NotFound, Wait, current_job
from afterwork.store import dependencies, tables
from support import AT_ONCE, count, other_session, run_inline, running_worker, wait_until

SIDE_TABLES = ("jobs", "dependencies", "batch_additions")


class Steps:
    """A task that notes its runs, and fails while its name is in `broken`."""

    def __init__(self, app):
        self.app, self.ran, self.broken = app, [], set()
        self.task = app.task(name="step")(self.step)

    def step(self, name):
        if name in self.broken:
            raise Fail("broken")
        self.ran.append(name)

    def add(self, name, **options):
        return self.task.using(**options).enqueue(name)

    def drain(self):
        self.app.run_worker(drain=True)
        ran, self.ran = self.ran, []
        return ran

    def waits(self, job):
        return self.app.jobs.get(job.id).waiting_for


@pytest.fixture
def steps(app):
    return Steps(app)


def test_a_graph_runs_in_its_order_and_leaves_no_row(app, steps):
    top = steps.add("top")
    sides = [steps.add("side", after=top), steps.add("side", after=str(top.id))]
    bottom = steps.add("bottom", after=[*sides, top.id])
    assert steps.waits(bottom) == [Wait("job", job.id) for job in (top, *sides)]
    assert set(bottom.waiting_for) == set(steps.waits(bottom)) and bottom.status == "pending"
    assert app.jobs.count(status="pending") == 4 and app.queues.get("default").waiting == 3
    assert steps.drain() == ["top", "side", "side", "bottom"]
    assert [count(app, table) for table in SIDE_TABLES] == [0, 0, 0]
    assert steps.add("late", after=bottom).waiting_for == [] and steps.drain() == ["late"]


def test_each_kind_of_when_follows_a_failure_and_its_mending(app, steps):
    steps.broken = {"bad"}
    good, bad = steps.add("good"), steps.add("bad")
    waiting = steps.add("completed", after=[good, bad])
    steps.add("finished", after=[good, bad], when="finished")
    steps.add("failed", after=[good, bad], when="failed")
    needless = steps.add("needless", after=good, when="failed")
    steps.add("cleanup", after=needless, when="finished")
    assert sorted(steps.drain()) == ["cleanup", "failed", "finished", "good"]
    assert app.jobs.get(needless.id).status == "cancelled"
    assert steps.waits(waiting) == [Wait("job", bad.id, "failed")]
    steps.broken = set()
    assert app.jobs.retry_matching(status=["failed", "cancelled"]).retried == 2
    assert steps.waits(waiting) == [Wait("job", bad.id)]
    assert steps.drain() == ["bad", "completed"]
    assert [count(app, table) for table in SIDE_TABLES] == [0, 0, 0]


def test_only_an_approval_starts_a_job_that_needs_one(app, steps):
    first = steps.add("first")
    send = steps.add("send", after=first, needs_approval=True, delay="1h")
    assert app.jobs.run_now(send.id).waiting_for == [Wait("job", first.id), Wait("approval")]
    assert steps.drain() == ["first"]
    app.jobs.cancel(send.id), app.jobs.retry(send.id)
    assert steps.drain() == [] and steps.waits(send) == [Wait("approval")]
    assert app.jobs.approve(send.id, by="ada").approved_by == "ada"
    for job, why in ((send, "ada has approved"), (first, "needs no approval")):
        with pytest.raises(Conflict, match=why):
            app.jobs.approve(job.id)
    assert steps.drain() == ["send"]
    app.archive.run(policy=AT_ONCE)
    found = [app.jobs.list(approved_by="ada"), app.jobs.list(depends_on=first)]
    assert [[(job.id, job.depends_on) for job in jobs] for jobs in found] == [[(send.id, [first.id])]] * 2


def test_a_dependent_runs_though_its_dependency_was_archived_or_purged(app, steps):
    first = steps.add("first")
    delayed, other = steps.add("delayed", after=first, delay="1h"), steps.add("other")
    assert sorted(steps.drain()) == ["first", "other"]
    cancelled = steps.add("cancelled")
    steps.add("unseen", after=cancelled, when="failed")
    app.jobs.cancel(cancelled.id)
    app.archive.run(policy=ArchivalPolicy(archive_after="0s"))
    steps.add("after archived", after=other)
    app.jobs.erase(status="completed")
    app.clock.advance("2h")
    assert sorted(steps.drain()) == ["after archived", "delayed", "unseen"]
    with pytest.raises(JobNotFound, match=str(first.id)):
        steps.add("too late", after=[delayed, first])


def test_a_job_is_released_if_its_dependency_ends_inside_the_callers_transaction(app, steps, kind):
    first = steps.add("first")
    with other_session(app) as session:
        if kind == "postgresql":
            session.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
        second = steps.add("second", after=first, connection=session)
        steps.add("third", after=second, connection=session)
        ran = steps.drain() if kind != "sqlite" else []
        session.commit()
        steps.add("rolled back", after=first, connection=session)
    assert ran + steps.drain() == ["first", "second", "third"]
    assert count(app, "dependencies") == 0


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_serializable_transaction_that_names_jobs_and_batches_holds_up_no_worker(app, steps):
    with app.batch("run") as run:
        first = steps.add("first", batch=run)
    with other_session(app) as session, running_worker(app, queues=["other"]):
        session.execution_options(isolation_level="SERIALIZABLE")
        second = steps.add("second", after=[first, run], connection=session)
        steps.add("third", after=second, connection=session)
        try:
            app.jobs.wait(steps.add("unrelated", queue="other").id, "15s")
            assert steps.drain() == ["unrelated", "first"]
        finally:
            session.commit()
    assert steps.drain() == ["second", "third"]


def test_the_end_of_a_job_reads_little_of_a_large_fan_in(app, steps, monkeypatch):
    steps.broken = {"7"}
    ids = steps.task.enqueue_many({"name": str(n)} for n in range(70))
    last, _ = steps.add("last", after=ids), steps.add("alert", after=ids, when="failed")
    read, of_jobs = [], dependencies.of_jobs
    monkeypatch.setattr(dependencies, "of_jobs", lambda *given: read.extend(edges := of_jobs(*given)) or edges)
    run_inline(app)
    assert len(read) < 4 * len(ids) and (len(steps.ran), steps.ran[-1]) == (70, "alert")
    assert steps.waits(last) == [Wait("job", ids[7], "failed")]
    steps.broken, steps.ran = set(), []
    app.jobs.retry(ids[7])
    assert steps.drain() == ["7", "last"] and count(app, "dependencies") == 0


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_an_end_does_not_wait_for_the_first_look_at_a_large_fan_out(app, steps, monkeypatch):
    monkeypatch.setattr("afterwork.queue.unblocking._RECORDS_AT_ONCE", 2)
    first = steps.add("first", delay="1h")
    steps.add("seen", after=first, when="finished")
    run_inline(app)
    unseen = [steps.add("unseen", after=first, when="finished") for _ in range(2)]
    with ThreadPoolExecutor(1) as thread, other_session(app) as session:
        session.execute(select(tables.jobs.c.id).where(tables.jobs.c.id == str(unseen[0].id)).with_for_update())
        thread.submit(app.jobs.cancel, first.id).result(10)
    assert sorted(steps.drain()) == ["seen", "unseen", "unseen"] and count(app, "dependencies") == 0


def test_what_cannot_work_is_refused(sqlite_app):
    steps = Steps(sqlite_app)
    with pytest.raises(JobNotFound, match="no job or batch"):
        steps.task.using(after=uuid.uuid4()).enqueue_many([{"name": "a"}])
    for options, why in [({"when": "failed"}, "needs after"), ({"after": "x"}, "UUID"), ({"when": "x"}, "finished")]:
        with pytest.raises(InvalidInput, match=why):
            steps.add("a", **options)
    with sqlite_app.batch("run") as run:
        follower = steps.add("follower", after=run)
        for target in (run, follower):
            with pytest.raises(InvalidInput, match="cannot wait"):
                steps.add("member", batch=run, after=target)
    with pytest.raises(Conflict, match="running members"):
        steps.add("late", batch=run)
    assert steps.drain() == ["follower"]


def test_a_batch_counts_its_members_and_a_retry_lets_the_work_go_on(app, steps):
    steps.broken = {"7"}
    with running_worker(app):
        with app.batch("payroll") as run:
            steps.task.using(batch=run).enqueue_many({"name": str(n)} for n in range(50))
            alert = steps.add("alert", after=run, when="failed")
            app.jobs.wait(steps.add("unrelated").id)
            steps.add("50", batch=run)
        bank = steps.add("bank", after=run)
        app.jobs.wait(alert.id, "30s")
        batch = app.batches.get(run.id)
        assert (batch.name, batch.total, batch.completed, batch.failed, batch.unfinished) == ("payroll", 51, 50, 1, 0)
        wait_until(lambda: steps.waits(bank) == [Wait("batch", run.id, "failed")])
        steps.broken = set()
        app.jobs.retry_matching(batch=run)
        app.jobs.wait(bank.id, "30s")
    assert (steps.ran[0], steps.ran[-3:], len(steps.ran)) == ("unrelated", ["alert", "7", "bank"], 54)
    [batch] = app.batches.list()
    assert (batch.completed, batch.failed) == (51, 0) and batch.finished_at
    app.archive.run(policy=AT_ONCE)
    assert {job.batch_id for job in app.jobs.find(batch=run.id)} == {run.id} and app.jobs.count(batch=run.id) == 51


def test_a_block_that_raises_adds_nothing_even_if_the_caller_commits(app, steps):
    held = steps.add("held", unique_key="k")
    with other_session(app) as session:
        with pytest.raises(KeyError), app.batch("raises", connection=session) as run:
            steps.add("member", batch=run), steps.add("follower", after=run)
            raise KeyError
        with pytest.raises(Conflict, match=str(held.id)), app.batch("clashes", connection=session) as clash:
            steps.add("free", batch=clash, unique_key="j"), steps.add("taken", batch=clash, unique_key="k")
        with app.batch("whole", connection=session) as whole:
            one, again = (steps.add("once", batch=whole, unique_key="i") for _ in range(2))
        steps.add("follower", after=whole, connection=session)
        session.commit()
    assert sorted(steps.drain()) == ["follower", "held", "once"] and one.id == again.id
    assert [(batch.name, batch.total) for batch in app.batches.list()] == [("whole", 1)]
    with pytest.raises(NotFound):
        app.batches.get(run)


def test_a_connection_that_commits_each_statement_adds_a_batch_whole(app, steps):
    with other_session(app) as session, running_worker(app):
        session.execution_options(isolation_level="AUTOCOMMIT")
        with app.batch("run", connection=session) as run:
            steps.task.using(batch=run).enqueue_many([{"name": "member"}] * 1500)
            last = steps.add("last", after=run)
        app.jobs.wait(last.id, "30s")
    assert steps.ran.index("last") == 1500


def test_running_members_add_members(app, steps):
    @app.task
    def split(depth):
        steps.ran.append("split")
        with other_session(app) as session:
            split.using(batch=current_job().batch_id, connection=session if depth % 2 else None).enqueue_many(
                [{"depth": depth - 1}] * (2 if depth else 0)
            )
            session.commit()

    with app.batch("tree") as run:
        split.using(batch=run).enqueue(3)
    steps.add("done", after=run)
    assert steps.drain() == ["split"] * 15 + ["done"]
    assert app.batches.get(run).total == 15 and count(app, "batch_additions") == 0


def test_cancelling_a_batch_cancels_its_members_and_holds_its_follow_up(app, steps):
    with app.batch("run") as run:
        steps.add("second", batch=run, after=steps.add("first", batch=run), when="finished")
    follower, _ = steps.add("follower", after=run), steps.add("alert", after=run, when="failed")
    assert app.batches.cancel(run, by="ada").cancelled == 2
    assert steps.drain() == ["alert"] and steps.waits(follower) == [Wait("batch", run.id, "cancelled")]
    app.jobs.retry_matching(batch=run, status="cancelled")
    assert steps.drain() == ["first", "second", "follower"]
    with pytest.raises(Conflict, match="has finished"):
        app.batches.cancel(run)


def test_async_blocks_may_be_empty_or_nested(app, steps):
    async def enqueue():
        async with app.batch("empty") as empty:
            pass
        await steps.task.using(after=empty, when="failed").aenqueue("needless")
        async with app.batch("outer") as outer:
            first = await steps.task.using(batch=outer, after=empty).aenqueue("first")
            async with app.batch("inner") as inner:
                await steps.task.using(batch=inner, after=first).aenqueue_many([{"name": "second"}] * 2)
            await steps.task.using(after=[inner, outer]).aenqueue("third")
        return await app.batches.aget(empty)

    assert asyncio.run(enqueue()).finished_at
    assert steps.drain() == ["first", "second", "second", "third"]
