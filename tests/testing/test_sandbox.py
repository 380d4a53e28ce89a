import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from pathlib import Path

import pytest

from afterwork import App, Fail, InvalidInput, Limit, current_job
from afterwork.testing import Sandbox
from support import count, tiers_to


def names(jobs):
    return [job.payload["name"] for job in jobs]


@pytest.fixture
def afterwork_app():
    # Nothing listens on this port, so any use of the real database fails.
    nowhere = "postgresql://127.0.0.1:1/real"
    return App(nowhere, settings=tiers_to(nowhere, archive_after="30d", delete_after="1y"))


def test_retries_cron_and_a_year_of_retention(afterwork, afterwork_app):
    @afterwork_app.task(backoff="1h")
    def flaky(n: int):
        raise ConnectionError

    afterwork_app.task(name="nightly", cron="@daily")(lambda: None)
    afterwork.clock.set("2030-01-01 12:00")
    job = flaky.enqueue(1)
    assert afterwork.assert_enqueued(flaky, n=1) == job
    afterwork.assert_not_enqueued(flaky, n=2)
    with pytest.raises(AssertionError, match=r"flaky \{'n': 1\}"):
        afterwork.assert_enqueued(flaky, n=2)
    ran = afterwork.run_for("3d")
    assert [one.status for one in ran] == ["pending", "pending", "dead", "completed", "completed", "completed"]
    afterwork.advance("31d")
    assert afterwork.run_pass().jobs_moved == 4
    afterwork.advance("367d")
    assert afterwork.run_pass().jobs_purged == 4


def test_async_tasks_run_on_the_tests_loop_and_can_time_out(afterwork_app):
    @afterwork_app.task(timeout="10ms", max_attempts=1)
    async def nap(seconds: float):
        await asyncio.sleep(seconds)

    async def main(sandbox):
        await nap.aenqueue_many([{"seconds": 0}, {"seconds": 100}])
        return await sandbox.adrain()

    with Sandbox(afterwork_app) as sandbox:
        assert [job.status for job in asyncio.run(main(sandbox))] == ["completed", "timed_out"]
        sandbox.advance("1d")
    assert (afterwork_app.clock.offset, afterwork_app.settings.url) == (0, "postgresql://127.0.0.1:1/real")


def test_the_fixture_finds_the_app_of_a_project():
    Path("afterwork.toml").write_text('app = "shop:app"\n[database]\nurl = "sqlite:///real.db"\n')
    Path("shop.py").write_text("from afterwork import App\napp = App()\n@app.task\ndef add(a, b): return a + b\n")
    test = "def test(afterwork):\n from shop import add\n add.enqueue(1, 2)\n assert afterwork.drain()[0].result == 3\n"
    test += "import pytest\n@pytest.fixture\ndef anyio_backend(): return 'asyncio'\n@pytest.mark.anyio\n"
    test += "async def test_async(afterwork):\n from shop import add, life\n life.clear()\n for _ in 1, 2:\n"
    test += "  await add.aenqueue(1, 2)\n  assert (await afterwork.adrain())[0].result == 3\n assert life == [1]\n"
    with Path("shop.py").open("a") as shop:
        shop.write("import contextlib\nlife = []\napp.lifespan(lambda: contextlib.nullcontext(life.append(1)))\n")
    Path("test_shop.py").write_text(test)
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", "test_shop.py"]).returncode == 0
    assert not Path("real.db").exists()


def test_a_batch_its_follow_ups_and_an_approval(afterwork, afterwork_app):
    app, broken = afterwork_app, {"b"}

    @app.task
    def step(name: str):
        if name in broken:
            raise Fail

    with app.batch("run") as run:
        _, b = step.using(batch=run).enqueue_many([{"name": "a"}, {"name": "b"}])
    send = step.using(after=step.using(after=run).enqueue("bank"), needs_approval=True, priority=9).enqueue("send")
    step.using(after=run, when="failed").enqueue("alert")
    assert names(afterwork.drain()) == ["a", "b", "alert"]
    assert afterwork.assert_enqueued(step, name="bank").waiting_for[0].outcome == "failed"
    broken.clear()
    app.jobs.retry(b)
    assert names(afterwork.run_for("1d")) == ["b", "bank"]
    app.jobs.approve(send.id, by="ada")
    assert names(afterwork.drain()) == ["send"] and afterwork.enqueued() == []


def test_order_rates_and_debounce(afterwork, afterwork_app):
    @afterwork_app.task(limit=Limit("url:{name[0]}", ordered=True), backoff="1h")
    def deliver(name: str):
        if name == "a1" and current_job().attempt == 1:
            raise ConnectionError

    deliver.enqueue_many({"name": name} for name in ("a1", "a2", "b1", "b2"))
    assert names(afterwork.drain()) == ["a1", "b1", "b2"]
    assert names(afterwork.run_for("2h")) == ["a1", "a2"]

    paced = afterwork_app.task(name="paced", limit=Limit("api", rate="1/h"))(lambda name: None)
    paced.enqueue_many({"name": str(n)} for n in range(5))
    assert names(afterwork.run_for("150m")) == ["0", "1", "2"]
    assert names(afterwork.run_for("1d")) == ["3", "4"]
    assert count(afterwork_app, "limit_keys") == 0

    recalculate = afterwork_app.task(name="recalculate", unique_key="all", debounce="1h")(lambda name: None)
    for name in "xyz":
        recalculate.enqueue(name)
        assert afterwork.run_for("40m") == []
    assert names(afterwork.enqueued(recalculate)) == names(afterwork.run_for("40m")) == ["z"]


def test_a_schedule_waits_for_its_key(afterwork, afterwork_app):
    afterwork_app.task(name="poll", cron="@hourly", limit=Limit("poll", concurrency=1, rate="1/d"))(lambda: None)
    assert len(afterwork.run_for("5h")) == 1


@pytest.fixture
def life(afterwork_app):
    """What happens in an App with lifespans, a hook and tasks that need the lifespan's loop."""
    events, shared = [], ContextVar("shared")

    @afterwork_app.lifespan
    @contextmanager
    def sync_one():
        events.append("sync in")
        yield
        events.append("sync out")

    @afterwork_app.lifespan
    @asynccontextmanager
    async def async_one():
        shared.set(asyncio.get_running_loop())
        events.append("in")
        yield
        await asyncio.sleep(0)
        events.append("out" if "127.0.0.1" not in afterwork_app.settings.url else "out, on the real database")

    async def on_that_loop():
        return shared.get() is asyncio.get_running_loop()

    @afterwork_app.around_job
    @asynccontextmanager
    async def hook(job):
        yield
        events.append(job.task)

    afterwork_app.task(name="async")(on_that_loop)
    afterwork_app.task(name="sync")(lambda: asyncio.run_coroutine_threadsafe(on_that_loop(), shared.get()).result(30))
    return events


ONE_LIFE = ["sync in", "in", "async", "sync", "out", "sync out"]


async def drain_twice(sandbox):
    await sandbox.app.tasks["async"].aenqueue()
    await sandbox.app.tasks["sync"].using(delay="1h").aenqueue()
    assert [job.result for job in await sandbox.adrain() + await sandbox.arun_for("2h")] == [True, True]


def test_lifespans_are_entered_once_in_a_sync_test(afterwork_app, life):
    with Sandbox(afterwork_app) as sandbox:
        for name in "async", "sync":
            afterwork_app.tasks[name].enqueue()
            assert sandbox.drain()[0].result is True
    assert life == ONE_LIFE


def test_lifespans_are_entered_once_in_an_async_test(afterwork_app, life):
    async def main():
        async with Sandbox(afterwork_app) as sandbox:
            await drain_twice(sandbox)
            with pytest.raises(InvalidInput, match="adrain"):
                sandbox.drain()
            assert (await sandbox.arun_pass()).jobs_archived == 0
        assert life == ONE_LIFE

    asyncio.run(main())


@pytest.mark.parametrize("loop_closes_first", [True, False])
def test_a_sync_fixture_serves_an_async_test(afterwork_app, life, loop_closes_first):
    with asyncio.Runner() as runner, Sandbox(afterwork_app) as sandbox:
        (asyncio.run if loop_closes_first else runner.run)(drain_twice(sandbox))
    assert life == ONE_LIFE


def test_a_plain_with_on_a_loop_leaves_the_lifespans_while_it_can(afterwork_app, life):
    async def main():
        with Sandbox(afterwork_app) as sandbox:
            await drain_twice(sandbox)

    asyncio.run(main())
    assert life.count("in") == life.count("out") == 2


def test_a_lifespan_that_fails_fails_the_test_unless_it_is_left_out(afterwork_app):
    afterwork_app.lifespan(lambda: open("missing"))
    afterwork_app.task(name="one")(lambda: 1)
    with Sandbox(afterwork_app) as sandbox:
        afterwork_app.tasks["one"].enqueue()
        with pytest.raises(FileNotFoundError):
            sandbox.drain()
        sandbox.lifespans = False
        assert sandbox.drain()[0].result == 1
