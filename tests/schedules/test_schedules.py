from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from afterwork import ArchivalPolicy, Conflict, InvalidInput, NotFound
from afterwork.model.instants import to_datetime, to_micros
from afterwork.schedules.cron import Cron
from afterwork.worker import chores
from support import AT_ONCE, command, passes, running_worker, wait_until

AMSTERDAM = "Europe/Amsterdam"


def ticks(expression, start, hours, zone=AMSTERDAM):
    cron, at, found = Cron(expression, zone), to_micros(start), []
    while (at := cron.next_after(at)) < to_micros(start) + hours * 3600 * 10**6:
        found.append(to_datetime(at))
    return found


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 0 2 * * *", "@daily"])
@pytest.mark.parametrize("day", ["2026-03-29", "2026-10-25"])
def test_a_daily_schedule_fires_once_on_the_day_the_clocks_change(expression, day):
    start = datetime.fromisoformat(day) - timedelta(hours=30)
    days = [str(at.astimezone(ZoneInfo(AMSTERDAM)).date()) for at in ticks(expression, start, 72)]
    assert len(days) == len(set(days)) == 3 and days[1] == day


@pytest.mark.parametrize(("expression", "gap"), [("*/15 * * * *", 15), ("0 */15 * * * *", 15), ("@hourly", 60)])
@pytest.mark.parametrize("start", ["2026-03-28 20:00", "2026-10-24 20:00"])
def test_a_frequent_schedule_has_no_gap_in_utc(expression, gap, start):
    assert {later - earlier for earlier, later in pairwise(ticks(expression, start, 10))} == {timedelta(minutes=gap)}


def test_the_next_tick_is_never_in_the_past_during_the_repeated_hour():
    assert [f"{at:%d %H:%M}" for at in ticks("30 2 * * *", "2026-10-25 01:10", 30)] == ["26 01:30"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cron": "61 * * * *"}, "not valid"),
        ({"cron": "* * *"}, "not valid"),
        ({"cron": "0 0 30 2 *"}, "not valid"),
        ({"cron": "@daily", "timezone": "Mars/Olympus"}, "time zone"),
        ({"cron": "@daily", "overlap": "skp"}, "did you mean 'skip'"),
    ],
)
def test_a_bad_schedule_is_refused_where_it_is_declared(sqlite_app, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        sqlite_app.task(**options)(lambda: None)


def declaring(make_app, url, at, **options):
    app = make_app(url)
    app.clock.set(at)
    app.task(name="report", **options)(lambda: None)
    return app


def test_one_job_for_a_tick_however_many_look_and_even_after_a_purge(make_app, url):
    apps = [declaring(make_app, url, "2030-01-01 11:59", cron="0 12 * * *") for _ in range(4)]

    def drain_all():
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda app: app.run_worker(drain=True), apps))

    drain_all()
    for app in apps:
        app.clock.set("2030-01-01 12:00")
    drain_all()
    [job] = apps[0].jobs.list()
    assert (job.status, job.tags, f"{job.run_at:%H:%M:%S}") == ("completed", ["schedule:report"], "12:00:00")
    apps[0].archive.run(policy=AT_ONCE)
    assert apps[0].archive.purge(older_than="0s").jobs_purged == 1
    declaring(make_app, url, "2030-01-01 12:00", cron="0 12 * * *").run_worker(drain=True)
    assert apps[0].jobs.list() == [] and len(apps[0].schedules.list()) == 1


def test_missed_ticks_make_one_job(make_app, url):
    app = declaring(make_app, url, "2030-01-01 00:30", cron="@hourly")
    app.run_worker(drain=True)
    app.clock.advance("10h")
    app.run_worker(drain=True)
    assert app.jobs.count() == 1
    assert f"{app.schedules.get('report').next_at:%H:%M}" == "11:00"
    assert "missed" in app.monitor.logs(source="schedule")[0].message


@pytest.mark.parametrize(("overlap", "jobs"), [("allow", 3), ("skip", 1)])
def test_overlap(make_app, url, overlap, jobs):
    app = declaring(make_app, url, "2030-01-01 00:30", cron="@hourly", overlap=overlap)
    for _ in range(4):
        app.run_worker(drain=True, role="coordinator")
        app.clock.advance("1h")
    assert app.jobs.count(status="pending") == jobs


def test_a_run_time_schedule_ends_and_is_archived_and_purged_like_a_job(app):
    @app.task
    def bill(customer: int):
        return customer

    app.clock.set("2030-01-01 00:30")
    terms = {"name": "bill:7", "payload": {"customer": 7}, "ends_at": "2030-01-03 12:00"}
    created = app.schedules.create(bill, "@daily", **terms)
    assert app.schedules.create(bill, "@daily", **terms) == created
    for _ in range(4):
        app.clock.advance("1d")
        app.run_worker(drain=True)
    assert [job.result for job in app.jobs.find()] == [7, 7]
    app.archive.set_policy(ArchivalPolicy(archive_after="1d", delete_after="1y"))
    app.clock.advance("2d")
    result = passes(app)
    assert (result.jobs_archived, result.schedules_archived, app.archive.stats().jobs_archived) == (2, 1, 2)
    ended = app.schedules.get(created.id)
    assert (ended.status, ended.termination, ended.payload) == ("terminated", "ended", {"customer": 7})
    assert (ended.cron, ended.archived.tier, f"{ended.terminated_at:%d}") == ("@daily", "local", "04")
    app.clock.advance("367d")
    passes(app)
    with pytest.raises(NotFound):
        app.schedules.get("bill:7")


def test_a_cancelled_declaration_stays_cancelled_until_it_changes(make_app, url):
    app = declaring(make_app, url, "2030-01-01 00:30", cron="@hourly")
    app.run_worker(drain=True)
    assert command("schedules cancel report -u", url).code == 0
    with pytest.raises(Conflict):
        app.schedules.cancel("report")
    app.clock.advance("2h")
    app.run_worker(drain=True)
    assert (app.jobs.count(), app.schedules.list("active")) == (0, [])
    declaring(make_app, url, "2030-01-01 03:30", cron="@daily").run_worker(drain=True)
    listed = command("schedules list --format json -u", url).json
    assert [(one["cron"], one["termination"]) for one in listed] == [("@daily", None), ("@hourly", "cancelled")]


def test_a_schedule_ends_when_no_live_worker_declares_it(make_app, url):
    old = declaring(make_app, url, "2030-01-01 00:30", cron="@daily")
    new = declaring(make_app, url, "2030-01-01 00:30")
    with running_worker(old):
        new.run_worker(drain=True)
    make_app(url).run_worker(drain=True, role="coordinator")
    assert new.schedules.get("report").status == "active"
    new.run_worker(drain=True)
    assert new.schedules.get("report").termination == "removed"


def test_a_live_worker_brings_back_a_schedule_that_was_ended_behind_its_back(make_app, monkeypatch):
    monkeypatch.setattr(chores, "_CHECK_IN_INTERVAL", 0)
    app = declaring(make_app, "sqlite:///x.db", "2030-01-01 00:30", cron="@daily")
    with running_worker(app):
        app.parts.scheduler.end("report", "removed")
        assert wait_until(lambda: app.schedules.list("active"))[0].name == "report"
