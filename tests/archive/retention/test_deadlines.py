import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from msgspec import Raw

from afterwork import ArchivalPolicy, ConfigError
from afterwork.archive.retention import deadlines
from afterwork.archive.tiers.database import ArchiveDatabase
from afterwork.archive.tiers.parquet import ParquetTier
from afterwork.contrib.prometheus import AfterworkCollector
from afterwork.model.instants import DAY
from afterwork.model.keyring import new_key
from afterwork.model.record import Record, encode_record, redact
from support import AT_ONCE, add_finished, command, folder_url, ids, passes, spread_over_tiers, tiers_to


@pytest.fixture
def tiered(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))
    app.clock.set("2030-05-25")
    return app


def add_signups(app, *days_ago, **fields):
    now = app.clock.micros()
    fields = {"payload": lambda n: {"to": f"secret{n}"}, "tags": ("plan:pro", "planet:secret", "plan")} | fields
    return add_finished(app, len(days_ago), queue="signups", finished_at=lambda n: now - days_ago[n] * DAY, **fields)


def set_deadlines(app, **keys):
    app.archive.set_policy(ArchivalPolicy(**keys), "signups")


def gauge(app, name, step):
    samples = [sample for metric in AfterworkCollector(app).collect() for sample in metric.samples]
    return next(one.value for one in samples if one.name == f"afterwork_{name}" and one.labels["step"] == step)


def test_keep_at_most_deletes_by_the_finish_in_every_tier(tiered):
    app = tiered
    added = spread_over_tiers(app, lambda: add_signups(app, 400, 12, 3) + add_finished(app, ago="400d"))
    set_deadlines(app, keep_at_most="10d", archive_after="never")
    checkpoint = app.archive.checkpoint()
    status = app.status()
    assert {lag.tier for lag in status.lag if lag.step == "delete"} == {"local", "t1", "t2"}
    assert any("Queue signups has missed its keep_at_most by" in problem for problem in status.problems)
    assert gauge(app, "retention_lag_seconds", "delete") > 390 * 86_400
    assert passes(app).jobs_deleted == 8
    assert ids(app.jobs.find()) == [job_id for group in added for job_id in group[2:]]
    assert set(pq.read_table("cold")["id"].to_pylist()) == set(added[0][2:])
    assert (
        app.status().healthy
        and app.archive.verify(against=checkpoint).ok
        and gauge(app, "retention_lag_seconds", "delete") == 0
    )
    (entry,) = app.archive.history(action="delete")
    assert (entry.jobs, entry.queue, entry.details["rule"]) == (8, "signups", "keep_at_most")


def test_redact_after_blanks_in_every_tier_and_never_reads_it_again(tiered, monkeypatch):
    app = tiered
    added = spread_over_tiers(app, lambda: add_signups(app, 12, 3))
    checkpoint = app.archive.checkpoint()
    before = {str(job.id): job for job in app.jobs.find()}
    set_deadlines(app, redact_after="10d", keep_tags=["plan"], keep_at_least="7y", archive_after="never")
    assert "has missed its redact_after" in app.status().problems[0]
    assert passes(app).jobs_redacted == 4
    for due, young in added:
        job = app.jobs.get(due)
        assert (job.redacted, job.payload, job.tags) == (True, {}, ["plan:pro", "plan"])
        assert (job.finished_at, bool(job.archived)) == (before[due].finished_at, bool(before[due].archived))
        assert app.jobs.get(young) == before[young]
    assert "secret0" not in str(pq.read_table("cold").to_pylist())
    assert app.status().healthy and app.archive.verify(against=checkpoint).ok
    passes(app)  # which indexes the younger jobs, now that they are rewritten
    read = []
    with monkeypatch.context() as patch:
        for tier in (ArchiveDatabase, ParquetTier):
            patch.setattr(tier, "read", lambda _, header: read.append(header))
        patch.setattr(deadlines.Sweep, "_take", lambda _, hits: read.append(hits))
        assert (passes(app).jobs_redacted, read) == (0, [])
    app.clock.advance("3d")  # moves and merges keep the redacted apart
    assert [passes(app).jobs_redacted for _ in range(2)] == [0, 0]
    assert [entry.jobs for entry in app.archive.history(action="redact")] == [4]
    assert app.jobs.erase(tag="plan:pro", redact=True).erased == 8 and app.jobs.count(tag="plan") == 0


def test_a_segment_of_redacted_and_younger_jobs_is_read_once(sqlite_app):
    app = sqlite_app
    app.clock.set("2030-05-25")
    add_signups(app, 12, 3)
    app.jobs.erase(where={"to": "secret0"}, redact=True)
    app.archive.run(policy=AT_ONCE)
    set_deadlines(app, redact_after="10d")
    assert [passes(app).jobs_redacted for _ in range(3)] == [0, 0, 0]
    assert len(app.archive.history(action="redact")) == 2 and app.status().healthy and app.jobs.count() == 2


def test_a_job_that_quotes_a_redacted_one_is_redacted(app):
    quoted = Raw(encode_record(redact(Record("x", "q", "t", "dead", 0, Raw(b"{}"), finished_at=1))))
    add_signups(app, 12, payload={"job": quoted})
    add_signups(app, 12, payload={}, result=quoted)
    set_deadlines(app, redact_after="10d")
    assert passes(app).jobs_redacted == 2


@pytest.mark.parametrize(("key", "step"), [("keep_at_most", "delete"), ("redact_after", "redact")])
def test_a_hold_wins_and_status_counts_what_it_keeps(tiered, key, step):
    app = tiered
    added = spread_over_tiers(app, lambda: add_signups(app, 12, 12, 5))
    hold = app.holds.add(where={"to": "secret0"}, reason="case")
    set_deadlines(app, archive_after="never", **{key: "10d"})
    assert passes(app).jobs_kept == 4
    assert ids(app.jobs.find(where={"to": ["secret0", "secret1"]})) == [group[0] for group in added]
    status = app.status()
    assert (status.healthy, status.held_past_deadline) == (True, {"signups": {step: 4}})
    assert f"Holds keep 4 jobs of queue signups past its {key}." in status.warnings
    assert gauge(app, "held_past_deadline_jobs", step) == 4
    app.clock.advance("7d")
    assert any(f"missed its {key}" in problem for problem in app.status().problems)
    app.holds.release(hold.id)
    passes(app)
    assert app.jobs.count(where={"to": ["secret0", "secret2"]}) == 0 and app.status().held_past_deadline == {}


@pytest.mark.parametrize("key", ["keep_at_most", "redact_after"])
def test_a_deadline_is_missed_while_its_tier_is_down(make_app, key):
    app = make_app("sqlite:///q.db", settings=tiers_to(folder_url()))
    app.clock.set("2030-05-25")
    add_signups(app, 12, 3)
    passes(app)
    add_signups(app, 12)
    set_deadlines(app, **{key: "10d"})
    shutil.move("cold", "away")
    result = app.archive.run_scheduled_pass()
    assert not result.ok and result.jobs_deleted + result.jobs_redacted == 1
    assert any(f"missed its {key} by" in problem and "tier t1" in problem for problem in app.status().problems)
    shutil.move("away", "cold")
    passes(app)
    assert app.status().healthy and app.jobs.count(where={"to": "secret0"}) == 0


def test_imported_jobs_are_due_by_their_own_finish(sqlite_app):
    set_deadlines(sqlite_app, redact_after="90d", keep_at_most="2y")
    sqlite_app.clock.set("2030-05-25")
    passes(sqlite_app)
    rows = [f'{n},t,SUCCESS,{day},"{{""n"": {n}}}"' for n, day in enumerate(["2020-01-01", "2030-01-01", "2030-05-20"])]
    Path("old.csv").write_text("\n".join(["id,task,status,finished_at,payload", *rows]))
    sqlite_app.jobs.import_file("old.csv", queue="signups")
    passes(sqlite_app)
    assert [job.payload for job in sqlite_app.jobs.find()] == [{}, {"n": 2}]


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        ({"keep_at_most": "1y", "keep_at_least": "7y"}, "the default policy, .* is below its floor"),
        ({"keep_at_most": "1y", "queues": {"pay": {"keep_at_least": "7y"}}}, "queue pay, .* is below its floor"),
        ({"keep_at_least": "7y", "queues": {"pay": {"keep_at_most": "1y"}}}, "queue pay, .* is below its floor"),
        ({"keep_at_most": "1y", "queues": {"pay": {"delete_after": "never"}}}, "contradicts"),
        ({"keep_tags": 7}, "must be a list"),
    ],
)
def test_a_contradiction_is_refused(make_app, archive, cause):
    with pytest.raises(ConfigError, match=cause):
        make_app("sqlite:///q.db", settings={"archive": archive})


def test_a_stored_floor_refuses_a_deadline_from_any_process(make_app, url):
    app = make_app(url, settings={"archive": {"delete_after": "never", "queues": {"signups": {"keep_at_most": "10d"}}}})
    other = make_app(url)
    add_signups(app, 400, 12)
    with pytest.raises(ConfigError, match="below its floor"):
        app.archive.set_floor("1y")
    other.archive.set_floor("1y")
    with pytest.raises(ConfigError, match="below its floor"):
        set_deadlines(other, keep_at_most="10d")
    assert other.archive.get_policy("signups").keep_at_most is None
    assert "below its floor" in app.status().problems[-1]
    assert "below its floor" in app.archive.run_scheduled_pass().errors[0] and app.jobs.count() == 2
    assert "not deleted by its deadline" in app.archive.explain("signups")[0].steps[-2]
    other.archive.set_floor("10d")
    assert passes(app).jobs_deleted == 2


def test_nothing_is_done_where_the_policy_is_not_enabled_and_status_says_so(sqlite_app):
    add_signups(sqlite_app, 12)
    set_deadlines(sqlite_app, keep_at_most="10d", enabled=False)
    assert passes(sqlite_app).jobs_deleted == 0 and not sqlite_app.status().healthy


def test_explain_says_it_in_words():
    Path("afterwork.toml").write_text(
        '[database]\nurl = "sqlite:///q.db"\n[archive]\ntarget = "cold"\nmove_after = "3y"\n'
        '[archive.queues.signups]\nredact_after = "90d"\nkeep_tags = ["plan"]\nkeep_at_most = "100d"\n'
        '[tiers.cold]\nurl = "sqlite:///cold.db"'
    )
    anywhere = "after it finished, wherever it lies, unless a hold keeps it"
    assert command("archive explain --queue signups --format json").json[0]["steps"] == [
        "archived 30d after it finished",
        f"redacted, but for its tags of the kind plan, 90d {anywhere}",
        f"deleted 100d {anywhere}",
    ]


@pytest.mark.parametrize("queue", [None, "signups"])
def test_explain_admits_that_action_delete_leaves_what_is_archived(sqlite_app, queue):
    app = sqlite_app
    add_signups(app, 400)
    app.archive.run()
    app.archive.set_policy(ArchivalPolicy(action="delete", archive_after="90d"), queue)
    assert app.archive.explain()[0].steps == [
        "deleted 90d after it finished, without being archived",
        "but one that is archived already is kept until purged by hand; keep_at_most would reach it",
    ]
    assert passes(app).jobs_deleted == 0
    app.archive.set_policy(ArchivalPolicy(action="delete", archive_after="90d", keep_at_most="90d"), queue)
    assert passes(app).jobs_deleted == 1


def end_schedules(app, *queues):
    for queue in queues:
        task = app.task(name=queue, queue=queue)(lambda to: None)
        app.schedules.create(task, "@yearly", name=queue, payload={"to": "secret"})
        app.schedules.cancel(queue)


@pytest.mark.parametrize("archived", [False, True])
@pytest.mark.parametrize(("key", "left"), [("keep_at_most", {}), ("redact_after", {"signups": {}})])
def test_a_queues_deadline_reaches_its_terminated_schedules(app, key, left, archived):
    end_schedules(app, "signups", "other")
    if archived:
        app.archive.run(policy=AT_ONCE)
    set_deadlines(app, **{key: "10d"})
    app.clock.advance("11d")
    result = passes(app)
    assert (result.jobs_deleted, result.jobs_redacted) == (0, 0)
    assert {one.name: one.payload for one in app.schedules.list()} == left | {"other": {"to": "secret"}}


def test_a_policy_for_terminated_schedules_wins_over_their_queues_deadline(make_app):
    queues = {"signups": {"keep_at_most": "10d"}, "@schedules": {"delete_after": "never"}}
    app = make_app("sqlite:///q.db", settings={"archive": {"queues": queues}})
    end_schedules(app, "signups")
    app.clock.advance("11d")
    assert passes(app) and len(app.schedules.list()) == 1


@pytest.mark.parametrize("archived", [False, True])
def test_a_hold_and_an_erasure_by_queue_reach_its_terminated_schedules(app, archived):
    end_schedules(app, "signups", "other")
    if archived:
        app.archive.run(policy=AT_ONCE)
    hold = app.holds.add(queue="signups", reason="case")
    assert app.jobs.erase(where={"to": "secret"}, dry_run=True).kept == 1 and app.jobs.count(queue="signups") == 0
    assert app.archive.purge(older_than="0s", dry_run=True).schedules_purged == archived
    app.holds.release(hold.id)
    assert app.jobs.erase(queue="signups", where={"to": "secret"}).complete
    assert [one.name for one in app.schedules.list()] == ["other"]


@pytest.mark.parametrize("change", ["redact_after", "erase", "rotate"])
def test_a_job_that_was_safe_in_a_later_tier_is_not_dropped_on_its_way_back(make_app, url, change):
    settings, key = tiers_to(folder_url("warm"), folder_url(), on_unreachable="delete"), new_key("old")
    app = make_app(url, settings=settings, keys=key)
    job = app.task(name="work", queue="signups", encrypt=True)(lambda: None).enqueue()
    app.run_worker(drain=True)
    passes(app)
    app.clock.advance("2d")
    passes(app)
    if change == "erase":
        app.jobs.erase(task="work", redact=True)
    elif change == "rotate":
        make_app(url, settings=settings, keys=f"{new_key('new')},{key}").archive.rekey()
    else:
        set_deadlines(app, redact_after="1d")
    add_finished(app)
    shutil.move("warm", "away")
    assert app.archive.run_scheduled_pass().jobs_dropped == 1
    shutil.move("away", "warm")
    passes(app)
    assert [(one.id, one.archived.tier) for one in app.jobs.find()] == [(job.id, "t2")]
