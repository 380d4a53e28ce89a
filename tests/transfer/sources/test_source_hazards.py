"""Ways in which a move could take too much, or two jobs could pass for one."""

import json
import pickle
from datetime import timedelta

import pytest
from celery import Celery
from source_tables import COLUMNS, START, OldQueue, at, numbers, run_sql, take
from sqlalchemy import make_url

from afterwork.store.foreign import database as foreign_database
from afterwork.store.foreign.table import ForeignTable
from afterwork.transfer.sources import take as taking
from proxy import Proxy

UNDATED = {ours: theirs for ours, theirs in COLUMNS.items() if ours != "created_at"}


@pytest.fixture
def old(kind, new_database):
    return OldQueue(new_database(kind))


@pytest.fixture
def reading(make_app):
    return lambda **sources: make_app("sqlite:///here.db", settings={"sources": sources})


def kept(job):
    return json.loads(job.attempts[-1].logs[0].message)


def test_a_child_row_is_kept_whatever_the_type_of_its_tie(old, reading):
    old.add(1)
    old.sql("CREATE TABLE notes (id int PRIMARY KEY, job varchar(9))"), old.sql("INSERT INTO notes VALUES (5, '1')")
    take(app := reading(old=old.source("move", children={"notes": "job"})))
    assert (kept(app.jobs.list()[0]), old.sql("SELECT * FROM notes")) == ({"notes": [{"id": 5, "job": "1"}]}, [])


@pytest.mark.parametrize("kind", ["mysql"])
def test_a_child_row_that_only_the_database_takes_for_a_jobs_is_not_deleted(old, reading):
    old.add(1, note="a")
    old.sql("CREATE TABLE notes (id int PRIMARY KEY, job varchar(9) COLLATE utf8mb4_general_ci)")
    old.sql("INSERT INTO notes VALUES (5, 'A')")
    [result] = reading(old=old.source("move", children={"notes": "job = note"})).sources.run()
    assert "spelt otherwise" in result.error and (old.ids(), len(old.sql("SELECT * FROM notes"))) == ([1], 1)


def test_a_child_row_of_two_jobs_goes_with_the_last(old, reading):
    old.add(1, note="a"), old.add(2, note="a", state="running")
    old.sql("CREATE TABLE notes (id int PRIMARY KEY, job varchar(9))"), old.sql("INSERT INTO notes VALUES (5, 'a')")
    take(app := reading(old=old.source("move", children={"notes": "job = note"})))
    assert (old.ids(), len(old.sql("SELECT * FROM notes"))) == ([2], 1)
    old.sql("UPDATE old_jobs SET state = 'done'")
    take(app)
    assert ([len(kept(job)["notes"]) for job in app.jobs.find()], old.sql("SELECT * FROM notes")) == ([1, 1], [])


def test_a_move_refuses_children_through_which_it_would_reach_other_jobs(old, reading):
    old.add(1), old.add(2, state="waiting", note="1")
    [result] = reading(old=old.source("move", children={"old_jobs": "note"})).sources.run()
    assert "its own child" in result.error
    keys = (f"FOREIGN KEY ({column}) REFERENCES old_jobs (id) ON DELETE CASCADE" for column in ("job", "needs"))
    old.sql(f"CREATE TABLE waits (id int PRIMARY KEY, job int, needs int, {', '.join(keys)})")
    old.sql("INSERT INTO waits VALUES (5, 2, 1)")
    [result] = reading(old=old.source("move", children={"waits": "job"})).sources.run()
    assert "waits refers to old_jobs by needs" in result.error
    assert (old.ids(), len(old.sql("SELECT * FROM waits"))) == ([1, 2], 1)


@pytest.mark.parametrize(
    ("columns", "times"),
    [(COLUMNS | {"queue": "note"}, (9.1, 9.2, 8.5, 9.7)), (UNDATED, (0, 9.2, 0, 9.7)), (COLUMNS, (8, 9, 8, 9))],
)
def test_a_job_7_is_no_run_of_another_sources(new_database, reading, columns, times):
    one, other = OldQueue(new_database("sqlite")), OldQueue(new_database("sqlite"))
    one.add(7, born=at(times[0]), ended=at(times[1]), note="q")
    other.add(7, born=at(times[2]), ended=at(times[3]), note="q")
    app = reading(a=one.source("move", columns=columns), b=other.source("move", columns=columns))
    app.sources.run()
    assert [len(job.attempts) for job in app.jobs.find()] == [1, 1]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_two_sources_may_read_one_table(old, reading):
    old.add(1)
    app = reading(soon=old.source("copy"), later=old.source("move"))
    assert ([one.taken for one in app.sources.run()], numbers(app), old.ids()) == ([1, 0], [1], [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_zone_that_is_set_later_adds_no_attempt(old, reading):
    old.add(1)
    take(reading(old=old.source("copy", columns=UNDATED)))
    take(app := reading(old=old.source("move", columns=UNDATED, timezone="Asia/Tokyo")))
    assert ([len(job.attempts) for job in app.jobs.find()], old.ids()) == ([1], [])


def test_rows_that_finished_in_the_future_show_a_wrong_zone(old, reading):
    app = reading(old=old.source("copy"))
    old.add(1, ended=f"{app.clock.now() + timedelta(hours=9, minutes=-1):%Y-%m-%d %H:%M:%S}")
    assert ("check its timezone" in take(app).warnings[0], numbers(app)) == (True, [])
    mended = take(reading(old=old.source("copy", timezone="Asia/Tokyo")))
    assert (mended.warnings, mended.taken) == ([], 1)


def test_celery_on_postgresql_writes_times_in_the_servers_zone(new_database, reading):
    url = new_database("postgresql")
    run_sql(url, f"ALTER DATABASE {make_url(url).database} SET timezone = 'America/Los_Angeles'")
    with Celery(backend="db+" + url.replace("postgresql:", "postgresql+psycopg:"), set_as_current=False) as celery:
        celery.conf.timezone = "Asia/Tokyo"
        celery.backend.store_result("a1", 1, "SUCCESS")
    source = {"kind": "celery", "url": url, "action": "move"}
    assert take(reading(old=source | {"after": "6h"})).deleted == 0
    assert take(reading(old=source | {"after": "0s"})).deleted == 1


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("columns", [COLUMNS, UNDATED])
def test_a_source_whose_ids_start_again_gives_new_jobs(old, reading, columns):
    old.add(1)
    take(app := reading(old=old.source("move", columns=columns)))
    old.add(1, born=at(60), ended=at(61))
    assert (take(app).taken, numbers(app), old.ids()) == (1, [1, 1], [])


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_source_that_is_renamed_brings_no_purged_job_back(old, reading):
    old.add(1)
    take(app := reading(first=old.source("copy")))
    app.archive.purge(older_than="0s")
    for n, name in enumerate(("second", "third", "first"), 2):
        old.add(n)
        app = reading(**{name: old.source("copy")})
        assert (app.sources.list()[0].backlog, take(app).taken, numbers(app)) == (1, 1, [*range(2, n + 1)])


def test_a_group_that_commits_late_keeps_its_members(reading, monkeypatch):
    url, store = "sqlite:///celery.db", taking.Take._store
    run_sql(url, "CREATE TABLE celery_tasksetmeta (id integer PRIMARY KEY, result)")
    run_sql(url, "CREATE TABLE celery_taskmeta (id integer PRIMARY KEY, task_id, status, date_done, result, traceback)")
    run_sql(url, "INSERT INTO celery_tasksetmeta VALUES (2, '[]')")
    run_sql(url, f"INSERT INTO celery_taskmeta VALUES (1, 'a1', 'SUCCESS', '{at(0)}', NULL, NULL)")

    def store_while_it_commits(*arguments, **options):
        run_sql(url, """INSERT INTO celery_tasksetmeta VALUES (1, '["a1"]')""")
        return store(*arguments, **options)

    monkeypatch.setattr(taking.Take, "_store", store_while_it_commits)
    assert take(reading(old={"kind": "celery", "url": url, "action": "move"})).left == 1


@pytest.mark.parametrize("dump", [pickle.dumps, lambda group: json.dumps(group).encode()], ids=["5.6", "5.7"])
def test_a_saved_group_keeps_its_members_as_each_celery_stores_it(reading, dump):
    url, group = "sqlite:///celery.db", dump([["g", None], [[["a1", None], None]]])
    run_sql(url, "CREATE TABLE celery_tasksetmeta (id integer PRIMARY KEY, result blob)")
    run_sql(url, "CREATE TABLE celery_taskmeta (id integer PRIMARY KEY, task_id, status, date_done, result, traceback)")
    run_sql(url, f"INSERT INTO celery_tasksetmeta VALUES (1, x'{group.hex()}')")
    for n in (1, 2):
        run_sql(url, f"INSERT INTO celery_taskmeta VALUES ({n}, 'a{n}', 'SUCCESS', '{at(0)}', NULL, NULL)")
    result = take(reading(old={"kind": "celery", "url": url, "action": "move"}))
    assert (result.taken, result.deleted, result.left) == (2, 1, 1)


@pytest.mark.parametrize("kind", ["mysql"])
def test_the_zone_of_a_source_does_not_shift_a_timestamp_that_has_its_own(old, reading):
    old.add(1)
    old.sql("ALTER TABLE old_jobs MODIFY ended timestamp NULL")
    old.sql(f"UPDATE old_jobs SET ended = FROM_UNIXTIME({START.timestamp():.0f})")
    take(app := reading(old=old.source("copy", timezone="Asia/Tokyo")))
    assert app.jobs.list()[0].finished_at == START


@pytest.mark.parametrize("kind", ["postgresql"])
def test_a_source_that_stops_answering_holds_up_no_other(old, reading, monkeypatch):
    old.add(1)
    tally = ForeignTable.tally

    def tally_in_silence(*arguments, **options):
        proxy.held.add("replies")
        return tally(*arguments, **options)

    with Proxy(old.url) as proxy, monkeypatch.context() as patch:
        app = reading(stuck=old.source("copy", url=proxy.url), old=old.source("copy"))
        patch.setattr(foreign_database, "PATIENCE", 1)
        patch.setattr(ForeignTable, "tally", tally_in_silence)
        assert "has not answered" in app.sources.run("stuck")[0].error
    assert app.sources.run("old")[0].taken == 1


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("column", ["tags", "errors", "worker", "args", "result", "queue", "started_at"])
def test_no_value_in_a_row_stops_the_pass(old, reading, column):
    odd = ["{a\nb}", '{"__type__": "uuid", "__value__": {"hex": "x"}}', '[{"at": {}, "error": 1}]', '[{"at": [1]}]']
    odd += ["[" * 5000, '"\\ud800"', "a\0b", "1e999", "9" * 5000, "{" + "x" * 200_000 + "}", b"\xff", "[]", "{}"]
    for n, value in enumerate(odd):
        old.add(n, note=value)
    app = reading(old=old.source("move", columns=COLUMNS | {column: "note"}))
    app.archive.run_scheduled_pass()
    assert sorted([*(int(job.tags[0][7:]) for job in app.jobs.find()), *old.ids()]) == [*range(len(odd))]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_only_a_repr_may_have_been_cut_where_a_text_ends_in_dots(old, reading):
    old.add(1, data=json.dumps({"text": "Loading..."})), old.add(2, data=json.dumps(repr({"text": "Dear..."})))
    take(app := reading(old=old.source("move")))
    ran = []

    @app.task(name="pay")
    def pay(text: str):
        ran.append(text)

    assert app.jobs.retry_matching(status="completed", archived=True).skipped_because == {"arguments": 1}
    app.run_worker(drain=True)
    assert ran == ["Loading..."]


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize(("action", "runs"), [("move", 1), ("move", 2), ("copy", 2)])
def test_a_job_whose_backslashes_were_taken_for_escapes_is_corrected_and_not_doubled(old, reading, action, runs):
    old.add(1, data=json.dumps(r"{'paths': ['C:\new\table.csv'], 'n': 1}"))
    take(earlier := reading(old=old.source("copy")))
    assert earlier.jobs.list()[0].payload["paths"] == ["C:\new\table.csv"]
    old.sql("ALTER TABLE old_jobs RENAME COLUMN data TO task_kwargs")
    if runs == 2:
        old.sql(f"UPDATE old_jobs SET ended = '{at(60)}'")
    take(app := reading(old=old.source(action, columns=COLUMNS | {"payload": "task_kwargs"})))
    assert [(job.payload["paths"], len(job.attempts)) for job in app.jobs.find()] == [([r"C:\new\table.csv"], runs)]
