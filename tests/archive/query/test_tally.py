"""Counts and groups that read no job agree with those that read every one."""

import random

import pytest

from afterwork import ArchivalPolicy
from afterwork.archive.query import aggregate, tally
from afterwork.archive.tiers import Tiers
from afterwork.model import tally as model
from support import AT_ONCE, add_finished, folder_url, passes, spread_over_tiers, sql, tiers_to


def assert_as_listed(app, **keys):
    jobs = app.jobs.list(**keys)
    assert app.jobs.count(**keys) == len(jobs), keys
    for by in ("task", "queue", "status"):
        times = {}
        for job in jobs:
            times.setdefault(str(getattr(job, by)), {})[job.id] = job.finished_at or job.created_at
        groups = app.jobs.group(by, **keys)
        expected = {key: (len(one), min(one.values()), max(one.values())) for key, one in times.items()}
        assert {one.key: (one.count, one.first_at, one.last_at) for one in groups} == expected, (by, keys)
        assert all(times[one.key][one.example_id] == one.last_at for one in groups)
    return len(jobs)


@pytest.fixture
def opened(monkeypatch):
    headers, plain = [], Tiers.plain
    monkeypatch.setattr(Tiers, "plain", lambda tiers, header: headers.append(header) or plain(tiers, header))
    return headers


def test_counts_and_groups_agree_with_a_list_in_every_tier(make_app, url, monkeypatch):
    app, pick = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url())), random.Random(1)
    monkeypatch.setattr(tally, "_MERGE_AT", 3)

    def add():
        now = app.clock.micros()
        fields = {"task": lambda _: pick.choice(["a", "A", "é"]), "finished_at": lambda _: now - pick.randrange(900)}
        add_finished(app, 5, queue="mail", status="dead", **fields)
        return add_finished(app, 10, created_at=lambda n: now - 2000 + n, **fields)

    added = spread_over_tiers(app, add)
    work = app.task(name="a")(lambda: None)
    work.enqueue(), work.using(delay="1y").enqueue()
    app.schedules.cancel(app.schedules.create(work, "@daily").name)
    app.archive.restore(added[1][0])
    middle = app.jobs.get(added[0][5])
    filters = [{}, {"task": "a"}, {"task": "a", "queue": "mail"}, {"task": "a", "status": "pending"}]
    filters += [{"task": "é", "archived": archived} for archived in (True, False)]
    for event in ("created", "finished"):
        filters += [{f"{event}_{side}": getattr(middle, f"{event}_at")} for side in ("after", "before")]
    assert all(assert_as_listed(app, **keys) for keys in filters)
    assert assert_as_listed(app, task="none") == 0


def test_the_example_of_a_group_meets_the_filter(app):
    now = app.clock.micros()
    job_ids = add_finished(app, 2, created_at=lambda n: now - 2000 + n, finished_at=now)
    [group] = app.jobs.group("task", created_before=app.jobs.get(job_ids[1]).created_at)
    assert (group.count, str(group.example_id)) == (1, job_ids[0])


def test_what_version_1_stored_is_counted_alike_before_and_after_a_pass(released):
    app, _ = released()
    app.migrate()
    before = app.jobs.group("task", archived=True)
    assert assert_as_listed(app) and sum(one.count for one in before) == app.jobs.count(archived=True)
    passes(app), passes(app)
    assert sql(app, "SELECT id FROM afterwork_segments WHERE tasks IS NULL") == []
    assert assert_as_listed(app) and app.archive.verify().ok


def test_only_segments_that_a_time_cuts_are_opened(sqlite_app, opened):
    app, now = sqlite_app, sqlite_app.clock.micros()
    job_ids = add_finished(app, 2000, finished_at=lambda n: now - 5000 + n)
    app.archive.run(policy=ArchivalPolicy(archive_after="0s", batch_size=500))
    passes(app)
    cut = app.jobs.get(job_ids[700]).finished_at
    opened.clear()
    assert (app.jobs.count(task="tasks.work"), app.jobs.group("task")[0].count, len(opened)) == (2000, 2000, 0)
    assert (app.jobs.count(finished_after=cut), len(opened)) == (1300, 1)


def test_a_segment_that_moves_after_the_snapshot_is_still_counted_once(make_app, new_database, monkeypatch):
    app = make_app(new_database("sqlite"), settings=tiers_to(folder_url()))
    add_finished(app, 5)
    app.archive.run()
    records = Tiers.records

    def after_a_pass(tiers, header):
        monkeypatch.setattr(Tiers, "records", records)
        passes(app)
        return records(tiers, header)

    monkeypatch.setattr(Tiers, "records", after_a_pass)
    assert app.jobs.count(task="tasks.work") == 5 == app.archive.stats().by_tier["t1"].jobs_archived


def test_many_tasks_are_counted_without_a_large_header(sqlite_app, monkeypatch):
    monkeypatch.setattr(model, "_MOST_TASKS", 3)
    monkeypatch.setattr(aggregate, "_MOST_GROUPS", 2)
    add_finished(sqlite_app, 10, task=lambda n: f"t{min(n, 4)}")
    sqlite_app.archive.run(policy=AT_ONCE)
    passes(sqlite_app)
    assert sql(sqlite_app, "SELECT tasks FROM afterwork_segments") == [("null",)]
    assert [(one.key, one.count) for one in sqlite_app.jobs.group("task")] == [("t4", 6), ("(other)", 3), ("t0", 1)]


def test_the_catalog_forgets_an_erased_job_and_verify_finds_a_false_tally(sqlite_app):
    app = sqlite_app
    add_finished(app, 3)
    [erased] = add_finished(app, task="secret.task")
    app.archive.run(policy=AT_ONCE)
    passes(app)
    assert erased in sql(app, "SELECT tasks FROM afterwork_segments")[0][0]
    assert app.jobs.erase(where={"n": 1}, redact=True).complete and app.archive.verify().ok
    assert app.jobs.erase(task="secret.task").complete
    assert "secret" not in str(sql(app, "SELECT tasks FROM afterwork_segments"))
    passes(app)
    assert app.archive.verify().ok
    sql(app, "UPDATE afterwork_segments SET tasks = replace(tasks, '[2,', '[3,')")
    assert "tallies do not match" in app.archive.verify().problems[0]
