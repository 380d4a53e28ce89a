"""Async jobs, and hooks around any job."""

import argparse
import asyncio
import contextvars
from contextlib import asynccontextmanager, contextmanager

import pytest
from sqlalchemy.ext.asyncio import async_scoped_session, async_sessionmaker

from afterwork import InvalidInput
from afterwork.testing import Sandbox
from support import outcomes, running_worker, wait_until


def test_each_job_is_an_asyncio_task_of_its_own(sqlite_app):
    scoped, sessions = async_scoped_session(async_sessionmaker(), scopefunc=asyncio.current_task), []

    @sqlite_app.task
    async def work():
        sessions.append(scoped())

    work.enqueue_many([{}] * 50)
    sqlite_app.run_worker(drain=True, concurrency=3)
    assert len(set(map(id, sessions))) == 50


@pytest.mark.parametrize("own_loop", [True, False])
@pytest.mark.parametrize("how", ["create_task", "gather", "group", "thread"])
def test_a_sub_task_that_exits_fails_its_job_alone(sqlite_app, how, own_loop):
    async def parse():
        argparse.ArgumentParser().parse_args(["--unknown"])

    @sqlite_app.task(max_attempts=1)
    async def work(exits: bool):
        if not exits:
            await asyncio.sleep(0.2)
        elif how == "group":
            async with asyncio.TaskGroup() as group:
                group.create_task(parse())
        else:
            await (asyncio.to_thread(asyncio.run, parse()) if how == "thread" else getattr(asyncio, how)(parse()))

    ids = work.enqueue_many({"exits": exits} for exits in (False, True, False))
    if own_loop:
        sqlite_app.run_worker(drain=True)
    else:
        with running_worker(sqlite_app):
            wait_until(lambda: not sqlite_app.queues.list())
    assert [sqlite_app.jobs.get(one).status for one in ids] == ["completed", "dead", "completed"]


def test_a_hosts_task_factory_makes_the_jobs_tasks_and_is_put_back(sqlite_app):
    made = set()

    def factory(loop, call, **options):
        made.add(task := asyncio.Task(call, loop=loop, **options))
        return task

    @sqlite_app.task
    async def work():
        return asyncio.current_task() in made

    async def host():
        asyncio.get_running_loop().set_task_factory(factory)
        async with sqlite_app.worker():
            assert await sqlite_app.jobs.aresult((await work.aenqueue()).id, "30s") is True
        return asyncio.get_running_loop().get_task_factory()

    assert asyncio.run(host()) is factory


@pytest.mark.parametrize("runner", ["worker", "sandbox"])
@pytest.mark.parametrize("style", ["async", "thread", "child"])
def test_async_and_sync_hooks_nest_around_any_job(sqlite_app, style, runner):
    tenant = contextvars.ContextVar("tenant")

    def note(what):
        with open("notes", "a") as notes:
            notes.write(f"{what} ")

    @sqlite_app.around_job
    @asynccontextmanager
    async def outer(job):
        await asyncio.sleep(0)
        token = tenant.set(job.payload["n"])
        try:
            yield
        except ZeroDivisionError:
            note("swallowed")
        tenant.reset(token)
        note("left")

    @sqlite_app.around_job
    @contextmanager
    def inner(job):
        note(f"tenant{tenant.get()}")
        yield

    def sync(n):
        return 6 // tenant.get()

    async def concurrent(n):
        return sync(n)

    work = sqlite_app.task(max_attempts=1, timeout="30s" if style == "child" else None)(
        concurrent if style == "async" else sync
    )
    with Sandbox(sqlite_app) as sandbox:
        work.enqueue_many([{"n": 2}, {"n": 0}])
        sandbox.drain() if runner == "sandbox" else sqlite_app.run_worker(drain=True, concurrency=1)
        assert [(job.status, job.result) for job in sqlite_app.jobs.find()] == [("completed", 3), ("dead", None)]
    with open("notes") as notes:
        assert notes.read().split() == ["tenant2", "left", "tenant0", "swallowed", "left"]


def test_a_lifespan_runs_on_the_jobs_loop_and_its_variables_reach_them(sqlite_app):
    client = contextvars.ContextVar("client")

    @sqlite_app.lifespan
    @asynccontextmanager
    async def resources():
        token = client.set(asyncio.get_running_loop())
        yield
        client.reset(token)

    @sqlite_app.task
    async def work():
        return client.get() is asyncio.get_running_loop()

    job = work.enqueue()
    sqlite_app.run_worker(drain=True)
    assert sqlite_app.jobs.result(job.id) is True


def test_a_hook_or_lifespan_that_is_a_bare_generator_is_refused(sqlite_app):
    async def bare(*_):
        yield

    for register in (sqlite_app.around_job, sqlite_app.lifespan):
        with pytest.raises(InvalidInput, match="@asynccontextmanager"):
            register(bare)


@pytest.mark.parametrize(("timeout", "outcome"), [("0.1s", "timed_out"), (None, "interrupted")])
def test_a_stopped_job_whose_cleanup_hangs_is_cancelled_again(sqlite_app, monkeypatch, timeout, outcome):
    monkeypatch.setattr("afterwork.worker.executors.loop._TIME_TO_UNWIND", 0.1, raising=False)
    running = []

    @sqlite_app.task(timeout=timeout, max_attempts=1)
    async def work():
        try:
            running.append(True)
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(600)

    job = work.enqueue()
    with running_worker(sqlite_app, shutdown_timeout="0s"):
        sqlite_app.jobs.wait(job.id, "10s") if timeout else wait_until(lambda: running)
    assert outcomes(sqlite_app, job) == [outcome]
