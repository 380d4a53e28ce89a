"""What released versions wrote must open whole, and go on working. `tests/samples/write.py` makes a new sample."""

import shutil
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from afterwork import App, ArchivalPolicy
from afterwork.archive.format import segment
from afterwork.model.record import Record, decode_record, encode_record
from samples.load import load
from samples.write import KEY, contents
from support import SAMPLES, folder_url, passes, sql, tiers_to


def plain(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def within(found, expected):
    """What was found, without the keys that later releases added."""
    return [{key: one[key] for key in old} for one, old in zip(found, expected, strict=True)]


def without_place(jobs):
    return [job | {"archived": job["archived"] and job["archived"] | {"tier": 0, "compressed": 0}} for job in jobs]


@pytest.fixture
def first_sample():
    shutil.copytree(SAMPLES / "v1", ".", dirs_exist_ok=True)
    for name in ("queue", "warm"):
        load(f"sqlite:///{name}.db", f"{name}.sql")
    return msgspec.json.decode(Path("expected.json").read_bytes())


def test_sqlite_files_migrate_by_themselves(first_sample):
    with App("sqlite:///queue.db", settings=tiers_to("sqlite:///warm.db", folder_url()), keys=KEY) as app:
        assert within(plain(app.jobs.list()), first_sample) == first_sample and app.archive.verify().ok
        assert {job["archived"] and job["archived"]["tier"] for job in first_sample} == {None, "local", "t1", "t2"}
        assert [one.status for one in app.schedules.list()] == ["active", "terminated"]
        assert app.holds.list()[0].filter == {"where": {"n": "7"}}
        app.clock.set("2030-01-01")
        assert passes(app).jobs_moved and app.archive.verify().ok
        assert app.migrate(check=True) == {"local": 0, "t1": 0, "t2": 0}


@pytest.mark.parametrize("name", ["export.jsonl", "export.csv", "export.parquet"])
def test_exports_import_whole(first_sample, name):
    finished = [job for job in first_sample if job["finished_at"]]
    with App("sqlite:///new.db", keys=KEY) as app:
        app.jobs.import_file(name)
        assert without_place(within(plain(app.jobs.list()), finished)) == without_place(finished)


def bodies(app, make_app):
    files = {path: path.read_bytes() for path in Path("cold").rglob("*.parquet")}
    warm = make_app(app.settings.tiers["t1"].url, migrate=False)
    query = "SELECT id, body FROM afterwork_bodies ORDER BY id"
    return files, [sql(one, query, checked=False) for one in (app, warm)]


def test_a_queue_migrates_and_reads_back_equal(released, make_app):
    app, expected = released()
    before = bodies(app, make_app)
    assert app.migrate(check=True) == app.migrate(by="ada") == {"local": 1, "t1": 1, "t2": 1}
    found = plain(contents(app))
    assert [found["journal"][0][key] for key in ("action", "by")] == ["migrate", "ada"]
    del found["journal"][0]
    assert found.pop("floors") == expected.pop("floors")
    assert {key: within(found[key], expected[key]) for key in found} == expected
    assert bodies(app, make_app) == before and app.archive.verify().ok
    erred = [job for job in app.jobs.list(status="pending") if any(one.error for one in job.attempts)]
    assert erred and app.jobs.list(status="pending", failed_after="1970-01-01") == erred
    assert not any(app.migrate().values())


def test_a_migrated_queue_goes_on_working(released):
    app, expected = released()
    app.migrate()
    work = app.task(name="plain")(lambda n: n)
    app.task(name="secret", encrypt=True)(lambda n: n)
    [holder] = [job for job in expected["jobs"] if job["unique_key"]]
    assert str(work.using(unique_key="only").enqueue(0).id) == holder["id"]
    app.run_worker(drain=True)
    assert sorted(job.payload["n"] for job in app.jobs.find(status="pending")) == [-2, 32, 34]
    assert app.jobs.list(where={"n": -3})[0].result == -3 and app.jobs.count(tag="schedule:secret-yearly") == 1
    restored = app.archive.restore(app.archive.list(where={"n": 22})[0].id)
    app.run_worker(drain=True)
    assert app.jobs.result(restored.id) == 22
    jobs = app.jobs.list()
    app.archive.run(policy=ArchivalPolicy(archive_after="0s"))
    app.clock.advance("2d")
    assert passes(app).jobs_moved and app.jobs.list() == jobs and app.archive.verify().ok
    assert app.archive.purge(older_than="0s").kept_because.keys() == {"hold", "floor", "never"}
    assert {job.payload["n"] for job in app.archive.list()} == {7, 12, 13}


@pytest.mark.parametrize("kind", ["sqlite"])
def test_no_checksum_depends_on_how_a_record_is_encoded(released, monkeypatch):
    app, _ = released()
    app.migrate()
    app.clock.advance("2d")
    passes(app)
    assert sql(app, "SELECT DISTINCT format FROM afterwork_segments WHERE tier = 't2' ORDER BY 1") == [(1,), (2,)]
    jobs = app.jobs.list()
    monkeypatch.setattr(segment, "encode_record", lambda record: encode_record(record)[:-1] + b',"replay":null}')
    assert app.archive.verify().ok and app.jobs.list() == jobs


def test_what_a_stored_record_leaves_out_never_changes():
    line = b'{"id":"i","queue":"q","task":"t","status":"pending","created_at":1,"payload":{}}'
    record = decode_record(line)
    assert (record.priority, record.max_attempts, record.spent, record.revivals, record.redacted) == (0, 3, 0, 0, False)
    assert encode_record(replace(Record("i", "q", "t", "pending", 1, record.payload), max_attempts=3)) == line
