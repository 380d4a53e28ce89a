"""Real worker processes, real signals and real outages."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

import servers
from afterwork import Limit
from conftest import missing
from support import AT_ONCE, add_finished, count, outcomes, running_worker, side_rows, sql, wait_until


@pytest.fixture
def rig(processes, make_app):
    """Gives an App on a URL, a way to enqueue the tasks of process_tasks.py, and a way to start workers."""
    shutil.copy(Path(__file__).with_name("process_tasks.py"), "tasks.py")
    Path("runs").touch()

    def on(url):
        app = make_app(url)

        def task(name, **options):
            return app.task(name=f"tasks.{name}", **options)(lambda name=None, seconds=0: None)

        def worker(*options):
            return processes.afterwork("worker", "--app", "tasks:app", "-u", url, "--log-level", "error", *options)

        return SimpleNamespace(app=app, task=task, worker=worker)

    return on


def runs():
    return [line.split()[0] for line in Path("runs").read_text().splitlines()]


def pids():
    return [int(line.split()[1]) for line in Path("runs").read_text().splitlines()]


def is_alive(pid):
    status = Path(f"/proc/{pid}/stat")
    return status.exists() and status.read_text().split()[2] != "Z"


def test_after_sigkill_another_worker_records_the_lost_attempt_and_runs_the_job(rig, url):
    on = rig(url)
    job = on.task("sleep", max_attempts=1).enqueue("a", 100)
    victim = on.worker()
    wait_until(runs)
    victim.kill()
    victim.wait()
    # With default settings the lease takes 30 seconds to lapse; the rescuer's clock skips them.
    on.app.clock.advance("31s")
    on.app.run_worker(drain=True)
    assert outcomes(on.app, job) == ["lost", "completed"]
    assert f":{victim.pid}:" in on.app.jobs.get(job.id).attempts[0].worker


def test_a_follow_up_is_released_once_when_four_workers_end_its_batch_and_one_is_killed(rig, url):
    on, together, followed = rig(url), threading.Barrier(4), []
    killed = on.task("sleep", queue="victim")
    member = on.app.task(name="member")(lambda: together.wait(60))
    follow = on.app.task(name="follow")(lambda: followed.append(on.app.batches.get(run).completed))
    with on.app.batch("run") as run:
        last, _ = killed.using(batch=run).enqueue("a", 100), member.using(batch=run).enqueue_many([{}] * 3)
        follow_up = follow.using(after=run).enqueue()
    victim = on.worker("--queue", "victim", "--lease", "10m")
    wait_until(runs)
    with ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(running_worker(on.app, concurrency=1, queues=["default"]))
        together.wait(60)
        victim.kill()
        victim.wait()
        wait_until(lambda: on.app.batches.get(run).completed == 3)
    assert on.app.jobs.get(follow_up.id).waiting_for and not followed
    on.app.clock.advance("11m")
    on.app.run_worker(drain=True)
    assert (outcomes(on.app, last), outcomes(on.app, follow_up)) == (["lost", "completed"], ["completed"])
    assert followed == [4] and side_rows(on.app) == {}


def test_a_killed_workers_slots_stay_taken_until_its_lease_lapses_and_then_come_back(rig, url):
    on = rig(url)
    keyed, plain = on.task("hold_slot", limit=Limit("tenant", concurrency=2)), on.task("sleep", queue="other")
    held = [keyed.enqueue("victim") for _ in range(2)]
    victim = on.worker("--lease", "10m")
    wait_until(lambda: len(runs()) == 2)
    # Another queue is another lane, which has room of its own but for the key.
    behind = [keyed.using(queue=queue).enqueue("behind") for queue in ("default", "default", "other")]
    victim.kill()
    victim.wait()
    with running_worker(on.app):
        for _ in range(2):  # by the second, the worker has looked at every job before the first
            on.app.jobs.wait(plain.enqueue().id, "30s")
        assert [outcomes(on.app, job) for job in held + behind] == [["running"]] * 2 + [[]] * 3
    on.app.clock.advance("11m")
    on.app.run_worker(drain=True)
    assert [outcomes(on.app, job) for job in held + behind] == [["lost", "completed"]] * 2 + [["completed"]] * 3
    assert side_rows(on.app) == {}


@pytest.mark.parametrize("task", ["sleep", "block_loop"])
def test_a_job_longer_than_its_lease_runs_once_even_through_sigterm(rig, url, task):
    on = rig(url)
    first, job = on.worker("--lease", "2s"), on.task(task).enqueue("a", 8)
    wait_until(runs)
    on.worker("--lease", "2s")
    time.sleep(1)
    first.terminate()
    assert first.wait(30) == 0
    assert (runs(), outcomes(on.app, job)) == (["a"], ["completed"])


def test_sigterm_gives_back_what_has_not_started(rig, url):
    on = rig(url)
    on.task("sleep").enqueue_many({"name": str(n), "seconds": 2 if n == 300 else 0} for n in range(2000))
    worker = on.worker("--concurrency", "1")
    wait_until(lambda: "300" in runs())
    worker.terminate()
    assert worker.wait(30) == 0
    assert (on.app.jobs.count(status="completed"), on.app.jobs.count(status="pending")) == (301, 1699)
    assert not any(job.attempts for job in on.app.jobs.find(status="pending"))


def test_the_shutdown_timeout_ends_the_process_and_loses_nothing(rig, url):
    on = rig(url)
    in_thread, in_child = on.task("sleep").enqueue("a", 100), on.task("sleep_in_child").enqueue("b", 100)
    worker = on.worker("--shutdown-timeout", "0.2s", "--lease", "2s")
    wait_until(lambda: len(runs()) == 2)
    worker.terminate()
    assert worker.wait(30) == 0 and not any(map(is_alive, pids()))
    assert on.worker("--drain", "--lease", "2s").wait(60) == 0
    assert outcomes(on.app, in_thread) == ["interrupted", "completed"]
    assert outcomes(on.app, in_child) == ["interrupted", "completed"]


def test_a_child_dies_with_its_worker(rig, new_database):
    on = rig(new_database("sqlite"))
    on.task("sleep_in_child").enqueue("a", 100)
    worker = on.worker()
    wait_until(runs)
    worker.kill()
    wait_until(lambda: not is_alive(pids()[0]))
    assert runs() == ["a"]


def test_a_frozen_worker_writes_nothing_when_it_wakes(rig, url):
    on = rig(url)
    job, frozen = on.task("sleep").enqueue("a", 1), on.worker("--lease", "2s")
    wait_until(runs)
    # While this holds SQLite's one write lock, the worker cannot be frozen with it.
    on.app.context.db.write(lambda _: (frozen.send_signal(signal.SIGSTOP), os.waitpid(frozen.pid, os.WUNTRACED)))
    assert on.worker("--drain", "--lease", "2s").wait(60) == 0
    on.app.archive.run(policy=AT_ONCE)
    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()
    assert frozen.wait(30) == 0
    assert [(one.id, one.result) for one in on.app.jobs.find()] == [(job.id, 2)]
    assert count(on.app, "finished") == count(on.app, "jobs") == 0


def test_a_job_that_kills_its_worker_dies_alone_and_the_supervisor_restarts(rig, url):
    on = rig(url)
    neighbour = on.task("sleep", max_attempts=1)
    neighbour.enqueue_many({"name": str(n), "seconds": 0.3} for n in range(5))
    killer = on.app.task(name="tasks.kill_worker", max_attempts=2)(lambda: None).enqueue()
    neighbour.enqueue_many({"name": str(n)} for n in range(5, 30))
    assert on.worker("--processes", "2", "--drain", "--lease", "2s").wait(100) == 0
    assert (on.app.jobs.get(killer.id).status, outcomes(on.app, killer)) == ("dead", ["lost"] * 4)
    assert on.app.jobs.count(status="completed") == 30


def test_the_supervisor_drains_its_children_on_sigterm(rig, new_database):
    on = rig(new_database("sqlite"))
    on.task("sleep").enqueue_many({"name": str(n), "seconds": 2} for n in range(2))
    supervisor = on.worker("--processes", "2", "--concurrency", "1")
    wait_until(lambda: len(runs()) == 2)
    os.killpg(supervisor.pid, signal.SIGTERM)
    assert supervisor.wait(30) == 0
    assert on.app.jobs.count(status="completed") == 2 and len(set(pids())) == 2


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_workers_and_producers_ride_out_a_database_restart(rig, kind, server_of):
    server_of(kind)
    with servers.KINDS[kind](durable=True) as server:
        on = rig(server.new_database())
        during, worker = on.task("sleep").enqueue("during", 1), on.worker()
        wait_until(runs)
        server.crash()
        time.sleep(1.5)
        server.start()
        after = on.task("sleep").enqueue("after")
        assert on.app.jobs.result(after.id, "30s") == on.app.jobs.result(during.id, "30s") == 1
        assert worker.poll() is None and runs() == ["during", "after"]
        wait_until(lambda: on.app.monitor.logs(source="database", level="error"))


def test_through_pgbouncer_in_transaction_mode(rig, new_database, server_of):
    name = new_database("postgresql").rpartition("/")[2]
    try:
        bouncer = servers.PgBouncer(server_of("postgresql")).__enter__()
    except servers.ServerMissing as error:
        missing(error)
    try:
        on = rig(bouncer.url(name))
        workers = [on.worker() for _ in range(2)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(on.task("sleep").enqueue, map(str, range(300))))
        wait_until(lambda: count(on.app, "jobs") == 0)
        assert on.app.archive.run(policy=AT_ONCE).jobs_archived == 300
        assert sorted(runs()) == sorted(map(str, range(300)))
        assert on.app.monitor.logs(level="warning") == [] and all(worker.poll() is None for worker in workers)
    finally:
        bouncer.__exit__()


def test_listening_resumes_after_its_connection_is_killed(rig, new_database):
    on = rig(new_database("postgresql"))
    on.worker()

    def listeners():
        return sql(
            on.app, "SELECT pid FROM pg_stat_activity WHERE query ~ '^SHOW trans' AND datname = current_database()"
        )

    [(first,)] = wait_until(listeners)
    sql(on.app, "SELECT pg_terminate_backend(:pid)", pid=first)
    assert on.app.jobs.result(on.task("sleep").enqueue("a").id, "30s") == 1
    wait_until(lambda: listeners() not in ([], [(first,)]))
    assert runs() == ["a"]


def test_four_producers_four_workers_and_an_archiver_meet_no_error(rig, url):
    on = rig(url)
    supervisor, task = on.worker("--processes", "4"), on.task("sleep")
    wait_until(lambda: len(on.app.status().workers) == 4)

    def produce(producer):
        for n in range(50):
            task.enqueue(f"{producer}-{n}")
            task.using(unique_key=f"key{n % 5}").enqueue("unique")
            task.enqueue_many({"name": f"{producer}-{n}-{m}"} for m in range(9))

    with ThreadPoolExecutor(4) as threads:
        producing = [threads.submit(produce, producer) for producer in range(4)]
        while not all(future.done() for future in producing) or count(on.app, "jobs"):
            on.app.archive.run(policy=AT_ONCE)
        assert [future.result() for future in producing] == [None] * 4
    supervisor.terminate()
    assert supervisor.wait(30) == 0
    plain = [name for name in runs() if name != "unique"]
    assert len(plain) == len(set(plain)) == 2000 and on.app.jobs.count() == len(runs())
    assert on.app.monitor.logs(level="warning") == []


def test_four_archiver_processes_and_two_workers_archive_each_job_once(rig, url, processes):
    on = rig(url)
    ids = on.task("sleep").enqueue_many({"name": str(n)} for n in range(2000))
    script = (
        "import sys, afterwork\napp, total = afterwork.App(sys.argv[1]), 0\n"
        "policy = afterwork.ArchivalPolicy(archive_after='0s', batch_size=50)\n"
        "while app.archive.stats().jobs_archived < 2000: total += app.archive.run(policy=policy).jobs_archived\n"
        "print(total)"
    )
    archivers = [processes.python("-c", script, url, stdout=-1) for _ in range(4)]
    workers = [on.worker("--drain") for _ in range(2)]
    assert sum(int(archiver.communicate(timeout=100)[0]) for archiver in archivers) == 2000
    assert [process.wait(30) for process in archivers + workers] == [0] * 6
    assert [job.id for job in on.app.archive.list()] == ids


def test_children_enqueue_after_a_fork_with_the_database_open(make_app, url, processes):
    script = """
import os, sys, threading, afterwork
app = afterwork.App(sys.argv[1])
task = app.task(name="t")(lambda n: n)
task.enqueue(-1)
busy = threading.Thread(target=lambda: [task.enqueue(-2) for _ in range(100)])
busy.start()
children = []
for child in range(4):
    if not (pid := os.fork()):
        for n in range(50):
            task.enqueue(child)
        sys.exit()
    children.append(pid)
busy.join()
app.close()
assert not any(os.waitpid(pid, 0)[1] for pid in children)
task.enqueue(-1)
"""
    app = make_app(url)
    app.close()
    assert processes.python("-W", "ignore", "-c", script, url).wait(60) == 0
    assert len({job.id for job in app.jobs.find()}) == count(app, "jobs") == 302


def test_processes_that_migrate_at_once_all_succeed(url, processes, make_app):
    racers = [processes.afterwork("migrate", "-u", url, stdout=-1, text=True) for _ in range(5)]
    assert (
        sorted(racer.communicate(timeout=100)[0] for racer in racers)
        == ["local: migrated\n"] + ["local: up to date\n"] * 4
    )
    assert len(add_finished(make_app(url, migrate=False))) == 1
