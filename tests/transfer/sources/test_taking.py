"""What every source promises, shown on a table of our own making."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from itertools import count as counting
from pathlib import Path

import pytest
from source_tables import COLUMNS, START, OldQueue, at, engine_of, numbers, run_sql, take
from sqlalchemy import text

from afterwork import AfterworkError, OutOfStep
from afterwork.store.database import Database
from afterwork.store.foreign.table import ForeignTable
from afterwork.transfer.sources import take as taking
from support import count, folder_url, load_backup, passes, take_backup, tiers_to

HOURS = 3600


@pytest.fixture
def old(kind, new_database):
    return OldQueue(new_database(kind))


@pytest.fixture
def old_file(new_database):
    return OldQueue(new_database("sqlite"))


@pytest.fixture
def reading(make_app, new_database):
    def make(old, action, url=None, settings=(), **keys):
        return make_app(url or new_database("sqlite"), settings=old.settings(action, **keys) | dict(settings))

    return make


def test_a_move_archives_what_is_due_and_deletes_only_that(old, url, reading):
    old.add(1, output='{"cents": 0.1234567890123456789012}', note="it's é \\ %s", data='{"n": 1, "to": "\\u00e9"}')
    old.add(2, state="error", error="no funds")
    old.add(3, state="running", ended=None)
    app = reading(old, "move", url, after="7d")
    old.add(4, ended=f"{app.clock.now() - timedelta(days=6):%Y-%m-%d %H:%M:%S}")
    [waiting] = app.sources.list()
    assert (waiting.backlog, waiting.lag_seconds > 86_400) == (2, True)
    assert (take(app, dry_run=True).deleted, old.ids(), app.jobs.count()) == (2, [1, 2, 3, 4], 0)
    assert (passes(app).jobs_taken, old.ids(), app.sources.list()[0].backlog) == (2, [3, 4], 0)
    paid, failed = app.jobs.list(archived=True)
    assert (paid.queue, paid.task, paid.tags, paid.finished_at) == (
        "old",
        "pay",
        ["source:1"],
        START + timedelta(seconds=2.5),
    )
    assert json.loads(paid.attempts[0].logs[0].message) == {"note": "it's é \\ %s"}
    assert (failed.status, failed.error, app.jobs.list(where={"to": "é"})) == ("failed", "no funds", [paid])
    app.jobs.export("all.jsonl")
    assert "0.1234567890123456789012" in Path("all.jsonl").read_text()
    [entry] = app.archive.history(action="import")
    assert (entry.jobs, entry.details["source"], app.archive.verify().problems) == (2, "old", [])


def test_a_copy_misses_no_row_that_commits_late(old, reading):
    app = reading(old, "copy")
    old.add(1, 2, 5 * HOURS, ended=at(10))
    with engine_of(old.url).begin() as slow:
        slow.execute(text(old.INSERT), [old.row(0, ended=at(10)), old.row(-9 * HOURS)])
        assert take(app).taken == 3
    old.sql("DELETE FROM old_jobs WHERE id = 1")  # so that the hour has as many rows as before
    assert (app.sources.list()[0].backlog, take(app).taken, take(app).already_present) == (2, 2, 0)
    assert (numbers(app), len(old.ids())) == ([-9 * HOURS, 0, 1, 2, 5 * HOURS], 4)


def test_a_copy_lists_no_hour_again_and_changes_no_byte(old_file, reading, monkeypatch):
    old_file.add(*range(0, 5 * HOURS, 600))
    path = Path(old_file.url.removeprefix("sqlite:///"))
    app, before = reading(old_file, "copy"), path.read_bytes()
    assert take(app).taken == 30
    monkeypatch.delattr(ForeignTable, "list_rows")
    assert (take(app).taken, path.read_bytes()) == (0, before)


@pytest.mark.parametrize(("kind", "then"), [("sqlite", "copy"), ("postgresql", "copy"), ("mysql", "move")])
def test_a_job_that_was_purged_or_erased_does_not_come_back(old_file, url, reading, then):
    old_file.add(1, born=at(1.250001)), old_file.add(2, 3)
    app = reading(old_file, "copy", url)
    take(app)
    app.jobs.erase(where={"n": 1})
    app.archive.purge(older_than="0s")
    old_file.add(4)
    old_file.sql("UPDATE old_jobs SET ended = :ended WHERE id = 1", {"ended": at(9 * HOURS)})  # it ran again
    app = reading(old_file, then, url)
    assert (take(app).taken, numbers(app), old_file.ids()) == (1, [4], [1, 2, 3, 4] if then == "copy" else [])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_a_kill_at_any_step_of_a_source_loses_and_doubles_nothing(old, reading, monkeypatch):
    """Each run dies one step later than the one before: just before a commit, or just after."""
    monkeypatch.setattr(taking, "BATCH_ROWS", 2)
    app, run_once, made = reading(old, "move"), Database._run_once, []

    def step():
        if next(steps) == fatal:
            raise Killed

    def mortal(database, work, mode, lock_wait):
        if mode != "write":
            return run_once(database, work, mode, lock_wait)
        result = run_once(database, lambda tx: (work(tx), step())[0], mode, lock_wait)
        step()
        return result

    for fatal in range(10):
        made += range(3 * fatal, 3 * fatal + 3)
        old.add(*made[-3:])
        steps = counting()
        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Database, "_run_once", mortal)
            app.sources.run()
        assert {*numbers(app), *old.ids()} == set(made)
        take(app)
        assert (numbers(app), old.ids(), app.archive.stats().jobs_archived) == (made, [], len(made))
    assert app.archive.verify().ok


def test_a_row_that_changes_after_it_was_read_stays_until_that_is_here_too(old, reading, monkeypatch):
    old.add(1, 2, 3, 4, state="error", error="no", output="1")
    app, store = reading(old, "move"), taking.Take._store

    def store_while_they_change(*arguments, **options):
        old.sql("UPDATE old_jobs SET state = 'running' WHERE id = 1")
        old.sql("UPDATE old_jobs SET output = '2', note = 'late' WHERE id = 2")
        old.sql("UPDATE old_jobs SET data = :data WHERE id = 3", {"data": '{"n": 33}'})
        return store(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(taking.Take, "_store", store_while_they_change)
        first = take(app)
    assert (first.taken, first.deleted, first.left, old.ids()) == (4, 1, 3, [1, 2, 3])
    old.sql("UPDATE old_jobs SET state = 'done', error = NULL, ended = :ended WHERE id = 1", {"ended": at(99)})
    assert (take(app).updated, old.ids(), numbers(app)) == (2, [], [1, 2, 3, 4, 33])
    [retried], [corrected] = (app.jobs.list(where={"n": n}) for n in (1, 2))
    assert [(one.outcome, one.error) for one in retried.attempts] == [("failed", "no"), ("completed", None)]
    assert (corrected.result, [(one.result, one.logs[0].message) for one in corrected.attempts]) == (
        2,
        [(1, '{"note":"late"}')],
    )
    assert app.archive.verify().ok


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_move_waits_for_no_locked_row(old, reading):
    old.add(1, 2, 3)
    app = reading(old, "move")
    with engine_of(old.url).begin() as worker:
        worker.execute(text("SELECT id FROM old_jobs WHERE id = 2 FOR UPDATE"))
        assert (take(app).left, old.ids()) == (1, [2])
    assert (take(app).deleted, numbers(app)) == (1, [1, 2, 3])


@pytest.mark.parametrize("dated", [True, False])
def test_a_job_that_runs_again_there_is_here_once_in_any_tier(old_file, reading, dated):
    columns = {ours: theirs for ours, theirs in COLUMNS.items() if dated or ours != "created_at"}
    app = reading(old_file, "copy", settings=tiers_to(folder_url()), columns=columns)
    old_file.add(1, 2, state="error")
    passes(app)
    app.holds.add(tag="source:2", status="failed", reason="case")
    old_file.sql("UPDATE old_jobs SET state = 'done', ended = :ended", {"ended": at(50 * HOURS)})
    passes(app)
    assert [[one.outcome for one in job.attempts] for job in app.jobs.find(tag="source:1")] == [["failed", "completed"]]
    assert [job.status for job in app.jobs.find(tag="source:2")] == ["failed", "completed"]  # the held one is as it was
    assert (take(app).taken, app.archive.verify().problems) == (0, [])


def test_two_databases_may_each_have_a_job_7(old_file, new_database, make_app):
    other = OldQueue(new_database("sqlite"))
    old_file.add(7), other.add(7, born=at(7.75))
    app = make_app("sqlite:///x.db", settings={"sources": {"a": old_file.source("move"), "b": other.source("move")}})
    app.sources.run()
    assert [(job.queue, len(job.attempts)) for job in app.jobs.find(tag="source:7")] == [("a", 1), ("b", 1)]


@pytest.mark.parametrize(("kind", "action"), [("sqlite", "copy"), ("postgresql", "move"), ("mysql", "move")])
def test_two_processes_at_once_take_each_job_once(old, url, reading, action, monkeypatch):
    monkeypatch.setattr(taking, "BATCH_ROWS", 20)
    old.add(*range(100))
    apps = [reading(old, action, url) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        assert sum(result.taken for result in threads.map(take, apps)) == 100
    assert apps[0].archive.stats().jobs_archived == 100
    monkeypatch.delattr(ForeignTable, "list_rows")
    assert take(apps[0]).taken == 0


def test_deadlines_and_holds_apply_in_the_pass_that_takes_a_job(old_file, reading):
    old_file.add(1, 2)
    app = reading(old_file, "copy", settings={"archive": {"keep_at_most": "30d"}})
    app.holds.add(where={"n": 2}, reason="case")
    assert (passes(app).jobs_deleted, passes(app).jobs_taken, numbers(app)) == (1, 0, [2])


def test_after_a_restore_a_copy_gives_again_what_was_lost_and_nothing_else(old_file, url, reading):
    app = reading(old_file, "copy", url, tiers_to(folder_url()))
    old_file.add(1)
    passes(app)
    backup = take_backup(app)
    old_file.add(2, 3), old_file.add(4, state="error")
    passes(app)
    app.jobs.erase(where={"n": 3})
    app.archive.purge(older_than="0s", status="failed")
    old_file.add(5), old_file.add(6, state="error")
    take(app)  # which leaves them in the database
    app.archive.purge(older_than="0s", status="failed")
    load_backup(app, backup)
    with pytest.raises(OutOfStep):
        app.sources.run()
    assert app.archive.run_scheduled_pass().jobs_taken == 0
    assert (app.archive.reconcile().problems, numbers(app)) == ([], [1, 2])
    assert (passes(app).jobs_taken, numbers(app), app.archive.verify().problems) == (1, [1, 2, 5], [])


def test_a_queue_that_moves_remembers_what_it_took(old_file, url, reading):
    old_file.add(1)
    app = reading(old_file, "copy")
    take(app), app.archive.purge(older_than="0s")
    app.move(url)
    old_file.add(2)
    with pytest.raises(AfterworkError, match="handed its queue"):
        app.sources.run()
    moved = reading(old_file, "copy", url)
    assert (take(moved).taken, numbers(moved), moved.sources.list()[0].taken) == (1, [2], 2)


def test_a_source_may_be_the_queues_own_database(old, reading):
    old.add(1, 2)
    app = reading(old, "move", old.url)
    assert (take(app).deleted, numbers(app), count(app, "finished")) == (2, [1, 2], 0)


def test_a_bad_row_stays_is_named_and_holds_up_no_other(old_file, reading):
    old_file.add(1, 3), old_file.add(2, data=json.dumps({"n": "x" * 500}))
    old_file.add(4, state="exploded"), old_file.add(5, ended=None)
    app = reading(old_file, "move", settings={"max_payload_size": 200})
    [result] = app.sources.run()
    assert (result.refused, numbers(app), old_file.ids()) == (1, [1, 3], [2, 4, 5])
    assert "1 row cannot be taken, such as that with id 2: payload: 508 bytes is over the limit" in result.error
    assert ["no readable time" in result.warnings[0], "'exploded'" in result.warnings[1]] == [True, True]
    mended = reading(old_file, "move", app.settings.url, statuses={"exploded": "dead"})
    assert (take(mended).taken, old_file.ids(), mended.status().problems) == (2, [5], [])


def test_times_with_no_zone_are_read_in_the_sources_own(old, reading):
    app = reading(old, "copy", timezone="Asia/Tokyo", after="1h")
    for n, minutes in enumerate((70, 50)):
        old.add(n, ended=f"{app.clock.now() + timedelta(hours=9, minutes=-minutes):%Y-%m-%d %H:%M:%S}")
    take(app)
    assert [job.created_at for job in app.jobs.find()] == [START - timedelta(hours=9, seconds=-0.25)]


def test_a_schema_that_is_not_recognised_is_refused_before_anything_is_deleted(old, reading):
    old.add(1)
    old.sql("CREATE VIEW seen AS SELECT * FROM old_jobs")
    old.sql(
        "CREATE TABLE notes (id int PRIMARY KEY, job int, FOREIGN KEY (job) REFERENCES old_jobs (id) ON DELETE CASCADE)"
    )
    old.sql("INSERT INTO notes VALUES (5, 1)")
    app = reading(old, "move")
    for keys, cause in [
        ({}, "notes refers to old_jobs"),
        ({"table": "seen"}, "no primary key"),
        ({"table": "gone"}, "has no table gone"),
        ({"kind": "oban", "columns": {}}, "not recognised: it has no column worker, queue"),
    ]:
        [result] = reading(old, "move", app.settings.url, **keys).sources.run()
        assert cause in result.error and (old.ids(), app.jobs.count()) == ([1], 0)
    assert take(reading(old, "copy", table="seen")).taken == 1
    take(reading(old, "move", app.settings.url, children={"notes": "job"}))
    assert (app.jobs.list()[0].attempts[0].logs[0].message, old.sql("SELECT * FROM notes")) == (
        '{"notes":[{"id":5,"job":1}]}',
        [],
    )


def test_sqlite_may_hold_anything_in_any_column(reading):
    url = "sqlite:///odd.db"
    run_sql(url, "CREATE TABLE odd (id text PRIMARY KEY, name, ended, data json, more json)")
    rows = "('a', '', 1740830400, 5, 'no json'), ('b', CAST(x'ff' AS text), 1740830400123.0, x'80', 0)"
    run_sql(url, f"INSERT INTO odd VALUES {rows}, ('c', 't', 0, 1, 1)")
    columns = {"id": "id", "task": "name", "finished_at": "ended", "payload": "data"}
    app = reading(OldQueue(url), "move", table="odd", columns=columns)
    take(app)
    jobs = sorted(app.jobs.find(), key=lambda job: job.tags)
    assert [(job.task, job.payload, job.attempts[0].logs[0].message) for job in jobs] == [
        ("unknown", {"payload": 5}, '{"more":"no json"}'),
        ("\\xff", {"...": "gA=="}, '{"more":0}'),
    ]
    assert run_sql(url, "SELECT id FROM odd") == [("c",)]  # whose 0 stands for no time at all


def test_a_copy_needs_only_the_right_to_read_on_postgresql(new_database, reading):
    old = OldQueue(new_database("postgresql"))
    old.add(1)
    old.sql("CREATE ROLE source_reader LOGIN"), old.sql("GRANT SELECT ON old_jobs TO source_reader")
    old.url = old.url.replace("//postgres@", "//source_reader@")
    app = reading(old, "copy")
    assert take(app).taken == 1
    assert "permission denied" in reading(old, "move", app.settings.url).sources.run()[0].error
