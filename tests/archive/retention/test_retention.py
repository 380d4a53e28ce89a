"""The scheduled pass, floors and lag, within one database."""

from datetime import timedelta
from pathlib import Path

import pytest

from afterwork import ArchivalPolicy, InvalidInput
from afterwork.archive.retention.scheduled_pass import run_pass
from support import AT_ONCE, add_finished, command, count, passes, refuse, running_worker, wait_until


def test_a_pass_archives_then_purges_each_by_its_own_clock(make_app, url):
    app = make_app(url, settings={"archive": {"archive_after": "30d", "delete_after": "1y"}})
    add_finished(app, 3, ago="5y")
    assert (passes(app).jobs_archived, app.jobs.count()) == (3, 3)
    app.clock.advance("365d")
    assert passes(app).jobs_purged == 0
    app.clock.advance("2d")
    assert (passes(app).jobs_purged, app.jobs.count()) == (3, 0)


def test_nothing_is_deleted_by_default_and_nothing_moves_when_disabled(make_app, url):
    app, off = make_app(url), make_app(url, settings={"archive": {"enabled": False, "delete_after": "0s"}})
    add_finished(app, ago="50y")
    assert passes(off).jobs_archived == 0
    passes(app)
    app.clock.advance("100y")
    assert (passes(app).jobs_purged, passes(off).jobs_purged, app.jobs.count(archived=True)) == (0, 0, 1)


def test_action_delete_is_a_time_to_live(make_app, url):
    app = make_app(url, settings={"archive": {"queues": {"beats": {"action": "delete", "completed_after": "1d"}}}})
    add_finished(app, 1500, queue="beats", ago="2d")
    add_finished(app, queue="beats", ago="1h")
    add_finished(app, queue="beats", ago="2d", status="dead")
    assert (passes(app).jobs_deleted, app.jobs.count(), count(app, "segments")) == (1500, 2, 0)
    assert [(entry.action, entry.jobs, entry.queue) for entry in app.archive.history()] == [("delete", 1500, "beats")]


def test_operational_logs_are_deleted_after_their_retention(app):
    app.monitor.log("critical", "api", "old")
    app.clock.advance("31d")
    app.monitor.log("warning", "api", "new")
    assert (passes(app).logs_deleted, [entry.message for entry in app.monitor.logs()]) == (1, ["new"])


def test_the_floor_binds_every_process_and_every_path(make_app, url):
    careful = make_app(url, settings={"archive": {"queues": {"payroll": {"keep_at_least": "7y"}}}})
    add_finished(careful, 4, queue="payroll", ago="1y")
    add_finished(careful, 2, queue="payroll", ago="8y")
    careful.archive.run(policy=AT_ONCE)
    add_finished(careful, queue="payroll", ago="1y")
    lax = {"action": "delete", "archive_after": "0s", "delete_after": "0s", "keep_at_least": "1d"}
    careless = make_app(url, settings={"archive": {"queues": {"payroll": lax}}})
    purged = careless.archive.purge(older_than="0s")
    assert (purged.jobs_purged, purged.kept_because) == (2, {"floor": 4})
    passes(careless)
    assert careless.jobs.erase(queue="payroll").kept_because == {"floor": 5}
    assert careless.status(max_lag="0s").healthy
    with pytest.raises(InvalidInput, match="configuration would raise"):
        careful.archive.set_floor("1d", "payroll")
    assert command("archive floor 1d --queue payroll -u", url).code == 2
    assert command("archive floor 1d --queue payroll --confirm --by ada -u", url).code == 0
    entry = careless.archive.history()[0]
    assert (entry.action, entry.by, entry.details) == ("floor", "ada", {"from": "7y", "to": "1d"})
    passes(careless)
    assert careless.jobs.count() == 0


def test_a_queue_cannot_be_configured_below_a_stored_default_floor(make_app, url):
    make_app(url).archive.set_policy(ArchivalPolicy(keep_at_least="30d"))
    app = make_app(url, settings={"archive": {"queues": {"q": {"keep_at_least": "0s"}}}})
    assert app.archive.floors() == {"*": timedelta(days=30), "q": timedelta(days=30)}


def test_a_failing_queue_shows_in_the_exit_status_and_in_status(app, url):
    [stuck, *_] = add_finished(app, 3, queue="a", ago="40d")
    add_finished(app, 3, queue="b", ago="40d")
    mend = refuse(app, "segments", "NEW.queue = 'a'")
    run = command("archive pass -u", url)
    assert (run.code, "Archiving queue a failed" in run.err) == (1, True)
    assert (app.jobs.count(queue="b", archived=True), app.jobs.count(queue="a", archived=False)) == (3, 3)
    status = command("status -u", url)
    assert status.code == 1 and "Archiving queue a failed" in status.out and "Archiving is 10d behind" in status.out
    assert stuck in status.out
    mend()
    assert [command(line, "-u", url).code for line in ("archive pass", "status")] == [0, 0]


def test_status_measures_lag_with_no_worker_alive(make_app, url):
    settings = {
        "archive": {"archive_after": "1d", "delete_after": "10d", "target": "warm", "move_after": "5d"},
        "tiers": {"warm": {"url": "sqlite:///warm.db"}},
    }
    app = make_app(url, settings=settings)
    add_finished(app, ago="2d")
    app.archive.run()
    add_finished(app)
    assert app.status().healthy
    app.clock.advance("12d")
    status = app.status()
    assert [(lag.step, round(lag.seconds / 86400)) for lag in status.lag] == [
        ("archive", 11),
        ("move", 7),
        ("purge", 2),
    ]
    assert not status.healthy and app.status(max_lag="20d").healthy


def test_workers_run_the_pass_at_start_and_then_by_interval(make_app, url):
    app = make_app(url, settings={"archive": {"check_interval": "0.2s"}})
    add_finished(app, ago="40d")
    app.run_worker(drain=True)
    assert count(app, "segments") == 0
    with running_worker(app):
        wait_until(lambda: app.status().last_pass)
        add_finished(app, ago="40d")
        wait_until(lambda: app.jobs.count(archived=True) == 2)


def test_a_pass_that_is_told_to_stop_does_so_before_its_next_batch(make_app, url):
    app = make_app(url, settings={"archive": {"batch_size": 10}})
    add_finished(app, 100, ago="40d")
    result = run_pass(app.context, "ada", lambda: count(app, "segments") > 0)
    assert (result.jobs_archived, app.jobs.count()) == (10, 100)


def test_small_segments_merge_and_each_job_keeps_its_stamp(app):
    app.clock.set("2030-01-10 01:00")
    for by in ("ada", "bob", "ada"):
        add_finished(app, 5)
        app.archive.run(policy=AT_ONCE, by=by)
        app.clock.advance("1h")
    stamps = [job.archived for job in app.jobs.find()]
    assert (passes(app).segments_merged, count(app, "segments"), count(app, "bodies")) == (3, 1, 1)
    assert [job.archived for job in app.jobs.find()] == stamps
    assert app.archive.purge(before=stamps[-1].at).jobs_purged == 10
    passes(app)
    assert [job.archived for job in app.jobs.find()] == stamps[10:] and app.archive.verify().ok


def test_explain():
    Path("afterwork.toml").write_text(
        '[database]\nurl = "sqlite:///jobs.db"\n[archive]\ndead_after = "never"\ndelete_after = "7y"\ntarget = "warm"\n'
        '[archive.queues.beats]\naction = "delete"\narchive_after = "1d"\n[archive.queues.pay]\nkeep_at_least = "7y"\n'
        '[tiers.warm]\nurl = "sqlite:///warm.db"\nmove_after = "365d"\ntarget = "cold"\n[tiers.cold]\nurl = "file:///c"'
    )
    lives = {(life["queue"], life["status"]): life["steps"] for life in command("archive explain --format json").json}
    assert lives["pay", "completed"] == [
        "archived 30d after it finished",
        "moved to warm at once",
        "moved to cold 365d after it was archived",
        "deleted 7y after it was archived",
        "nothing may delete it until 7y after it finished",
    ]
    assert lives["*", "dead"] == ["stays in the job tables for ever"]
    assert "deleted 1d after it finished, without being archived" in command("archive explain").out


def test_never_binds_other_processes_until_an_age_is_written_for_that_queue(make_app, url):
    owner, other = make_app(url), make_app(url, settings={"archive": {"delete_after": "0s"}})
    owner.archive.set_policy(ArchivalPolicy(delete_after="never"), queue="legal")
    add_finished(owner, queue="legal", ago="1y")
    passes(other)
    assert other.archive.purge(older_than="0s").kept_because == {"never": 1} and other.status("0s").healthy
    other.archive.set_policy(ArchivalPolicy(delete_after="1y"), queue="legal")
    assert other.archive.purge(older_than="0s").jobs_purged == 1
