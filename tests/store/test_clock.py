"""Stored times come from the database's clock."""

import asyncio
import time
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from sqlalchemy import select

from afterwork.model import ids
from afterwork.model.instants import DAY
from support import count, other_session, passes, running_worker, sql, wait_until


@pytest.fixture
def skew(monkeypatch):
    """Sets the clock that Python reads, and not the database's."""
    nanoseconds = time.time_ns

    def move(days):
        monkeypatch.setattr(time, "time_ns", lambda: nanoseconds() + days * DAY * 1000)
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)

    yield move
    ids.correct_by(0)


def test_a_process_eight_years_behind_stores_true_times(make_app, url, skew):
    make_app(url)
    skew(-8 * 366)
    settings = {"archive": {"archive_after": "0s", "delete_after": "0s", "keep_at_least": "7y"}}

    def fresh_task():
        return make_app(url, migrate=False).task(name="work")(lambda: None)

    fresh_task().enqueue(), fresh_task().enqueue_many([{}]), asyncio.run(fresh_task().aenqueue())
    app = make_app(url, migrate=False, settings=settings)
    with other_session(app) as session:
        fresh_task().using(connection=session).enqueue()
        session.commit()
    app.task(name="work")(lambda: None)
    app.run_worker(drain=True)
    assert passes(app).jobs_purged == 0
    times = [at for job in app.jobs.find() for at in (job.created_at, job.attempts[0].started_at, job.archived.at)]
    assert len(times) == 12 and all(abs(at - datetime.now(UTC)) < timedelta(minutes=5) for at in times)


def test_ids_follow_the_correction(skew):
    early = ids.new_id()
    ids.correct_by(-3600)
    assert ids.new_id() < early and abs(ids.age_of(ids.new_id())) < 60


def test_a_clock_that_is_a_day_ahead_for_a_moment_stops_no_schedule(app, skew):
    app.task(cron="* * * * * *")(lambda: None)
    with running_worker(app):
        skew(1)
        wait_until(lambda: count(app, "finished") >= 2)
        skew(0)
        wait_until(lambda: count(app, "finished") >= 4)
    assert max(job.finished_at for job in app.jobs.find(status="completed")) < datetime.now(UTC)


def test_schedules_recover_from_a_database_clock_that_was_ahead_and_repeat_no_tick(app):
    app.task(cron="@hourly")(lambda: None)
    app.run_worker(drain=True)
    first = app.schedules.list()[0].next_at
    app.clock.advance("30d")
    app.run_worker(drain=True)
    app.clock.offset = 0
    app.parts.ticks.take_back_future_ticks()
    assert ([job.run_at for job in app.jobs.find()], app.schedules.list()[0].next_at) == (
        [first],
        first + timedelta(hours=1),
    )


def test_a_schedule_whose_zone_this_host_lacks_is_reported_alone(app):
    work = app.task(name="work")(lambda: None)
    for name in "ab":
        app.schedules.create(work, "@daily", name=name)
    [(stored,)] = sql(app, "SELECT definition FROM afterwork_schedules WHERE name = 'a'")
    changed = msgspec.json.encode(msgspec.json.decode(stored) | {"timezone": "Mars/Olympus"})
    sql(app, "UPDATE afterwork_schedules SET definition = :changed WHERE name = 'a'", changed=changed)
    app.clock.advance("2d")
    with running_worker(app):
        wait_until(lambda: app.jobs.count(tag="schedule:b", status="completed"))
        [problem] = app.status().problems
    assert problem.startswith("Schedule a is") and "Mars/Olympus" in app.monitor.logs(level="error")[0].message


def test_no_reading_of_sqlites_clock_is_before_the_millisecond_in_which_it_was_asked(sqlite_app):
    database = sqlite_app.context.db
    for _ in range(300):
        asked = time.time_ns() // 1_000_000 * 1000
        assert database.read(lambda tx: tx.scalar(select(database.dialect.now))) >= asked
