"""Which code a job runs, and when."""

import time
from datetime import UTC, datetime, timedelta
from functools import partial, wraps

import pytest
from fastapi.testclient import TestClient

from afterwork import Conflict, InvalidInput, Retry, Snooze, current_job
from afterwork.testing import Sandbox
from afterwork.web import create_app
from samples.write import KEY
from support import AT_ONCE, command, folder_url, ids, outcomes, passes, running_worker, tiers_to, wait_until


def careless(function):
    calls = []

    def wrapper(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    return wrapper


def sender(channel):
    def send():
        return channel

    return send


def pay(): ...
def refund(): ...


@pytest.mark.parametrize(
    "functions",
    [
        (careless(pay), careless(refund)),
        (careless(careless(pay)), careless(careless(refund))),
        (sender("mail"), sender("sms")),
        (wraps(pay)(sender("mail")), wraps(pay)(sender("sms"))),
        (lambda: 1, careless),
        (partial(sender, "mail"), partial(sender, "sms")),
    ],
)
def test_two_different_functions_cannot_have_one_name(sqlite_app, functions):
    sqlite_app.task(name="work")(functions[0]), sqlite_app.task(name="work")(functions[0])
    with pytest.raises(InvalidInput, match="Two functions"):
        sqlite_app.task(name="work")(functions[1])


def test_a_function_may_be_defined_again(sqlite_app):
    for version in (1, 2):
        scope = {"__name__": "notebook", "app": sqlite_app, "careless": careless}
        exec(f"@app.task\n@careless\ndef work(): return {version}", scope)
    assert [task() for task in sqlite_app.tasks.values()] == [2]


def test_a_partial_and_a_callable_object_need_a_name_and_then_work(sqlite_app):
    class Doubler:
        async def __call__(self, n: int):
            return 2 * n

    with pytest.raises(InvalidInput, match="name="):
        sqlite_app.task(partial(pow, 2))
    jobs = [
        sqlite_app.task(name=str(n))(one).enqueue(5) for n, one in enumerate((partial(lambda a, b: a**b, 2), Doubler()))
    ]
    sqlite_app.run_worker(drain=True)
    assert [sqlite_app.jobs.result(job.id) for job in jobs] == [32, 10]


def test_jobs_of_a_renamed_task_make_status_unhealthy_until_an_alias_runs_them(make_app, url):
    old, new, newest = make_app(url), make_app(url), make_app(url)
    old.clock.set("2d ago")
    job = old.task(name="shop.old")(lambda: None).enqueue()
    new.task(name="shop.new")(lambda: None)
    assert "Jobs of shop.old have waited in queue default for 2d" in new.status().problems[0]
    with running_worker(new):
        assert not new.status("1y").healthy
    newest.task(name="shop.new", aliases=["shop.old"], timeout="30s")(lambda: "ran")
    with pytest.raises(InvalidInput, match=r"Both shop\.new and shop\.old"):
        newest.task(name="shop.old")(lambda: None)
    newest.run_worker(drain=True)
    assert (newest.jobs.result(job.id), newest.status().healthy) == ("ran", True)


def test_jobs_that_a_live_worker_can_never_run_make_status_unhealthy(make_app, url):
    producer, app = make_app(url, keys=KEY), make_app(url)
    producer.clock.set("2d ago")
    producer.task(name="secret", encrypt=True)(lambda: None).enqueue()
    producer.task(name="late")(lambda: None).enqueue()
    app.task(name="secret")(lambda: None)
    with running_worker(app):
        app.task(name="late", timeout="30s")(lambda: None)
        first = app.status().workers[0].seen_at
        wait_until(lambda: app.status().workers[0].seen_at > first)
        late, secret = sorted(app.status("1y").problems)
    assert "has that task" in late and "has their encryption key" in secret


@pytest.mark.parametrize("timeout", [None, "30s"])
def test_a_job_with_a_new_argument_waits_for_a_worker_that_takes_it(make_app, url, timeout):
    old, new = make_app(url), make_app(url)
    old.task(name="send", timeout=timeout)(lambda to: "old")
    job = new.task(name="send")(lambda to, cc=None: cc).enqueue("ada", cc="bob")
    old.run_worker(drain=True)
    assert old.jobs.get(job.id) == job and old.status().healthy
    new.clock.advance("1h")
    assert "for a worker that takes their arguments" in new.status().problems[0]
    new.run_worker(drain=True)
    assert (new.jobs.result(job.id), outcomes(new, job)) == ("bob", ["completed"])


def test_a_tasks_own_bad_enqueue_fails_it(sqlite_app):
    other = sqlite_app.task(name="other")(lambda: None)
    job = sqlite_app.task(name="work", max_attempts=1)(lambda: other.enqueue(unknown=1)).enqueue()
    sqlite_app.run_worker(drain=True)
    assert outcomes(sqlite_app, job) == ["failed"]


@pytest.mark.parametrize("timeout", [None, "30s"])
def test_a_snooze_costs_no_attempt_and_both_it_and_a_retry_take_an_instant(app, timeout):
    @app.task(max_attempts=2, timeout=timeout)
    def work():
        raise [Snooze("1h"), Snooze(datetime(2100, 1, 1, tzinfo=UTC)), Retry(after="2101-01-01"), ValueError][
            current_job().attempt - 1
        ]

    job, due = work.enqueue(), []
    for _ in range(3):
        app.run_worker(drain=True)
        due.append(app.jobs.get(job.id).run_at)
        app.jobs.run_now(job.id)
    app.run_worker(drain=True)
    assert timedelta(hours=1) < due[0] - job.created_at < timedelta(hours=1.1)
    assert [at.year for at in due[1:]] == [2100, 2101]
    assert outcomes(app, job) == ["snoozed", "snoozed", "failed", "failed"]
    with pytest.raises(Conflict, match="it is dead"):
        app.jobs.run_now(job.id)
    with pytest.raises(InvalidInput, match="a duration, such as '90s', or an instant"):
        Snooze(30)


def test_a_job_that_snoozes_for_ever_stays_small(sqlite_app):
    @sqlite_app.task(max_attempts=1)
    def poll():
        raise Snooze("1m")

    with Sandbox(sqlite_app) as sandbox:
        poll.enqueue()
        *_, last = ran = sandbox.run_for("150m")
    assert (len(ran) >= 150, len(last.attempts), last.status) == (True, 100, "pending")


def test_run_now_from_the_command_line_and_http(sqlite_app):
    first, second = sqlite_app.task(lambda: None).using(delay="1y").enqueue_many([{}] * 2)
    assert command("jobs run-now --by ada -u", sqlite_app.settings.url, first).code == 0
    site = TestClient(create_app(sqlite_app, token="t" * 40), headers={"Authorization": f"Bearer {'t' * 40}"})
    assert site.post(f"/api/jobs/{second}/run-now").status_code == 200
    sqlite_app.run_worker(drain=True)
    assert sqlite_app.jobs.count(status="completed") == 2
    assert [entry.by for entry in sqlite_app.archive.history(action="run_now")] == ["web-admin", "ada"]


def test_a_job_names_its_parent_in_every_tier_and_export(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))
    leaf = app.task(name="leaf")(lambda: str(current_job().parent_id))

    async def concurrent():
        await leaf.aenqueue(), await leaf.aenqueue_many([{}])

    def sync():
        leaf.enqueue(), leaf.enqueue_many([{}])

    parents = [app.task(concurrent).enqueue(), app.task(timeout="30s")(sync).enqueue()]
    app.run_worker(drain=True)
    children = [app.jobs.list(parent=parent.id) for parent in parents]
    assert [[(job.parent_id, job.result) for job in two] for two in children] == [
        [(one.id, str(one.id))] * 2 for one in parents
    ]
    app.archive.run(policy=AT_ONCE)
    app.clock.advance("2d")
    passes(app)
    app.jobs.export("jobs.csv")
    (other := make_app("sqlite:///other.db")).jobs.import_file("jobs.csv")
    assert [app.jobs.list(parent=parent) for parent in parents] == children and parents[0].parent_id is None
    found = command("jobs list --oldest-first --format json -u", other.settings.url, "--parent", parents[0].id)
    assert [job["id"] for job in found.json] == ids(children[0])


def test_a_naive_datetime_is_refused_unless_the_process_is_on_utc(sqlite_app, monkeypatch):
    work, naive = sqlite_app.task(lambda: None), datetime(2100, 1, 1)
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "EST5"), time.tzset()
            for use in (
                lambda: work.using(run_at=naive),
                lambda: Snooze(naive),
                lambda: sqlite_app.jobs.list(created_after=naive),
            ):
                with pytest.raises(InvalidInput, match="no time zone"):
                    use()
            assert work.using(run_at="2100-01-01").enqueue().run_at == naive.replace(tzinfo=UTC)
            patch.setenv("TZ", "UTC0"), time.tzset()
            assert work.using(run_at=naive).enqueue().run_at == naive.replace(tzinfo=UTC)
    finally:
        time.tzset()
