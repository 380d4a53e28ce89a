import random
from datetime import UTC, datetime

import pytest

from afterwork import ArchivalPolicy, InvalidInput
from afterwork.archive.query import scan
from afterwork.archive.retention import index
from afterwork.archive.tiers.database import ArchiveDatabase
from afterwork.model.ids import derived_id
from afterwork.model.instants import DAY
from afterwork.store import catalog, lookup
from support import AT_ONCE, add_finished, command, count, folder_url, ids, passes, spread_over_tiers, tiers_to

PAYLOADS = [
    {"employee": 4711, "to": "ada@example.com"},
    {"employee": "4711", "note": 'say "é"\n'},
    {"employee": 47110, "other": 4711},
    {"employee": [1, 4711.0], "flag": True},
    {"order": {"lines": [{"sku": "a"}, {"sku": "b"}]}, "a.b": None},
]


@pytest.mark.parametrize("place", ["live", "archived", "indexed"])
def test_where(app, place):
    job_ids = add_finished(app, len(PAYLOADS), payload=lambda n: PAYLOADS[n])
    if place != "live":
        app.archive.run(policy=AT_ONCE)
    if place == "indexed":
        passes(app)
    for where, expected in [
        ({"employee": 4711}, [0, 1, 3]),
        ({"employee": "4711", "to": "ada@example.com"}, [0]),
        ({"employee": [47110, 1]}, [2, 3]),
        ({"note": 'say "é"\n'}, [1]),
        ({"flag": "true"}, [3]),
        ({"order.lines.sku": "b"}, [4]),
        ({"order": {"lines": {"sku": "a"}}}, [4]),
        ({"a.b": None}, [4]),
        ({"to": "ada"}, []),
        ({"to": ""}, []),
    ]:
        assert ids(app.jobs.find(where=where)) == [job_ids[n] for n in expected], where


def test_every_part_of_the_filter_filters_in_every_tier(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))

    def add():
        plain = add_finished(app, 2, ago="1h")
        add_finished(app, queue="mail", status="dead", task="send", tags=("a", "b"), error="SMTP Refused", ago="1h")
        return plain

    spread_over_tiers(app, add)
    app.task(name="send", queue="mail", tags=["a"])(lambda: None).enqueue()
    jobs = app.jobs.list()
    middle = jobs[3]
    for keys, expected in [
        ({"queue": "mail"}, 5),
        ({"task": "send", "status": "Dead"}, 4),
        ({"status": ["pending", "dead"]}, 5),
        ({"status": "running"}, 0),
        ({"tag": "a"}, 5),
        ({"tag": ["a", "b"]}, 4),
        ({"error_contains": "smtp refused"}, 4),
        ({"archived": True}, 9),
        ({"archived": "no"}, 4),
        ({"created_after": middle.created_at}, 10),
        ({"created_before": middle.created_at}, 3),
        ({"finished_after": middle.finished_at}, 9),
        ({"finished_before": middle.finished_at}, 3),
    ]:
        found = app.jobs.list(**keys)
        assert len(found) == app.jobs.count(**keys) == expected, keys
        assert app.jobs.list(newest_first=True, **keys) == found[::-1]
    assert [(group.key, group.count) for group in app.jobs.group("queue")] == [("default", 8), ("mail", 5)]


@pytest.mark.parametrize("newest_first", [False, True])
def test_order_and_paging_hold_with_late_jobs_and_no_room_to_keep_any(app, newest_first, monkeypatch):
    monkeypatch.setattr(scan, "_KEPT_BYTES", 2000)
    pick, now, job_ids = random.Random(1), app.clock.micros(), []
    for turn in range(30):
        scattered = lambda _: derived_id(now - pick.randrange(2 * DAY), str(pick.random()))  # noqa: E731
        job_ids += add_finished(app, 60, queue=f"q{turn % 4}", id=scattered)
        if turn == 24:
            app.archive.run(policy=ArchivalPolicy(archive_after="0s", batch_size=70))
    job_ids.sort(reverse=newest_first)
    assert ids(app.jobs.find(newest_first=newest_first)) == job_ids
    paged, page = [], None
    while page is None or page.next_after:
        page = app.jobs.page(limit=333, after=page and page.next_after, newest_first=newest_first)
        paged += ids(page.items)
    assert paged == job_ids


def test_a_search_during_moves_gives_the_exact_set_in_order(make_app, url):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url(), batch_size=150))
    app.clock.set("2030-05-10")

    def add():
        add_finished(app, 20, queue="mail", status="dead", ago="20d")
        add_finished(app, 20, queue="mail")
        add_finished(app, 20, queue="other", status="dead")
        return add_finished(app, 600, queue="mail", status="dead")

    expected, found = sum(spread_over_tiers(app, add), []), []
    for job in app.jobs.find(queue="mail", status="dead", finished_after="May 2030", finished_before="1 June 2030"):
        found.append(str(job.id))
        if len(found) % 500 == 1:
            passes(app)
            app.clock.advance("2d")
    assert found == expected


def test_a_short_id_is_found_while_a_pass_moves_its_job(make_app, new_database, monkeypatch):
    app = make_app(new_database("sqlite"), settings=tiers_to(folder_url()))
    [job_id] = add_finished(app)
    app.archive.run()
    read = ArchiveDatabase.read

    def after_a_pass(tier, header):
        monkeypatch.setattr(ArchiveDatabase, "read", read)
        passes(app)
        return read(tier, header)

    monkeypatch.setattr(ArchiveDatabase, "read", after_a_pass)
    [job] = app.jobs.with_short_id(job_id[-8:])
    assert (str(job.id), job.archived.tier) == (job_id, "t1")


def test_a_rare_tag_or_value_opens_few_segments(app, monkeypatch):
    job_ids = add_finished(app, 1000, tags=lambda n: (f"employee:{n}",))
    app.archive.run(policy=ArchivalPolicy(archive_after="0s", batch_size=50))
    opened, read = [], ArchiveDatabase.read
    monkeypatch.setattr(ArchiveDatabase, "read", lambda tier, header: opened.append(header) or read(tier, header))
    assert (ids(app.jobs.find(tag="employee:471")), len(opened)) == ([job_ids[471]], 1)
    for header in catalog.headers(app.context.db):
        index.add_summary(app.context, header)
    opened.clear()
    assert all(ids(app.jobs.find(where={"n": n})) == [job_ids[n]] for n in range(0, 1000, 50))
    assert len(opened) < 20 * 4


def test_a_rare_value_of_common_words_among_forty_opens_few_segments(sqlite_app, monkeypatch):
    def order(n):
        items = [{"sku": f"S{n}-{line}", "size": (n + 100 * line) % 1000} for line in range(18)]
        return {"to": {"name": f"First{n % 40} Last{(n + n // 40) % 40}"}, "n": n, "codes": [f"c{n}"], "items": items}

    app, job_ids = sqlite_app, add_finished(sqlite_app, 1000, payload=order)
    app.archive.run(policy=ArchivalPolicy(archive_after="0s", batch_size=50))
    for header in catalog.headers(app.context.db):
        index.add_summary(app.context, header)
    opened, read = [], ArchiveDatabase.read
    monkeypatch.setattr(ArchiveDatabase, "read", lambda tier, header: opened.append(header) or read(tier, header))
    for n in range(7, 1000, 200):
        for where in ({"to": order(n)["to"]}, {"n": n}, {"n.": n}, {"codes": f"c{n}"}, {"items.sku": f"S{n}-9"}):
            assert ids(app.jobs.find(where=where)) == [job_ids[n]]
    assert len(opened) < 25 * 2


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"staus": "dead"}, "did you mean 'status'"),
        ({"status": "faild"}, "did you mean 'failed'"),
        ({"status": []}, "1 to 200"),
        ({"tag": ""}, "A tag"),
        ({"where": {"a": list(range(201))}}, "200"),
        ({"where": {"a": float("nan")}}, "NaN"),
        ({"where": "a=1"}, "must map"),
        ({"limit": -1}, "limit"),
    ],
)
def test_a_bad_filter_is_refused_at_once(sqlite_app, keys, cause):
    with pytest.raises(InvalidInput, match=cause):
        sqlite_app.jobs.find(**keys)


def test_an_incident_is_grouped_by_error_and_replayed_gently(app, url):
    for n in range(4):
        add_finished(app, 3, status="dead", error=f"HTTP 503 for order 1000{n}", payload={"customer": n % 2})
        add_finished(app, status="failed", error="HTTP 404", payload={"customer": n % 2})
        add_finished(app, payload={"customer": n % 2})
        if n == 1:
            app.archive.run(policy=AT_ONCE)
    groups = command("jobs list --group-by error --format json -u", url).json
    assert [(one["key"], one["count"]) for one in groups] == [("HTTP 503 for order #", 12), ("HTTP 404", 4)]
    retry = f"jobs retry --where customer=1 --rate 5/s --format json -u {url}"
    assert (command(retry).code, command(retry, "--dry-run").json["retried"], count(app, "jobs")) == (2, 8, 0)
    assert [command(retry, "--confirm").json["retried"] for _ in range(2)] == [8, 0]
    pending = app.jobs.list(status="pending")
    starts = sorted(job.run_at for job in pending)
    assert [round((at - starts[0]).total_seconds(), 3) for at in starts] == [n / 5 for n in range(8)]
    assert {job.payload["customer"] for job in pending} == {1} and app.jobs.count() == 20


def test_completed_jobs_run_again_only_by_name_and_only_once(app):
    runs = []
    app.task(lambda: runs.append(1)).enqueue()
    for _ in range(3):
        app.run_worker(drain=True)
        assert app.jobs.retry_matching(queue="default").retried == 0
        result = app.jobs.retry_matching(queue="default", status="completed", created_before=datetime.now(UTC))
    assert (len(runs), result.skipped_because) == (2, {"already_retried": 1})
    with pytest.raises(InvalidInput, match="Give a filter"):
        app.jobs.retry_matching()


def test_a_search_for_members_does_not_ask_what_the_dependents_of_their_batch_wait_for(sqlite_app, monkeypatch):
    task, asked, describe = sqlite_app.task(name="work")(lambda: None), [], lookup.describe_unfinished
    with sqlite_app.batch("run") as run:
        member = task.using(batch=run).enqueue()
    dependent = task.using(after=run).enqueue()
    monkeypatch.setattr(lookup, "describe_unfinished", lambda tx, some: (asked.extend(some), describe(tx, some)))
    assert ids(sqlite_app.jobs.find(batch=run.id)) == ids(asked) == ids([member])
    [found] = sqlite_app.jobs.find(depends_on=run.id)
    assert (found.id, [wait.id for wait in found.waiting_for]) == (dependent.id, [run.id])
