"""Sync tasks with a timeout, which run in child processes."""

import asyncio
import logging
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from logging.handlers import QueueHandler, QueueListener
from pathlib import Path

import psutil
import pytest

from afterwork import current_job
from afterwork.worker.executors import thread
from support import command, count, outcomes, running_worker, sql, wait_until

HEAD = "import afterwork, logging, os, pathlib, subprocess, sys, time\napp = afterwork.App(os.environ['URL'])\n"


@pytest.fixture
def script(processes, sqlite_app):
    """Runs a plain script, with no guard around its main part."""

    def run(source, *arguments, before="", **options):
        Path("script.py").write_text(before + HEAD + source)
        return processes.python(
            *arguments or ["script.py"], env=os.environ | {"URL": sqlite_app.settings.url}, **options
        )

    return run


def test_tasks_beside_neighbours_that_print_log_and_import_run_once(script, sqlite_app):
    source = """
@app.task
def chatty():
    while app.jobs.count(task="script.quick", status="completed") < 40 and not app.jobs.count(status="timed_out"):
        for _ in range(200):
            print("x" * 5000), logging.warning("y")
            sys.modules.pop("colorsys", None), __import__("colorsys")

@app.task(timeout="20s", max_attempts=1)
def quick():
    print("done"), logging.warning("done"), __import__("colorsys")
    return os.getpid()

chatty.enqueue_many([{}] * 4), quick.enqueue_many([{}] * 40)
app.run_worker(drain=True, concurrency=24)
"""
    worker = script(source, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert sum(chunk.count(b"d") for chunk in iter(lambda: worker.stdout.read(1 << 20), b"")) == 40
    assert worker.wait() == 0 and sqlite_app.jobs.count(task="script.quick", status="completed") == 40


def test_a_childs_log_records_reach_the_applications_handlers_once(sqlite_app):
    waiting, seen, logger = queue.Queue(), [], logging.getLogger("shop.private")
    sink = logging.Handler()
    sink.emit = lambda record: seen.append((record.getMessage().split()[:2], record.order, record.process))
    listener = QueueListener(waiting, sink)
    logger.addHandler(handler := QueueHandler(waiting))
    listener.start()

    @sqlite_app.task(timeout="20s")
    def work():
        logger.warning("order %d", 7, extra={"order": Path("a")}, exc_info=ValueError("why"))
        return os.getpid()

    job = work.enqueue()
    sqlite_app.run_worker(drain=True)
    listener.stop(), logger.removeHandler(handler)
    job = sqlite_app.jobs.get(job.id)
    assert seen == [(["order", "7"], repr(Path("a")), job.result)]
    assert [line.message for line in job.attempts[0].logs] == ["order 7\nValueError: why"]


def test_under_gevent_the_worker_refuses_to_start(script, sqlite_app):
    source = "app.task(timeout='5s')(lambda: 1).enqueue()\napp.run_worker(drain=True)"
    worker = script(source, before="import gevent.monkey; gevent.monkey.patch_all()\n", stderr=subprocess.PIPE)
    assert b"gevent or eventlet has patched" in worker.communicate(timeout=60)[1]
    assert [(job.status, job.attempts) for job in sqlite_app.jobs.find()] == [("pending", [])]


def test_a_timeout_kills_and_reaps_commands_in_groups_of_their_own_and_orphans(sqlite_app):
    @sqlite_app.task(timeout="2s", max_attempts=1)
    def work():
        note = "sh -c 'echo $$ >> pids; exec sleep 100'"
        subprocess.run(f"timeout 100 {note} &", shell=True)
        subprocess.Popen(f"exec {note}", shell=True, start_new_session=True)
        subprocess.run(f"timeout 100 {note}", shell=True)

    job = work.enqueue()
    with running_worker(sqlite_app):
        assert sqlite_app.jobs.wait(job.id, "60s").status == "timed_out"
        pids = [int(pid) for pid in Path("pids").read_text().split()]
        wait_until(lambda: not any(map(psutil.pid_exists, pids)))
    assert len(pids) == 3


def test_as_process_1_the_worker_leaves_no_zombies(processes, sqlite_app):
    as_init = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*as_init, "true"], capture_output=True).returncode:
        pytest.skip("this system allows no process namespaces")
    source = """
import psutil
@app.task
def work():
    subprocess.run("true &", shell=True)
    time.sleep(1)
    while any(one.status() == "zombie" for one in psutil.process_iter()):
        time.sleep(0.05)
    return os.getppid()
"""
    Path("script.py").write_text(HEAD + source)
    job = sqlite_app.task(name="script.work")(lambda: None).enqueue()
    worker = [*as_init, sys.executable, "-m", "afterwork", "worker", "--drain", "--app", "script:app"]
    subprocess.run(worker, env=os.environ | {"URL": sqlite_app.settings.url}, timeout=60, check=True)
    assert sqlite_app.jobs.result(job.id) == 1


@pytest.mark.parametrize("kind", ["postgresql"])
def test_children_that_enqueue_keep_no_connection(app):
    follow_up = app.task(name="follow_up", queue="later")(lambda: None)

    @app.task(timeout="60s")
    def work(n: int):
        follow_up.enqueue()
        Path(f"up{n}").touch()
        wait_until(lambda: len(list(Path().glob("up*"))) == 20)

    work.enqueue_many({"n": n} for n in range(20))
    with running_worker(app, queues=["default"]):
        wait_until(lambda: count(app, "finished") == 20)
        sessions = "SELECT COUNT(*) FROM pg_stat_activity WHERE datname = current_database()"
        wait_until(lambda: sql(app, sessions)[0][0] <= 9)


def test_lifespans_are_entered_once_in_each_process_and_left(sqlite_app):
    def note(what):
        with open("notes", "a") as notes:
            notes.write(f"{os.getpid()} {what}\n")

    @sqlite_app.lifespan
    @contextmanager
    def slow_pool():
        time.sleep(1.2)  # longer than the task's timeout, which it must not count against
        note("pool")
        yield
        note("pool closed")

    @sqlite_app.lifespan
    @asynccontextmanager
    async def client():
        note("client")
        yield
        note("client closed")

    for timeout in (None, "1s"):
        sqlite_app.task(name=str(timeout), timeout=timeout)(lambda: note("job")).enqueue_many([{}] * 2)
    sqlite_app.run_worker(drain=True, concurrency=1)
    by_process = {}
    for line in Path("notes").read_text().splitlines():
        by_process.setdefault(line.split()[0], []).append(line.partition(" ")[2])
    assert list(by_process.values()) == [["pool", "client", "job", "job", "client closed", "pool closed"]] * 2


def test_a_lifespan_that_fails_starts_no_job(sqlite_app):
    job = sqlite_app.task(lambda: None).enqueue()
    sqlite_app.lifespan(lambda: open("missing"))
    with pytest.raises(FileNotFoundError):
        sqlite_app.run_worker(drain=True)
    assert (outcomes(sqlite_app, job), sqlite_app.status().workers) == ([], [])


def test_two_workers_of_one_app_fork_from_one_server(sqlite_app):
    @sqlite_app.task(timeout="60s")
    def work():
        return os.getppid(), current_job().worker

    with running_worker(sqlite_app, queues="a"), running_worker(sqlite_app, queues="b"):
        first, second = (sqlite_app.jobs.result(work.using(queue=name).enqueue().id, "60s") for name in "ab")
    assert first[0] == second[0] != os.getpid() and first[1] != second[1] and not psutil.pid_exists(first[0])


def test_a_worker_whose_fork_server_is_killed_stops_and_spends_no_attempt(script, sqlite_app):
    source = """
@app.task(timeout="60s", max_attempts=1)
def work(): ...

@app.task
def kill_server():
    import psutil
    for child in psutil.Process().children():
        child.kill(), child.wait()
    work.enqueue()

kill_server.enqueue()
app.run_worker()
"""
    worker = script(source, stderr=subprocess.PIPE)
    assert b"was killed" in worker.communicate(timeout=60)[1].splitlines()[-1]
    assert [(job.status, job.attempts) for job in sqlite_app.jobs.find(task="script.work")] == [("pending", [])]


def test_each_of_several_processes_has_the_threads_that_its_imports_start(script, sqlite_app):
    source = """
import threading
threading.Thread(target=time.sleep, args=(100,), name="exporter", daemon=True).start()
@app.task
def work():
    return "exporter" in [thread.name for thread in threading.enumerate()]
"""
    job = sqlite_app.task(name="script.work")(lambda: None).enqueue()
    assert script(source, "-m", "afterwork", "worker", "--app", "script:app", "--processes", 2, "--drain").wait(60) == 0
    assert sqlite_app.jobs.result(job.id) is True


def test_reload_runs_the_changed_source_and_outlives_a_syntax_error(script, sqlite_app):
    work, source = sqlite_app.task(name="script.work")(lambda: None), "@app.task\ndef work(): return {}\n"
    worker = script(source.format(1), "-B", "-m", "afterwork", "worker", "--app", "script:app", "--reload")
    assert sqlite_app.jobs.result(work.enqueue().id, "60s") == 1
    Path("script.py").write_text("def (")
    wait_until(lambda: any("when the source changes" in line.message for line in sqlite_app.monitor.logs()), 60)
    Path("script.py").write_text(HEAD + source.format(2))
    assert sqlite_app.jobs.result(work.enqueue().id, "60s") == 2
    worker.terminate()
    assert worker.wait(60) == 0
    assert command("worker --reload --drain -u", sqlite_app.settings.url).code == 2


def test_without_fork_a_worker_says_what_it_needs(script, sqlite_app):
    source = "app.task(lambda: 1).enqueue()\napp.run_worker(drain=True)"
    before = "import os, random, threading, logging, concurrent.futures.thread, asyncio, uuid_utils\n"
    before += "del os.fork, os.register_at_fork\n"
    assert b"needs a POSIX system" in script(source, before=before, stderr=subprocess.PIPE).communicate(timeout=60)[1]
    assert sqlite_app.jobs.count(status="pending") == 1


@pytest.mark.parametrize("fail", [lambda: open("absent"), lambda: os._exit(3)], ids=["raises", "exits"])
def test_a_lifespan_that_fails_in_a_child_costs_the_job_nothing(sqlite_app, fail):
    worker = os.getpid()
    sqlite_app.lifespan(lambda: nullcontext() if os.getpid() == worker else fail())
    job = sqlite_app.task(timeout="60s", max_attempts=1)(lambda: None).enqueue()
    sqlite_app.run_worker(drain=True)
    assert (sqlite_app.jobs.get(job.id).status, outcomes(sqlite_app, job)) == ("pending", [])


@pytest.mark.parametrize("when", ["entered", "left"])
def test_a_lifespans_error_in_a_child_is_logged(sqlite_app, caplog, when):
    worker = os.getpid()

    @sqlite_app.lifespan
    @contextmanager
    def client():
        assert os.getpid() == worker or when != "entered", "broken client"
        yield
        assert os.getpid() == worker, "broken client"

    sqlite_app.task(timeout="60s")(lambda: None).enqueue()
    sqlite_app.run_worker(drain=True)
    assert "broken client" in caplog.text


def test_what_a_task_printed_outlives_its_timeout(script, monkeypatch):
    source = """
app.task(timeout="2s", max_attempts=1)(lambda: print("got this far") or time.sleep(600)).enqueue()
app.run_worker(drain=True)
"""
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert script(source, stdout=subprocess.PIPE).communicate(timeout=60)[0] == b"got this far\n"


def test_structured_log_records_keep_their_shape(sqlite_app, caplog):
    @dataclass(frozen=True)
    class Account:
        number: int

    @sqlite_app.task(timeout="60s", max_attempts=1)
    def work():
        logging.warning({"event": "paid", "file": Path("a")}, extra={"sums": {Account(1): 2}})

    job = work.enqueue()
    with running_worker(sqlite_app, shutdown_timeout="0s"):
        assert sqlite_app.jobs.wait(job.id, "20s").status == "completed"
    [record] = [record for record in caplog.records if record.name == "root"]
    assert record.msg == {"event": "paid", "file": repr(Path("a"))} and "Account(number=1)" in record.sums


def test_a_tasks_own_processes_may_log_at_once(sqlite_app, caplog):
    def chatter():
        for _ in range(30):
            logging.warning("x" * 200_000)

    @sqlite_app.task(timeout="60s", max_attempts=1)
    def work():
        helpers = [multiprocessing.get_context("fork").Process(target=chatter) for _ in range(3)]
        [helper.start() for helper in helpers], [helper.join() for helper in helpers]

    job = work.enqueue()
    with running_worker(sqlite_app, shutdown_timeout="0s"):
        assert sqlite_app.jobs.wait(job.id, "20s").status == "completed"
    assert sum(len(record.msg) == 200_000 for record in caplog.records) == 90


@pytest.mark.parametrize("timeout", [None, "60s"])
def test_a_lifespan_may_set_up_logging(script, sqlite_app, timeout):
    source = f"""
import contextlib
@app.lifespan
def set_up_logging():
    logging.basicConfig(stream=sys.stdout, level="INFO", force=True)
    return contextlib.nullcontext()

app.task(timeout={timeout!r})(lambda: logging.info("paid")).enqueue()
app.run_worker(drain=True)
"""
    assert script(source, stdout=subprocess.PIPE).communicate(timeout=60)[0].count(b"paid") == 1
    assert [line.message for job in sqlite_app.jobs.find() for line in job.attempts[0].logs] == ["paid"]


def test_an_idle_childs_log_records_arrive(sqlite_app, caplog):
    def later():
        wait_until(Path("finished").exists)
        logging.warning("token refreshed")

    job = sqlite_app.task(timeout="60s")(lambda: threading.Thread(target=later).start()).enqueue()
    with running_worker(sqlite_app):
        sqlite_app.jobs.wait(job.id, "60s"), Path("finished").touch()
        wait_until(lambda: "token refreshed" in caplog.text, 10)


@pytest.mark.parametrize("timeout", [None, "60s"])
def test_a_process_that_a_task_forks_can_exit(script, sqlite_app, timeout):
    source = f"""
@app.task(timeout={timeout!r}, max_attempts=1)
def work():
    return os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(7), 0)[1])

work.enqueue()
app.run_worker(drain=True)
"""
    assert script(source).wait(20) == 0 and [job.result for job in sqlite_app.jobs.find()] == [7]


@pytest.mark.parametrize("kind, timeout", [("def", None), ("def", "60s"), ("async def", None)])
def test_a_forked_process_that_returns_from_the_task_runs_no_other_job(script, sqlite_app, kind, timeout):
    source = f"""
@app.task(timeout={timeout!r}, max_attempts=1)
{kind} work(n):
    with open("runs", "a") as file:
        file.write(str(n) + " ")
    if n == 150 and (pid := os.fork()):
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

work.enqueue_many({{"n": n}} for n in range(300))
app.run_worker(drain=True, concurrency=1)
"""
    assert script(source).wait(60) == 0 and Path("runs").read_text().split() == [*map(str, range(300))]
    assert [job.result for job in sqlite_app.jobs.find()] == [None] * 150 + [0] + [None] * 149


def test_a_job_for_which_no_thread_can_be_started_waits(sqlite_app, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(thread._JobThread, "start", refuse)
    job = sqlite_app.task(lambda: None).enqueue()
    with running_worker(sqlite_app, concurrency=1, shutdown_timeout="0s"):
        assert sqlite_app.jobs.result(sqlite_app.task(name="next")(partial(asyncio.sleep, 0, 1)).enqueue().id, "10s")
        monkeypatch.setattr(thread._JobThread, "start", threading.Thread.start)
        assert sqlite_app.jobs.wait(job.id, "30s").status == "completed"
    assert outcomes(sqlite_app, job) == ["completed"]
