"""Each kind of source, on rows that the real package makes while its worker runs."""

import csv
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import celery
import pytest
from oban_environment import oban_python
from source_tables import run_sql
from source_tables import take as take_now

from conftest import needs_django_on
from support import wait_until

QUEUES = Path(__file__).with_name("queues")
TABLES = {
    "django-celery-results": "django_celery_results_taskresult",
    "celery": "celery_taskmeta",
    "django-tasks-db": "django_tasks_database_dbtaskresult",
    "procrastinate": "procrastinate_jobs",
    "oban": "oban_jobs",
}


@contextmanager
def running(source, url):
    """Gives a function that ends the ticks, and returns how many there were."""
    script = {"django-celery-results": "celery", "django-tasks-db": "django_tasks"}.get(source, source)
    line = [oban_python() if source == "oban" else sys.executable, QUEUES / f"run_{script}.py", url, source]
    with open("log", "w") as log:
        process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)

    def finish():
        said = process.communicate(timeout=60)[0]
        assert process.returncode == 0, Path("log").read_text()
        return int(said)

    try:
        assert process.stdout.readline() == "ready\n", Path("log").read_text()
        yield finish
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def taken(make_app, new_database):
    """Copies and moves while the worker runs, and gives the moved jobs by task, and how many rows are left."""

    def take(source, kind):
        url = new_database(kind)
        if source.startswith("django"):
            needs_django_on(url)
        copying, moving = (
            make_app(new_database("sqlite"), settings={"sources": {"old": {"kind": source, "url": url} | keys}})
            for keys in ({"action": "copy"}, {"action": "move", "after": "0s"})
        )
        with running(source, url) as finish:
            [copied] = copying.sources.run()
            dump(url, TABLES[source], kind)
            wait_until(lambda: take_now(moving) and moving.jobs.count() > copied.taken + 5, timeout=90)
            ticks = finish()
        moving.clock.advance("2s")  # MySQL rounds some times up
        [last] = moving.sources.run()
        assert (copied.error, last.error, moving.sources.list()[0].backlog) == (None, None, 0)
        jobs = {}
        for job in moving.jobs.find():
            jobs.setdefault(job.task.removeprefix("__main__."), []).append(job)
        numbers = [job.payload.get("n") or job.payload["args"][0] for job in jobs.pop("tick")]
        assert sorted(numbers) == [*range(1, ticks + 1)]
        assert all(job.payload == moving.jobs.get(job.id).payload for job in copying.jobs.find())
        assert moving.archive.verify().ok
        if source != "procrastinate" and kind == "postgresql":  # whose table has no times
            again, fresh = moving.jobs.import_file("dump.csv"), make_app(new_database("sqlite"))
            assert (again.imported, again.updated, again.already_present >= 2) == (0, 0, True)
            fresh.jobs.import_file("dump.csv")
            [paid] = fresh.jobs.list(task=jobs["pay"][0].task)
            assert (paid.id, paid.payload, paid.tags) == (
                jobs["pay"][0].id,
                jobs["pay"][0].payload,
                jobs["pay"][0].tags,
            )
        return jobs, run_sql(url, f"SELECT COUNT(*) FROM {TABLES[source]}")[0][0]

    return take


def dump(url, table, kind):
    if kind == "postgresql":
        import psycopg

        query = f"COPY {table} TO STDOUT (FORMAT csv, HEADER)"
        with psycopg.connect(url) as connection, connection.cursor().copy(query) as copy:
            Path("dump.csv").write_bytes(b"".join(copy))
        assert len([*csv.reader(Path("dump.csv").read_text().splitlines())]) > 2


def kept_columns(job):
    return json.loads(job.attempts[-1].logs[0].message)


def outcomes(job):
    return [(attempt.number, attempt.outcome) for attempt in job.attempts]


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("django-celery-results", "sqlite"),
        ("django-celery-results", "postgresql"),
        ("celery", "postgresql"),
        ("celery", "mysql"),
    ],
)
def test_celery(taken, source, kind):
    jobs, left = taken(source, kind)
    [paid], [failed] = jobs["pay"], jobs["fail"]
    assert (paid.status, paid.payload) == ("completed", {"args": [7], "amount": "1.50"})
    assert (failed.status, failed.error) == ("failed", "ValueError: no funds")
    assert "in fail" in failed.attempts[0].traceback and failed.attempts[0].worker != "unknown"
    if source == "celery":
        stored = "paid" if celery.VERSION >= (5, 7) else "pickle"
        assert (paid.queue, [*paid.result], kept_columns(paid)["retries"]) == ("celery", [stored], 0)
    else:
        assert (paid.queue, paid.result, kept_columns(paid)["content_type"]) == ("old", {"paid": 7}, "application/json")
    assert len(jobs["member"]) == left == (2 if source == "celery" else 3)


def test_django_tasks_db(taken, kind):
    jobs, left = taken("django-tasks-db", kind)
    [paid], [failed] = jobs["pay"], jobs["fail"]
    assert (paid.payload, paid.result, paid.attempts[0].worker) == ({"args": [7], "amount": "1.50"}, {"paid": 7}, "w1")
    assert paid.created_at < paid.attempts[0].started_at < paid.finished_at
    assert (failed.error, kept_columns(failed)["exception_class_path"]) == (
        "ValueError: no funds",
        "builtins.ValueError",
    )
    assert left == 0


def test_procrastinate_on_postgresql(taken):
    jobs, left = taken("procrastinate", "postgresql")
    [paid], (cancelled, failed) = jobs["pay"], sorted(jobs["fail"], key=lambda job: job.status)
    assert (paid.queue, paid.payload, kept_columns(paid)["lock"]) == (
        "payroll",
        {"employee": 7, "amount": "1.50"},
        "payroll",
    )
    assert [event["type"] for event in kept_columns(paid)["procrastinate_events"]] == [
        "deferred",
        "started",
        "succeeded",
    ]
    assert paid.created_at < paid.attempts[0].started_at < paid.finished_at
    assert (outcomes(failed), cancelled.status) == ([(1, "failed"), (2, "failed")], "cancelled")
    assert left == 1  # the latest periodic job


@pytest.mark.timeout(600)
def test_oban_on_postgresql(taken):
    jobs, left = taken("oban", "postgresql")
    [paid], (cancelled, dead) = jobs["pay"], sorted(jobs["fail"], key=lambda job: job.status)
    assert (paid.queue, paid.payload, paid.tags[1:]) == (
        "payroll",
        {"employee": 7, "amount": "1.50"},
        ["a, b", "monthly"],
    )
    assert (dead.status, outcomes(dead)) == ("dead", [(1, "failed"), (2, "failed")])
    assert [(one.error, "in process" in one.traceback) for one in dead.attempts] == [("ValueError: no funds", True)] * 2
    assert (cancelled.status, cancelled.error, left) == ("cancelled", "not needed", 0)
