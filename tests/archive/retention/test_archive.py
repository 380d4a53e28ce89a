import gzip
import json
import os
import shutil
import subprocess
from datetime import timedelta
from uuid import uuid4

import pytest

from afterwork import ArchivalConfig, ArchivalPolicy, DatabaseError, InvalidInput, JobNotFound, VerificationFailed
from afterwork.archive.format import codec
from afterwork.model.ids import derived_id
from afterwork.model.instants import DAY
from conftest import missing
from support import AT_ONCE, add_finished, count, ids, peak_memory, refuse, sql


def test_a_job_is_the_same_after_archiving(app):
    @app.task(backoff="0s", tags=["n:{n}"])
    def work(n: int):
        return 1 / n

    before = [work.enqueue(n).id for n in range(3)]
    app.run_worker(drain=True)
    before = [app.jobs.get(job_id) for job_id in before]
    result = app.archive.run(policy=AT_ONCE, reason="compliance", by="ada")
    after = [app.jobs.get(job.id) for job in before]
    assert after == before == app.archive.list() and count(app, "finished") == 0
    assert {(job.archived.tier, job.archived.reason, job.archived.by) for job in after} == {
        ("local", "compliance", "ada")
    }
    [entry] = app.archive.history()
    assert (entry.operation_id, entry.action, entry.jobs, entry.by) == (result.operation_id, "archive", 3, "ada")
    assert (entry.bytes, entry.at) == (result.bytes_archived, after[0].archived.at)


def test_age_counts_from_the_finish_and_unfinished_jobs_stay(app):
    [recent] = add_finished(app, ago="1m", created_at=app.clock.micros() - 30 * DAY)
    [old] = add_finished(app, ago="8d")
    app.clock.offset -= 400 * DAY
    pending = app.task(lambda: None).enqueue()
    app.clock.offset = 0
    assert app.archive.run(policy=ArchivalPolicy(archive_after="7d")).jobs_archived == 1
    assert (ids(app.archive.list()), ids(app.jobs.find(archived=False))) == ([old], [recent, str(pending.id)])


@pytest.mark.parametrize("never", ["never", None])
def test_a_status_set_to_never_stays(app, never):
    for status in ("completed", "failed", "dead", "timed_out", "cancelled"):
        add_finished(app, status=status, ago="10y")
    assert app.archive.run(policy=ArchivalPolicy(dead_after=never)).jobs_archived == 4
    assert [job.status for job in app.jobs.find(archived=False)] == ["dead"]


def test_a_runs_age_wins_over_a_queues_which_wins_over_the_default(app):
    for queue in ("own", "other", "off", "expiring"):
        add_finished(app, queue=queue, ago="5d")
        add_finished(app, queue=queue, ago="5d", status="dead")
    app.archive.set_policy(ArchivalPolicy(archive_after="1d"))
    app.archive.set_policy(ArchivalPolicy(archive_after="10d"), queue="own")
    app.archive.set_policy(ArchivalPolicy(enabled=False), queue="off")
    app.archive.set_policy(ArchivalPolicy(action="delete"), queue="expiring")
    assert app.archive.get_policy("off").completed_after == timedelta(days=1)
    app.archive.run(policy=ArchivalPolicy(completed_after="2d"))
    archived = {(job.queue, job.status) for job in app.archive.list()}
    assert archived == {("own", "completed"), ("other", "completed"), ("other", "dead")}
    assert app.jobs.count() == 8


def test_a_dry_run_and_progress_give_the_true_total(app):
    add_finished(app, 2500, ago="2d")
    add_finished(app, 30, ago="40d")
    add_finished(app, 7)
    policy, progress, events = ArchivalPolicy(completed_after="1d"), [], []
    planned = app.archive.run(policy=policy, dry_run=True)
    assert (planned.jobs_archived, count(app, "finished"), app.archive.history()) == (2530, 2537, [])
    done = app.archive.run(policy=policy, on_progress=lambda *now: progress.append(now), on_event=events.append)
    assert (done.jobs_archived, done.original_bytes) == (2530, planned.original_bytes)
    assert progress == sorted(progress) and progress[-1] == (2530, 2530) and {total for _, total in progress} == {2530}
    assert [event.kind for event in events] == ["started", *["progress"] * len(progress), "completed"]
    assert {event.operation_id for event in events} == {done.operation_id}


def test_one_batch(app):
    add_finished(app, 25)
    policy = ArchivalPolicy(archive_after="0s", batch_size=10)
    assert app.archive.run(policy=policy, max_batches=1, dry_run=True).jobs_archived == 10
    assert app.archive.run(policy=policy, max_batches=1).jobs_archived == 10
    assert count(app, "finished") == 15


@pytest.mark.parametrize(
    ("config", "stored_as"),
    [
        ({}, "zstd"),
        ({"compression": "gzip", "compression_level": 9}, "gzip"),
        ({"compression": "none"}, "none"),
        ({"compression_level": 0}, "none"),
    ],
)
def test_compression(app, config, stored_as):
    job_ids = add_finished(app, 50)
    result = app.archive.run(policy=AT_ONCE, config=ArchivalConfig(**config))
    assert sql(app, "SELECT codec FROM afterwork_segments") == [(stored_as,)]
    assert (result.compression_ratio > 3) == app.jobs.get(job_ids[9]).archived.compressed == (stored_as != "none")
    assert ids(app.archive.list()) == job_ids


def test_what_would_not_shrink_is_stored_plain():
    noise = os.urandom(500)
    assert codec.compress(noise, ArchivalConfig()) == ("none", noise)


def test_zstd_and_jq_read_a_body(sqlite_app):
    if not (shutil.which("zstd") and shutil.which("jq")):
        missing("zstd and jq are not installed")
    job_ids = add_finished(sqlite_app, 20)
    sqlite_app.archive.run(policy=AT_ONCE)
    [(body,)] = sql(sqlite_app, "SELECT body FROM afterwork_bodies")
    printed = subprocess.run("zstd -d | jq -c '[.id, .payload.n]'", shell=True, input=body, capture_output=True).stdout
    assert list(map(json.loads, printed.splitlines())) == [[job_id, n] for n, job_id in enumerate(job_ids)]


def test_a_body_that_does_not_round_trip_moves_nothing(app, monkeypatch):
    add_finished(app, 10)
    monkeypatch.setattr(codec, "compress", lambda plain, _: ("gzip", gzip.compress(plain.replace(b'"n":3', b'"n":4'))))
    with pytest.raises(VerificationFailed):
        app.archive.run(policy=AT_ONCE)
    assert [count(app, table) for table in ("finished", "segments", "bodies", "journal")] == [10, 0, 0, 0]


def test_a_batch_that_times_out_shrinks_until_the_backlog_is_gone(app):
    job_ids = add_finished(app, 5000)
    refuse(app, "segments", "NEW.jobs > 200", timeout=True)
    assert app.archive.run(policy=AT_ONCE).jobs_archived == 5000
    assert ids(app.archive.list()) == job_ids


def test_one_queues_failure_stops_no_other(app):
    for queue in "ab":
        add_finished(app, 5, queue=queue)
    refuse(app, "segments", "NEW.queue = 'a'")
    with pytest.raises(DatabaseError):
        app.archive.run(policy=AT_ONCE)
    assert [(job.queue, bool(job.archived)) for job in app.jobs.find()] == [("a", False)] * 5 + [("b", True)] * 5


def test_paging_through_one_archived_at_repeats_and_skips_nothing(app):
    job_ids = [job_id for n in range(12) for job_id in add_finished(app, 25, queue=f"q{n % 3}")]
    app.archive.run(policy=ArchivalPolicy(archive_after="0s", batch_size=40))
    pages = [app.archive.list(limit=37, offset=offset) for offset in range(0, 340, 37)]
    assert [job_id for page in pages for job_id in ids(page)] == job_ids
    assert len({job.archived.at for page in pages for job in page}) == 1
    assert ids(app.archive.list(queue="q1", limit=30, offset=20)) == job_ids[45:50] + job_ids[100:125]


def test_a_late_job_gets_a_locator_of_its_own(app):
    [late] = add_finished(app, id=derived_id(app.clock.micros() - 90 * DAY, "late"))
    add_finished(app, 100)
    app.archive.run(policy=AT_ONCE)
    assert (late, late) in sql(app, "SELECT low_id, high_id FROM afterwork_locators")
    assert app.jobs.get(late).archived and count(app, "segments") == 1


def test_restore_keeps_the_attempts_and_gives_a_fresh_budget(app):
    job = app.task(backoff="0s")(lambda: 1 / 0).enqueue()
    neighbours = add_finished(app, 3, status="dead")
    app.run_worker(drain=True)
    app.archive.run(policy=AT_ONCE)
    attempts = app.jobs.get(job.id).attempts
    restored = app.archive.restore(job.id, by="ada")
    assert restored == app.jobs.get(job.id)
    assert (restored.status, restored.attempts, restored.finished_at, len(attempts)) == ("pending", attempts, None, 3)
    assert (ids(app.archive.list()), app.archive.stats().jobs_archived) == (neighbours, 3)
    entry = app.archive.history()[0]
    assert (entry.action, entry.by, entry.details) == ("restore", "ada", {"job_id": str(job.id)})
    for absent in (job.id, uuid4()):
        with pytest.raises(JobNotFound):
            app.archive.restore(absent)
    app.run_worker(drain=True)
    app.archive.run(policy=AT_ONCE)
    assert [attempt.number for attempt in app.jobs.get(job.id).attempts] == [1, 2, 3, 4, 5, 6]
    assert len(app.archive.list()) == 4


def test_purge_goes_by_age_queue_and_status(app):
    for days in (0, 1):
        app.clock.advance(f"{days * 10}d")
        for queue, status in (("a", "completed"), ("a", "dead"), ("b", "completed"), ("kept", "completed")):
            add_finished(app, 10, queue=queue, status=status, ago="100d")
        app.archive.run(policy=AT_ONCE)
    app.archive.set_policy(ArchivalPolicy(delete_after="never"), queue="kept")
    add_finished(app, ago="100d")
    cutoff = app.clock.now() - timedelta(days=5)
    assert (app.archive.purge(before=cutoff, dry_run=True).jobs_purged, app.jobs.count()) == (30, 81)
    assert app.archive.purge(before=cutoff, queue="a", status="dead").jobs_purged == 10
    rest = app.archive.purge(before=cutoff)
    assert (rest.jobs_purged, rest.jobs_kept, rest.kept_because) == (20, 10, {"never": 10})
    assert (len(app.jobs.list()), count(app, "segments"), count(app, "bodies"), count(app, "locators")) == (51, 5, 5, 5)
    assert [entry.jobs for entry in app.archive.history(action="purge")] == [20, 10]
    with pytest.raises(InvalidInput, match="either before"):
        app.archive.purge()


def test_stats_come_from_headers(app):
    assert (app.archive.stats().jobs_archived, app.archive.stats().last_run_at) == (0, None)
    add_finished(app, 30, queue="a")
    add_finished(app, 10, queue="b")
    result = app.archive.run(policy=AT_ONCE)
    sql(app, "DELETE FROM afterwork_bodies")
    stats = app.archive.stats()
    assert (stats.jobs_archived, stats.bytes_archived) == (40, result.bytes_archived)
    assert stats.compression_ratio == result.original_bytes / result.bytes_archived
    assert app.archive.stats("b").jobs_archived == stats.by_queue["b"].jobs_archived == 10
    assert stats.last_run_at == app.archive.stats("b").last_run_at == app.archive.history()[0].at


def test_memory_does_not_grow_with_the_number_of_jobs(app):
    def peaks(jobs):
        for _ in range(jobs // 1000):
            add_finished(app, 1000, payload=lambda _: {"text": os.urandom(50).hex() * 100})
        done = []
        archiving = peak_memory(lambda: done.append(app.archive.run(policy=AT_ONCE).jobs_archived))
        exporting = peak_memory(lambda: done.append(app.jobs.export("all.jsonl")))
        purging = peak_memory(lambda: done.append(app.archive.purge(older_than="0s").jobs_purged))
        os.remove("all.jsonl")
        assert done == [jobs] * 3
        return archiving, max(exporting, purging)

    small, large = peaks(2000), peaks(10_000)
    # Two threads archive on a server, and it is chance whether both are at their peak at once.
    assert large[0] < small[0] * (2.2 if app.context.db.dialect.concurrent_writers else 1.25)
    assert large[1] < small[1] * 1.25


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_row_that_was_locked_for_a_moment_is_not_left_behind(app):
    start = app.clock.micros() - 10**6
    job_ids = add_finished(app, 300, finished_at=lambda n: start + n)
    with app.context.db.engine.connect() as other:
        other.exec_driver_sql("BEGIN")
        other.exec_driver_sql(f"SELECT id FROM afterwork_finished WHERE id = '{job_ids[3]}' FOR UPDATE")
        policy = ArchivalPolicy(archive_after="0s", batch_size=50)
        result = app.archive.run(policy=policy, on_progress=lambda *_: other.exec_driver_sql("ROLLBACK"))
    assert (result.jobs_archived, count(app, "finished")) == (300, 0)


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_backlog_goes_several_batches_to_a_transaction_unless_their_size_is_set(app, monkeypatch):
    monkeypatch.setattr(ArchivalPolicy, "batch_size", 10)

    def archive(**options):
        made = add_finished(app, 95)
        app.archive.run(policy=ArchivalPolicy(archive_after="0s", **options))
        assert sorted(ids(app.archive.list(limit=100))) == made and app.archive.verify().jobs == 95
        assert app.archive.history()[0].jobs == 95
        sizes = sql(app, "SELECT MAX(jobs), SUM(jobs) FROM afterwork_segments GROUP BY entry")
        assert app.archive.purge(older_than="0s").jobs_purged == 95
        return tuple(map(max, zip(*sizes, strict=True)))

    assert archive() == (10, 40)
    assert archive(batch_size=10) == (10, 10)
