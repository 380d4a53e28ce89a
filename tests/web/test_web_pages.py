import html
import re

from web_support import BIG, READER, add_echo, carry_out, client_for, finished

from afterwork import Outcome, Status
from afterwork.web.pages.charts import Charts
from support import AT_ONCE, add_finished


def test_every_link_leads_to_a_page(app):
    echo = add_echo(app, tags=["value:{value}"])
    echo.enqueue(1)
    app.run_worker(drain=True)
    add_finished(app, status="dead", queue="eu/mail & more", error="Order 123456 <failed>")
    app.archive.run(policy=AT_ONCE)
    echo.using(delay="1h").enqueue(2)
    app.schedules.create(echo, "0 2 * * *", payload={"value": 3})
    app.holds.add(reason="Dispute", where={"value": [1, 2]}, created_after="2020-01-01", status="dead")
    client = client_for(app)

    def links_on(path):
        page = client.get(path)
        assert page.status_code == 200, (path, page.text[-600:])
        return {html.unescape(link) for link in re.findall(r'href="(/(?!static)[^"]*)"', page.text)}

    first = links_on("/")
    second = {link for path in first if "?" not in path for link in links_on(path)}
    assert len(second) > 35
    assert all(links_on(path) or path.startswith("/api/") for path in second)


def test_archive_and_purge_change_nothing_until_confirmed(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    add_finished(app, 3, ago="2d", tags=lambda n: (f"user:{n}",))
    add_finished(app, 1)
    preview = finished(
        client, client.post("/operations/archive/preview", data={"policy": "1d", "queue": "", "reason": "maintenance"})
    )
    assert "3 jobs would be archived" in preview.text and app.archive.list() == []
    assert "3 jobs archived" in carry_out(client, preview).text
    assert {job.archived.reason for job in app.archive.list()} == {"maintenance"}

    client.post("/holds?tag=user:0", data={"reason": "Dispute"})
    preview = finished(client, client.post("/operations/purge/preview", data={"older_than": "0s"}))
    assert "2 jobs would be purged" in preview.text and "1 under a hold" in preview.text
    app.archive.run(policy=AT_ONCE)
    assert "2 jobs purged" in carry_out(client, preview).text
    assert len(app.archive.list()) == 2
    assert "with a unit" in client.post("/operations/purge/preview", data={"older_than": "30"}).text


def test_bulk_changes_follow_the_filter_in_the_url(sqlite_app):
    app, client = sqlite_app, client_for(sqlite_app)
    add_finished(app, 4, status="dead", payload=lambda n: {"user": "ada" if n else "bob"})
    for kind, fields, said in (
        ("retry", {"rate": "1/s"}, "3 jobs retried"),
        ("cancel", {}, "3 jobs cancelled"),
        ("erase", {"redact": "yes"}, "3 jobs redacted"),
    ):
        done = carry_out(client, client.post(f"/operations/{kind}/preview?where=user%3Dada", data=fields))
        assert said in done.text
    assert [job.redacted for job in app.jobs.list()] == [False, True, True, True]
    assert client.post("/jobs/export?status=dead", data={"format": "csv"}).text.count("\n") == 2
    preview = finished(client, client.post("/operations/erase/preview?where=user%3Dbob"))
    seen = client.get(preview.url, headers={"Authorization": f"Bearer {READER}"}).text
    assert "1 job would be erased" in seen and "</span> bob" in preview.text and "</span> bob" not in seen


def test_failures_are_recent_by_default_and_lead_to_their_jobs(sqlite_app):
    client = client_for(sqlite_app)
    recent = [add_finished(sqlite_app, status="dead", error=f"No such order: {n}")[0] for n in (10001, 10002)]
    add_finished(sqlite_app, status="dead", error="Ancient", ago="3d")
    page = client.get("/failures").text
    assert "No such order: #" in page and "Ancient" not in page
    assert "Ancient" in client.get("/failures?by=error").text
    jobs = client.get(html.unescape(re.search(r'data-row href="([^"]+)"', page)[1])).text
    assert re.findall(r'name="id" value="([^"]+)"', jobs) == recent[::-1]


def test_forms_say_what_is_wrong_and_keep_what_was_typed(sqlite_app):
    client = client_for(sqlite_app)
    add_echo(sqlite_app)
    bad_search = client.get("/jobs?created_after=soonish")
    assert bad_search.status_code == 422 and 'value="soonish"' in bad_search.text
    bad_job = client.post("/jobs/new", data={"task": "echo", "payload": "{oops"})
    assert bad_job.status_code == 422 and "{oops</textarea>" in bad_job.text
    client.post("/jobs/new", data={"task": "echo", "payload": f'{{"value": {BIG}}}', "priority": "2", "tags": "a, b"})
    [job] = sqlite_app.jobs.list()
    assert (job.payload, job.priority, job.tags) == ({"value": BIG}, 2, ["a", "b"])
    for typed, found in ((str(job.id), f"/jobs/{job.id}"), ("a", "/jobs?tag=a"), ("x=1", "/jobs?where=x%3D1")):
        assert client.get("/find", params={"q": typed}).url.raw_path.decode() == found


def test_the_chart_counts_attempts_in_their_minute(sqlite_app):
    echo = add_echo(sqlite_app)
    sqlite_app.clock.set("2030-01-01 12:00:01")
    echo.enqueue_many({"value": n} for n in range(13))
    sqlite_app.run_worker(drain=True)
    sqlite_app.clock.set("2030-01-01 12:05:01")
    chart = Charts(sqlite_app, "1h").of()
    assert [bar.completed for bar in chart.bars[-7:]] == [0, 13, 0, 0, 0, 0, 0]
    assert (len(chart.bars), chart.top, Charts(sqlite_app, "1h").of("other").completed) == (60, 16, 0)


def test_every_status_and_outcome_has_a_tone(sqlite_app):
    styles = client_for(sqlite_app).get("/static/parts.css").text
    toned = re.findall(r"\.(\w+)", " ".join(re.findall(r"^(.*) \{ --tone:", styles, re.MULTILINE)))
    assert {*Status, *Outcome} - {*toned} == set()


def test_saving_one_limit_leaves_the_other_to_the_settings(make_app):
    def start(concurrency):
        app = make_app("sqlite:///queue.db", settings={"queues": {"mail": {"concurrency": concurrency}}})
        app.run_worker(drain=True)
        return app

    client_for(start(10)).post("/queues/limits?queue=mail", data={"concurrency": "10", "rate": "5/s"})
    mail = start(20).queues.get("mail")
    assert (mail.concurrency, mail.rate) == (20, "5/s")
