"""On PostgreSQL, enqueues that follow one another keep their connection, and awaited ones need no thread."""

import asyncio
import enum
import gc
import os
import select
import selectors
import socket
import threading
import time
from contextlib import ExitStack

import psycopg
import pytest
import uvloop

import servers
from afterwork import DatabaseError, DatabaseUnavailable
from afterwork.queue.batcher import Batcher
from afterwork.store import database, kept_connection
from conftest import missing
from proxy import Proxy
from support import sql, wait_until

OURS = "FROM pg_stat_activity WHERE application_name = 'afterwork' AND datname = current_database()"
loops = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@pytest.fixture
def url(new_database, monkeypatch):
    monkeypatch.setattr(kept_connection, "TRUSTED_IDLE", 600)
    monkeypatch.setattr(database, "VERSION_CHECK", 600)
    return new_database("postgresql")


@pytest.fixture
def no_thread(monkeypatch):
    monkeypatch.setattr(Batcher, "add", lambda *_: pytest.fail("It went to the thread."))


@pytest.fixture
def other(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


def warm_task(app):
    task = app.task(name="note")(lambda text: None)
    task.enqueue("first")
    return task


def texts(app):
    return sorted(job.payload["text"] for job in app.jobs.list(limit=100))


@loops
def test_jobs_are_stored_as_returned_on_one_connection(make_app, url, other, no_thread, run):
    task = warm_task(app := make_app(url, max_payload_size=8 << 20))
    odd = task.using(queue="größe'\\", delay="1h", priority=-3)

    async def enqueue():
        return [await odd.aenqueue("é\\'"), await task.aenqueue("x" * (7 << 20)), await task.aenqueue("")]

    jobs = [odd.enqueue("a"), task.enqueue("b"), *run(enqueue())]
    assert [app.jobs.get(job.id) for job in jobs] == jobs
    assert sql(app, "SELECT COUNT(due_at) FROM afterwork_jobs WHERE queue = 'größe''\\'") == [(2,)]
    assert other.execute(f"SELECT COUNT(*) {OURS}").fetchall() == [(1,)]
    task.enqueue("c"), app.close()
    wait_until(lambda: not other.execute(f"SELECT 1 {OURS}").fetchall())


@loops
def test_the_loop_goes_on_and_a_cancelled_enqueue_spoils_nothing(make_app, url, run):
    with Proxy(url) as proxy:
        task = warm_task(app := make_app(proxy.url))

        async def enqueue():
            proxy.held.add("replies")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(task.aenqueue("cancelled"), 0.05)
            proxy.held.clear()
            for text in "abc":
                await task.aenqueue(text)

        run(enqueue())
        wait_until(lambda: texts(app) == ["a", "b", "c", "cancelled", "first"])


@loops
def test_a_loop_that_ends_in_mid_enqueue_spoils_nothing(make_app, url, other, no_thread, run):
    task = warm_task(app := make_app(url))

    async def leave():
        started = asyncio.ensure_future(task.aenqueue("left"))
        await asyncio.sleep(0)
        assert not started.done()

    with other.transaction():
        other.execute("LOCK afterwork_jobs")
        run(leave())
    gc.collect()
    task.enqueue("a"), task.enqueue("b")
    wait_until(lambda: texts(app) == ["a", "b", "first", "left"])


@pytest.mark.parametrize("run", [None, asyncio.run, uvloop.run], ids=["sync", "asyncio", "uvloop"])
def test_failures_are_reported_and_the_next_enqueue_works(make_app, url, other, no_thread, run):
    task = warm_task(app := make_app(url))
    enqueue = (lambda text: run(task.aenqueue(text))) if run else task.enqueue
    other.execute("ALTER TABLE afterwork_jobs ADD CHECK (position('refuse me' IN record) = 0)")
    with pytest.raises(DatabaseError, match="violates check constraint"):
        enqueue("refuse me")
    task.enqueue("a")
    other.execute(f"SELECT pg_terminate_backend(pid) {OURS}")
    wait_until(lambda: not other.execute(f"SELECT 1 {OURS}").fetchall())
    with pytest.raises(DatabaseUnavailable, match="Cannot reach"):
        enqueue("lost")
    task.enqueue("b"), enqueue("c")
    assert texts(app) == ["a", "b", "c", "first"]


def test_a_connection_that_was_kept_for_long_is_tested_first(make_app, url, other, monkeypatch):
    task = warm_task(app := make_app(url))
    other.execute(f"SELECT pg_terminate_backend(pid) {OURS}")
    wait_until(lambda: not other.execute(f"SELECT 1 {OURS}").fetchall())
    monkeypatch.undo()
    time.sleep(kept_connection.TRUSTED_IDLE + 0.05)
    task.enqueue("a")
    assert texts(app) == ["a", "first"]


@pytest.mark.parametrize("awaited", [False, True])
def test_an_enqueue_that_a_demoted_server_refuses_is_sent_again(make_app, url, awaited):
    app = make_app(url)
    task = warm_task(app)
    app.context.db.kept.slot[0].tx.driver.execute("SET default_transaction_read_only = on")
    asyncio.run(task.aenqueue("a")) if awaited else task.enqueue("a")
    assert texts(app) == ["a", "first"]


def test_a_forked_child_leaves_the_kept_connection_alone(make_app, url, other):
    task = warm_task(app := make_app(url))
    task.enqueue("a")
    if not (child := os.fork()):
        try:
            gc.collect(0), task.enqueue("child"), asyncio.run(task.aenqueue("child")), app.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    task.enqueue("b")
    assert texts(app) == ["a", "b", "child", "child", "first"]


def test_behind_pgbouncer_no_statement_outlives_its_enqueue(make_app, url, server_of, no_thread):
    try:
        bouncer = servers.PgBouncer(server_of("postgresql")).__enter__()
    except servers.ServerMissing as error:
        missing(error)
    try:
        pooled = bouncer.url(url.rpartition("/")[2])
        task = warm_task(app := make_app(pooled))
        with psycopg.connect(pooled, autocommit=True) as neighbour:
            for text in "abc":
                asyncio.run(task.aenqueue(text))
                neighbour.execute("SELECT 1")
        assert texts(app) == ["a", "b", "c", "first"]
    finally:
        bouncer.__exit__()


@loops
def test_a_reset_that_follows_the_servers_last_words_is_seen(make_app, url, other, no_thread, run):
    task = warm_task(make_app(url))
    other.execute(f"SELECT pg_terminate_backend(pid) {OURS}")
    wait_until(lambda: not other.execute(f"SELECT 1 {OURS}").fetchall())

    async def enqueue():
        started = asyncio.ensure_future(task.aenqueue("lost"))
        asyncio.get_running_loop().call_soon(time.sleep, 0.1)  # the loop is busy until the reset has come
        await asyncio.wait_for(started, 20)

    with pytest.raises(DatabaseUnavailable):
        run(enqueue())


@pytest.mark.parametrize("run", [None, asyncio.run], ids=["sync", "awaited"])
def test_an_enqueue_whose_commit_fails_says_so(make_app, url, other, no_thread, run):
    task = warm_task(app := make_app(url))
    other.execute("CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE disk_full; END$$")
    other.execute(
        "CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON afterwork_jobs INITIALLY DEFERRED "
        "FOR EACH ROW EXECUTE FUNCTION refuse()"
    )
    with pytest.raises(DatabaseUnavailable, match="disk_full"):
        run(task.aenqueue("lost")) if run else task.enqueue("lost")
    assert texts(app) == ["first"]


@loops
def test_a_connection_that_is_lost_while_a_large_job_is_sent_fails_it(make_app, url, no_thread, run):
    async def enqueue():
        started = asyncio.ensure_future(task.aenqueue("x" * (12 << 20)))
        await asyncio.sleep(0)
        breaker = threading.Thread(target=stack.close)  # the proxy's loop cannot be closed from inside this one
        breaker.start(), breaker.join()
        await asyncio.wait_for(started, 20)

    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(url))
        task = warm_task(make_app(proxy.url, max_payload_size=16 << 20))
        proxy.held.add("requests")
        with pytest.raises(DatabaseUnavailable):
            run(enqueue())


def test_a_lost_connection_that_a_child_has_too_is_not_left_in_the_loop(make_app, url, other, no_thread):
    task = warm_task(app := make_app(url))
    selector = selectors.DefaultSelector()
    with socket.socket(fileno=os.dup(app.context.db.kept.slot[0].tx.driver.fileno())):  # as a fork does
        other.execute(f"SELECT pg_terminate_backend(pid) {OURS}")
        wait_until(lambda: not other.execute(f"SELECT 1 {OURS}").fetchall())
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
            with pytest.raises(DatabaseUnavailable):
                runner.run(task.aenqueue("lost"))
            assert not select.select([selector], [], [], 0)[0], "The loop would spin."


def test_a_loop_that_cannot_watch_a_socket_uses_the_thread(make_app, url):
    class AsOnWindows(asyncio.SelectorEventLoop):
        add_reader = asyncio.AbstractEventLoop.add_reader

    task = warm_task(app := make_app(url))
    with asyncio.Runner(loop_factory=AsOnWindows) as runner:
        runner.run(task.aenqueue("a"))
    assert texts(app) == ["a", "first"]


def test_names_from_an_enum_are_stored_by_value(make_app, url):
    names = enum.Enum("Names", {"MAIL": "mail"}, type=str)
    task = (app := make_app(url)).task(name=names.MAIL, queue=names.MAIL)(lambda: None)
    task.enqueue(), task.enqueue(), task.using(queue=names.MAIL).enqueue()
    assert sql(app, "SELECT DISTINCT queue, task FROM afterwork_jobs") == [("mail", "mail")]


def test_an_unknown_release_of_the_driver_gets_no_shortcut(make_app, url, monkeypatch):
    monkeypatch.setattr(psycopg, "__version__", "3.99.0")
    monkeypatch.delattr(psycopg.generators, "execute")
    task = warm_task(app := make_app(url))
    task.enqueue("a"), asyncio.run(task.aenqueue("b"))
    assert texts(app) == ["a", "b", "first"]


def test_an_enqueue_that_cannot_be_sent_again_fails(make_app, url, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    task = warm_task(app := make_app(url))
    app.context.db.kept.slot[0].tx.driver.execute("SET default_transaction_read_only = on")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        asyncio.run(asyncio.wait_for(task.aenqueue("a"), 10))
