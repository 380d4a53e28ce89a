"""Jobs of two tables or files that have one task, one number and one second of creation, and so give one id."""

import json
from pathlib import Path

import pytest
from source_tables import COLUMNS, OldQueue, at, numbers, run_sql, take

from support import folder_url, load_backup, passes, take_backup, tiers_to

STARTED = COLUMNS | {"started_at": "note"}
UNDATED = {ours: theirs for ours, theirs in COLUMNS.items() if ours != "created_at"}


@pytest.fixture
def table(new_database):
    def make(n, born, started, ended):
        old = OldQueue(new_database("sqlite"))
        old.add(7, born=at(born), note=at(started), ended=at(ended), data=json.dumps({"n": n}))
        return old

    return make


@pytest.fixture
def reading(make_app):
    def make(url="sqlite:///here.db", settings=(), **sources):
        return make_app(url, settings={"sources": sources} | dict(settings))

    return make


def load(app, n, born, started, ended, name=7):
    times = {"created_at": at(born), "started_at": at(started), "finished_at": at(ended)}
    Path("in.jsonl").write_text(json.dumps({"id": name, "task": "pay", "status": "ok", "payload": {"n": n}} | times))
    return app.jobs.import_file("in.jsonl")


@pytest.mark.parametrize("redact", [False, True])
def test_an_erasure_does_not_reach_another_sources_job(table, reading, url, redact):
    one, other = table(1, 8.100001, 8.3, 9.2), table(2, 8.500002, 8.6, 9.7)
    app = reading(url, a=one.source("copy", columns=STARTED), b=other.source("move", columns=STARTED))
    app.sources.run("a")
    app.jobs.erase(where={"n": 1}, redact=redact)
    assert (app.sources.run("b")[0].taken, other.ids()) == (1, [])
    one.sql("UPDATE old_jobs SET note = :at, ended = :at", {"at": at(5000)})
    app = reading(url, a=one.source("move", columns=STARTED))
    assert (take(app).erased, one.ids()) == (1, [])
    assert ([job.payload for job in app.jobs.find() if job.payload], app.archive.verify().ok) == (
        [{"n": 2}],
        True,
    )


@pytest.mark.parametrize(
    ("columns", "first", "second"),
    [(STARTED, (8, 8, 9), (8, 8, 9)), (UNDATED, (0, 0, 9.2), (0, 0, 9.7)), (STARTED, (8.1, 8.3, 9), (8.1, 8.6, 11.5))],
)
def test_a_row_that_may_be_an_erased_job_is_neither_taken_nor_deleted(table, reading, columns, first, second):
    one, other = table(1, *first), table(2, *second)
    take(app := reading(a=one.source("copy", columns=columns)))
    app.jobs.erase(where={"n": 1})
    app = reading(a=one.source("move", columns=columns), b=other.source("move", columns=columns))
    for _ in range(2):
        [warning] = app.sources.run()[1].warnings
        assert ("id 7" in warning, one.ids(), other.ids(), app.jobs.count()) == (True, [], [7], 0)


def test_a_row_is_not_deleted_for_a_job_that_has_lost_its_contents(table, reading):
    other = table(2, 8, 8, 9)
    app = reading(settings={"archive": {"redact_after": "1d"}})
    load(app, 1, 8, 8, 9), passes(app)
    assert app.jobs.list()[0].redacted
    assert (take(reading(b=other.source("move", columns=STARTED))).left, other.ids()) == (1, [7])


def test_an_erasure_reaches_a_job_through_any_file_or_source_and_no_other(table, reading):
    app = reading(a=table(1, 8.100001, 8.3, 9.2).source("move", columns=STARTED))
    load(app, 1, 8.100001, 8.3, 9.2)
    app.jobs.erase(where={"n": 1})
    assert [load(app, 1, *times).erased for times in ((8, 8, 9), (8.1, 8.3, 9.2), (8.100001, 70, 71))] == [1, 1, 1]
    assert [load(app, 2, 8.5, 8.6, 9.7).imported for _ in range(2)] == [1, 0]
    assert (take(app).deleted, numbers(app)) == (1, [2])


def test_a_uuid_names_one_job_whatever_its_times(reading):
    app, name = reading(), "0b9e1c33-41d7-4c55-8f0e-6d2a7b8c9d02"
    load(app, 1, 8.1, 8.3, 9.2, name)
    app.jobs.erase(where={"n": 1})
    assert load(app, 1, 8.5, 8.6, 9.7, name).erased == 1
    assert run_sql("sqlite:///here.db", "SELECT * FROM afterwork_erased_times") == []


@pytest.mark.parametrize("then", ["nothing", "purge", "restore"])
def test_an_erased_job_that_had_to_take_another_id_does_not_come_back(reading, then):
    app = reading(settings=tiers_to(folder_url()))
    load(app, 1, 8.1, 8.3, 9.2), load(app, 2, 8.5, 8.6, 9.7), passes(app)
    backup = take_backup(app)
    app.jobs.erase(where={"n": 2})
    if then == "purge":
        app.archive.purge(older_than="0s")
    elif then == "restore":
        load_backup(app, backup)
        assert app.archive.reconcile().problems == []
    assert load(app, 2, 8.5, 9000, 9001).erased == 1


def test_two_files_may_each_have_a_job_7_of_the_same_second(reading):
    app = reading()
    assert ([load(app, n, 8, 8, 9).imported for n in (1, 2, 1, 2)], numbers(app)) == ([1, 1, 0, 0], [1, 2])


def test_rows_of_two_tables_are_two_jobs_though_they_read_alike(table, reading):
    tables = table(1, 8, 8, 9), table(1, 8, 8, 9)
    one, other = (old.source("move") for old in tables)
    columns = COLUMNS | {"queue": "name"}
    app = reading(a=one | {"columns": columns}, b=other | {"columns": columns})
    assert ([result.taken for result in app.sources.run()], numbers(app)) == ([1, 1], [1, 1])


@pytest.mark.parametrize("change", [{}, {"ended": at(9000)}], ids=["corrected", "retried"])
def test_a_job_that_had_to_take_another_id_gains_what_its_row_says_later(table, reading, change):
    one, other = table(1, 8.1, 8.3, 9.2), table(2, 8.5, 8.6, 9.7)
    reading(a=one.source("copy"), b=other.source("copy")).sources.run()
    other.sql("UPDATE old_jobs SET output = '5', ended = :ended", {"ended": at(9.7)} | change)
    take(app := reading(b=other.source("move")))
    assert ([job.result for job in app.jobs.find(where={"n": 2})], other.ids()) == ([5], [])


def purge_the_first(app):
    assert app.archive.purge(older_than="0s").jobs_purged == 1
    passes(app)


@pytest.mark.parametrize("then", ["restore", "export"])
def test_a_job_that_had_to_take_another_id_is_known_once_its_namesake_is_purged(reading, then):
    app = reading(settings=tiers_to(folder_url()))
    load(app, 1, 8.1, 8.3, 9.2), passes(app)
    backup = take_backup(app)
    load(app, 2, 8.5, 8.6, 9.7), purge_the_first(app)
    assert (load(app, 2, 8.5, 8.6, 9.7).already_present, numbers(app)) == (1, [2])
    if then == "restore":
        load_backup(app, backup)
        assert app.archive.reconcile().problems == []
    else:
        app.jobs.export("all.jsonl")
        (app := reading("sqlite:///other.db")).jobs.import_file("all.jsonl")
    assert (load(app, 2, 8.5, 8.6, 9.7).already_present, numbers(app)) == (1, [2])


def test_a_job_that_was_redacted_before_its_erasure_does_not_come_back(reading, url):
    app = reading(url, settings={"archive": {"redact_after": "1d"}})
    load(app, 1, 8.1, 8.3, 9.2), passes(app), load(app, 2, 8.5, 8.6, 9.7), purge_the_first(app)
    assert app.jobs.erase(task="pay").erased == 1
    assert (load(app, 2, 8.5, 8.6, 9.7).erased, app.jobs.count()) == (1, 0)


def test_a_row_is_not_deleted_for_an_earlier_run_of_its_namesake(table, reading):
    app = reading(b=table(2, 8, 8, 9).source("move", columns=STARTED))
    load(app, 1, 8, 8, 9), load(app, 1, 8, 70, 71)
    assert (take(app).deleted, numbers(app)) == (1, [1, 2])


def test_a_new_ledger_keeps_the_times_of_erased_jobs_and_verify_misses_them(reading):
    app = reading(settings=tiers_to(folder_url()))
    load(app, 1, 8.1, 8.3, 9.2), load(app, 2, 8.5, 8.6, 9.7), passes(app)
    app.jobs.erase(where={"n": 2})
    app.archive.reconcile(new_ledger=True)
    run_sql("sqlite:///here.db", "DELETE FROM afterwork_erased_times")
    assert not app.archive.verify().ok
    app.archive.reconcile()
    assert (load(app, 2, 8.5, 9000, 9001).erased, app.archive.verify().ok) == (1, True)
