"""`to_arrow` and SQL give what an export and a search give, wherever the jobs lie."""

import random
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from msgspec import Raw

from afterwork import ArchivalPolicy, InvalidInput, MissingKey, SegmentDamaged
from afterwork.archive.query import columnar, scan
from afterwork.archive.tiers import Tiers
from afterwork.model.ids import derived_id
from afterwork.model.instants import DAY
from afterwork.model.keyring import new_key
from afterwork.store import catalog, lookup
from afterwork.web import create_app
from support import AT_ONCE, add_finished, command, files_in, folder_url, ids, passes, spread_over_tiers, sql, tiers_to


def rows(reader):
    return [tuple(row.values()) for row in reader.read_all().to_pylist()]


def arrow_ids(app, **keys):
    return sorted(app.jobs.to_arrow(["id"], **keys).read_all()["id"].to_pylist())


def assert_as_exported(app):
    app.jobs.export("all.parquet")
    exported = pq.read_table("all.parquet")
    plain = exported["key_id"].is_null()
    assert app.jobs.to_arrow().read_all().sort_by("id").filter(plain).to_pylist() == exported.filter(plain).to_pylist()
    for name in exported.column_names[1:]:
        alone = app.jobs.to_arrow([name, "id"]).read_all().sort_by("id")
        assert alone.column_names == [name, "id"]
        assert alone[name].filter(plain).to_pylist() == exported[name].filter(plain).to_pylist(), name


@pytest.fixture
def tiered(make_app, new_database):
    return make_app(new_database("sqlite"), settings=tiers_to("sqlite:///warm.db", folder_url()))


def test_every_column_and_filter_is_as_in_an_export_and_a_search(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))

    def add():
        plain = add_finished(app, 3, ago="1h", result=Raw(b'"ok"'), trace={"a": "b"}, priority=3)
        add_finished(app, payload={"large": "x" * 5000, "key_id": "quoted"}, batch_id=plain[0], depends_on=(plain[1],))
        add_finished(app, task="send", ago="2h", tags=("a", "b"), result=Raw(b"{not JSON"))
        add_finished(app, queue="mail", status="dead", task="send", tags=("a",))
        return plain

    for group in spread_over_tiers(app, add)[:3]:
        app.archive.restore(group[0])  # which leaves its copy in the segment, marked as removed
    app.task(name="send", queue="mail")(lambda: None).enqueue()
    assert_as_exported(app)
    middle = app.jobs.list(status="completed")[5]
    times = {
        f"{at}_{side}": getattr(middle, f"{at}_at") for at in ("created", "finished") for side in ("after", "before")
    }
    filters = {"queue": "mail", "task": "send", "status": "pending", "tag": "b", "where": {"n": 1}, "archived": True}
    for name, value in (filters | times).items():
        assert arrow_ids(app, **{name: value}) == ids(app.jobs.find(**{name: value})) != [], name
    expected = Counter((job.task, one.outcome) for job in app.jobs.find() for one in job.attempts)
    joined = "SELECT j.task, outcome, count(*) FROM jobs j, attempts a WHERE j.id = a.job_id GROUP BY ALL"
    assert {(task, outcome): n for task, outcome, n in rows(app.jobs.sql(joined))} == expected
    assert rows(app.jobs.sql("SELECT DISTINCT duration FROM attempts")) == [(0.0005,)]
    assert rows(app.jobs.sql("SELECT count(*) FROM attempts WHERE error LIKE 'Value%'", queue="mail")) == [(4,)]
    assert rows(app.jobs.sql("SELECT count(*) FROM jobs WHERE status = 'dead' AND tags = ['a']")) == [(4,)]


def test_what_version_1_stored_gives_the_same_answers(released):
    app, _ = released()
    app.migrate()
    assert_as_exported(app)
    attempts = [one for job in app.jobs.find() for one in job.attempts]
    totals = rows(app.jobs.sql("SELECT count(*), count(error), sum(len(logs)) FROM attempts"))
    assert totals == [(len(attempts), sum(bool(one.error) for one in attempts), sum(len(one.logs) for one in attempts))]


def test_each_job_comes_once_while_passes_move_it(make_app, url, monkeypatch):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url(), batch_size=20))
    monkeypatch.setattr(columnar, "_PAGE_ROWS", 12)
    monkeypatch.setattr(columnar, "_TABLE_ROWS", 1)
    monkeypatch.setattr(scan, "_KEPT_BYTES", 0)
    pick, now = random.Random(1), app.clock.micros()
    scattered = lambda _: derived_id(now - pick.randrange(DAY // 6), str(pick.random()))  # noqa: E731
    expected, found = sum(spread_over_tiers(app, lambda: add_finished(app, 60, id=scattered)), []), []
    for number, batch in enumerate(app.jobs.to_arrow(["id"])):
        found += batch["id"].to_pylist()
        if number in (1, 4, 12):
            passes(app)
            app.clock.advance("2d")
    assert number > 12 and sorted(found) == sorted(expected)


def test_unfinished_jobs_come_with_what_ties_them_and_the_attempt_under_way(sqlite_app):
    app, seen = sqlite_app, []

    @app.task(name="look")
    def look():
        seen.extend(rows(app.jobs.sql("SELECT task, outcome, duration FROM attempts")))
        seen.extend(rows(app.jobs.sql("SELECT status, depends_on FROM jobs ORDER BY id")))

    first = look.enqueue()
    app.task(name="next")(lambda: None).using(after=first).enqueue()
    app.run_worker(drain=True)
    assert seen == [("look", "running", None), ("running", []), ("pending", [str(first.id)])]


def test_nothing_is_read_before_it_is_needed_nor_any_other_column(tiered, monkeypatch):
    app, asked, read = tiered, [], pq.ParquetFile.read_row_group
    for _ in range(2):
        add_finished(app, 3)
        passes(app)
        app.clock.advance("2d")
    passes(app)
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_group", lambda *call, **keys: asked.append(call[2]) or read(*call, **keys)
    )
    reader = app.jobs.to_arrow(["task"])
    assert asked == [] and len(rows(reader)) == 6 and {*map(tuple, asked)} == {("id", "task")}
    asked.clear()
    assert rows(app.jobs.sql("SELECT count(number) FROM attempts WHERE queue = 'default'")) == [(6,)]
    assert {*map(tuple, asked)} == {("id", "queue", "attempts.list.element.number")}


def test_few_large_rows_are_fetched_in_vain(sqlite_app, monkeypatch):
    job_ids = add_finished(sqlite_app, 6000, payload={"text": "x" * 3000})
    fetched, read = [], lookup.read_records
    monkeypatch.setattr(lookup, "read_records", lambda *call: fetched.append(len(call[-1])) or read(*call))
    assert sorted(rows(sqlite_app.jobs.to_arrow(["id"]))) == [(one,) for one in job_ids]
    assert sum(fetched) - fetched[0] < 5000


def test_a_reader_that_stops_early_opens_few_segments(sqlite_app, monkeypatch):
    add_finished(sqlite_app, 100)
    sqlite_app.archive.run(policy=ArchivalPolicy(archive_after="0s", batch_size=2))
    opened, plain = [], Tiers.plain
    monkeypatch.setattr(columnar, "_TABLE_ROWS", 2)
    monkeypatch.setattr(Tiers, "plain", lambda tiers, header: opened.append(header) or plain(tiers, header))
    assert (sqlite_app.jobs.to_arrow().read_next_batch().num_rows, len(opened)) == (2, 1)


def test_encrypted_contents_need_their_key_as_in_a_search(make_app, new_database):
    url, settings = new_database("sqlite"), tiers_to("sqlite:///warm.db", folder_url())
    app, keyless = make_app(url, settings=settings, keys=new_key("k1")), make_app(url, settings=settings)

    @app.task(name="pay", encrypt=True, max_attempts=1)
    def pay(iban: str):
        raise ValueError(iban)

    def add():
        job = pay.enqueue(iban="DE89")
        app.run_worker(drain=True)
        add_finished(app, status="dead", task="plain")
        return [job.id]

    spread_over_tiers(app, add)
    contents = "SELECT payload ->> 'iban', error, key_id, count(*) FROM jobs WHERE task = 'pay' GROUP BY ALL"
    assert rows(app.jobs.sql(contents)) == [("DE89", "ValueError: DE89", "k1", 4)]
    assert rows(keyless.jobs.sql("SELECT count(duration), count(result) FROM attempts")) == [(8, 0)]
    assert len(rows(keyless.jobs.sql("FROM jobs", task="plain"))) == 4
    assert rows(keyless.jobs.sql("SELECT count(error) FROM attempts WHERE task = 'plain'")) == [(4,)]
    for locked in (keyless.jobs.to_arrow(task="pay"), app.jobs.to_arrow(task="pay", decrypt=False)):
        found = locked.read_all().to_pylist()
        assert [(row["payload"], row["error"]) for row in found] == [(None, "[encrypted]")] * 4
        assert "aw1:" not in str(found) and "DE89" not in str(found)
    for reader in (
        keyless.jobs.sql("SELECT count(*) FROM jobs WHERE payload LIKE '%DE89%'"),
        keyless.jobs.sql("SELECT count(*) FROM jobs WHERE error = 'ValueError: DE89' AND task = 'pay'"),
        keyless.jobs.sql("SELECT count(traceback) FROM attempts"),
        keyless.jobs.to_arrow(["id"], where={"iban": "DE89"}),
    ):
        with pytest.raises(MissingKey, match="incomplete: 4 encrypted"):
            reader.read_all()


def test_a_damaged_or_lost_segment_is_named_and_never_left_out(tiered):
    app = tiered
    spread_over_tiers(app, lambda: add_finished(app, 2))
    [file] = files_in()
    data = bytearray(whole := file.read_bytes())
    data[pq.read_metadata(file).row_group(0).column(0).data_page_offset - 3] ^= 1
    file.write_bytes(data)
    with pytest.raises(SegmentDamaged, match="tier t2"):
        app.jobs.sql("SELECT count(*) FROM jobs").read_all()
    file.write_bytes(whole)
    sql(app, "DELETE FROM afterwork_bodies")
    [lost] = catalog.headers(app.context.db, tier="local")
    with pytest.raises(SegmentDamaged, match=f"{lost.id}.* is missing"):
        app.jobs.sql("SELECT count(*) FROM jobs").read_all()


def test_ctrl_c_stops_an_endless_query(make_app, new_database, processes):
    add_finished(make_app(url := new_database("sqlite")))
    script = """import signal, sys, afterwork
from afterwork.archive.query.columnar import ColumnScan
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
scan = ColumnScan.__iter__
ColumnScan.__iter__ = lambda self: print(flush=True) or scan(self)
afterwork.App(sys.argv[1]).jobs.sql("SELECT sum(hash(id, n)) FROM jobs, range(10000000000000) t(n)").read_all()"""
    process = processes.python("-c", script, url, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]


def test_an_archive_database_answers_alone(tiered, make_app):
    in_warm = spread_over_tiers(tiered, lambda: add_finished(tiered, 2))[1]
    alone = make_app("sqlite:///warm.db", migrate=False)
    assert arrow_ids(alone) == in_warm and alone.jobs.count(task="tasks.work") == 2


def test_the_command_prints_every_kind_of_value(make_app, new_database):
    app = make_app(url := new_database("sqlite"))
    app.clock.set("2026-03-04 05:06:07")
    add_finished(app, 2, task="=send", status="dead")
    add_finished(app, ago="400d")
    app.archive.run(policy=AT_ONCE)
    query = """SELECT task, task, date_trunc('week', finished_at) AS week, year(finished_at) AS year, sum(number) AS n,
        max(finished_at - started_at) AS took, 1.50 AS fee, list(outcome) AS ends FROM attempts GROUP BY ALL"""
    row = {"task": "=send", "task_": "=send", "week": "2026-03-02T00:00:00Z", "year": 2026, "n": 2, "took": 0.0005}
    row |= {"fee": "1.50", "ends": ["failed", "failed"]}
    run = lambda *more: command(f"sql -u {url} --finished-after 2026", query, *more)  # noqa: E731
    assert run("--format", "json").json == [row]
    assert (
        run("--format", "csv").out.splitlines()[1].startswith("'=send,'=send,2026-03-02T00:00:00Z,2026,2,0.0005,1.50,")
    )
    assert " ".join(run().out.split()).endswith('2026-03-02 00:00:00 2026 2 0.0005 1.50 ["failed","failed"]')
    pivot = command(f"sql --format json -u {url}", "PIVOT jobs ON status USING count(*) GROUP BY queue;")
    assert pivot.json == [{"queue": "default", "completed": 1, "dead": 2}]


def test_a_column_that_a_pivot_names_after_a_payload_stays_text(make_app, new_database):
    add_finished(make_app(url := new_database("sqlite")), payload={"note": "=A1\x1b[2J\n"})
    query = "PIVOT (SELECT payload ->> 'note' AS note FROM jobs) ON note"
    assert command(f"sql -u {url}", query).out.splitlines()[0] == r"=A1\x1b[2J\n"
    assert command(f"sql -u {url} --format csv", query).out == '"\'=A1\\x1b[2J\n"\n1\n'


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT tsak FROM jobs", '"task"'),
        ("FROM query", "does not exist"),
        ("SELECT task::int FROM jobs", "Could not convert"),
        ("SELECT 'infinity'::timestamp", "cannot be printed"),
        ("DELETE FROM jobs", "can only read"),
        ("COPY jobs TO 'out.csv'", "can only read"),
        ("EXPLAIN ANALYZE COPY jobs TO 'out.csv'", "can only read"),
        ("COPY (PIVOT jobs ON status USING count(*) GROUP BY queue) TO 'out.csv'", "can only read"),
        ("CREATE TABLE mine AS SELECT 1; FROM mine", "can only read"),
        ("SELECT 1; SELECT 2", "one query"),
        ("", "one query"),
        ("CHECKPOINT", "one query"),
        ("SELECT '\udcff'", "must be text"),
    ],
)
def test_a_bad_query_gets_one_sentence(make_app, new_database, query, cause):
    add_finished(make_app(url := new_database("sqlite")))
    run = command(f"sql -u {url}", query)
    assert (run.code, run.err.count("\n")) == (2, 1) and cause in run.err and not Path("out.csv").exists()


def test_bad_columns_are_refused_at_once(sqlite_app):
    for columns, cause in [(["tsak"], "did you mean 'task'"), ([], "at least one"), (["id", "id"], "once"), (7, "'7'")]:
        with pytest.raises(InvalidInput, match=cause):
            sqlite_app.jobs.to_arrow(columns)


def test_sql_downloads_nothing_leaves_nothing_and_is_not_offered_over_http(sqlite_app):
    names = ("autoinstall_known_extensions", "autoload_known_extensions", "temp_directory")
    reader = sqlite_app.jobs.sql("SELECT " + ", ".join(f"current_setting('{name}')" for name in names))
    [(installs, loads, folder)] = rows(reader)
    assert (installs, loads, Path(folder).exists()) == (False, False, False)
    assert "sql" not in " ".join(create_app(sqlite_app, token="t" * 40).openapi()["paths"])
