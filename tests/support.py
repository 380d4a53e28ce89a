"""Helpers that many tests share."""

import asyncio
import contextvars
import gc
import io
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Raw, json
from sqlalchemy import NullPool, create_engine, event, text

from afterwork import ArchivalPolicy
from afterwork.cli import main
from afterwork.model.durations import parse_duration
from afterwork.model.ids import new_id
from afterwork.model.instants import span
from afterwork.model.record import AttemptRecord, Record
from afterwork.store import finished, tables
from afterwork.worker.attempts import Attempts
from afterwork.worker.executors.inline import drain_inline

SAMPLES = Path(__file__).with_name("samples")
AT_ONCE = ArchivalPolicy(archive_after="0s")


def wait_until(condition, timeout=30):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout}s"
        time.sleep(0.02)
    return value


def sql(app, statement, checked=True, **params):
    """Runs one statement on the App's database, and returns its rows. Unless `checked`, its version may be any."""

    def run(tx):
        result = tx.execute(text(statement), params)
        return [tuple(row) for row in result] if result.returns_rows else []

    return app.context.db.read(run) if checked else app.context.db._run(run, None)


def count(app, table):
    return sql(app, f"SELECT COUNT(*) FROM afterwork_{table}")[0][0]


def side_rows(app):
    """The tables that say what unfinished jobs wait for, each with its number of rows if it has any."""
    names = "dependencies", "batch_additions", "limit_keys", "key_places"
    return {name: rows for name in names if (rows := count(app, name))}


def add_finished(app, jobs=1, *, queue="default", status="completed", ago="0s", payload=None, error=None, **fields):
    """Stores finished jobs without running them, and returns their ids. `payload` and `tags` may be functions of n."""
    at = app.clock.micros() - span(parse_duration(ago))
    outcome = "completed" if status == "completed" else "failed"
    error = error or (None if status == "completed" else "ValueError: no")
    records = []
    for n in range(jobs):
        values = {name: value(n) if callable(value) else value for name, value in fields.items()}
        values = {"task": "tasks.work", "created_at": at - 1000, "finished_at": at} | values
        arguments = payload(n) if callable(payload) else {"n": n} if payload is None else payload
        attempt = AttemptRecord(1, "worker", at - 500, at, outcome, error)
        records.append(
            Record(
                **{"id": new_id()} | values,
                queue=queue,
                status=status,
                payload=Raw(json.encode(arguments)),
                attempts=(attempt,),
            )
        )
    app.context.db.write(lambda tx: finished.add(tx, records))
    return [record.id for record in records]


def fill_queues(app, task, names, jobs=1):
    """Enqueues jobs in many queues, with one transaction."""
    records = [task.using(queue=name).new_record({}) for name in names for _ in range(jobs)]
    app.enqueuer.write(lambda: records, None)


def peak_memory(work):
    """In bytes, with the collector as eager as Python has it by default."""
    thresholds = gc.get_threshold()
    gc.set_threshold(700)
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.set_threshold(*thresholds)


def ids(jobs):
    return [str(job.id) for job in jobs]


class Processes:
    """Starts real processes, and kills whatever is left of them."""

    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def python(self, *arguments, **options):
        self._started.append(
            subprocess.Popen([sys.executable, *map(str, arguments)], start_new_session=True, **options)
        )
        return self._started[-1]

    def afterwork(self, *arguments, **options):
        return self.python("-m", "afterwork", *arguments, **options)


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.decode(self.out)


def command(line, *more):
    """Runs an `afterwork` command in this process. An error that would show a traceback raises."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            main([*shlex.split(line), *map(str, more)])
        except SystemExit as ending:
            return Run(ending.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("the command did not exit")


def tiers_to(*urls, **archive):
    """Settings for a chain of tiers named t1, t2, ..., each of which passes jobs on after a day."""
    tiers = {f"t{n}": {"url": url} for n, url in enumerate(urls, 1)}
    for n in range(1, len(urls)):
        tiers[f"t{n}"] |= {"target": f"t{n + 1}", "move_after": f"{n}d"}
    return {"archive": {"archive_after": "0s", "target": "t1"} | archive, "tiers": tiers}


def folder_url(name="cold"):
    return Path(name).absolute().as_uri()


def files_in(folder="cold"):
    """The files of a Parquet tier, finished or not, but for its marker, its schema and its ledgers."""
    found = [path for path in Path(folder).rglob("*") if path.is_file() and "_ledger" not in path.parts]
    return sorted(path for path in found if path.name not in ("_afterwork.json", "columns.schema"))


def take_backup(app):
    """Every row of the queue's database at one moment."""
    return app.context.db.snapshot(
        lambda tx: {
            table: [dict(row._mapping) for row in tx.rows(table.select())] for table in tables.metadata.tables.values()
        }
    )


def load_backup(app, backup):
    """Restores a backup into the App's database, which is the original's or another, migrated one."""

    def load(tx):
        for table, rows in backup.items():
            tx.execute(table.delete())
            if rows:
                tx.execute(table.insert(), rows)

    app.context.db.write(load)
    app.context.db.check_version()


def passes(app):
    result = app.archive.run_scheduled_pass()
    assert result.errors == []
    return result


def spread_over_tiers(app, add):
    """Calls `add` four times, so that its jobs lie in t2, in t1, in the local archive and in the finished table."""
    added = [add()]
    passes(app)
    app.clock.advance("2d")
    added.append(add())
    passes(app)
    added.append(add())
    app.archive.run()
    added.append(add())
    tiers = [app.jobs.get(group[0]).archived for group in added]
    assert [archived and archived.tier for archived in tiers] == ["t2", "t1", "local", None]
    return added


def run_inline(app, queue=None):
    """Runs the due sync jobs on this thread, as a sandbox does, but in the App's own database."""
    jobs, attempts = drain_inline(app.parts, queue), Attempts(app.context, app.parts.hooks)
    with suppress(StopIteration):
        job = next(jobs)
        while True:
            job = jobs.send(contextvars.copy_context().run(attempts.call, job))


@contextmanager
def running_worker(app, **options):
    """A worker on a thread of its own."""
    entered, leave = Future(), threading.Event()

    async def host():
        async with app.worker(**options):
            entered.set_result(None)
            await asyncio.to_thread(leave.wait)

    with ThreadPoolExecutor(1) as thread:
        hosting = thread.submit(asyncio.run, host())
        try:
            next(as_completed([entered, hosting])).result()
            yield
        finally:
            leave.set()
        hosting.result()


def refuse(app, table, condition, *, timeout=False):
    """Makes the database itself refuse inserts that meet a condition on NEW. Returns the way to stop that."""
    kind, name = app.context.db.dialect.name, f"afterwork_{table}"
    head = f"CREATE TRIGGER refuse BEFORE INSERT ON {name} FOR EACH ROW"
    if kind == "postgresql":
        body = f"BEGIN RAISE 'no' USING ERRCODE = '{'57014' if timeout else 'P0001'}'; END"
        sql(app, f"CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ {body} $$")
        sql(app, f"{head} WHEN ({condition}) EXECUTE FUNCTION refuse()")
    elif kind == "mysql":
        signal_error = f"SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = {1205 if timeout else 1644}"
        sql(app, f"{head} IF {condition} THEN {signal_error}; END IF")
    else:
        # SQLite has no statement timeout; an interrupt is how a host program sets one.
        action = (
            "SELECT interrupt_now(); SELECT COUNT(*) FROM json_each('[1,2,3]')"
            if timeout
            else "SELECT RAISE(ABORT, 'no')"
        )
        event.listen(
            app.context.db.engine, "checkout", lambda db, *_: db.create_function("interrupt_now", 0, db.interrupt)
        )
        sql(app, f"{head} WHEN {condition} BEGIN {action}; END")
    return lambda: sql(app, "DROP TRIGGER refuse" + (f" ON {name}" if kind == "postgresql" else ""))


def refuse_inserts(app, table, column, containing):
    found = f"position('{containing}' IN NEW.{column})"
    sqlite = f"instr(CAST(NEW.{column} AS TEXT), '{containing}')"
    return refuse(app, table, f"{sqlite if app.context.db.dialect.name == 'sqlite' else found} > 0")


def outcomes(app, job):
    return [attempt.outcome for attempt in app.jobs.get(job.id).attempts]


@contextmanager
def other_session(app):
    """A connection of the application's own, at its database's default isolation level."""
    engine = create_engine(app.context.db.dialect.url, poolclass=NullPool)
    with engine.connect() as connection:
        yield connection
    engine.dispose()


@contextmanager
def table_locked(app, table, postgres_mode="ACCESS EXCLUSIVE"):
    statements = {
        "postgresql": f"LOCK TABLE afterwork_{table} IN {postgres_mode} MODE",
        "mysql": f"LOCK TABLES afterwork_{table} {'READ' if postgres_mode == 'SHARE' else 'WRITE'}",
        "sqlite": "UPDATE afterwork_meta SET value = value",
    }
    with other_session(app) as session:
        session.execute(text(statements[app.context.db.dialect.name]))
        yield
