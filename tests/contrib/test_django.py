"""The Django backend, in this process. test_django_example.py runs a project through manage.py."""

import asyncio
import copy
import gc
import json
import os
import threading
import unittest
from contextlib import contextmanager, nullcontext, suppress
from datetime import datetime, timedelta
from uuid import uuid4

import django
import pymysql
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.conf import settings
from django.core.management import call_command
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.utils import ConnectionHandler
from django.test import TestCase, override_settings
from django.utils import timezone
from sqlalchemy import make_url

from afterwork import Conflict, Fail, InvalidInput, JobNotFound, Limit, current_job
from afterwork.contrib.django import AfterworkBackend, AfterworkTask, get_app
from afterwork.contrib.django.databases import url_of
from afterwork.contrib.django.discovery import declared
from afterwork.contrib.django.tasks_api import InvalidTask, TaskResultDoesNotExist, signals
from afterwork.model.keyring import new_key
from afterwork.store.urls import parse_url
from afterwork.testing import Sandbox
from conftest import needs_django_on
from support import AT_ONCE, count, wait_until

if django.VERSION >= (6, 0):
    from django.tasks import task, task_backends
else:
    from django_tasks import task, task_backends


def tasks_setting(**options):
    backend = {"BACKEND": "afterwork.contrib.django.AfterworkBackend", "QUEUES": ["default", "mail"]}
    return {"default": backend | {"OPTIONS": options}}


pymysql.install_as_MySQLdb()
settings.configure(
    INSTALLED_APPS=["afterwork.contrib.django", *(["django_tasks"] if django.VERSION < (6, 0) else [])],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    TASKS=tasks_setting(),
    TIME_ZONE="Asia/Tokyo",
    LOGGING_CONFIG=None,
)
django.setup()

SESSION = {"postgresql": "SELECT pg_backend_pid()", "mysql": "SELECT CONNECTION_ID()", "sqlite": "SELECT 0"}
only_sqlite = pytest.mark.parametrize("kind", ["sqlite"])
on_servers = pytest.mark.parametrize("kind", ["postgresql", "mysql"])


def query(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return [row[0] for row in cursor.fetchall()] if cursor.description else []


@task
def echo(first, second=2, *rest, flag=False, **more):
    return [first, second, rest, flag, more]


@task
def fail(how="json"):
    if how == "result":
        return object()
    if how == "for good":
        raise Fail("no")
    json.loads("{")


@task(takes_context=True)
def flaky(context, succeed_at):
    if context.attempt < succeed_at:
        raise KeyError("not yet")
    return [context.task_result.id, context.task_result.status, context.task_result.args]


@task
def session():
    return query(SESSION[connection.vendor])[0]


@task
def timed_session():
    gc.collect()
    return [os.getpid(), session.call()]


@task
def write(n):
    query(f"INSERT INTO notes VALUES ({n})")


@task
def timed_write(n):
    write.call(n)


@task
def hold_a_transaction():
    with transaction.atomic():
        write.call(1)
        holding.set()
        assert may_commit.wait(30)


@task
async def awrite(n):
    await sync_to_async(write.call)(n)
    await sync_to_async(both_running.wait)(30)
    return n


@task
async def hang():
    await asyncio.Event().wait()


@task(queue_name="mail")
def nightly():
    return "ran"


holding, may_commit, both_running = threading.Event(), threading.Event(), threading.Barrier(2)


def entry_for(url, **extra):
    url = make_url(url)
    entry = {"ENGINE": f"django.db.backends.{url.drivername.replace('sqlite', 'sqlite3')}", "NAME": url.database}
    if url.drivername == "sqlite":
        return entry | {"OPTIONS": {"transaction_mode": "IMMEDIATE"}} | extra
    return entry | {"USER": url.username, "HOST": url.host, "PORT": url.port} | extra


@pytest.fixture
def configure(url):
    """Points Django at the test's database with these backend options, migrates, and returns the App."""
    needs_django_on(url)
    overrides = []

    def use(database=None, migrate=True, **options):
        connections.close_all()
        connections.settings["default"] = ConnectionHandler({"default": entry_for(url, **database or {})}).settings[
            "default"
        ]
        connections["default"] = connections.create_connection("default")
        overrides.append(override_settings(TASKS=tasks_setting(**options)))
        overrides[-1].enable()
        if migrate:
            call_command("migrate", verbosity=0)
            return get_app()

    yield use
    for override in reversed(overrides):
        override.disable()
    connections.close_all()


@pytest.fixture
def heard():
    events = []

    def listen(signal, sender, task_result, **_):
        assert sender is AfterworkBackend
        events.append((names[signal], task_result.status))

    names = {signals.task_enqueued: "enqueued", signals.task_started: "started", signals.task_finished: "finished"}
    for signal in names:
        signal.connect(listen)
    yield events
    for signal in names:
        signal.disconnect(listen)


def run(*results, **options):
    get_app().run_worker(drain=True, **options)
    for result in results:
        result.refresh()
    return results[0]


def of(task, **options):
    return {task.module_path: options}


def test_a_result_follows_its_job_into_the_archive(configure, heard):
    app = configure()
    result = echo.using(priority=5, queue_name="mail").enqueue("é%s", (1,), 3, 4, flag=True, other={1: None})
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    run(result)
    assert result.return_value == ["é%s", [1], [3, 4], True, {"other": {"1": None}}]
    assert result.enqueued_at <= result.started_at <= result.finished_at
    assert heard == [("enqueued", "READY"), ("started", "RUNNING"), ("finished", "SUCCESSFUL")]
    assert app.archive.run(policy=AT_ONCE).jobs_archived == 1
    assert echo.get_result(result.id) == async_to_sync(echo.aget_result)(result.id) == result
    assert [str(job.id) for job in app.jobs.find(where={"first": "é%s"})] == [result.id]


@only_sqlite
def test_a_result_follows_a_renamed_task(configure):
    job = configure().task(name="shop.old_nightly")(lambda: None).enqueue()
    with pytest.raises(TaskResultDoesNotExist):
        nightly.get_result(str(job.id))
    configure(tasks=of(nightly, aliases=["shop.old_nightly"]))
    assert run(nightly.get_result(str(job.id))).return_value == "ran"


@pytest.mark.parametrize("method", ["enqueue", "aenqueue", "enqueue_many", "aenqueue_many"])
def test_a_task_of_the_app_itself_commits_and_rolls_back_too(configure, method):
    app = configure()
    call = getattr(app.task(name="own")(lambda word: None), method)
    call = async_to_sync(call) if method.startswith("a") else call

    def enqueue(word):
        call([{"word": word}] if method.endswith("many") else word)

    with transaction.atomic():
        enqueue("kept")
        with suppress(KeyError), transaction.atomic():
            enqueue("undone with a savepoint")
            raise KeyError
        assert count(app, "jobs") == 0
    with suppress(KeyError), transaction.atomic():
        enqueue("undone")
        raise KeyError
    transaction.set_autocommit(False)
    enqueue("undone by hand")
    transaction.rollback()
    transaction.set_autocommit(True)
    enqueue("alone")
    assert sorted(job.payload["word"] for job in app.jobs.find()) == ["alone", "kept"]


@pytest.mark.parametrize("enqueue", [echo.enqueue, async_to_sync(echo.aenqueue)], ids=["sync", "async"])
def test_a_job_commits_and_rolls_back_with_the_transaction(configure, enqueue):
    app = configure()
    with transaction.atomic():
        kept = enqueue("kept")
        with suppress(KeyError), transaction.atomic():
            undone = enqueue("undone")
            raise KeyError
        assert count(app, "jobs") == 0
        assert echo.get_result(kept.id).args == ["kept"]
        with pytest.raises(TaskResultDoesNotExist):
            undone.refresh()
    with suppress(KeyError), transaction.atomic():
        enqueue("undone too")
        raise KeyError
    assert [str(job.id) for job in app.jobs.find()] == [kept.id]


def test_options_reach_the_job(configure):
    options = of(echo, tags=["user:{first}"], unique_key="echo:{first}", encrypt=True, max_attempts=7)
    app = configure(max_attempts=2, tasks=options, encryption={"keys": new_key("k1")})
    result = echo.enqueue(7)
    assert echo.enqueue(7).id == result.id
    job = app.jobs.get(result.id)
    assert (job.tags, job.encrypted, job.max_attempts) == (["user:7"], True, 7)
    assert app.jobs.get(session.enqueue().id).max_attempts == 2
    assert run(result).return_value[0] == 7


@only_sqlite
def test_priority_and_run_after(configure):
    configure()
    when = timezone.now() + timedelta(hours=1)
    low, high = echo.using(priority=-5).enqueue(1), echo.using(priority=5).enqueue(2)
    later = echo.using(run_after=when).enqueue(3)
    run(low, high, later, concurrency=1)
    assert high.started_at < low.started_at
    assert (later.status, echo.get_result(later.id).task.run_after) == ("READY", when)


@only_sqlite
def test_without_use_tz_times_are_local(configure):
    app = configure()
    with override_settings(USE_TZ=False):
        result = echo.using(run_after=datetime(2100, 1, 1, 9)).enqueue(1)
        assert echo.get_result(result.id).task.run_after == datetime(2100, 1, 1, 9)
    assert app.jobs.get(result.id).run_at.isoformat() == "2100-01-01T00:00:00+00:00"


@only_sqlite
def test_a_task_that_raises_runs_once(configure, heard):
    configure()
    result = run(fail.enqueue())
    (error,) = result.errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, json.JSONDecodeError)
    assert 'json.loads("{")' in error.traceback
    assert heard[-1] == ("finished", "FAILED")


@only_sqlite
def test_a_retried_task_finishes_once(configure, heard):
    configure(max_attempts=3, backoff="0s")
    result = run(flaky.enqueue(3))
    assert result.return_value == [result.id, "RUNNING", [3]]
    assert [error.exception_class for error in result.errors] == [KeyError, KeyError]
    assert [name for name, _ in heard] == ["enqueued", "started", "started", "started", "finished"]


@only_sqlite
@pytest.mark.parametrize("how", ["result", "for good"])
def test_what_must_not_run_again_does_not(configure, heard, how):
    configure(max_attempts=3, backoff="0s")
    result = run(fail.enqueue(how))
    assert (result.status, result.attempts, heard[-1]) == ("FAILED", 1, ("finished", "FAILED"))
    assert result.errors[0].exception_class is (TypeError if how == "result" else Fail)


@only_sqlite
def test_timeouts_and_cancellations_are_failures(configure, heard):
    app = configure(tasks=of(hang, timeout="0.2s"))
    hung, cancelled = hang.enqueue(), echo.enqueue(1)
    app.jobs.cancel(cancelled.id)
    run(hung, cancelled)
    assert (hung.status, hung.errors[0].exception_class, heard[-1]) == ("FAILED", TimeoutError, ("finished", "FAILED"))
    assert (cancelled.status, cancelled.errors[0].exception_class) == ("FAILED", asyncio.CancelledError)


@only_sqlite
def test_a_broken_receiver_does_not_fail_the_job(configure):
    configure()

    def broken(**_):
        raise KeyError

    signals.task_finished.connect(broken)
    assert run(echo.enqueue(1)).status == "SUCCESSFUL"
    signals.task_finished.disconnect(broken)


@only_sqlite
def test_bad_calls_and_ids_are_refused(configure):
    app = configure()
    for call in (echo.enqueue, lambda: echo.enqueue(datetime.now()), lambda: write.enqueue(1, m=2)):
        with pytest.raises(TypeError):
            call()
    assert count(app, "jobs") == 0
    for unknown in ("nonsense", str(uuid4()), str(app.task(name="native")(lambda: None).enqueue().id)):
        with pytest.raises(TaskResultDoesNotExist):
            echo.get_result(unknown)


@only_sqlite
def test_cron_in_a_sandbox_inside_a_transaction(configure):
    app = configure(tasks=of(nightly, cron="0 2 * * *"))
    with transaction.atomic(), Sandbox(app) as sandbox:
        echo.enqueue(1)
        sandbox.assert_enqueued(echo.module_path, first=1)
        assert [(job.queue, job.result) for job in sandbox.run_for("1d")][1:] == [("mail", "ran")]
        assert query("SELECT COUNT(*) FROM afterwork_jobs") == [0]


@only_sqlite
def test_an_in_memory_database_gets_a_scratch_file_and_a_warning(configure):
    configure({"NAME": ":memory:"})
    with pytest.warns(RuntimeWarning, match="in memory"):
        result = echo.enqueue(1)
    assert run(result).status == "SUCCESSFUL"


@on_servers
@pytest.mark.parametrize(("max_age", "sessions"), [(0, 2), (None, 1)])
def test_conn_max_age_holds_between_jobs(configure, max_age, sessions):
    configure({"CONN_MAX_AGE": max_age})
    results = session.enqueue(), session.enqueue()
    run(*results, concurrency=1)
    assert len({result.return_value for result in results}) == sessions


def test_async_tasks_use_the_database_side_by_side_and_leave_no_connection(configure):
    configure({"CONN_MAX_AGE": None})
    query("CREATE TABLE notes (n INTEGER)")
    results, opened = (awrite.enqueue(1), awrite.enqueue(2)), []

    def note(connection, **_):
        opened.append(connection)

    connection_created.connect(note)
    run(*results)
    assert [result.return_value for result in results] == query("SELECT n FROM notes ORDER BY n") == [1, 2]
    assert [one.connection for one in opened] == [None, None]


@on_servers
def test_a_child_neither_uses_nor_closes_the_connections_of_its_parent(configure):
    configure({"CONN_MAX_AGE": None}, tasks=of(timed_session, timeout="30s"))
    mine = session.call()
    before, forked, after = session.enqueue(), timed_session.enqueue(), session.enqueue()
    run(before, forked, after, concurrency=1)
    pid, childs = forked.return_value
    assert pid != os.getpid() and childs not in (mine, before.return_value)
    assert after.return_value == before.return_value and session.call() != childs


@only_sqlite
def test_a_child_does_not_inherit_the_lock_of_a_sqlite_transaction(configure):
    app = configure(tasks=of(timed_write, timeout="30s"))
    query("CREATE TABLE notes (n INTEGER)")
    first, second = hold_a_transaction.enqueue(), timed_write.enqueue(2)

    def commit_while_the_child_waits():
        with suppress(AssertionError):
            wait_until(lambda: holding.is_set() and app.jobs.get(second.id).finished_at, 1)
        may_commit.set()

    threading.Thread(target=commit_while_the_child_waits).start()
    run(first, second)
    assert (first.errors, second.errors, query("SELECT n FROM notes ORDER BY n")) == ([], [], [1, 2])


@on_servers
def test_a_password_with_odd_characters_works_and_is_not_shown(configure, server_of, kind, url, capsys):
    password, server, name = (
        "p@ss:/w%41rd #?&+é" if kind == "postgresql" else "p@ss:/w%41rd #?&+",
        server_of(kind),
        "a@b",
    )
    if kind == "mysql":
        server.sql(f"CREATE USER '{name}'@'127.0.0.1' IDENTIFIED BY '{password}'")
        server.sql(f"GRANT ALL ON *.* TO '{name}'@'127.0.0.1'")
    else:
        server.sql(f"CREATE USER \"{name}\" SUPERUSER PASSWORD '{password}'")
    app = configure({"USER": name, "PASSWORD": password})
    assert parse_url(app.settings.url).password == password
    assert run(echo.enqueue(1)).status == "SUCCESSFUL"
    call_command("afterwork", "jobs", "list", "--format", "json")
    output = capsys.readouterr()
    assert len(json.loads(output.out)) == 1 and "p@ss" not in output.out + output.err + app.context.db.label


@pytest.mark.parametrize("kind", ["postgresql"])
def test_the_tables_belong_to_the_assumed_role(configure, server_of):
    server_of("postgresql").sql('CREATE ROLE "shop owner" SUPERUSER')
    configure({"OPTIONS": {"assume_role": "shop owner", "server_side_binding": True, "isolation_level": 3}})
    assert run(echo.enqueue(1)).status == "SUCCESSFUL"
    assert query("SELECT tableowner FROM pg_tables WHERE tablename = 'afterwork_jobs'") == ["shop owner"]


def parsed(engine, **entry):
    entry = {"ENGINE": f"django.db.backends.{engine}", "NAME": "shop"} | entry
    return parse_url(url_of(ConnectionHandler({"default": entry})["default"]))


@pytest.mark.parametrize(
    ("engine", "entry", "expected"),
    [
        ("postgresql", {"HOST": "a,b", "PORT": 6432}, {"host": "a,b", "port": "6432,6432"}),
        ("postgresql", {"HOST": "/run/pg", "OPTIONS": {"sslmode": "require"}}, {"sslmode": "require"}),
        ("postgresql", {"NAME": "", "OPTIONS": {"service": "shop", "pool": True}}, {"service": "shop"}),
        ("mysql", {"HOST": "/run/my.sock"}, {"unix_socket": "/run/my.sock"}),
        ("mysql", {"OPTIONS": {"ssl_mode": "REQUIRED"}}, {"ssl_mode": "REQUIRED"}),
        (
            "mysql",
            {"OPTIONS": {"ssl_mode": "VERIFY_IDENTITY", "ssl": {"ca": "ca.pem"}}},
            {"ssl_ca": "ca.pem", "ssl_mode": "VERIFY_IDENTITY"},
        ),
    ],
)
def test_database_options_carry_over(engine, entry, expected):
    assert dict(parsed(engine, **entry).query) == expected


def test_paths_carry_over():
    assert parsed("sqlite3", NAME="/srv/a b?%41#.db").database == "/srv/a b?%41#.db"
    assert parsed("sqlite3", NAME="file:/srv/a%20b.db?mode=rw").database == "/srv/a b.db"
    assert parsed("postgresql", HOST="/run/pg").host == "/run/pg"


@only_sqlite
@pytest.mark.parametrize(
    ("options", "code", "text"),
    [
        ({"max_attemps": 3}, "E002", "did you mean 'max_attempts'"),
        ({"timeout": 30}, "E002", "timeout"),
        ({"archive": {"delete_afer": "1d"}}, "E002", "did you mean 'delete_after'"),
        ({"modules": "shop.jobs"}, "E002", "list of dotted module names"),
        ({"tasks": of(echo, cron="0 2 * * *")}, "E002", "first"),
        ({"tasks": {"test_django.ecko": {}}}, "E003", "did you mean 'test_django.echo'"),
        ({"database": {"OPTIONS": {}}}, "W001", "database is locked"),
    ],
)
def test_system_checks(configure, options, code, text):
    configure(migrate=False, **options)
    (message,) = task_backends["default"].check()
    assert message.id == f"afterwork.{code}" and text in message.msg


@task
def pay(tenant, employee=0):
    if employee < 0:
        raise KeyError(employee)


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def payloads(app, name, **filters):
    return [job.payload[name] for job in app.jobs.find(**filters) if name in job.payload]


@pytest.mark.parametrize("around", [transaction.atomic, nullcontext])
def test_a_payroll_of_django_tasks(configure, heard, around):
    app = configure(tasks=of(pay, limit=Limit("tenant:{tenant}", ordered=True), tags=["tenant:{tenant}"]))
    with around():
        with app.batch("payroll") as batch:
            paid = pay.using(batch=batch, tags=["january"]).enqueue_many({"tenant": 1, "employee": n} for n in (1, 2))
            assert pay.get_result(paid[1].id) == paid[1]
        bank = echo.using(after=batch).using(priority=5).enqueue("bank")
        alert = echo.using(after=paid, when="failed").enqueue("alert")
        send = echo.using(after=bank, needs_approval=True).enqueue("send")
        send.refresh()
    assert heard == [("enqueued", "READY")] * 5
    run(*paid, bank, alert, send)
    assert [result.status for result in (bank, alert, send)] == ["SUCCESSFUL", "FAILED", "READY"]
    assert paid[0].finished_at <= paid[1].started_at <= paid[1].finished_at <= bank.started_at
    assert sorted(app.jobs.get(paid[0].id).tags) == ["january", "tenant:1"]
    with transaction.atomic():
        app.jobs.approve(send.id, by="ada")
    assert run(send).status == "SUCCESSFUL"


@pytest.mark.parametrize("declared_with", ["django", "afterwork"])
@pytest.mark.parametrize("how", ["sync", "async"])
def test_a_batch_drops_what_a_savepoint_rolls_back(configure, declared_with, how):
    app = configure()
    target = pay if declared_with == "django" else app.task(name="own")(lambda tenant: None)

    def enqueue(tenant, **options):
        chosen = target.using(**options)
        return chosen.enqueue(tenant) if how == "sync" else async_to_sync(chosen.aenqueue)(tenant)

    with rolled_back(), app.batch("undone") as batch:
        enqueue("undone with its batch", batch=batch)
    with transaction.atomic(), app.batch("kept") as batch:
        with transaction.atomic():
            enqueue("first", batch=batch)
        with rolled_back():
            with transaction.atomic():
                undone = enqueue("undone", batch=batch, unique_key="key")
            with app.batch("inner") as inner:
                enqueue("undone with an inner batch", batch=inner, after=undone)
        by_hand = transaction.savepoint()
        enqueue("undone by hand", batch=batch)
        transaction.savepoint_rollback(by_hand)
        enqueue("second", batch=batch, unique_key="key")
        with pytest.raises(JobNotFound, match="rolled back"):
            enqueue("orphan", after=undone)
        with pytest.raises(TaskResultDoesNotExist):
            pay.get_result(str(undone.id))
    assert payloads(app, "tenant") == ["first", "second"]
    assert [(one.name, one.total) for one in app.batches.list()] == [("kept", 2)]


@only_sqlite
def test_a_change_that_would_wait_for_its_own_transaction_is_refused_at_once(configure):
    app = configure()
    with app.batch("run") as batch:
        waiting, ended = pay.using(batch=batch).enqueue(1), pay.enqueue(2)
    app.jobs.cancel(ended.id)
    with transaction.atomic():
        pay.enqueue(3)
        for change, target in (app.jobs.cancel, waiting), (app.jobs.retry, ended), (app.batches.cancel, batch):
            with pytest.raises(Conflict, match="on_commit"):
                change(target.id)
        transaction.on_commit(lambda: app.batches.cancel(batch))
    assert [job.status for job in app.jobs.find()].count("cancelled") == 2


@only_sqlite
def test_a_batch_refuses_a_transaction_that_would_commit_without_it(configure):
    app = configure()
    with pytest.raises(InvalidInput, match="transaction first"), app.batch("late") as batch, transaction.atomic():
        pay.using(batch=batch).enqueue(1)
    assert app.jobs.count() == 0


def test_an_async_batch_joins_the_transaction(configure):
    app = configure()

    @async_to_sync
    async def enqueue(tenant):
        async with app.batch(tenant) as batch:
            await pay.using(batch=batch).aenqueue_many([{"tenant": tenant}])
            await pay.using(after=batch).aenqueue(f"after {tenant}")

    for around, tenant in (rolled_back, "undone"), (transaction.atomic, "kept"), (nullcontext, "alone"):
        with around():
            enqueue(tenant)
    assert payloads(app, "tenant") == ["kept", "after kept", "alone", "after alone"]


def test_debounce_and_unique_keys_in_a_transaction(configure):
    app = configure(tasks=of(pay, unique_key="pay:{tenant}", debounce="1h"))
    first = pay.enqueue(1, 1)
    with transaction.atomic():
        second = pay.enqueue(tenant=1, employee=2)
        with rolled_back():
            pay.enqueue(1, 3)
        assert len({echo.using(unique_key="one").enqueue(n).id for n in (1, 2)}) == 1
    assert second.id == first.id and pay.get_result(first.id).kwargs == {"tenant": 1, "employee": 2}
    assert app.jobs.count() == 2


@only_sqlite
def test_options_in_the_decorator_and_bad_ones(configure, monkeypatch):
    monkeypatch.delitem(declared, pay.module_path)
    djangos = {"func": pay.func, "priority": 0, "backend": "default", "queue_name": "default", "run_after": None}
    tagged = AfterworkTask(**djangos, tags=["t:{tenant}"], max_attempts=3)
    app = configure(max_attempts=2, tasks=of(pay, max_attempts=4))
    job = app.jobs.get(copy.deepcopy(tagged.using(needs_approval=True)).enqueue(7).id)
    assert (job.tags, job.max_attempts, job.needs_approval) == (["t:7"], 4, True)
    with pytest.raises(TypeError, match="afer"):
        pay.using(afer=job)
    with pytest.raises(InvalidInput, match="when"):
        pay.using(when="never")
    for calls in [{"tenant": 1}, {"tennant": 2}], [{"tenant": 1}, 2]:
        with pytest.raises(TypeError, match="Item 1"):
            pay.enqueue_many(calls)
    assert app.jobs.count() == 1


@only_sqlite
def test_another_backend_refuses_what_it_would_ignore(configure):
    configure()
    waiting = echo.using(needs_approval=True)
    immediate = f"{task.__module__.rpartition('.')[0]}.backends.immediate.ImmediateBackend"
    with override_settings(TASKS={"default": {"BACKEND": immediate}}):
        assert [result.return_value[0] for result in echo.enqueue_many([{"first": 1}, {"first": 2}])] == [1, 2]
        with pytest.raises(InvalidTask, match="needs_approval"):
            waiting.enqueue(1)


@pytest.mark.parametrize("in_test_case", [True, False])
def test_a_sandbox_follows_transactions(configure, in_test_case):
    app = configure()

    class Case(TestCase if in_test_case else unittest.TestCase):
        def runTest(self):
            with Sandbox(app) as sandbox, TestCase.captureOnCommitCallbacks() as callbacks:
                with app.batch("alone") as batch:
                    pay.using(batch=batch).enqueue("alone")
                with transaction.atomic():
                    with app.batch("kept") as batch:
                        pay.using(batch=batch).enqueue("member")
                        with rolled_back():
                            pay.using(batch=batch).enqueue("undone member")
                    pay.using(after=batch, priority=1).enqueue("follower").refresh()
                    with rolled_back():
                        pay.enqueue_many([{"tenant": "undone"}])
                    sandbox.assert_not_enqueued(pay, tenant="follower")
                with rolled_back():
                    pay.enqueue("undone too")
                    sandbox.assert_enqueued(pay, tenant="follower")
                assert [job.payload["tenant"] for job in sandbox.drain()] == ["alone", "member", "follower"]
            assert callbacks == []

    run_case(Case)
    assert app.jobs.count() == 0


@only_sqlite
def test_jobs_in_an_async_test_case_share_its_transaction(configure):
    app = configure()
    query("CREATE TABLE notes (n INTEGER)")

    class Case(TestCase):
        async def runTest(self):
            async with Sandbox(app) as sandbox:
                await awrite_alone.using(after=await write.aenqueue(1)).aenqueue(2)
                assert [job.status for job in await sandbox.adrain()] == ["completed"] * 2
            assert await sync_to_async(query)("SELECT n FROM notes") == [1, 2]

    run_case(Case)
    assert query("SELECT n FROM notes") == []


@pytest.mark.parametrize("sandboxed", [False, True])
def test_an_approval_commits_and_rolls_back_with_the_transaction(configure, sandboxed):
    app = configure()
    with Sandbox(app) if sandboxed else nullcontext():
        old = echo.using(needs_approval=True).enqueue("old")
        with rolled_back():
            async_to_sync(app.jobs.aapprove)(old.id, by="nobody")
        with transaction.atomic():
            by_hand = transaction.savepoint()
            app.jobs.approve(old.id, by="nobody")
            transaction.savepoint_rollback(by_hand)
            new = echo.using(needs_approval=True).enqueue("new")
            for result in old, new:
                app.jobs.approve(result.id, by="ada")
            assert app.jobs.get(old.id).approved_by is None
        assert [job.approved_by for job in app.jobs.find()] == ["ada", "ada"]
        with transaction.atomic(), pytest.raises(Conflict, match="ada has approved"):
            app.jobs.approve(old.id, by="bob")


@task
async def awrite_alone(n):
    await sync_to_async(write.call)(n)


def run_case(case):
    result = unittest.TestSuite([case()]).run(unittest.TestResult())
    assert result.testsRun == 1 and result.wasSuccessful(), result.errors + result.failures


@task
def spread(tenant):
    member = pay.using(batch=current_job().batch_id)
    with rolled_back():
        member.enqueue("undone")
    with transaction.atomic():
        member.enqueue_many([{"tenant": tenant}])
    member.enqueue(tenant, -1)


def test_a_running_member_adds_to_its_batch(configure):
    app = configure()
    with app.batch("run") as batch:
        spread.using(batch=batch).enqueue("added")
    alert, bank = echo.using(after=batch, when="failed").enqueue(1), echo.using(after=batch).enqueue(2)
    run(alert, bank)
    counted = app.batches.get(batch)
    assert (counted.total, counted.failed, alert.status, bank.status) == (3, 1, "SUCCESSFUL", "READY")
