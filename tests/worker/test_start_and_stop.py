"""A worker starts and stops cleanly, whatever its lifespans, its jobs and its host do."""

import asyncio
import contextvars
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import pytest

from afterwork import DatabaseUnavailable
from support import outcomes, running_worker, wait_until

HEAD = """
import afterwork, asyncio, contextlib, os, pathlib, time
app, up = afterwork.App(os.environ["URL"]), pathlib.Path("up").touch
afterwork.worker.main.EXIT_MARGIN = 1
"""


@pytest.fixture
def worker_of(processes, sqlite_app):
    def start(source, *options):
        Path("script.py").write_text(HEAD + source)
        env = os.environ | {"URL": sqlite_app.settings.url}
        return processes.afterwork("worker", "--app", "script:app", *options, env=env, stderr=subprocess.PIPE)

    return start


def service_threads():
    return [
        thread.name for thread in threading.enumerate() if thread.name in ("afterwork-heartbeat", "afterwork-writer")
    ]


def test_a_lifespan_whose_background_task_fails_ends_the_worker(worker_of):
    worker = worker_of("""
app.task(lambda: None)
async def refresh_tokens():
    while not app.status().workers:
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.5)
    raise ValueError("no token")

@app.lifespan
@contextlib.asynccontextmanager
async def background():
    async with asyncio.TaskGroup() as group:
        group.create_task(refresh_tokens())
        yield
""")
    assert b"no token" in worker.communicate(timeout=30)[1] and worker.returncode == 1


def test_a_sync_lifespan_runs_off_the_loop_as_djangos_orm_demands(sqlite_app):
    variable, threads = contextvars.ContextVar("client"), []

    @sqlite_app.lifespan
    @contextmanager
    def client():
        token = variable.set(asyncio.run(asyncio.sleep(0, "ready")))
        threads.append(threading.current_thread())
        yield
        threads.append(threading.current_thread())
        variable.reset(token)

    job = sqlite_app.task(lambda: variable.get()).enqueue()
    sqlite_app.run_worker(drain=True)
    assert sqlite_app.jobs.result(job.id) == "ready" and threads[0] is threads[1]


@pytest.mark.parametrize("style", ["", "async"])
def test_ctrl_c_ends_a_start_that_hangs(worker_of, style):
    worker = worker_of(f"""
app.task(lambda: None)
@app.lifespan
@contextlib.{style}contextmanager
{style and "async "}def connect():
    up()
    {"await asyncio" if style else "time"}.sleep(600)
    yield
""")
    wait_until(Path("up").exists, 60)
    worker.send_signal(signal.SIGINT)
    assert (worker.communicate(timeout=20)[1], worker.returncode) == (b"", 0)


@pytest.mark.parametrize(
    "body",
    [
        "await asyncio.to_thread(time.sleep, 600)",
        "time.sleep(600)",
        "while True:\n        with contextlib.suppress(BaseException): await asyncio.sleep(1)",
    ],
    ids=["thread", "blocks", "deaf"],
)
def test_no_async_job_keeps_the_process_from_ending(worker_of, body):
    source = f"@app.task\nasync def work():\n    up()\n    {body}\nwork.enqueue()"
    worker = worker_of(source, "--shutdown-timeout", "0s")
    wait_until(Path("up").exists, 60)
    worker.terminate()
    assert b"ends by force" in worker.communicate(timeout=20)[1] and worker.returncode == 1


@pytest.mark.parametrize("options", [["--drain"], []])
def test_the_supervisor_ends_if_its_workers_cannot_start(worker_of, options):
    worker = worker_of("app.task(lambda: None)\napp.lifespan(lambda: open('absent'))", "--processes", 2, *options)
    errors = worker.communicate(timeout=40)[1]
    assert b"absent" in errors and b"could not start" in errors.splitlines()[-1] and worker.returncode == 1


def test_the_programs_own_signal_handlers_are_put_back(sqlite_app):
    before = signal.signal(signal.SIGTERM, own := lambda *_: None)
    sqlite_app.run_worker(drain=True)
    assert signal.signal(signal.SIGTERM, before) is own


def test_a_host_that_cancels_every_task_costs_no_attempt(sqlite_app):
    running = []

    @sqlite_app.task(max_attempts=1)
    async def work():
        running.append(1)
        await asyncio.sleep(600)

    async def serve():
        async with sqlite_app.worker():
            await asyncio.sleep(600)

    async def main():
        serving = asyncio.create_task(serve())
        while len(running) < 5 and not serving.done():
            await asyncio.sleep(0.01)

    work.enqueue_many([{}] * 5)
    asyncio.run(main())
    assert [(job.status, outcomes(sqlite_app, job)) for job in sqlite_app.jobs.find()] == [
        ("pending", ["interrupted"])
    ] * 5


def test_a_worker_in_a_cancelled_scope_still_winds_down(sqlite_app):
    running, left, before = asyncio.Event(), [], service_threads()

    @sqlite_app.lifespan
    @asynccontextmanager
    async def client():
        try:
            yield
        finally:
            await asyncio.sleep(0.01)
            left.append(True)

    @sqlite_app.task
    async def work():
        running.set()
        await asyncio.sleep(600)

    async def main():
        with anyio.CancelScope() as scope:
            async with sqlite_app.worker():
                await running.wait()
                scope.cancel()

    job = work.enqueue()
    asyncio.run(main())
    assert (outcomes(sqlite_app, job), sqlite_app.status().workers) == (["interrupted"], [])
    assert (service_threads(), left) == (before, [True])


def test_a_worker_starts_and_stops_while_the_loops_threads_are_all_busy(sqlite_app):
    async def main():
        loop, done = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        busy = loop.run_in_executor(None, done.wait, 20)
        async with sqlite_app.worker():
            pass
        done.set()
        return await busy

    assert asyncio.run(main())


def test_an_async_hook_that_gives_up_on_a_sync_job_reports_its_own_error(sqlite_app):
    gave_up = threading.Event()

    @sqlite_app.around_job
    @asynccontextmanager
    async def deadline(_):
        try:
            async with asyncio.timeout(0.01):
                yield
        finally:
            gave_up.set()

    job = sqlite_app.task(max_attempts=1)(lambda: gave_up.wait(60) and time.sleep(0.1)).enqueue()
    sqlite_app.run_worker(drain=True)
    assert sqlite_app.jobs.get(job.id).attempts[0].error == "TimeoutError"


def test_each_outage_of_the_listener_is_logged_and_so_is_its_end(sqlite_app, monkeypatch, caplog):
    outages = iter(range(2))

    def watch(wake, stop):
        wake()
        if next(outages, None) is not None:
            raise DatabaseUnavailable("The server went away.")
        stop.wait()

    def lines():
        return [line for line in caplog.messages if "listener" in line]

    caplog.set_level("INFO")
    monkeypatch.setattr(sqlite_app.context.db, "watch", watch)
    with running_worker(sqlite_app):
        wait_until(lambda: len(lines()) == 4)
    assert lines() == ["The listener keeps trying. The server went away.", "The listener works again."] * 2
