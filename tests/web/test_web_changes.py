"""The dashboard does what it showed, once, and says what happened."""

import html
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from web_support import ADMIN, FUTURE, READER, actions_on, add_echo, carry_out, client_for, confirm, finished

from support import AT_ONCE, add_finished, folder_url, ids, passes, running_worker, tiers_to, wait_until


def hidden_fields(page):
    return {name: html.unescape(text) for name, text in re.findall(r'hidden" name="(\w+)" value="([^"]*)"', page.text)}


def twice_at_once(send):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda _: send(), range(2)))


def preview(client, kind, query="", **fields):
    return finished(client, client.post(f"/operations/{kind}/preview?{query}", data=fields))


def test_retry_cancel_erase_and_purge_take_what_they_showed_once(app, make_app):
    client, other = client_for(app), client_for(make_app(app.settings.url))

    def confirm_thrice(shown, said):
        replies = [*twice_at_once(lambda: confirm(client, shown)), confirm(other, shown)]
        assert all(said in finished(other, reply).text for reply in replies)
        assert actions_on(client.get(shown.url), "/confirm") == []  # as after Back

    gateway = add_finished(app, 5, status="dead", error="gateway unreachable")
    add_finished(app, 2, status="dead", error="gateway unreachable, and the card is stolen")
    add_finished(app, status="cancelled", error="gateway unreachable")
    assert hidden_fields(client.get("/jobs?error_group=gateway+unreachable"))["error_group"] == "gateway unreachable"
    shown = finished(client, client.post(actions_on(client.get("/failures"), "/retry/preview")[0]))
    assert "5 dead" in shown.text and all(job in shown.text for job in gateway)
    confirm_thrice(shown, "5 jobs retried.")
    assert ids(app.jobs.list(status="pending")) == gateway

    shown = preview(client, "cancel", "queue=default")
    add_echo(app).enqueue_many({"value": n} for n in range(4))
    confirm_thrice(shown, "5 jobs cancelled.")
    assert app.jobs.count(status="pending") == 4
    assert "2 jobs would be retried" in preview(client, "retry", "queue=default").text

    confirm_thrice(
        preview(client, "erase", "status=dead", reason="Request 7"), "2 jobs erased. The erasure is complete."
    )
    app.archive.run(policy=AT_ONCE)
    app.clock.advance("7m")
    shown = preview(client, "purge", older_than="6m", reason="Tidy")
    assert "<dd>6 minutes</dd>" in shown.text
    confirm_thrice(shown, "6 jobs purged.")
    journal = [(entry.action, entry.jobs, entry.reason) for entry in app.archive.history() if entry.action != "archive"]
    assert journal == [("purge", 6, "Tidy"), ("erase", 2, "Request 7"), ("cancel", 5, None), ("retry", 5, None)]
    assert "6 jobs purged" in client_for(app, READER).get("/operations").text


def test_with_a_tier_down_everything_says_what_it_could_not_reach(make_app, url):
    app = make_app(url, settings=tiers_to(folder_url()))
    client = client_for(app)
    add_finished(app, 2, status="dead", tags=("ada",))
    add_finished(app, 3, queue="old")
    passes(app)
    [live] = add_finished(app, status="dead", tags=("ada",))
    Path("cold").rename("away")

    search = client.get("/jobs?tag=ada")
    assert live in search.text and "2 archived jobs could not be searched. Tier t1" in search.text
    assert actions_on(search, "/erase/preview") and actions_on(client.get("/jobs?tag=nobody"), "/erase/preview")
    assert "2 archived jobs could not be searched" in client.get("/failures").text
    assert client.get("/failures?by=task&created_before=1s+ago").status_code == 200
    assert "at least 1 job" in client.post("/holds?tag=ada", data={"reason": "Dispute"}).text
    app.holds.release(app.holds.list()[0].id)

    shown = preview(client, "retry", "tag=ada")
    assert "2 in a tier that cannot be reached" in shown.text
    assert "1 job retried" in carry_out(client, shown).text
    assert "1 job cancelled" in carry_out(client, preview(client, "cancel", "tag=ada")).text
    purged = carry_out(client, preview(client, "purge", older_than="0s", queue="old")).text
    assert "3 jobs purged" in purged and "still in a tier" in purged

    shown = preview(client, "erase", "tag=ada")
    assert "The erasure would be incomplete" in shown.text and "Tier t1" in shown.text
    done = carry_out(client, shown)
    assert "1 job erased. The erasure is incomplete" in done.text
    Path("away").rename("cold")
    rest = finished(client, client.post(actions_on(done, "/again")[0]))
    assert "2 jobs erased. The erasure is complete" in carry_out(client, rest).text
    assert app.jobs.count() == 0


def test_a_person_whose_only_trace_is_a_schedule_can_be_erased(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    app.schedules.create(add_echo(app), "@daily", payload={"value": "ada"})
    shown = preview(client, "erase", "where=value%3Dada")
    assert "would be incomplete" in shown.text and "any schedule that makes them" in shown.text
    app.schedules.cancel("echo")
    again = finished(client, client.post(actions_on(shown, "/again")[0]))
    assert "1 terminated schedule" in again.text
    assert "The erasure is complete" in carry_out(client, again).text and app.schedules.list() == []


def test_http_confirms_a_dry_run_by_its_plan(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    add_finished(app, 2)
    app.archive.run(policy=AT_ONCE)
    shown = client.request("DELETE", "/api/archive/purge", json={"older_than": FUTURE, "dry_run": True}).json()
    add_finished(app)
    app.archive.run(policy=AT_ONCE)
    address = f"/api/operations/{shown['plan_id']}"
    replies = [client.post(f"{address}/confirm") for _ in range(2)]
    assert [(one.status_code, one.json()["summary"]) for one in replies] == [(200, "2 jobs purged.")] * 2
    assert client.post(f"{address}/preview-again").status_code == 409 and app.jobs.count() == 1

    stale = client.post("/api/jobs/erase", json={"filter": {"queue": "default"}, "dry_run": True}).json()["plan_id"]
    app.clock.advance("2h")
    assert client.post(f"/api/operations/{stale}/confirm").status_code == 409
    assert "has expired" in client.post(f"/operations/{stale}/confirm").text and app.jobs.count() == 1


def test_a_selection_runs_completed_jobs_again_only_from_their_own_list(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    chosen = {"verb": "retry", "id": add_finished(app, status="dead") + add_finished(app, 2)}
    shown = finished(client, client.post("/jobs/selected?queue=default", data=chosen))
    assert "1 job would be retried" in shown.text and "2 whose status rules it out" in shown.text
    assert 'href="/jobs?queue=default">Back' in confirm(client, shown).text
    assert "2 completed" in finished(client, client.post("/jobs/selected?status=completed", data=chosen)).text
    assert 'href="/example.invalid">Back' in client.get(shown.url.path, params={"back": "//example.invalid"}).text


def test_cancelling_says_what_became_of_the_job(sqlite_app):
    app, client, go_on = sqlite_app, client_for(sqlite_app), threading.Event()
    work = app.task(name="work")(lambda: go_on.wait())
    job, waiting = work.enqueue(), work.using(delay="1h").enqueue()
    assert f"Cancelled {waiting.id}" in client.post(f"/jobs/{waiting.id}/cancel").text
    assert "already cancelled" in client.post(f"/jobs/{waiting.id}/cancel").text
    with running_worker(app):
        try:
            wait_until(lambda: app.jobs.get(job.id).status == "running")
            assert "asked to stop" not in client.get(f"/jobs/{job.id}").text
            shown = finished(client, client.post("/jobs/selected", data={"verb": "cancel", "id": str(job.id)}))
            assert "0 jobs cancelled, and 1 running job asked to stop" in carry_out(client, shown).text
            assert "asked to stop" in client.get(f"/jobs/{job.id}").text
            reply = client.post(f"/api/jobs/{job.id}/cancel").json()
            assert reply["stop_requested"] and "still running" in reply["message"]
        finally:
            go_on.set()
        app.jobs.wait(job.id)
    assert "already completed" in client.post(f"/jobs/{job.id}/cancel").text
    assert len(app.archive.history(action="cancel")) == 2


def test_a_second_click_does_not_retry_the_retry(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    job = add_echo(app).enqueue(1)
    app.run_worker(drain=True)
    seen = {"finished_at": hidden_fields(client.get(f"/jobs/{job.id}"))["finished_at"]}
    assert "will run again" in client.post(f"/jobs/{job.id}/retry", data=seen).text
    app.run_worker(drain=True)
    assert "nothing more was done" in client.post(f"/jobs/{job.id}/retry", data=seen).text
    assert app.jobs.get(job.id).status == "completed"


def test_a_job_and_a_hold_are_added_once(app):
    client = client_for(app)
    add_echo(app)
    form = client.get("/jobs/new?task=echo")
    assert hidden_fields(client.get(form.url))["once"] == hidden_fields(form)["once"]  # as after Back
    fields = hidden_fields(form) | {"payload": '{"value": 1}'}
    replies = twice_at_once(lambda: client.post("/jobs/new", data=fields))
    assert app.jobs.count() == 1 and replies[0].url == replies[1].url
    assert "Nothing was added" in client.post("/jobs/new", data=fields).text
    assert "Enqueued" in client.post("/jobs/new", data=fields | {"payload": '{"value": 2}'}).text

    twice_at_once(lambda: client.post("/holds", data={"reason": "Dispute", "task": "echo"}))
    [hold] = app.holds.list()
    assert "Released" in client.post(f"/holds/{hold.id}/release").text
    assert "no longer in force" in client.post(f"/holds/{hold.id}/release").text
    assert "It covers 2 jobs now" in client.post("/holds", data={"reason": "Dispute", "task": "echo"}).text

    for path, body in (("jobs", {"task": "echo", "payload": {"value": 3}}), ("holds", {"filter": {}, "reason": "All"})):
        first, second = (client.post(f"/api/{path}", json=body, headers={"Idempotency-Key": "k"}) for _ in range(2))
        assert (first.status_code, second.status_code, first.json()["id"]) == (201, 200, second.json()["id"])


def test_a_held_unique_key_is_not_called_enqueued(sqlite_app):
    client = client_for(sqlite_app)
    holder = add_echo(sqlite_app, unique_key="one").enqueue(1)
    page = client.post("/jobs/new", data={"task": "echo", "payload": '{"value": 2}', "once": "x"})
    assert f"Nothing was added: job {holder.id} has the same unique key" in page.text
    reply = client.post("/api/jobs", json={"task": "echo", "payload": {"value": 2}})
    assert (reply.status_code, reply.json()["message"][:17]) == (200, "Nothing was added")


def test_a_second_click_on_a_debounced_task_leads_to_the_job_that_took_the_first(sqlite_app):
    holder = add_echo(sqlite_app, unique_key="one", debounce="1h").enqueue(1)
    fields = {"task": "echo", "payload": '{"value": 2}', "once": "x"}
    pages = [client_for(sqlite_app).post("/jobs/new", data=fields) for _ in range(2)]
    assert [page.url.path for page in pages] == [f"/jobs/{holder.id}"] * 2
    assert len(sqlite_app.archive.history(action="enqueue")) == 1


def test_the_form_shows_a_tasks_arguments_but_no_default(sqlite_app):
    @sqlite_app.task(name="pay")
    def pay(employee: int, notes: list[str] | None = None, api_key: str = "hush") -> None:
        """Pays one employee."""

    client = client_for(sqlite_app)
    assert "employee: int, notes: list[str] | None" in client.get("/jobs/new").text
    form = html.unescape(client.get("/jobs/new?task=pay").text)
    assert re.findall(r"(required|optional)</span>", form) == ["required", "optional", "optional"]
    assert "Pays one employee." in form and "hush" not in form
    assert json.loads(re.search(r"<textarea.*?>(.*)</textarea>", form, re.DOTALL)[1]) == {"employee": None}
    assert client_for(sqlite_app, READER).get("/jobs/new").status_code == 403


@pytest.mark.parametrize(
    ("path", "right", "name", "wrong", "said"),
    [
        ("/jobs/new", {"task": "echo", "payload": '{\r\n  "value": 1\r\n}'}, "delay", "5", "“Delay” must be a number"),
        ("/jobs/new", {"task": "echo", "delay": "5m"}, "payload", "{}", "value"),
        ("/jobs/new", {"task": "echo", "tags": "a, b"}, "priority", "high", "“Priority” must be a whole number"),
        ("/holds", {"reason": "Dispute"}, "where", "ada", "“Payload” must look like path=value"),
        ("/holds?tag=ada", {}, "reason", "", "“Reason” must be filled in"),
        ("/operations/purge/preview", {"reason": "Tidy"}, "older_than", "30", "“Archived longer ago than” must be"),
        ("/operations/archive/preview", {"queue": "mail"}, "policy", "7", "“Finished longer ago than” must be"),
        ("/operations/retry/preview?tag=ada", {}, "rate", "5", "“Rate” must look like"),
        ("/operations/erase/preview?tag=ada", {"redact": "yes"}, "reason", "x" * 1001, "“Reason” must be 1 to"),
        ("/queues/limits?queue=mail", {"rate": "5/s"}, "concurrency", "0", "“Jobs at once” must be a whole number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_form_keeps_what_was_typed_and_has_the_error_beside_its_field(sqlite_app, path, right, name, wrong, said):
    add_echo(sqlite_app)
    page = client_for(sqlite_app, ADMIN).post(path, data=right | {name: wrong})
    text = html.unescape(page.text)
    assert page.status_code == 422 and path in actions_on(page, "/")
    assert said in re.search(rf'id="mistake-{name}" role="alert">(.*)', text)[1]
    for typed in (*right.values(), wrong):
        assert f'value="{typed}"' in text or f">{typed.replace(chr(13), '')}</textarea>" in text


@pytest.mark.parametrize(
    ("path", "name", "label"),
    [("/jobs", "created_after", "Created after"), ("/failures", "where", "Payload"), ("/logs", "since", "Since")],
)
def test_a_search_has_its_error_beside_the_field_too(sqlite_app, path, name, label):
    page = client_for(sqlite_app).get(path, params={name: "soonish"})
    [said] = re.findall(r'id="mistake-(\w+)" role="alert">(.*)', page.text)
    assert (page.status_code, page.text.count('role="alert"'), said[0]) == (422, 1, name)
    assert f"“{label}”" in said[1] and 'value="soonish"' in page.text


def test_a_hold_that_covers_nothing_gets_a_warning(sqlite_app):
    client = client_for(sqlite_app)
    add_finished(sqlite_app, 3, tags=("user:7",))
    wrong, right = (client.post("/holds", data={"reason": "Dispute", "tag": tag}).text for tag in ("user7", "user:7"))
    assert "covers 0 jobs" in wrong and "it protects nothing" in wrong
    assert "covers 3 jobs" in right and "it protects nothing" not in right


def test_failures_show_the_errors_of_jobs_that_are_still_tried(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    failing = add_finished(app, 3, status="dead", error="Gateway down")
    add_finished(app, status="dead", error="Gateway down", ago="2h")
    app.jobs.retry_matching(status="dead")
    add_echo(app).enqueue(1)
    for by in ("error", "queue"):
        page = client.get("/failures", params={"finished_after": "1h ago", "by": by}).text
        assert "Still being tried" in page and "3 jobs in 1 group" in page and "No failures" not in page
        jobs = client.get(html.unescape(re.search(r'data-row href="([^"]+)"', page)[1])).text
        assert re.findall(r'name="id" value="([^"]+)"', jobs) == failing[::-1]


def test_an_old_limits_dialog_undoes_no_newer_change(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    app.queues.limit("mail", concurrency=10)
    old = {name: text for name, text in hidden_fields(client.get("/queues")).items() if name.startswith("shown_")}
    app.queues.limit("mail", concurrency=2)

    def save(**fields):
        page = client.post("/queues/limits?queue=mail", data=fields)
        return page, (app.queues.get("mail").concurrency, app.queues.get("mail").rate)

    assert save(**old, concurrency="10", rate="5/s")[1] == (2, "5/s")
    page, limits = save(**old, concurrency="20")
    assert (page.status_code, limits) == (409, (2, "5/s")) and "has meanwhile become 2" in page.text
    assert save(**hidden_fields(page), concurrency="20", rate="5/s")[1] == (20, "5/s")
