import json
import threading

import pytest
from fastapi.testclient import TestClient
from web_support import ADMIN, BIG, FUTURE, add_echo, bearer, client_for, listed, site_for

from afterwork.web.operations import MAX_RUNNING
from support import AT_ONCE, add_finished, wait_until

UNKNOWN = "01900000-0000-7000-8000-000000000000"


def test_the_five_archive_endpoints(app):
    client = client_for(app)
    mail = add_finished(app, 5, queue="mail", ago="10d")
    add_finished(app, 2, queue="other", ago="10d")
    run = {
        "queue": "mail",
        "reason": "compliance",
        "policy": {"completed_after": "7d"},
        "config": {"compression": "gzip"},
    }

    assert client.post("/api/archive/jobs", json=run | {"dry_run": True}).json()["jobs_archived"] == 5
    assert listed(client, "/api/archive/jobs") == []
    result = client.post("/api/archive/jobs", json=run).json()
    assert (result["jobs_archived"], type(result["duration"])) == (5, float)

    [item] = client.get("/api/archive/jobs", params={"limit": 1, "offset": 1}).json()["items"]
    assert item.keys() == {
        *("id", "queue", "task", "status", "created_at", "finished_at", "archived_at", "archival_reason"),
        *("archived_by", "tier", "original_payload_size", "payload_compressed"),
    }
    assert (item["id"], item["archived_by"], item["archival_reason"]) == (mail[1], "web-admin", "compliance")

    assert client.post(f"/api/archive/jobs/{mail[0]}/restore").json()["status"] == "pending"
    assert client.post(f"/api/archive/jobs/{mail[0]}/restore").status_code == 404
    stats = client.get("/api/archive/stats").json()
    assert stats["jobs_archived"] == stats["by_queue"]["mail"]["jobs_archived"] == 4
    assert stats["by_tier"].keys() == {"local"}
    assert [entry["action"] for entry in stats["recent_operations"]] == ["restore", "archive"]
    assert client.get("/api/archive/stats?queue=other").json()["recent_operations"] == []

    def purge(**body):
        return client.request("DELETE", "/api/archive/purge", json={"older_than": FUTURE} | body).json()["jobs_purged"]

    assert purge(dry_run=True) == 4
    assert purge(dry_run=False, queue="other") == purge(dry_run=False, status="dead") == 0
    assert purge(dry_run=False, older_than="2001-01-01T00:00:00+01:00") == 0
    assert purge(dry_run=False) == 4
    assert {entry.by for entry in app.archive.history()} == {"web-admin"}


def test_every_filter_filters(app):
    client = client_for(app)
    fields = {"task": "send", "tags": ("user:7",), "payload": {"to": {"id": BIG}}, "error": "Timeout"}
    [old] = add_finished(app, queue="mail", status="dead", ago="10d", **fields)
    app.archive.run(policy=AT_ONCE)
    [new] = add_finished(app, payload={"to": {"id": BIG + 1}})
    for query in (
        *({"queue": "mail"}, {"task": "send"}, {"status": ["dead", "failed"]}, {"tag": "user:7"}),
        *({"where": f"to.id={BIG}"}, {"error_contains": "timeout"}, {"archived": "yes"}),
        *({"created_before": "1d ago"}, {"finished_before": "1d ago"}),
    ):
        assert listed(client, **query) == listed(client, "/api/archive/jobs", **query) == [old], query
        assert client.get("/api/jobs/count", params=query).json() == {"count": 1}
    for query in ({"created_after": "1d ago"}, {"finished_after": "1d ago"}, {"status": "completed"}):
        assert (listed(client, **query), listed(client, "/api/archive/jobs", **query)) == ([new], []), query
    assert listed(client, archived="no") == [new]


def test_a_job_from_enqueue_to_export_keeps_its_big_integer(app):
    client = client_for(app)
    add_echo(app)
    reply = client.post("/api/jobs", json={"task": "echo", "payload": {"value": BIG}, "tags": ["a"], "priority": 3})
    assert reply.status_code == 201
    app.run_worker(drain=True)
    app.archive.run(policy=AT_ONCE)
    job = client.get(f"/api/jobs/{reply.json()['id']}").json()
    assert (job["payload"], job["result"], job["tags"], job["priority"]) == ({"value": BIG}, BIG, ["a"], 3)
    assert f">{BIG}<" in client.get(f"/jobs/{job['id']}").text
    assert json.loads(client.post("/api/jobs/export", json={"filter": {"tag": "a"}}).text)["result"] == BIG


def test_pages_follow_each_other(sqlite_app):
    client, made = client_for(sqlite_app), add_finished(sqlite_app, 7)
    first = client.get("/api/jobs?limit=4").json()
    second = client.get("/api/jobs", params={"limit": 4, "after": first["next_after"]}).json()
    assert [item["id"] for item in first["items"] + second["items"]] == made[::-1]
    assert second["next_after"] is None


def test_retry_cancel_group_hold_and_erase(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    dead = add_finished(app, 3, status="dead", error="Boom", tags=lambda n: (f"user:{n}",))
    assert [(one["key"], one["count"]) for one in client.get("/api/jobs/groups").json()["items"]] == [("Boom", 3)]

    def bulk(verb, dry_run=False, **wanted):
        return client.post(f"/api/jobs/{verb}", json={"filter": wanted, "dry_run": dry_run}).json()

    assert bulk("retry", True, status="dead")["retried"] == len(listed(client, status="dead")) == 3
    assert client.post(f"/api/jobs/{dead[0]}/retry").json()["status"] == "pending"
    assert client.post(f"/api/jobs/{dead[0]}/retry").status_code == 409
    assert bulk("retry", status="dead")["retried"] == 2
    assert client.post(f"/api/jobs/{dead[0]}/cancel").json()["status"] == "cancelled"
    assert bulk("cancel", queue="default")["cancelled"] == 2

    hold = client.post("/api/holds", json={"filter": {"tag": "user:1"}, "reason": "Dispute"}).json()
    assert (listed(client, "/api/holds"), hold["by"]) == ([hold["id"]], "web-admin")
    erased = bulk("erase", queue="default")
    assert (erased["erased"], erased["kept_because"], listed(client)) == (2, {"hold": 1}, [dead[1]])
    assert [client.delete(f"/api/holds/{hold['id']}").status_code for _ in range(2)] == [200, 404]
    assert client.get("/api/journal?action=erase").json()["items"][0]["jobs"] == 2
    assert "user:" not in client.get("/api/logs").text + client.get("/api/operations").text


def test_queues_schedules_status_and_logs(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    assert client.post("/api/queues/eu/mail/pause").json()["paused"] is True
    assert client.put("/api/queues/eu/mail/limits", json={"rate": "5/s"}).json()["rate"] == "5/s"
    assert client.get("/api/status").json()["queues"] == client.get("/api/queues").json()["items"] != []
    assert client.post("/api/queues/eu/mail/resume").json()["paused"] is False
    latest = client.get("/api/journal?limit=1").json()["items"][0]
    assert [latest[key] for key in ("by", "action", "queue")] == ["web-admin", "resume", "eu/mail"]
    assert client.get("/api/logs?source=worker").json() == {"items": []}

    schedule = app.schedules.create(add_echo(app), "0 2 * * *", name="nightly", payload={"value": 1})
    assert client.get("/api/schedules/nightly").json()["payload"] == {"value": 1}
    assert [client.post("/api/schedules/nightly/cancel").status_code for _ in range(2)] == [200, 409]
    assert listed(client, "/api/schedules", status="active") == []
    assert listed(client, "/api/schedules", status="terminated") == [str(schedule.id)]


REFUSED = [
    ("GET", "/api/jobs?queu=a", None, 422, "did you mean 'queue'"),
    ("GET", "/api/jobs?queue=a&queue=b", None, 422, "only once"),
    ("GET", "/api/jobs?queue=", None, 422, "queue name"),
    ("GET", "/api/jobs?status=", None, 422, "Unknown status"),
    ("GET", "/api/jobs?where=nothing", None, 422, "path=value"),
    ("GET", "/api/jobs?limit=1001", None, 422, "limit"),
    ("GET", "/api/archive/jobs?archived=no", None, 422, "only archived"),
    ("GET", "/api/jobs/nonsense", None, 422, "UUID"),
    ("GET", f"/api/jobs/{UNKNOWN}", None, 404, "no job"),
    ("GET", f"/api/operations/{UNKNOWN}", None, 404, "no plan"),
    ("GET", "/api/nothing", None, 404, "Not Found"),
    ("POST", "/api/archive/jobs?dry_run=true", {}, 422, "Unknown query parameter"),
    ("POST", "/api/archive/jobs", {"archived_by": "someone else"}, 422, "Unknown key 'archived_by'"),
    ("POST", "/api/archive/jobs", {"policy": {"completed_after": "30"}}, 422, "with a unit"),
    ("POST", "/api/archive/jobs", {"dry_run": "no"}, 422, "dry_run"),
    ("POST", "/api/archive/jobs", [], 422, "JSON object"),
    ("DELETE", "/api/archive/purge", {"older_than": FUTURE}, 422, "dry_run is required"),
    ("DELETE", "/api/archive/purge", {"dry_run": False}, 422, "older_than is required"),
    ("DELETE", "/api/archive/purge", {"dry_run": False, "older_than": "2999-01-01"}, 422, "RFC 3339"),
    ("DELETE", "/api/archive/purge", {"dry_run": False, "older_than": FUTURE, "status": []}, 422, "status"),
    ("POST", "/api/jobs/erase", {"filter": {}, "dry_run": False}, 422, "Give a filter"),
    ("POST", "/api/jobs/erase", {"filter": {"queue": "a", "tags": "b"}, "dry_run": False}, 422, "filter.tags"),
    ("POST", "/api/jobs", {"task": "ecko"}, 422, "did you mean 'echo'"),
    ("POST", "/api/jobs", {"task": "echo", "payload": {"value": float("nan")}}, 422, "NaN"),
    ("POST", "/api/jobs", {"task": "echo", "payload": {"value": "x" * (1 << 20)}}, 413, "max_payload_size"),
    ("POST", "/api/holds", {"filter": {}, "reason": "x", "\ud800": 1}, 422, "surrogate"),
]


def test_bad_requests_are_refused_with_a_reason(sqlite_app):
    client = client_for(sqlite_app)
    add_echo(sqlite_app)
    for method, path, body, status, why in REFUSED:
        content = None if body is None else json.dumps(body)
        reply = client.request(method, path, content=content, headers={"Content-Type": "application/json"})
        assert (reply.status_code, why in reply.json()["detail"]) == (status, True), (path, reply.text)
    assert sqlite_app.jobs.count() == 0


def test_a_dry_run_that_is_not_sent_as_json_is_not_taken_for_an_empty_body(sqlite_app):
    add_finished(sqlite_app, ago="100d")
    client = client_for(sqlite_app)
    assert client.post("/api/archive/jobs", data={"dry_run": "true"}).status_code == 422
    assert client.post("/api/archive/jobs").json()["jobs_archived"] == 1


@pytest.mark.parametrize("chunked", [False, True])
def test_a_large_body_is_refused(sqlite_app, chunked):
    chunks = [b" " * 100_000] * 3
    reply = client_for(sqlite_app).post("/api/archive/jobs", content=iter(chunks) if chunked else b"".join(chunks))
    assert ("content-length" not in reply.request.headers, reply.status_code) == (chunked, 413)


def test_a_long_operation_is_followed_and_blocks_nothing(sqlite_app, monkeypatch):
    add_finished(sqlite_app, 4)
    go_on, run = threading.Event(), sqlite_app.archive.run

    def stalling(on_progress, **options):
        return run(on_progress=lambda *counts: (on_progress(*counts), go_on.wait()), **options)

    monkeypatch.setattr(sqlite_app.archive, "run", stalling)
    with TestClient(site_for(sqlite_app), headers=bearer(ADMIN)) as client:

        def start(queue):
            body = {"queue": queue, "policy": {"archive_after": "0s", "batch_size": 1}}
            return client.post("/api/archive/jobs", json=body, headers={"Prefer": "respond-async"})

        started = start("default")
        address = started.headers["Location"]
        wait_until(lambda: client.get(address).json()["done"])
        assert started.status_code == 202
        assert client.get(address).json().items() >= {"state": "running", "done": 1, "total": 4}.items()
        assert "1 of 4 jobs so far" in client.get(address.removeprefix("/api")).text
        assert len(listed(client)) == 4

        for n in range(1, MAX_RUNNING):
            add_finished(sqlite_app, queue=f"more-{n}")
            assert start(f"more-{n}").status_code == 202
        assert start("default").status_code == 429
        go_on.set()
        wait_until(lambda: {one["state"] for one in client.get("/api/operations").json()["items"]} == {"completed"})
        assert client.get(address).json()["result"]["jobs_archived"] == 4


def test_an_unreachable_tier_is_an_error_and_not_an_empty_list(make_app, new_database, tmp_path):
    settings = {"archive": {"archive_after": "0s", "target": "warm"}, "tiers": {"warm": {"url": "sqlite:///warm.db"}}}
    app = make_app(new_database("sqlite"), settings=settings)
    add_finished(app)
    assert app.archive.run_scheduled_pass().jobs_moved == 1
    app.close()
    (tmp_path / "warm.db").write_text("not a database" * 100)
    client = client_for(app)
    reply = client.get("/api/archive/jobs")
    assert (reply.status_code, "warm" in reply.text) == (503, True)
    erased = client.post("/api/jobs/erase", json={"filter": {"queue": "default"}, "dry_run": False})
    assert (erased.status_code, erased.json()["complete"]) == (503, False)


def test_a_crash_is_logged_without_what_it_quotes(sqlite_app, monkeypatch):
    monkeypatch.setattr(sqlite_app.jobs, "page", lambda **keys: int(keys["tag"][0]))
    reply = client_for(sqlite_app).get("/api/jobs?tag=private")
    assert (reply.status_code, "private" in reply.text) == (500, False)
    [entry] = sqlite_app.monitor.logs(source="api")
    assert entry.message == "A GET request (list_jobs) failed with ValueError."
