"""Tasks, workers, tiers and logs, as Python, the command line and HTTP report them."""

import random
import shutil
import sys
import threading
from pathlib import Path

import pytest

from afterwork import InvalidInput
from afterwork.archive.tiers import reachability
from afterwork.model.instants import DAY, MINUTE, SECOND
from afterwork.model.record import AttemptRecord, Record
from afterwork.store import activity
from support import (
    add_finished,
    command,
    count,
    folder_url,
    load_backup,
    passes,
    refuse,
    sql,
    take_backup,
    tiers_to,
    wait_until,
)

WORKER = """
import time, afterwork
app = afterwork.App()
app.task(name="stuck")(lambda: time.sleep(600))
app.run_worker(lease="1s")
"""


def add_attempts(app, task, durations, outcome="completed", queue="default"):
    tally = activity.Tally()
    attempts = [AttemptRecord(1, "worker", 0, int(seconds * SECOND), outcome) for seconds in durations]
    tally.count(Record("", queue, task, "completed", 0, b"{}", attempts=(one,)) for one in attempts)
    app.context.db.write(lambda tx: activity.add(tx, tally, app.clock.micros()))


def test_a_worker_counts_each_tasks_attempts(app):
    app.task(name="good")(lambda: None).enqueue_many([{}] * 5)
    app.task(name="flaky", max_attempts=1)(lambda n: 1 / n).enqueue_many({"n": n} for n in range(4))
    app.run_worker(drain=True)
    found = [(one.task, one.completed, one.failed, one.failure_rate) for one in app.monitor.tasks()]
    assert found == [("flaky", 3, 1, 0.25), ("good", 5, 0, 0)]
    url = app.settings.url
    assert [one["failed"] for one in command("tasks --last 7d --format json -u", url).json] == [1, 0]
    assert "25.0%" in command("tasks -u", url).out and ",0.25," in command("tasks --format csv -u", url).out


def test_percentiles_are_within_a_third_and_leave_out_what_something_else_ended(sqlite_app):
    pick = random.Random(1)
    spreads = {f"t{n}": sorted(pick.lognormvariate(n - 4, 1) for _ in range(2000)) for n in range(11)}
    for task, durations in spreads.items():
        add_attempts(sqlite_app, task, durations)
        add_attempts(sqlite_app, task, [9999] * 500, "lost")
    add_attempts(sqlite_app, "only lost", [30], "lost")
    add_attempts(sqlite_app, "even", [0.7] * 9)
    found = {one.task: one for one in sqlite_app.monitor.tasks()}
    for task, durations in spreads.items():
        assert found[task].p50_seconds == pytest.approx(durations[999], rel=1 / 3)
        assert found[task].p95_seconds == pytest.approx(durations[1899], rel=1 / 3)
        assert found[task].failure_rate == 0.2
    assert (found["only lost"].p50_seconds, found["even"].p95_seconds) == (None, 0.7)


def test_a_tasks_counts_cover_their_window_and_are_pruned(app):
    app.clock.set("2030-01-01 12:30:00")
    for step in ("0s", "3d", "20h", "10m"):
        app.clock.advance(step)
        add_attempts(app, "work", [1] * 60)
    passes(app)
    counted = {last: app.monitor.tasks(last)[0] for last in ("5m", "1h", "24h", "7d", "300d")}
    assert [one.completed for one in counted.values()] == [60, 120, 180, 240, 240]
    for one in counted.values():
        minutes = (app.clock.now() - one.since).total_seconds() / 60
        assert one.per_minute == pytest.approx(one.completed / minutes, rel=0.2)
    assert (f"{counted['24h'].since:%d %H:%M}", f"{counted['300d'].since:%F}") == ("04 08:00", "2029-12-28")
    assert count(app, "task_activity") == 2 + 3
    app.context.db.write(lambda tx: activity.prune(tx, app.clock.micros() + 8 * DAY + 61 * MINUTE))
    assert count(app, "task_activity") == 0


def test_a_killed_worker_is_silent_then_lost_and_keeps_its_jobs(app, processes, monkeypatch):
    monkeypatch.setenv("AFTERWORK_DATABASE_URL", app.settings.url)
    job = app.task(name="stuck")(lambda: None).enqueue()
    killed = processes.python("-c", WORKER)
    wait_until(lambda: app.jobs.get(job.id).status == "running")
    killed.kill()

    def seen():
        return [(one.state, one.jobs_left, one.job_ids) for one in app.monitor.workers()]

    app.clock.advance("14s")
    sql(app, "UPDATE afterwork_workers SET expires_at = expires_at + :more", more=10 * MINUTE)
    assert seen() == [("silent", 1, [job.id])]
    app.run_worker(drain=True)  # which rescues the job, and stops cleanly
    assert seen() == [("lost", 1, [job.id])]
    sql(app, "UPDATE afterwork_workers SET expires_at = expires_at - :less", less=20 * MINUTE)
    app.run_worker(drain=True)
    status = app.status()
    assert (status.workers, seen()) == ([], [("lost", 1, [job.id])])
    assert f"Worker {status.lost_workers[0].name} was lost in the last hour, with 1 job." in status.warnings
    assert " lost " in command("workers").out and str(job.id) in command("workers --format csv").out

    sql(app, "UPDATE afterwork_workers SET expires_at = expires_at - :less", less=DAY)
    passes(app)
    assert count(app, "workers") == 0


def test_status_says_which_tiers_can_be_reached(make_app, monkeypatch):
    monkeypatch.setattr(reachability, "BRIEF_WAIT", 5)
    settings = tiers_to("sqlite:///warm.db", folder_url())
    app = make_app("sqlite:///queue.db", settings=settings)
    passes(app)

    def states(app=app):
        return [tier.state for tier in app.status().tiers]

    assert states() == ["up", "up"]
    shutil.move("cold", "unmounted")
    assert states() == ["up", "down"] and "Tier t2 is unavailable" in app.status().warnings[0]
    make_app("sqlite:///other.db", settings=tiers_to(folder_url()))
    assert states() == ["up", "down"] and "not the one that this database knows" in app.status().warnings[0]
    settings["tiers"]["t2"] = {"url_env": "ONLY_THE_WORKERS_HAVE_THIS"}
    elsewhere = make_app("sqlite:///queue.db", settings=settings, migrate=False)
    assert states(elsewhere) == ["up", "unknown"] and elsewhere.status().warnings == []


def test_status_warns_of_a_tier_whose_extra_is_not_installed(make_app, monkeypatch):
    settings = tiers_to(folder_url())
    make_app("sqlite:///queue.db", settings=settings)
    monkeypatch.setitem(sys.modules, "afterwork.archive.tiers.parquet", None)
    status = make_app("sqlite:///queue.db", settings=settings, migrate=False).status()
    assert status.healthy and status.tiers[0].state == "unknown"
    assert ["pip install 'afterwork[parquet]'" in warning for warning in status.warnings] == [True]


def test_a_restored_database_is_unhealthy_before_its_first_pass(make_app, monkeypatch):
    monkeypatch.setattr(reachability, "BRIEF_WAIT", 5)
    app = make_app("sqlite:///queue.db", settings=tiers_to("sqlite:///warm.db", folder_url()))
    passes(app)
    backup = take_backup(app)
    app.holds.add(queue="default", reason="case")
    assert app.status().healthy
    load_backup(app, backup)
    for _ in range(2):  # the pass then says the same
        status = app.status()
        assert ["afterwork archive reconcile" in problem for problem in status.problems] == [True]
        assert ([tier.state for tier in status.tiers], status.warnings) == (["up", "up"], [])
        assert app.archive.run_scheduled_pass().errors
    app.archive.reconcile()
    monkeypatch.setattr(reachability, "BRIEF_WAIT", 0)  # the last answer does not stand in
    assert app.status().healthy


def test_a_tier_that_hangs_is_down_and_is_asked_once(make_app, monkeypatch):
    app, answer, asked = make_app("sqlite:///queue.db", settings=tiers_to("sqlite:///warm.db")), threading.Event(), []
    monkeypatch.setattr(reachability, "PATIENCE", 0.05)
    monkeypatch.setattr(app.context.tiers["t1"], "identify", lambda: asked.append(answer.wait(60)))
    assert all("has not answered" in app.status().tiers[0].problem for _ in range(3))
    answer.set()
    wait_until(lambda: asked)
    assert asked == [True]


def test_only_the_first_status_waits_for_a_slow_tier(make_app, monkeypatch):
    app, answer = make_app("sqlite:///queue.db", settings=tiers_to("sqlite:///warm.db")), threading.Event()
    monkeypatch.setattr(reachability, "PATIENCE", 30)
    monkeypatch.setattr(reachability, "BRIEF_WAIT", 0)
    tier, answers = app.context.tiers["t1"], []

    def identify():
        answers.append(answer.wait(20))
        answer.clear()
        raise tier.unavailable("timed out")

    assert app.status().tiers[0].state == "up"
    monkeypatch.setattr(tier, "identify", identify)
    assert (app.status().tiers[0].state, answers) == ("up", [])
    answer.set()
    wait_until(lambda: app.status().tiers[0].state == "down")
    assert ([app.status().tiers[0].state for _ in range(3)], answers) == (["down"] * 3, [True])
    answer.set()


def test_the_last_verification_is_remembered_where_it_can_be(make_app):
    app = make_app("sqlite:///queue.db", settings=tiers_to(folder_url()))
    add_finished(app, 3)
    passes(app)
    assert app.status().last_verification is None
    app.archive.verify()
    assert (app.status().last_verification.jobs, app.status().warnings) == (3, [])
    next(Path("cold").rglob("*.parquet")).unlink()
    problems = app.archive.verify().problems
    assert app.status().last_verification.problems == len(problems) and problems[0] in app.status().warnings[0]
    refuse(app, "meta", "1")
    assert app.archive.verify().problems == problems


def test_logs_page_both_ways_and_filter_by_time_and_text(app):
    app.clock.set("2030-01-01 12:00:00")
    for n in range(9):
        app.clock.advance("1m")
        app.monitor.log("info", "api", f"Line {n} is 100% DONE" if n % 3 == 0 else f"Line {n} is 1000 done")
    sql(app, "UPDATE afterwork_logs SET at = at - at % :step", step=2 * MINUTE)  # so that lines share an instant

    def numbers(**options):
        return [int(entry.message.split()[1]) for entry in app.monitor.logs(source="api", **options)]

    ids = [entry.id for entry in app.monitor.logs(source="api", newest_first=False)]
    for n in range(9):
        assert numbers(after=ids[n]) == [*range(n)][::-1]
        assert numbers(after=ids[n], newest_first=False) == [*range(n + 1, 9)]
    assert numbers(text="100% done") == [6, 3, 0]
    assert numbers(since="2030-01-01 12:02", until="2030-01-01 12:06") == [4, 3, 2, 1]
    assert len(command("logs --text 0% --until '2030-01-01 12:06' --format json -u", app.settings.url).json) == 2
    sql(app, "DELETE FROM afterwork_logs WHERE message LIKE 'Line 0%'")
    assert (numbers(after=ids[0]), numbers(after=ids[0], newest_first=False, limit=1)) == ([], [1])
    with pytest.raises(InvalidInput, match="text to look for"):
        app.monitor.logs(text="\0")
