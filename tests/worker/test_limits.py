"""Limits and fairness. Costs are counted in round trips and rows; `benchmarks/limits.py` has the times."""

import threading
import time

import pytest

from afterwork import InvalidInput, current_job
from afterwork.worker import head_reader
from proxy import Proxy
from support import command, count, fill_queues, running_worker, sql, wait_until

on_servers = pytest.mark.parametrize("kind", ["postgresql", "mysql"])


@pytest.fixture
def dear_readings(monkeypatch):
    """As with very many queues: all heads are read only when nothing else will do."""
    monkeypatch.setattr(head_reader.HeadReader, "_is_affordable", lambda _: False)


def test_a_new_rate_holds_at_once(app):
    app.queues.limit("default", rate="1/h")
    app.task(lambda: None).enqueue_many([{}] * 4)
    with running_worker(app):
        wait_until(lambda: count(app, "finished") == 1)
        app.queues.limit("default", rate="50/s")
        wait_until(lambda: count(app, "finished") == 4)


def test_an_operators_limit_stands_over_the_configured_one_until_it_is_lifted(make_app, url):
    def start(**limits):
        make_app(url, settings={"queues": {"mail": limits}}).run_worker(drain=True)
        return in_force()

    def in_force():
        return app.queues.get("mail").concurrency, app.queues.get("mail").rate

    app = make_app(url)
    assert start(concurrency=10, rate="50/s") == (10, "50/s")
    app.queues.limit("mail", concurrency=1)
    assert in_force() == start(concurrency=10, rate="50/s") == (1, "50/s")
    assert command("queues limit mail --rate 1/s -u", url).out == "Queue mail: concurrency 1, rate 1/s.\n"
    assert start(concurrency=20, rate="50/s") == (1, "1/s")
    command("queues limit mail --lift concurrency -u", url)
    assert in_force() == (20, "1/s")
    app.queues.limit("mail")
    assert (in_force(), start()) == ((20, "50/s"), (None, None))


def test_a_limit_that_version_1_took_from_the_configuration_follows_it(released, make_app):
    app, _ = released()
    app.migrate()
    for concurrency in (2, 5):
        settings = {"queues": {"limited": {"concurrency": concurrency}}}
        make_app(app.settings.url, migrate=False, settings=settings).run_worker(drain=True)
    assert (app.queues.get("limited").concurrency, app.queues.get("limited").rate) == (5, "10/s")


@on_servers
def test_a_distant_database_gives_a_rates_jobs_many_to_a_claim_and_never_early(make_app, url):
    with Proxy(url, round_trip=0.02) as proxy:
        app, far, claims = make_app(url), make_app(proxy.url), set()
        far.task(name="work")(lambda: claims.add(current_job().claim.token))
        app.queues.limit("default", rate="100/s")
        started = app.clock.now()
        app.task(name="work")(lambda: None).enqueue_many([{}] * 200)
        far.run_worker(drain=True)
        far.close()
    starts = sorted(job.attempts[0].started_at for job in app.jobs.find())
    assert len(claims) < 30 and all((at - started).total_seconds() > n / 100 - 0.05 for n, at in enumerate(starts))


def test_queues_of_equal_priority_take_turns(app):
    ran = []

    @app.task
    def work(name: str):
        ran.append(name)
        if len(ran) == 5:
            work.using(queue="b").enqueue("b")
        time.sleep(0 if "b" in ran else 0.06)

    work.using(queue="a").enqueue_many([{"name": "a"}] * 300)
    app.run_worker(drain=True, concurrency=2)
    assert ran.index("b") < 30


def test_among_many_queues_an_urgent_job_a_pause_and_a_resume_act_at_once(app, dear_readings):
    ran, gate = [], threading.Event()

    @app.task(name="work")
    def work():
        ran.append(current_job().queue)
        gate.wait(60)
        time.sleep(0 if "urgent" in ran else 0.06)

    fill_queues(app, work, [f"q{n:03}" for n in range(100)])
    fill_queues(app, work, ["paused"], jobs=50)
    with running_worker(app, concurrency=1):
        wait_until(lambda: ran)
        sql(app, "INSERT INTO afterwork_queues (name, paused) VALUES ('paused', 1)")  # with no word to the worker
        work.using(queue="urgent", priority=1).enqueue()
        gate.set()
        wait_until(lambda: count(app, "jobs") == 50)
        assert ran.index("urgent") < 5 and "paused" not in ran
        app.queues.resume("paused")
        wait_until(lambda: count(app, "jobs") == 0)


def test_new_jobs_keep_their_order_and_delays_end_when_readings_are_dear(app, dear_readings):
    ran = []
    work = app.task(lambda n: ran.append(n))
    with running_worker(app, concurrency=1):
        work.enqueue_many({"n": n} for n in range(1000))
        work.using(delay="0.5s").enqueue(1000)
        wait_until(lambda: len(ran) == 1001)
    assert ran == [*range(1001)]


@on_servers
@pytest.mark.parametrize("others", ["unserved", "served", "rate", "concurrency"])
def test_other_queues_cost_a_worker_no_round_trips(make_app, url, others):
    app, names = make_app(url), [f"q{n}" for n in range(300)]
    work, unknown = (app.task(name=name)(lambda: None) for name in ("work", "unknown"))
    fill_queues(app, unknown if others == "served" else work, names, jobs=2)
    if others in ("rate", "concurrency"):
        limit = f"'1/h', {1 << 62}, NULL" if others == "rate" else "NULL, NULL, 1"
        rows = ", ".join(f"('{name}', {limit})" for name in names)
        sql(app, f"INSERT INTO afterwork_queues (name, rate, next_start, concurrency) VALUES {rows}")
        sql(app, f"UPDATE afterwork_jobs SET state = 2, lease_until = {1 << 62} WHERE turn % 2 = 0")
        sql(app, "DELETE FROM afterwork_queues WHERE name NOT IN (SELECT queue FROM afterwork_jobs WHERE state = 2)")
        sql(app, "DELETE FROM afterwork_jobs WHERE queue NOT IN (SELECT name FROM afterwork_queues)")
    fill_queues(app, work, ["ours"])
    with Proxy(url) as proxy:
        far, requests = make_app(proxy.url), []
        far.task(name="work")(lambda: requests.append(proxy.requests))
        proxy.requests = 0
        with running_worker(far, role="executor", queues=["ours"] if others == "unserved" else None):
            wait_until(lambda: requests)
        far.close()
    assert len(requests) == 1 and requests[0] < 150


@on_servers
def test_overdue_schedules_fire_many_to_a_round_trip(make_app, url):
    app = make_app(url)
    work = app.task(name="work")(lambda: None)
    for n in range(250):
        app.schedules.create(work, "@daily", name=f"s{n}")
    with Proxy(url) as proxy:
        far = make_app(proxy.url)
        far.clock.advance("1d")
        proxy.requests = 0
        far.parts.ticks.fire_due()
        far.close()
    assert app.jobs.count(status="pending") == 250 and proxy.requests < 100


@pytest.mark.parametrize(
    "use",
    [
        lambda app: app.queues.limit("t-*", rate="5/s"),
        lambda app: app.queues.pause("t-*"),
        lambda app: app.run_worker(queues=["t-*"], drain=True),
        lambda app: app.run_worker(queues="a,b", drain=True),
        lambda app: app.task(queue="t-{tenant}"),
        lambda app: app.archive.set_floor("7y", "t-*"),
        lambda app: type(app)(app.settings.url, settings={"archive": {"queues": {"t-*": {"keep_at_least": "7y"}}}}),
    ],
)
def test_a_pattern_in_place_of_a_queues_name_is_refused(sqlite_app, use):
    with pytest.raises(InvalidInput, match=r"in full|one by one"):
        use(sqlite_app)
