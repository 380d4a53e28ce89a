"""Batches, approval and keys through commands, HTTP, metrics and `status`."""

import pytest
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry

from afterwork import Fail, Limit, Wait
from afterwork.contrib.prometheus import AfterworkCollector
from afterwork.model.keyring import new_key
from afterwork.model.status import KeyInfo
from afterwork.store import key_sizes
from afterwork.web import User, create_app
from support import command, running_worker, wait_until


def add_pay(app, **options):
    @app.task(name="pay", **options)
    def pay(n: int = 0):
        if n < 0:
            raise Fail("no account")

    return pay


def metric(app, name, **labels):
    registry = CollectorRegistry()
    registry.register(AfterworkCollector(app))
    return registry.get_sample_value(f"afterwork_{name}", labels)


def test_batches_approval_and_keys_on_the_command_line(sqlite_app, monkeypatch):
    app, pay = sqlite_app, add_pay(sqlite_app, limit=Limit("tenant:7", concurrency=1))
    monkeypatch.setattr("afterwork.cli.options.load_app", lambda *_: app)
    with app.batch("january") as run:
        good, bad, _ = pay.using(batch=run).enqueue_many({"n": n} for n in (1, -1, -2))
    assert command("limits list").out.split() == ["KEY", "WAITING", "RUNNING", "tenant:7", "3", "0"]
    added = command(f"jobs enqueue pay --after {run.id} --after {good} --when finished --needs-approval").out
    job_id = added.split()[1]
    assert f"It waits for batch {run.id}, job {good}, approval." in added
    assert command("queues list").out.split()[:6] == ["NAME", "READY", "SCHEDULED", "WAITING", "BLOCKED", "RUNNING"]
    assert command("status").out.splitlines()[1].split()[:6] == ["default", "0", "0", "1", "3", "0"]
    assert command("jobs enqueue pay --when failed").code == command("jobs enqueue pay --after 7").code == 2
    app.run_worker(drain=True)

    shown = command("batches show --limit 1", run.id).out
    assert f"{bad}  pay   failed  " in shown and "no account" in shown and "These are 1 of 2" in shown
    assert len(command("batches show --format json", run.id).json["failures"]) == 2
    assert f"Batch      {run.id}" in command("jobs show", good).out
    assert "Waits for  approval" in command("jobs show", job_id).out
    assert command("jobs approve --by ada", job_id).out == f"Approved {job_id} as ada.\n"
    assert "ada has approved it" in command("jobs approve", job_id).err
    shown = command("jobs show", job_id).out
    assert f"{run.id}, {good} (when finished)" in shown and "UTC by ada" in shown and "Limit key  tenant:7" in shown

    with app.batch("february") as later:
        pay.using(batch=later).enqueue()
    assert [one["name"] for one in command("batches list --format json").json] == ["february", "january"]
    assert [one["name"] for one in command("batches list --unfinished --format json").json] == ["february"]
    assert command("batches cancel", later.id).out == "1 job cancelled.\n"
    assert (command("batches cancel", run.id).code, command("batches show", good).code) == (1, 1)


def test_over_http_the_approver_is_the_caller_and_a_reader_sees_no_encrypted_error(make_app):
    app = make_app("sqlite:///queue.db", keys=new_key("k"))
    pay = add_pay(app, encrypt=True, limit=Limit("tenant:7", concurrency=1))
    ada, reader = (
        TestClient(create_app(app, authenticate=lambda _, user=user: user), headers={"Authorization": "Bearer x"})
        for user in (User("ada", admin=True), User("bob"))
    )
    with app.batch("january") as run:
        bad = pay.using(batch=run).enqueue(-1)
        pay.using(batch=run, delay="1h").enqueue()
    job = ada.post("/api/jobs", json={"task": "pay", "after": str(run.id), "needs_approval": True}).json()
    assert [wait["kind"] for wait in job["waiting_for"]] == ["batch", "approval"]
    app.run_worker(drain=True)

    assert reader.get("/api/limits").json()["items"] == [{"key": "tenant:7", "waiting": 1, "running": 0}]
    assert reader.get("/api/batches?unfinished=true").json()["items"][0]["failed"] == 1
    assert reader.get(f"/api/batches?after={run.id}").json()["items"] == []
    [seen], [hidden] = (one.get(f"/api/batches/{run.id}").json()["failures"] for one in (ada, reader))
    assert seen["id"] == hidden["id"] == str(bad.id) and "no account" in seen["error"] and "account" not in str(hidden)
    approve, cancel = f"/api/jobs/{job['id']}/approve", f"/api/batches/{run.id}/cancel"
    assert reader.post(approve).status_code == reader.post(cancel).status_code == 403
    assert ada.post(approve, json={"by": "eve"}).json()["approved_by"] == "ada"
    assert (ada.post(approve).status_code, ada.get(f"/api/batches/{bad.id}").status_code) == (409, 404)
    assert ada.post(cancel).json()["cancelled"] == 1
    assert [(one.action, one.by) for one in app.archive.history()[:2]] == [("cancel", "ada"), ("approve", "ada")]


def test_metrics_count_batches_and_name_only_the_fullest_keys(app, monkeypatch):
    pay = add_pay(app, limit=Limit("tenant:{n}", concurrency=1))
    with app.batch("january") as run:
        pay.using(batch=run).enqueue_many({"n": n} for n in (0, -1))
        pay.using(batch=run, delay="1d").enqueue_many({"n": n} for n in range(1, 13) for _ in range(n + 10))
    pay.using(after=run).enqueue()
    pay.using(delay="1d", priority=5).enqueue(12)
    app.run_worker(drain=True)
    app.clock.advance("1h")
    registry = CollectorRegistry()
    registry.register(AfterworkCollector(app))
    found = {(one.name[10:], *one.labels.values()): one.value for kind in registry.collect() for one in kind.samples}
    assert [found["queue_jobs", "default", state] for state in ("waiting", "blocked")] == [1, 199 - 13]
    assert [found["open_batch_jobs", state] for state in ("completed", "failed", "unfinished")] == [1, 1, 198]
    assert found[("open_batches",)] == 1 and found[("open_batch_oldest_seconds",)] >= 3600
    assert {key[1] for key in found if key[0] == "key_jobs"} == {f"tenant:{n}" for n in range(3, 13)}
    assert found[("fullest_key_jobs",)] == found["key_jobs", "tenant:12", "waiting"] == 23
    monkeypatch.setattr(key_sizes, "_SPARE_LANES", 0)
    assert app.limits.list(limit=2) == [KeyInfo("tenant:12", 23, 0), KeyInfo("tenant:11", 21, 0)]


def test_status_names_each_failure_that_jobs_wait_for(app):
    pay = add_pay(app)
    crowded = pay.enqueue(-1)
    with app.batch("january") as run:
        pay.using(batch=run).enqueue(-1)
    pay.using(after=crowded).enqueue_many([{}] * 350)
    follower = pay.using(after=run).enqueue()
    pay.using(after=pay.enqueue_many([{"n": -1}] * 320), when="finished", needs_approval=True).enqueue()
    last = pay.enqueue(-1)
    pay.using(after=last).enqueue()
    app.run_worker(drain=True)
    status = app.status()
    assert [(one.target, one.jobs, one.counted_all) for one in status.awaited_failures] == [
        (Wait("job", crowded.id, "failed"), 100, False),
        (Wait("batch", run.id, "failed"), 1, True),
        (Wait("job", last.id, "failed"), 1, True),
    ]
    assert status.healthy and status.warnings[0].startswith("At least 100 jobs, such as ")
    assert status.warnings[1].startswith(f"Job {follower.id} of pay waits for batch {run.id} (failed); retry")
    app.jobs.retry(crowded.id)
    app.jobs.cancel(follower.id)
    assert metric(app, "awaited_failures") == 1


def test_keyed_jobs_are_stuck_if_no_worker_has_seen_them_or_can_run_them(make_app, url):
    producer, app = make_app(url), make_app(url)
    producer.clock.set("2d ago")
    pay = add_pay(producer, limit=Limit("tenant:{n}", concurrency=1))
    pay.using(queue="later", delay="9d").enqueue(1)
    pay.using(queue="asks", needs_approval=True).enqueue(2)
    pay.using(queue="paused").enqueue(3)
    app.queues.pause("paused")
    assert app.status().healthy
    pay.enqueue_many([{"n": 4}] * 3)
    [problem] = app.status().problems
    assert problem.startswith("Jobs of pay have waited in queue default for 2d, and no live worker has that task")
    app.task(name="other")(lambda: None)
    with running_worker(app):
        wait_until(lambda: app.queues.get("default").ready)
        [problem] = app.status("0s").problems
        assert "pay have waited in queue default" in problem and "no live worker has that task" in problem


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_key_with_a_few_jobs_gets_no_series(app):
    add_pay(app, limit=Limit("tenant:{n}", concurrency=1)).enqueue(1)
    assert (metric(app, "fullest_key_jobs"), metric(app, "key_jobs", key="tenant:1", state="waiting")) == (1, None)
