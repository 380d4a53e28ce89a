"""Batches, dependencies, approval and keys in the dashboard."""

import re

from web_support import READER, client_for, follow, part, rows, walk

from afterwork import Limit
from support import AT_ONCE, add_finished


def payroll(app, staff=8):
    pay = app.task(name="pay", max_attempts=1)(lambda n: 1 / (n % 4))
    send = app.task(name="send")(lambda: None)
    with app.batch("payroll 2027-01") as run:
        members = pay.using(batch=run).enqueue_many({"n": n} for n in range(staff))
    return run, [*map(str, members)], send


def test_a_batch_shows_its_progress_its_failures_and_what_waits_for_it(app):
    add_finished(app, 3, status="dead")
    (run, members, send), client = payroll(app), client_for(app)
    bank = send.using(after=run).enqueue()
    assert part(client.get("/batches"), f"batch-{run.id}").startswith("payroll 2027-01 running 0% 8 0 0")
    app.run_worker(drain=True)
    assert part(client.get("/batches"), f"batch-{run.id}").startswith("payroll 2027-01 failed 100% 8 6 2")
    for _ in ("finished", "archived"):
        page = client.get("/find", params={"q": str(run.id)})
        assert rows(page, "job") == [members[0], members[4]] and "ZeroDivisionError" in part(page, "failures")
        assert f"Waits for it …{str(bank.id)[-8:]} send pending" in part(page, "graph")
        app.archive.run(policy=AT_ONCE)
    assert "Its batch" in part(client.get(f"/jobs/{members[0]}"), "graph")
    assert "waits for 1 batch; 1 ended without completing." in client.get(f"/jobs/{bank.id}").text
    for link in set(re.findall(r'href="(/(?:jobs|failures)[^"]*)"', page.text)):
        assert client.get(link.replace("&amp;", "&")).status_code == 200, link
    preview = client.post(re.search(r'action="(/operations/retry[^"]+)"', page.text)[1].replace("&amp;", "&"))
    assert rows(preview, "job") == [members[0], members[4]]


def test_batches_page_both_ways_and_can_be_cancelled(app):
    for n in range(51):
        with app.batch(f"empty {n}"):
            pass
    (run, _, _), client = payroll(app), client_for(app)
    pages, last = walk(client, client.get("/batches"), "next", "batch")
    assert [len(page) for page in pages] == [50, 2] and rows(follow(client, last, "prev"), "batch") == pages[0]
    assert rows(client.get("/batches?unfinished=yes"), "batch") == [str(run.id)]
    assert "Cancel batch" not in client_for(app, READER).get(f"/batches/{run.id}").text
    page = client.post(f"/batches/{run.id}/cancel")
    assert "Cancelled 8 jobs." in page.text and part(page, "heading").startswith("payroll 2027-01 cancelled")


def test_a_job_shows_what_it_waits_for_and_is_approved_once(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    step = app.task(name="step", max_attempts=1)(lambda n=1: 1 / n)
    done, broken = [step.enqueue() for _ in range(6)], step.enqueue(0)
    send = step.using(after=[*done, broken], needs_approval=True).enqueue()
    followers = [step.using(after=send).enqueue() for _ in range(6)]
    app.run_worker(drain=True)
    graph = part(page := client.get(f"/jobs/{send.id}"), "graph")
    assert graph.startswith(f"Waits for …{str(broken.id)[-8:]} step dead Comes after") and "2 more" in graph
    assert graph.count("Waits for it …") == 5 and f"/jobs?depends_on={send.id}" in page.text
    assert "Waits for 1 job and approval; 1 ended" in part(client.get("/jobs"), f"job-{send.id}")
    assert "Waits for 1 job" in part(client.get("/jobs"), f"job-{followers[0].id}")
    assert part(client.get("/queues"), "queue-default").startswith("default 0 0 0 7 ")

    assert "/approve" not in client_for(app, READER).get(f"/jobs/{send.id}").text
    action = re.search(r'action="([^"]+/approve)"', page.text)[1]
    assert client_for(app, READER).post(action).status_code == 403
    page = client.post(action)
    assert "Approved. It still waits for 1 job" in page.text and "/approve" not in page.text
    assert "Approved by web-admin" in part(page, "details")
    assert "web-admin has approved it" in client.post(action).text
    assert len(app.archive.history(action="approve")) == 1


def test_the_fullest_keys_come_first(sqlite_app):
    pay = sqlite_app.task(name="pay", limit=Limit("tenant:{tenant}", concurrency=1))(lambda tenant: None)
    jobs = pay.enqueue_many({"tenant": tenant} for tenant in (1, 2, 2, 2))
    client = client_for(sqlite_app)
    assert part(client.get("/tasks"), "keys").endswith("tenant:2 3 0 tenant:1 1 0")
    assert "waits for its turn in key tenant:2." in client.get(f"/jobs/{jobs[-1]}").text
