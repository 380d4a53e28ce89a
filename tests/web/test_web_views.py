"""What the dashboard's pages show, and how they are searched and paged."""

import html
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import Raw
from web_support import READER, add_echo, carry_out, client_for, follow, part, rows, walk

from afterwork.loading import load_app
from afterwork.model.ids import derived_id, new_id
from support import AT_ONCE, add_finished, folder_url, ids, passes, spread_over_tiers, sql, tiers_to


def test_jobs_page_both_ways_through_every_tier_and_keep_the_place(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))
    newest_first = sum(spread_over_tiers(app, lambda: add_finished(app, 45, status="dead")), [])[::-1]
    client = client_for(app)
    pages, last = walk(client, client.get("/jobs?status=dead"), "next", "job")
    assert pages == [newest_first[start : start + 50] for start in range(0, 180, 50)]
    back, first = walk(client, last, "prev", "job")
    assert back == pages[::-1] and first.url.query == b"status=dead"

    shutil.move("cold", "unmounted")
    second = follow(client, first, "next")
    assert rows(second, "job") == pages[1] and rows(follow(client, second, "prev"), "job") == pages[0]
    third = follow(client, second, "next")
    assert "Tier t2 is unavailable" in third.text and "No more jobs" not in third.text
    shutil.move("unmounted", "cold")

    third = follow(client, last, "prev")
    add_finished(app, 7, status="dead")
    action = html.unescape(re.search(r'action="(/jobs/selected[^"]*)"', third.text)[1])
    done = carry_out(client, client.post(action, data={"verb": "retry", "id": pages[2][3]}))
    after = client.get(html.unescape(re.search(r'href="([^"]+)">Back', done.text)[1]))
    assert app.jobs.get(pages[2][3]).status == "pending"
    assert rows(after, "job") == [pages[1][-1], *pages[2][:3], *pages[2][4:]]
    assert len(set(sum(walk(client, after, "prev", "job")[0], []))) == 150 + 7 - 1


def test_logs_page_both_ways_and_filter(app):
    for n in range(260):
        app.context.log.note(20, "api", f"Line {n} of {'odd' if n % 2 else 'even'} ones")
    client = client_for(app)
    pages, last = walk(client, client.get("/logs?text=ODD"), "next", "line")
    assert [len(page) for page in pages] == [50, 50, 30] and "Line 1 of" in last.text
    assert walk(client, last, "prev", "line")[0] == pages[::-1]
    assert "No lines match" in client.get("/logs?until=1h+ago").text
    wrong = client.get("/logs?since=soonish")
    assert wrong.status_code == 422 and 'value="soonish"' in wrong.text


def test_the_journal_and_schedules_page_both_ways(sqlite_app):
    echo, client = add_echo(sqlite_app), client_for(sqlite_app)
    for n in range(60):
        sqlite_app.schedules.create(echo, "@daily", name=f"s{n}", payload={"value": n})
    for path, kind in (("/journal", "entry"), ("/schedules", "schedule")):
        pages, last = walk(client, client.get(path), "next", kind)
        assert len(set(sum(pages, []))) == 60 and walk(client, last, "prev", kind)[0] == pages[::-1]


def test_the_short_id_in_a_list_finds_its_job_in_every_tier(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))
    jobs = [group[1] for group in spread_over_tiers(app, lambda: add_finished(app, 3))]
    jobs.append(str(add_echo(app).enqueue(1).id))
    client = client_for(app)
    listed = client.get("/jobs")

    def find(text):
        return client.get("/find", params={"q": text})

    for job in jobs:
        shown = re.search(r"…\w+", part(listed, f"job-{job}"))[0]
        assert {find(text).url.path for text in (shown, shown[1:].upper(), job[-12:])} == {f"/jobs/{job}"}
    [twin] = add_finished(app, id=new_id()[:-8] + jobs[0][-8:])
    assert rows(find(twin[-8:]), "job") == [jobs[0], twin]
    assert find("20270101").url.query == b"tag=20270101"
    shutil.move("cold", "unmounted")
    assert find(jobs[0][-12:]).status_code == 503


def test_quoted_values_and_tracked_links_are_found(sqlite_app):
    client = client_for(sqlite_app)
    wanted = add_finished(sqlite_app, status="dead", payload={"to": 'Ada "L"', "city": "Delft"}, tags=("user:7",))
    add_finished(sqlite_app)
    for typed in ('city="Delft"', "city='Delft'", "city=“Delft”", r'  "to": "Ada \"L\"",', '"user:7"', '"city=Delft"'):
        assert rows(client.get("/find", params={"q": typed}), "job") == wanted, typed
    literal = add_finished(sqlite_app, payload={"city": '"Delft"'})
    assert rows(client.get('/jobs?where=city="Delft"'), "job") == literal + wanted

    assert rows(client.get("/jobs?status=dead&utm_source=pager&fbclid=x"), "job") == wanted
    pages = re.findall(r'href="([^"]+)" data-key', client.get("/").text)
    assert {client.get(f"{path}?utm_source=pager").status_code for path in pages} == {200}
    assert client.get("/jobs?stauts=dead").status_code == 422


def test_a_failing_queue_comes_first_among_45(sqlite_app):
    app = sqlite_app
    task = app.task(name="divide", max_attempts=1)(lambda by: 1 / by)
    for n in range(45):
        task.using(queue=f"q{n:02}").enqueue(n != 37)
    app.run_worker(drain=True)
    for n in range(20):
        task.using(queue=f"q{n:02}").enqueue(1)
    client = client_for(app)
    assert rows(client.get("/"), "queue")[:2] == ["q37", "q00"]
    assert part(client.get("/queues"), "queue-q44").startswith("q44 0 0 0 0 – 1 0")  # noqa: RUF001
    assert " 44 1 2.2% " in part(client.get("/tasks?last=7d"), "task-divide")
    assert client.get("/api/tasks").json()["items"][0]["failed"] == 1


def test_queues_that_fail_a_little_do_not_hide_one_that_stands_still(sqlite_app):
    app = sqlite_app
    task = app.task(name="divide", max_attempts=1)(lambda by: 1 / by)
    for n in range(14):
        task.using(queue=f"q{n:02}").enqueue_many({"by": by} for by in range(3))
    app.run_worker(drain=True)
    task.using(queue="stuck").enqueue(1)
    app.queues.pause("stopped")
    app.clock.advance("1m")
    task.using(queue="later").enqueue(1)
    assert [warning.split()[1] for warning in app.status().warnings] == ["stuck", "later"]
    shown = rows(client_for(app).get("/"), "queue")
    assert len(shown) == 12 and shown[0] == "q00" and {"stuck", "stopped"} <= set(shown)


def test_the_retention_mark_is_about_retention(make_app):
    app = make_app("sqlite:///queue.db", settings=tiers_to(folder_url()))
    add_finished(app)
    passes(app)
    add_echo(app).enqueue(1)
    app.clock.advance("7h")
    client = client_for(app)
    assert not app.status().healthy and "healthy" in part(client.get("/"), "retention")
    next(Path("cold").rglob("*.parquet")).unlink()
    app.archive.verify()
    assert "needs attention" in part(client.get("/"), "retention")


def test_a_lost_worker_is_shown_with_its_jobs(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    job = add_echo(app).enqueue(1)
    at = app.clock.now().isoformat()
    details = f'"queues":[],"concurrency":4,"running":1,"schedules":[],"started_at":"{at}","seen_at":"{at}"'
    row = {"at": app.clock.micros() - 10**6, "details": f'{{"name":"gone","role":"full",{details}}}'}
    sql(app, "INSERT INTO afterwork_workers VALUES ('gone', :at, :details)", **row)
    sql(app, "UPDATE afterwork_jobs SET state = 2, worker = 'gone', claimed_at = 0")
    for path in ("/", "/workers"):
        page = client.get(path)
        assert f"gone lost all left 1 job …{str(job.id)[-8:]}" in part(page, "worker-gone")
        assert "No live workers" in page.text
    assert client.get("/api/workers").json()["items"][0]["job_ids"] == [str(job.id)]


def test_archive_shows_tiers_deadlines_and_proof(make_app, monkeypatch):
    monkeypatch.setattr("afterwork.archive.tiers.reachability.BRIEF_WAIT", 5)
    queues = {"signups": {"keep_at_most": "10d"}, "pay": {"redact_after": "5d"}}
    app = make_app("sqlite:///queue.db", settings=tiers_to(folder_url(), queues=queues))
    client = client_for(app)
    add_finished(app, 2, queue="pay", ago="6d")
    app.holds.add(queue="pay", reason="Dispute")
    passes(app)
    add_finished(app, queue="signups", ago="13d")
    page = client.get("/archive")
    assert part(page, "tier-t1").endswith("reachable on time") and "Last verified never" in part(page, "proof")
    assert part(page, "deadline-redact-pay") == "pay redacted after 5d 2 on time"
    assert part(page, "deadline-delete-signups") == "signups deleted after 10d 0 delete 3d behind"

    download = client.post("/archive/checkpoint")
    assert "attachment" in download.headers["content-disposition"]
    assert app.archive.verify(against=download.text).ok
    assert "2 jobs intact" in part(client.get("/archive"), "proof")
    assert "Download" not in part(client_for(app, READER).get("/archive"), "proof")

    shutil.rmtree("cold")
    tier = part(client.get("/archive"), "tier-t1")
    assert " down Tier t1 is unavailable" in tier and "on time" not in tier
    assert "Tier t1 down" in part(client.get("/"), "retention")


def test_a_jobs_page_has_its_parent_and_children_wherever_they_are(app):
    client, echo = client_for(app), add_echo(app)
    fan_out = app.task(name="fan_out")(lambda n: len(echo.enqueue_many({"value": k} for k in range(n))))
    few, many = fan_out.enqueue(2), fan_out.enqueue(9)
    echo.enqueue(str(few.id))  # which only names it
    app.run_worker(drain=True)
    children = ids(app.jobs.list(parent=few.id))

    def links(job_id):
        graph = re.search(r'id="graph".*?</section>', client.get(f"/jobs/{job_id}").text, re.DOTALL)
        return re.findall(r'href="/jobs/?([^"]+)"', graph[0])

    for _ in ("finished", "archived"):
        assert links(few.id) == children and links(children[0]) == [str(few.id)]
        assert links(many.id) == [*ids(app.jobs.list(parent=many.id, limit=5)), f"?parent={many.id}"]
        app.archive.run(policy=AT_ONCE)
    app.jobs.erase(task="fan_out")
    assert "No longer kept" in part(client.get(f"/jobs/{children[0]}"), "graph")


def test_a_look_for_children_is_bounded_and_says_so(sqlite_app):
    app, now = sqlite_app, sqlite_app.clock.micros()
    [parent] = add_finished(app, id=derived_id(now, "parent"))
    assert app.jobs.children(parent).is_whole
    for n in range(20):
        add_finished(app, queue=f"q{n}", id=derived_id(now, str(n)))
    app.archive.run(policy=AT_ONCE)
    assert app.jobs.children(parent).is_whole  # the catalog rules those segments out, so none counts as read
    for n in range(20):
        add_finished(app, queue=f"r{n}", id=derived_id(now, f"after {n}"), depends_on=(parent,))
    app.archive.run(policy=AT_ONCE)
    assert f"/jobs?parent={parent}" in client_for(app).get(f"/jobs/{parent}").text


def test_run_now_is_offered_to_a_job_that_is_not_due(sqlite_app):
    client, job = client_for(sqlite_app), add_echo(sqlite_app).using(delay="1h").enqueue(1)
    assert "Run now" not in client_for(sqlite_app, READER).get(f"/jobs/{job.id}").text
    page = client.post(re.search(r'action="([^"]+/run-now)"', client.get(f"/jobs/{job.id}").text)[1])
    assert "Waiting for a worker" in page.text and "Run now" not in page.text


def paste(page, more="", **environment):
    """Runs the page's first commands in another folder."""
    Path("elsewhere").mkdir()
    script = html.unescape(re.search(r'<pre class="command"[^>]*>(.*?)</pre>', page.text, re.DOTALL)[1])
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", script + more], cwd="elsewhere", env=os.environ | environment, check=True)


def test_an_empty_database_shows_commands_that_work_as_typed(make_app):
    app = make_app("sqlite:///it's a queue.db")
    paste(client_for(app).get("/"))
    assert [job.result for job in app.jobs.list()] == ["Hello, Ada"]
    assert "No jobs yet" not in client_for(app).get("/").text


def test_the_command_for_a_worker_names_the_app(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    source = "import afterwork\nqueue = afterwork.App('sqlite:///q.db')\nwork = queue.task(name='work')(lambda: 7)"
    Path("first_steps_shop.py").write_text(source)
    with load_app("first_steps_shop:queue") as app:
        page = client_for(app).get("/jobs")
        job = app.jobs.enqueue("work", {})
        paste(page, " --drain")
        assert app.jobs.get(job.id).result == 7


@pytest.mark.parametrize("kind", ["mysql"])
def test_no_suggested_command_holds_a_password(app, make_app, server_of, kind):
    server_of(kind).sql("CREATE USER IF NOT EXISTS shown@'%' IDENTIFIED BY 'hunter22'")
    server_of(kind).sql("GRANT ALL ON *.* TO shown@'%'")
    url = re.sub(r"//[^@]*@", "//shown:hunter22@", app.settings.url)
    page = client_for(make_app(url)).get("/")
    assert "hunter22" not in page.text
    paste(page, AFTERWORK_DATABASE_URL=url)
    assert app.jobs.count(status="completed") == 1


def test_an_imported_job_that_failed_shows_its_result(sqlite_app):
    [kept] = add_finished(sqlite_app, status="failed", result=Raw(b'{"code":"card_declined"}'))
    [plain] = add_finished(sqlite_app, status="failed")
    client = client_for(sqlite_app)
    assert (
        "card_declined" in client.get(f"/jobs/{kept}").text and 'id="result"' not in client.get(f"/jobs/{plain}").text
    )
