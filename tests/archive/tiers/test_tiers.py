import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import servers
from afterwork import ArchivalPolicy, ConfigError, Conflict, SegmentDamaged, TierUnavailable
from afterwork.archive.tiers.files import Folder
from support import (
    add_finished,
    command,
    count,
    files_in,
    folder_url,
    ids,
    passes,
    spread_over_tiers,
    sql,
    tiers_to,
    wait_until,
)


def in_parquet(query="SELECT id FROM jobs ORDER BY id"):
    return duckdb.connect().execute(f"WITH jobs AS (FROM 'cold/**/*.parquet') {query}").fetchall()


@pytest.fixture
def tiered(make_app, url):
    return make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))


@pytest.mark.parametrize("archive_kind", list(servers.KINDS))
def test_an_archive_database_can_be_read_alone(make_app, url, new_database, archive_kind):
    archive_url = new_database(archive_kind)
    app = make_app(url, settings=tiers_to(archive_url))

    @app.task(backoff="0s")
    def work(n: int):
        logging.warning("dividing")
        return 1 / n

    work.enqueue_many([{"n": 0}, {"n": 1}])
    app.run_worker(drain=True)
    before = app.jobs.list()
    assert (passes(app).jobs_moved, count(app, "bodies"), count(app, "garbage")) == (2, 0, 0)
    assert app.jobs.list() == before and app.jobs.get(before[0].id).archived.tier == "t1"
    shown = command(f"jobs show {before[0].id} --format json -u", archive_url).json
    assert (shown["status"], [one["logs"][0]["message"] for one in shown["attempts"]]) == ("dead", ["dividing"] * 3)
    alone = make_app(archive_url)
    assert alone.jobs.list() == before
    task = alone.task(lambda: None)
    for refused in (
        task.enqueue,
        lambda: alone.schedules.create(task, "@daily"),
        lambda: alone.run_worker(drain=True),
        lambda: alone.archive.purge(older_than="0s"),
        lambda: alone.archive.restore(before[0].id),
    ):
        with pytest.raises(Conflict, match="is an archive database"):
            refused()


def test_tiers_cascade_by_their_own_ages_and_no_move_resets_archived_at(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url(), "sqlite:///last.db"))
    [job_id, *_] = add_finished(app, 5, tags=("t",))
    before, seen = app.jobs.list(), []
    for _ in range(3):
        passes(app)
        seen.append(app.jobs.get(job_id).archived)
        assert app.jobs.list(tag="t") == before
        app.clock.advance("1d")
    assert [one.tier for one in seen] == ["t1", "t2", "t3"] and len({one.at for one in seen}) == 1
    assert (files_in(), make_app("sqlite:///warm.db").jobs.count()) == ([], 0)


def test_get_list_stats_restore_and_purge_work_through_every_tier(tiered):
    groups = spread_over_tiers(tiered, lambda: add_finished(tiered, 5))
    assert ids(tiered.jobs.find()) == sum(groups, [])
    assert {name: use.jobs_archived for name, use in tiered.archive.stats().by_tier.items()} == dict.fromkeys(
        ["local", "t1", "t2"], 5
    )
    assert [tiered.archive.restore(group[2]).status for group in groups[:3]] == ["pending"] * 3
    assert ids(tiered.jobs.find()) == sum(groups, []) and tiered.archive.verify().jobs == 12
    passes(tiered)
    assert in_parquet() == [(job_id,) for job_id in groups[0] if job_id != groups[0][2]]
    assert tiered.archive.purge(older_than="0s").jobs_purged == 17
    assert (files_in(), count(tiered, "garbage"), tiered.jobs.count()) == ([], 0, 3)
    assert command("jobs list --format json -u sqlite:///warm.db").json == []


def test_duckdb_queries_typed_columns_laid_out_by_queue_and_month(make_app, url):
    app = make_app(url, settings=tiers_to(folder_url()))
    app.clock.set("2030-03-01 12:00")
    add_finished(app, 3, queue="a/../b", payload={"big": 3889108265204450030})
    add_finished(app, 2, queue="mail", status="dead", ago="1d")
    add_finished(app, 1, queue="mail", status="dead")
    app.schedules.cancel(app.schedules.create(app.task(name="t")(lambda: None), "@daily").name)
    passes(app)
    folders = ["/".join(path.parts[2:4]) for path in files_in() if path.suffix == ".parquet"]
    assert folders == ["queue=a%2F..%2Fb/month=2030-03", "queue=mail/month=2030-02", "queue=mail/month=2030-03"]
    columns = "queue, status, typeof(finished_at), payload->>'big', attempts[1].error, count(*)"
    assert in_parquet(f"SELECT {columns} FROM jobs GROUP BY ALL ORDER BY 1") == [
        ("a/../b", "completed", "TIMESTAMP WITH TIME ZONE", "3889108265204450030", None, 3),
        ("mail", "dead", "TIMESTAMP WITH TIME ZONE", None, "ValueError: no", 3),
    ]
    assert app.schedules.get("t").archived.tier == "t1"


def test_many_passes_leave_few_files_with_each_job_once(make_app, new_database):
    app, job_ids = make_app(new_database("sqlite"), settings=tiers_to(folder_url())), []
    app.clock.set("2030-03-02")
    for _ in range(12):
        job_ids += add_finished(app, 20)
        passes(app)
        app.clock.advance("6h")
    assert (len(files_in()), in_parquet()) == (1, [(job_id,) for job_id in job_ids])
    assert len({job.archived.at for job in app.jobs.find()}) == 12


@pytest.fixture
def bucket(processes):
    import boto3

    endpoint = f"http://127.0.0.1:{(port := servers.free_port())}"
    processes.python(
        "-m", "moto.server", "-H", "127.0.0.1", "-p", port, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    wait_until(lambda: servers.is_listening(port), 60)
    made = boto3.resource("s3", endpoint_url=endpoint, region_name="us-east-1").create_bucket(Bucket="history")
    return made, f"s3://history/jobs?endpoint={endpoint}"


def test_a_bucket_gets_few_objects_and_a_lookup_reads_little_of_one(make_app, url, bucket, monkeypatch):
    import pyarrow

    bucket, bucket_url = bucket
    app = make_app(url, settings=tiers_to(bucket_url))
    job_ids = add_finished(app, 10_000, payload=lambda n: {"n": n, "text": os.urandom(100).hex()})
    assert passes(app).jobs_moved == 10_000
    [stored] = [one for one in bucket.objects.all() if one.key.endswith(".parquet")]
    read, really_open = [], Folder.open

    class Counting:
        def __init__(self, file):
            self._file = file

        def __getattr__(self, name):
            return getattr(self._file, name)

        def read_buffer(self, size):
            read.append(size)
            return self._file.read_buffer(size)

        read = read_buffer

    monkeypatch.setattr(Folder, "open", lambda *given: pyarrow.PythonFile(Counting(really_open(*given)), "r"))
    assert make_app(url, migrate=False, settings=tiers_to(bucket_url)).jobs.get(job_ids[5555]).payload["n"] == 5555
    assert 0 < sum(read) < stored.size / 4
    monkeypatch.setattr(Folder, "open", really_open)
    bucket.download_file(stored.key, "copy.parquet")
    assert duckdb.sql("SELECT count(DISTINCT id), count(*) FROM 'copy.parquet'").fetchall() == [(10_000, 10_000)]
    assert app.archive.purge(older_than="0s").errors == []
    left = [Path(one.key).name for one in bucket.objects.all() if one.size and "/_ledger/" not in one.key]
    assert left == ["_afterwork.json", "columns.schema"]


def test_a_target_that_is_the_source_is_refused_however_it_is_spelt(make_app, url, kind):
    make_app(url)
    if kind == "sqlite":
        os.symlink(url.removeprefix("sqlite:///"), "link.db")
    alias = (
        "sqlite:///link.db" if kind == "sqlite" else url.replace("127.0.0.1", "localhost").replace("mysql:", "mariadb:")
    )
    app = make_app(url, migrate=False, settings=tiers_to(alias))
    for start in (app.migrate, app.archive.run_scheduled_pass, app.run_worker):
        with pytest.raises(ConfigError, match=r"t1 .* is the queue's own database"):
            start()


def test_a_target_that_is_no_archive_or_has_live_work_is_refused(make_app, url, kind, new_database):
    other = make_app(other_url := new_database(kind))
    make_app(url)
    app = make_app(url, migrate=False, settings=tiers_to(other_url))
    with pytest.raises(ConfigError, match=r"t1 .* is not an archive"):
        app.archive.run_scheduled_pass()
    task = other.task(name="t")(lambda: None)
    other.schedules.create(task, "@daily")
    for cause, make_so in (
        ("holds active schedules", lambda: None),
        ("holds unfinished jobs", task.enqueue),
    ):
        make_so()
        for start in (app.migrate, app.archive.run_scheduled_pass):
            with pytest.raises(ConfigError, match=cause):
                start()


def test_dropping_a_tier_that_holds_data_is_refused(tiered, make_app, url):
    [job_id] = add_finished(tiered)
    passes(tiered)
    forgetful = make_app(url, migrate=False)
    for start in (forgetful.archive.run_scheduled_pass, forgetful.run_worker):
        with pytest.raises(ConfigError, match="t1 still holds data"):
            start()
    with pytest.raises(TierUnavailable):
        forgetful.jobs.get(job_id)


def test_data_waits_for_an_unreachable_tier(make_app, url):
    Path("afterwork.toml").write_text(
        f'[archive]\narchive_after = "0s"\ntarget = "cold"\n[tiers.cold]\nurl = "{folder_url()}"'
    )
    app = make_app(url)
    [moved] = add_finished(app)
    passes(app)
    os.rename("cold", "unmounted")
    [waiting] = add_finished(app)
    run = command("archive pass -u", url)
    assert (run.code, "Tier cold is unavailable" in run.err, Path("cold").exists()) == (1, True, False)
    assert "Tier cold" in app.monitor.logs(level="critical")[0].message
    assert app.jobs.get(waiting).archived.tier == "local"
    for read in (lambda: app.jobs.get(moved), app.jobs.list):
        with pytest.raises(TierUnavailable):
            read()
    with pytest.raises(ConfigError, match="should hold jobs"):
        app.migrate()
    os.rename("unmounted", "cold")
    assert passes(app).jobs_moved == 1 and in_parquet() == [(moved,), (waiting,)]


def test_on_unreachable_delete_drops_only_what_no_hold_or_floor_keeps(make_app, url):
    make_app(url)
    nowhere = f"postgresql://127.0.0.1:{servers.free_port()}/x"
    settings = tiers_to(nowhere, on_unreachable="delete", queues={"pay": {"keep_at_least": "1y"}})
    app = make_app(url, migrate=False, settings=settings)
    kept = add_finished(app, 2, queue="pay") + add_finished(app, 4)[:1]
    app.holds.add(where={"n": 0}, reason="audit")
    result = app.archive.run_scheduled_pass()
    assert (result.jobs_dropped, result.jobs_kept, result.ok, ids(app.jobs.find())) == (3, 3, False, kept)
    assert app.archive.history(action="drop")[0].jobs == 3
    assert "3 job(s) were deleted" in app.monitor.logs(level="critical")[0].message


def test_verify_names_what_is_damaged_or_missing_and_others_go_on(tiered, make_app):
    app = tiered
    in_cold, in_warm, in_local, _ = spread_over_tiers(app, lambda: add_finished(app, 5))
    assert app.archive.verify().ok
    [file] = files_in()
    content = bytearray(file.read_bytes())
    content[60] ^= 0xFF
    file.write_bytes(content)
    sql(make_app("sqlite:///warm.db"), "DELETE FROM afterwork_bodies")
    sql(app, "UPDATE afterwork_bodies SET body = :body", body=b"not zstd")
    problems = app.archive.verify().problems
    assert len(problems) == 3
    for named in ("tier t2) is damaged", "missing from tier t1", "tier local) is damaged"):
        assert named in "".join(problems)
    for group in (in_cold, in_warm, in_local):
        with pytest.raises(SegmentDamaged):
            app.jobs.get(group[0])
    healthy = add_finished(app, 5, queue="other")
    result = app.archive.run_scheduled_pass()
    assert not result.ok and app.jobs.get(healthy[0]).archived.tier == "t1"
    assert ids(app.jobs.find(queue="other")) == healthy


def test_reconcile_after_the_source_was_lost(tiered, make_app, kind, new_database):
    spread_over_tiers(tiered, lambda: add_finished(tiered, 5, tags=("t",)))
    passes(tiered)
    history = [(job, job.archived) for job in tiered.jobs.find()]
    successor = make_app(new_database(kind), settings=tiers_to("sqlite:///warm.db", folder_url()))
    name = tiered.context.db.identity.name
    with pytest.raises(Conflict, match=f"--source: {name}"):
        successor.archive.reconcile()
    assert successor.archive.reconcile(source=name).jobs_added == 20
    assert [(job, job.archived) for job in successor.jobs.find(tag="t")] == history
    assert successor.archive.reconcile().segments_added == 0 and successor.archive.verify().ok


def test_reconcile_after_the_source_was_restored_from_a_backup(make_app):
    settings = tiers_to("sqlite:///warm.db", folder_url(), queues={"gone": {"delete_after": "3d"}})
    app = make_app("sqlite:///source.db", settings=settings)
    spread_over_tiers(app, lambda: add_finished(app, 5))
    add_finished(app, 2, queue="gone")
    passes(app)
    add_finished(app, 3)
    app.archive.run()
    add_finished(app, 3)
    task = app.task(lambda: "ran")
    _, later = task.enqueue(), task.using(delay="1y").enqueue()
    app.close()
    shutil.copy("source.db", "backup.db")
    app.jobs.cancel(later.id)
    app.run_worker(drain=True)
    for _ in range(2):
        add_finished(app, 4)
        passes(app)
        app.clock.advance("4d")
    history = [(job, job.archived) for job in app.jobs.find()]
    app.close()
    restored = make_app("sqlite:///backup.db", settings=settings)
    assert restored.archive.reconcile(source=restored.context.db.identity.name).problems == []
    assert [(job, job.archived.at) for job in restored.jobs.find()] == [(job, archived.at) for job, archived in history]
    assert restored.archive.verify().ok and restored.jobs.count() == len(history)


def test_two_queues_share_a_tier_and_touch_only_their_own(make_app):
    one, other = (make_app(f"sqlite:///{n}.db", settings=tiers_to("sqlite:///warm.db", folder_url())) for n in "12")
    for app in (one, other):
        spread_over_tiers(app, lambda app=app: add_finished(app, 2))
    one.archive.set_policy(ArchivalPolicy(delete_after="0s"))
    assert passes(one).jobs_purged == 8
    assert (other.archive.reconcile().segments_added, len(other.jobs.list()), other.archive.verify().ok) == (0, 8, True)


def test_a_missing_extra_says_what_to_install(make_app, monkeypatch):
    monkeypatch.setitem(sys.modules, "afterwork.archive.tiers.parquet", None)
    with pytest.raises(ConfigError, match=r"afterwork\[parquet\]"):
        make_app("sqlite:///x.db", settings=tiers_to(folder_url()))


def test_a_reconciliation_in_the_middle_of_a_move_loses_nothing(make_app, url, monkeypatch):
    app = make_app(url, settings=tiers_to(folder_url()))
    job_ids, publish = add_finished(app, 5), Folder.publish
    monkeypatch.setattr(
        Folder, "publish", lambda *given: (publish(*given), given[1].endswith(".parquet") and app.archive.reconcile())
    )
    passes(app)
    assert ids(app.jobs.find()) == job_ids == [job_id for (job_id,) in in_parquet()]
