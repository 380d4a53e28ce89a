"""Migrating, and releases that work side by side."""

import itertools
import logging
import os
import signal
import sqlite3
import subprocess
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import msgspec
import pytest
import sqlalchemy

from afterwork import App, DatabaseError, DatabaseUnavailable, NotMigrated, UnsupportedFormat
from afterwork.archive.query.get import get_job
from afterwork.model.record import encode_record
from afterwork.store import database, jobs, migrations
from afterwork.store.session import Session
from afterwork.store.tables import metadata
from support import command, count, folder_url, ids, passes, sql, tiers_to, wait_until

VERSION_1_COLUMNS = "id, turn, created_at, state, queue, task, due_at, key_id, unique_key, record"
VERSION_3 = Path(__file__).with_name("version3.py")
TASKS = """import afterwork, pathlib, time
app = afterwork.App()
@app.task(name="work")
def work(wait_for=None):
    pathlib.Path("started").touch()
    while wait_for and not pathlib.Path(wait_for).exists():
        time.sleep(0.01)
    time.sleep(0.005)
"""


def schema(app):
    def describe(tx):
        inspector = sqlalchemy.inspect(tx.connection)
        return {
            name: {
                "columns": {
                    c["name"]: (repr(c["type"]), c["nullable"], c["default"]) for c in inspector.get_columns(name)
                },
                "key": inspector.get_pk_constraint(name)["constrained_columns"],
                "indexes": {i["name"]: (i["column_names"], i["unique"]) for i in inspector.get_indexes(name)},
            }
            for name in inspector.get_table_names()
        }

    return app.context.db._run(describe, None)


def test_migrations_arrive_at_the_tables_that_queries_use(app):
    assert {
        name: (
            {column: nullable for column, (_, nullable, _) in table["columns"].items()},
            table["key"],
            {index: columns for index, (columns, _) in table["indexes"].items()},
        )
        for name, table in schema(app).items()
    } == {
        name: (
            {column.name: column.nullable for column in table.c},
            table.primary_key.columns.keys(),
            {index.name: index.columns.keys() for index in table.indexes},
        )
        for name, table in metadata.tables.items()
    }


def test_migration_1_makes_the_tables_of_the_release(released, make_app, url, monkeypatch):
    monkeypatch.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:1])
    monkeypatch.setattr(migrations, "VERSION", 1)
    fresh = make_app(url, migrate=False)
    fresh.context.db.migrate("queue")
    assert schema(fresh) == schema(released()[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_migration_that_is_killed_at_any_step_is_finished_by_the_next(released):
    """Each run gets one change further than the one before."""
    app, expected = released()

    def migrate_until(last):
        changes, run, rename = itertools.count(), Session.run, Path.rename

        def die_on_cue():
            if next(changes) == last:
                os.kill(os.getpid(), signal.SIGKILL)

        def watched(plan):
            rows = None
            try:
                while True:
                    statement, params = plan.send(rows)
                    if not str(statement).startswith("SELECT"):
                        die_on_cue()
                    rows = yield statement, params
            except StopIteration as stop:
                return stop.value

        Session.run = lambda self, plan: run(self, watched(plan))
        Path.rename = lambda *paths: die_on_cue() or rename(*paths)
        app.migrate()

    killed = 0
    for last in itertools.count():
        # A database whose changes commit one by one needs a second try at each count, or steps would be passed over.
        if not (pid := os.fork()):
            try:
                migrate_until(last // 2)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        if status != -signal.SIGKILL:
            break
        killed += 1
    assert (status, any(app.migrate(check=True).values())) == (0, False) and killed > 6
    assert ids(app.jobs.find()) == [job["id"] for job in expected["jobs"]] and app.archive.verify().ok


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
@pytest.mark.parametrize("expected", [KeyboardInterrupt, DatabaseUnavailable])
def test_a_migration_that_loses_its_connection_says_why(make_app, url, kind, expected):
    def cut(cursor, statement, *_):
        if statement.startswith("CREATE TABLE"):
            if expected is KeyboardInterrupt:
                raise KeyboardInterrupt
            with suppress(app.context.db.dialect.driver_error):
                cursor.execute(end_session)

    end_session = "KILL CONNECTION_ID()" if kind == "mysql" else "SELECT pg_terminate_backend(pg_backend_pid())"
    app = make_app(url, migrate=False)
    sqlalchemy.event.listen(app.context.db.engine, "do_execute", cut)
    with pytest.raises(expected):
        app.migrate()
    assert make_app(url).jobs.list() == []


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_file_that_a_kill_left_at_the_top_of_a_tier_stops_no_migration(released):
    app, _ = released()
    Path("cold/._afterwork.json.tmp").write_text("{")
    app.migrate()
    assert not any(app.migrate(check=True).values()) and app.archive.verify().ok


def test_migrate_refuses_beside_a_live_worker_of_version_1(released, kind):
    app, _ = released()
    details = {"name": "old:1", "role": "full", "queues": [], "concurrency": 1, "running": 0, "schedules": []}
    details |= dict.fromkeys(("started_at", "seen_at"), "2027-01-01T00:00:00Z")
    row = {"details": msgspec.json.encode(details).decode(), "at": 1 << 62}
    sql(app, "INSERT INTO afterwork_workers VALUES ('old:1', :at, :details)", checked=False, **row)
    before = schema(app), sql(app, "SELECT * FROM afterwork_meta", checked=False)
    run = command("migrate -u", app.settings.url)
    assert run.code == 1 and "(old:1); stop them" in run.err
    with pytest.raises(NotMigrated, match="stop them" if kind == "sqlite" else "afterwork migrate"):
        app.jobs.list()
    assert (schema(app), sql(app, "SELECT * FROM afterwork_meta", checked=False)) == before
    sql(app, "UPDATE afterwork_workers SET expires_at = 0", checked=False)
    assert app.migrate()["local"] == 1


def test_a_producer_of_version_1_goes_on_but_never_doubles_a_unique_key(released, kind):
    app, _ = released()
    app.migrate()
    work = app.task(name="plain")(lambda n: n)
    work.using(unique_key="new").enqueue(1)
    # That release leaves it to the unique index to keep a second job out.
    insert = f"INSERT INTO afterwork_jobs ({VERSION_1_COLUMNS}) VALUES (:{VERSION_1_COLUMNS.replace(' ', ' :')}) " + (
        "ON DUPLICATE KEY UPDATE id = id" if kind == "mysql" else "ON CONFLICT DO NOTHING"
    )

    def enqueue(key):
        row = jobs.to_row(work.using(unique_key=key, queue="late").new_record({"n": 1}), 0)
        sql(app, insert, **dict(zip(jobs.COLUMNS, row, strict=True)))

    for key in ("only", "new"):
        with pytest.raises(DatabaseError, match="upgrade") if kind == "mysql" else nullcontext():
            enqueue(key)
    enqueue(None)
    assert [job.unique_key for job in app.jobs.find(queue="late")] == [None]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_sqlite_file_migrates_on_the_callers_connection(released):
    app, expected = released()
    with closing(sqlite3.connect(app.context.db.dialect.url.database)) as connection, connection:
        connection.execute("BEGIN IMMEDIATE")
        app.task(name="plain")(lambda n: n).using(connection=connection).enqueue(1)
    assert app.jobs.count() == len(expected["jobs"]) + 1


def test_old_and_new_workers_run_side_by_side(app, url, processes):
    Path("tasks.py").write_text(TASKS)
    worker = ("worker", "--app", "tasks:app", "-u", url, "--concurrency", "1")
    old, work = processes.afterwork(*worker), app.task(name="work")(lambda: None)
    wait_until(lambda: app.status().workers)
    assert processes.python(VERSION_3, 2, "migrate", "-u", url).wait(60) == 0
    new = processes.python(VERSION_3, 2, *worker)
    wait_until(lambda: sorted(one.schema_version for one in app.status().workers) == [2, 3])
    app.context.db.check_version()
    work.enqueue_many([{}] * 400)
    wait_until(lambda: count(app, "jobs") == 0)
    assert {int(job.attempts[0].worker.split(":")[-2]) for job in app.jobs.find()} == {old.pid, new.pid}
    assert command("migrate --check -u", url).code == 0 and app.monitor.logs(level="warning") == []


@pytest.mark.parametrize("options", [(), ("--processes", "2")])
def test_a_process_that_is_too_old_finishes_its_jobs_and_stops(app, url, processes, monkeypatch, options):
    Path("tasks.py").write_text(TASKS)
    work = app.task(name="work")(lambda wait_for: None)
    work.enqueue("go")
    old = processes.afterwork("worker", "--app", "tasks:app", "-u", url, *options, stderr=subprocess.PIPE, text=True)
    wait_until(Path("started").exists)
    migrating = processes.python(VERSION_3, 3, "migrate", "-u", url)
    wait_until(lambda: sql(app, "SELECT 1 FROM afterwork_logs WHERE message LIKE '%waits up to%'", checked=False))
    Path("go").touch()
    assert "upgrade Afterwork to 0.3.0" in old.communicate(timeout=60)[1].splitlines()[-1]
    assert (old.returncode, migrating.wait(60)) == (1, 0)
    assert sql(app, "SELECT status FROM afterwork_finished", checked=False) == [("completed",)]
    monkeypatch.setattr(database, "VERSION_CHECK", 0)
    for use in (lambda: work.enqueue("go"), app.jobs.list, app.migrate):
        with pytest.raises(UnsupportedFormat, match="upgrade Afterwork"):
            use()


def with_new_fields(line):
    record = msgspec.json.decode(line) | {"colour": {"big": 10**30, "id": None}}
    for attempt in record.get("attempts", ()):
        attempt["cpu"], attempt["logs"][0]["thread"] = 0, "main"
    return msgspec.json.encode(record)


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_record_keeps_the_fields_of_a_newer_release_wherever_it_goes(make_app, url, suffix):
    keys = [f"{name}:{'A' * 43}" for name in "ab"]
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()), keys=keys[0])

    @app.task(name="work", backoff="1h", encrypt=True)
    def work():
        logging.warning("failing")
        raise ValueError

    def new_fields(app):
        record = msgspec.json.decode(encode_record(get_job(app.context, str(job.id)).record))
        first = record["attempts"][0]
        return record["colour"], first["cpu"], first["logs"][0]["thread"], "cpu" in record["attempts"][-1]

    job = work.using(max_attempts=2).enqueue()
    app.run_worker(drain=True)
    sql(
        app,
        "UPDATE afterwork_jobs SET record = :r",
        r=with_new_fields(sql(app, "SELECT record FROM afterwork_jobs")[0][0]),
    )
    app.clock.advance("1h")
    app.run_worker(drain=True)
    passes(app)
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()), keys=f"{keys[1]},{keys[0]}")
    assert app.archive.rekey() == 1
    app.clock.advance("2d")
    passes(app)
    assert app.jobs.get(job.id).archived.tier == "t2"
    app.jobs.export(f"jobs.{suffix}")
    other = make_app("sqlite:///other.db")
    other.jobs.import_file(f"jobs.{suffix}")
    app.archive.restore(job.id)
    app.jobs.cancel(job.id)
    assert new_fields(app) == new_fields(other) == ({"big": 10**30, "id": None}, 0, "main", False)


def test_schedules_and_holds_of_a_newer_release_still_work(app):
    work = app.task(name="work")(lambda: None)
    app.schedules.create(work, "@daily")
    definition = msgspec.json.decode(sql(app, "SELECT definition FROM afterwork_schedules")[0][0])
    definition |= {"jitter": 5, "template": definition["template"] | {"colour": "red"}}
    sql(app, "UPDATE afterwork_schedules SET definition = :d", d=msgspec.json.encode(definition))
    app.holds.add(reason="case", queue="default")
    sql(app, "UPDATE afterwork_holds SET filter = :f", f='{"queue":"default","colour":"blue"}')
    app.clock.advance("1d")
    app.run_worker(drain=True)
    app.schedules.cancel("work")
    job, schedule = (bytes(line) for (line,) in sql(app, "SELECT record FROM afterwork_finished ORDER BY queue DESC"))
    assert b'"colour":"red"' in job and b'"jitter":5' in schedule
    assert app.jobs.erase(queue="default").kept_because == {"hold": 2}  # the job and its schedule


def test_a_newer_schema_that_names_no_oldest_release_is_refused(app, make_app, url):
    sql(app, "DELETE FROM afterwork_meta WHERE name LIKE 'oldest%'")
    sql(app, "UPDATE afterwork_meta SET value = '99' WHERE name = 'version'")
    for use in (App.migrate, lambda app: app.jobs.list()):
        with pytest.raises(UnsupportedFormat, match="upgrade Afterwork"):
            use(make_app(url, migrate=False))
