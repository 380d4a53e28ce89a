"""What ties jobs together stays with them, and a batch's summary goes when they do."""

import os

import pytest

from afterwork import Fail, Limit, NotFound, Wait, current_job
from afterwork.archive.query.scan import Scanner
from afterwork.archive.retention import batch_summaries
from afterwork.archive.tiers import Tiers
from afterwork.model.ids import derived_id, new_id
from support import AT_ONCE, add_finished, count, folder_url, ids, load_backup, passes, take_backup, tiers_to


def add_pay(app, **options):
    @app.task(name="pay", **options)
    def pay(n: int = 0):
        if n < 0:
            raise Fail("no account")
        if n == 99:
            pay.using(batch=current_job().batch_id).enqueue(100)

    return pay


def run_batch(app, pay, *numbers):
    with app.batch("run") as run:
        pay.using(batch=run).enqueue_many({"n": n} for n in numbers)
    app.run_worker(drain=True, concurrency=1)
    return run


def batch_ids(app):
    return {batch.id for batch in app.batches.list()}


@pytest.fixture
def opened(monkeypatch):
    """The segments whose bodies are read."""
    found, plain = [], Tiers.plain
    monkeypatch.setattr(Tiers, "plain", lambda tiers, segment: found.append(segment.id) or plain(tiers, segment))
    load = Scanner._load
    monkeypatch.setattr(Scanner, "_load", lambda scan, segment: found.append(segment.id) or load(scan, segment))
    return found


def test_a_summary_stays_as_long_as_any_of_its_jobs(app, opened):
    pay = add_pay(app)
    run, empty = run_batch(app, pay, 1, 2, 3, -4), run_batch(app, pay)
    with app.batch("open") as unfinished:
        pay.using(batch=unfinished, delay="1y").enqueue()
    app.archive.run(policy=AT_ONCE)
    passes(app)
    opened.clear()
    passes(app)
    assert opened == [] and batch_ids(app) == {run.id, empty.id, unfinished.id}
    app.archive.purge(older_than="0s", status="failed")
    for n in (1, 3):
        app.jobs.erase(where={"n": n})
        passes(app)
        assert app.batches.get(run.id).total == 4
    opened.clear()
    app.clock.advance("31d")
    passes(app)
    assert opened == [] and batch_ids(app) == {run.id, unfinished.id}
    app.jobs.erase(where={"n": 2})
    passes(app)
    with pytest.raises(NotFound):
        app.batches.get(run.id)
    assert batch_ids(app) == {unfinished.id}


def test_a_summary_stays_while_a_tier_is_down_or_a_job_waits_for_it(make_app):
    app = make_app("sqlite:///queue.db", settings=tiers_to(folder_url(), failed_after="1y"))
    pay = add_pay(app)
    run = run_batch(app, pay, 1, -2)
    follower = pay.using(after=run).enqueue()
    passes(app)
    app.jobs.erase(where={"n": -2})
    os.rename("cold", "away")
    assert not app.archive.run_scheduled_pass().ok and batch_ids(app) == {run.id}
    os.rename("away", "cold")
    app.jobs.erase(batch=run.id)
    passes(app)
    assert app.jobs.get(follower.id).waiting_for == [Wait("batch", run.id, "failed")]
    app.jobs.cancel(follower.id)
    passes(app)
    assert batch_ids(app) == set()


def test_each_pass_does_a_bounded_part_and_the_next_goes_on(sqlite_app, monkeypatch):
    app, pay = sqlite_app, add_pay(sqlite_app)
    for name, value in {"_PAGE": 2, "_PAGES": 2, "_SEARCHES": 2}.items():
        monkeypatch.setattr(batch_summaries, name, value)
    for n in (1, 1, 1, 1, 2, 2, 2):
        with app.batch("run") as run:
            pay.using(batch=run).enqueue(n)
    app.run_worker(drain=True)
    app.jobs.erase(where={"n": 2})
    assert [passes(app) and count(app, "batches") for _ in range(3)] == [7, 5, 4]


def test_links_survive_every_tier_and_export_and_are_found_in_few_segments(make_app, opened):
    app = make_app("sqlite:///queue.db", settings=tiers_to("sqlite:///warm.db", folder_url()))
    pay = add_pay(app, limit=Limit("tenant:7", ordered=True))
    run = run_batch(app, pay, 99)
    parent, child = app.jobs.list()
    last = pay.using(after=[run, parent], when="finished", needs_approval=True, queue="bank").enqueue()
    app.jobs.approve(last.id, by="ada")
    app.run_worker(drain=True)
    jobs = app.jobs.list()
    assert (child.parent_id, child.batch_id, jobs[2].depends_on) == (parent.id, run.id, [run.id, parent.id])
    for n in range(10):
        add_finished(app, 5, queue=f"other{n}", task="other", batch_id=new_id(), approved_by="bob")
    filters = [
        ({"batch": run.id}, jobs[:2]),
        ({"parent": parent.id}, [child]),
        ({"depends_on": run.id}, jobs[2:]),
        ({"approved_by": "ada"}, jobs[2:]),
    ]

    def check(app, tier):
        assert app.jobs.list(task="pay") == jobs and app.jobs.get(last.id).archived.tier == tier
        for wanted, expected in filters:
            opened.clear()
            assert app.jobs.list(**wanted) == expected and 0 < len(set(opened)) <= 3

    app.archive.run()
    check(app, "local")
    for tier in ("t1", "t2"):
        passes(app)
        check(app, tier)
        app.clock.advance("2d")
    for form in ("jsonl", "csv", "parquet"):
        app.jobs.export(f"all.{form}")
        other = make_app(f"sqlite:///{form}.db")
        other.jobs.import_file(f"all.{form}")
        check(other, "local")
    app.jobs.erase(task="pay", redact=True)
    assert [ids(app.jobs.find(**wanted)) for wanted, _ in filters] == [ids(expected) for _, expected in filters]


@pytest.mark.parametrize("target", ["a day ahead", "years ahead", "random"])
def test_a_job_is_found_after_an_imported_one_whose_id_has_a_wrong_time(sqlite_app, target):
    ahead = {"a day ahead": 14, "years ahead": 20_000, "random": -10}[target] * 3600 * 10**6
    job_id = derived_id(sqlite_app.clock.micros() + ahead, "x")
    [job_id] = add_finished(sqlite_app, id="f0" + job_id[2:14] + "4" + job_id[15:] if target == "random" else job_id)
    job = add_pay(sqlite_app).using(after=job_id).enqueue()
    assert ids(sqlite_app.jobs.find(depends_on=job_id)) == ids([job])


def start_payroll(app):
    pay = add_pay(app, limit=Limit("tenant:7", concurrency=1))
    with app.batch("january") as run:
        pay.using(batch=run, queue="first").enqueue_many({"n": n} for n in (1, 2))
        pay.using(batch=run, queue="second").enqueue_many({"n": n} for n in (3, 4))
    return run, pay.using(after=run, needs_approval=True).enqueue()


def finish_payroll(app, run, last):
    app.jobs.approve(last.id)
    app.run_worker(drain=True)
    assert (app.batches.get(run.id).unfinished, app.batches.get(run.id).failed) == (0, 0)
    assert [(job.status, len(job.attempts)) for job in app.jobs.find()] == [("completed", 1)] * 5
    assert [count(app, table) for table in ("jobs", "dependencies", "limit_keys", "key_places")] == [0] * 4


def test_a_move_carries_batches_waiting_jobs_and_keys(app, kind, make_app, new_database):
    run, last = start_payroll(app)
    app.run_worker(drain=True, queues=["first"])
    before = app.batches.list(), app.limits.list(), app.jobs.list()
    url = new_database({"sqlite": "postgresql", "postgresql": "mysql", "mysql": "sqlite"}[kind])
    app.move(url)
    moved = make_app(url)
    add_pay(moved, limit=Limit("tenant:7", concurrency=1))
    assert (moved.batches.list(), moved.limits.list(), moved.jobs.list()) == before and before[0][0].total == 4
    finish_payroll(moved, run, last)


@pytest.mark.parametrize("ended", [["first"], ["first", "second"]], ids=["some", "all"])
def test_after_a_restore_what_had_ended_is_counted_and_the_rest_goes_on(make_app, url, ended):
    app = make_app(url, settings=tiers_to(folder_url()))
    run, last = start_payroll(app)
    backup = take_backup(app)
    app.run_worker(drain=True, queues=ended)
    passes(app)
    load_backup(app, backup)
    assert app.archive.reconcile().problems == []
    assert app.batches.get(run.id).unfinished == 4 - 2 * len(ended)
    finish_payroll(app, run, last)


@pytest.mark.parametrize("first_queue", ["a", "z"])  # so that either segment is adopted first
def test_a_restored_batch_counts_the_members_that_were_added_since_the_backup(make_app, first_queue):
    app, broken = make_app("sqlite:///queue.db", settings=tiers_to(folder_url())), [True]

    @app.task(name="step")
    def step(n: int):
        if n == 1:
            step.using(batch=current_job().batch_id).enqueue(2)
        elif broken:
            raise Fail("broken")

    with app.batch("run") as run:
        step.using(batch=run, queue=first_queue).enqueue(1)
    last = step.using(after=run).enqueue(3)
    backup = take_backup(app)
    app.run_worker(drain=True)
    passes(app)
    load_backup(app, backup)
    app.archive.reconcile()
    broken.clear()
    app.run_worker(drain=True)
    batch = app.batches.get(run.id)
    assert (batch.total, batch.completed, batch.failed, app.jobs.get(last.id).status) == (2, 1, 1, "pending")
    assert app.jobs.retry_matching(batch=run.id).retried == 1
    app.run_worker(drain=True)
    batch = app.batches.get(run.id)
    assert (batch.total, batch.completed, batch.failed, app.jobs.get(last.id).status) == (2, 2, 0, "completed")
