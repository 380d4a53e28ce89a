"""Sources in the settings, on the command line, over HTTP, in `status` and in the metrics."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from source_tables import COLUMNS, OldQueue, numbers, take

from afterwork import App, ConfigError, Conflict
from afterwork.web import User, create_app
from servers import free_port
from support import command, running_worker, wait_until


@pytest.fixture
def old():
    queue = OldQueue("sqlite:///old.db")
    queue.add(1, 2)
    return queue


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"kind": "oban"}, "needs an action"),
        ({"action": "copy"}, "needs a kind"),
        ({"kind": "obam", "action": "copy"}, "did you mean 'oban'"),
        ({"kind": "oban", "action": "copy", "after": "soon"}, "after"),
        ({"kind": "oban", "action": "copy", "timezone": "Mars"}, "must name a zone"),
        ({"kind": "table", "action": "copy", "table": "t"}, "columns for id, task and finished_at"),
        ({"kind": "table", "action": "copy", "columns": {"finish_at": "x"}}, "did you mean 'finished_at'"),
        ({"kind": "table", "action": "move", "table": "afterwork_finished", "columns": COLUMNS}, "own tables"),
    ],
)
def test_a_source_that_is_set_wrongly_is_named(keys, cause):
    with pytest.raises(ConfigError, match=rf"\[sources.old\] .*{cause}"):
        App("sqlite:///x.db", settings={"sources": {"old": {"url": "sqlite:///old.db"} | keys}})


def test_the_commands(old):
    columns = ", ".join(f'{ours} = "{theirs}"' for ours, theirs in COLUMNS.items())
    Path("afterwork.toml").write_text(
        '[database]\nurl = "sqlite:///x.db"\n[sources.old]\nkind = "table"\nurl = "sqlite:///old.db"\n'
        f'action = "move"\ntable = "old_jobs"\ncolumns = {{ {columns} }}\n'
    )
    assert command("sources list").out.splitlines()[1].split()[:4] == ["old", "table", "move", "2"]
    assert "Source old has not been read yet." in command("status").out
    assert command("sources run --dry-run").out == "old: would take 2 jobs, 2 to delete there.\n"
    assert command("sources run old --by ada --format json").json[0]["deleted"] == 2
    assert command("archive history --format json").json[0]["by"] == "ada"
    assert "did you mean 'old'" in command("sources run odl").err
    old.add(3)
    assert "taken from sources 1" in command("archive pass").out
    Path("old.db").unlink()
    assert [command(line).code for line in ("sources run", "sources list", "status")] == [1, 1, 1]
    assert not Path("old.db").exists()


def test_a_source_that_is_down_stops_no_other_and_shows(old, make_app):
    down = {"kind": "oban", "action": "copy", "url": f"postgresql://u:hidden@127.0.0.1:{free_port()}/x"}
    unset = {"kind": "oban", "action": "copy", "url_env": "AFTERWORK_NOT_SET"}
    app = make_app("sqlite:///x.db", settings={"sources": {"down": down, "unset": unset, "old": old.source("copy")}})
    with running_worker(app):
        wait_until(lambda: app.status().last_pass)
    status = app.status()
    assert (numbers(app), status.healthy, len(status.problems)) == ([1, 2], False, 2)
    assert "Source down failed: Cannot use postgresql://u@127.0.0.1" in status.problems[0]
    site = TestClient(
        create_app(app, authenticate=lambda _: User("ada", admin=True)), headers={"Authorization": "Bearer x"}
    )
    metrics, listed = site.get("/metrics").text, site.get("/api/sources")
    assert 'afterwork_source_failed{source="down"} 1.0' in metrics
    assert 'afterwork_source_jobs_total{source="old"} 2.0' in metrics
    assert [one["backlog"] for one in listed.json()["items"]] == [None, None, 0] and "hidden" not in listed.text
    old.add(3)
    shown = site.post("/api/sources/run", json={"name": "old", "dry_run": True}).json()
    assert "1 job would be imported" in site.get(f"/operations/{shown['plan_id']}").text
    assert site.post(f"/api/operations/{shown['plan_id']}/confirm").status_code == 409
    assert site.post("/api/sources/run", json={"name": "old"}).json()["items"][0]["taken"] == 1
    assert site.post("/api/sources/run").status_code == 503


def test_a_source_that_nobody_reads_any_more_is_behind(old, make_app):
    app = make_app("sqlite:///x.db", settings=old.settings("copy"))
    assert asyncio.run(app.sources.arun())[0].taken == 2 and app.status().healthy
    app.clock.advance("7h")
    assert [problem[:16] for problem in app.status().problems] == ["Source old is 7h"]
    assert asyncio.run(app.sources.alist())[0].lag_seconds == 0


@pytest.mark.parametrize(
    ("keys", "warns"),
    [
        ({"kind": "celery", "after": "7d"}, True),
        ({"kind": "oban", "after": "23h"}, True),  # and the next pass is an hour later
        ({"kind": "oban"}, False),
        ({"kind": "celery", "after": "7d", "pruned_after": "never"}, False),
        ({"kind": "procrastinate", "after": "7d"}, False),
        ({"kind": "procrastinate", "after": "7d", "pruned_after": "3d"}, True),
    ],
)
def test_a_pruner_that_would_get_there_first_is_warned_of(make_app, keys, warns):
    app = make_app(
        "sqlite:///x.db", settings={"sources": {"old": {"url": "sqlite:///old.db", "action": "move"} | keys}}
    )
    assert any("may lose jobs" in warning for warning in app.status().warnings) is warns


def test_a_job_from_a_source_runs_again_only_where_its_task_is(old, make_app):
    old.add(3, name="gone")
    old.add(4, data=json.dumps({"args": [4], "to": "ada"}))
    old.add(5, data=json.dumps(repr({"n": 5, "to": "ada@exa..."})))
    old.add(6, data=json.dumps({"n": 6, "unknown": 1}))
    app, ran = make_app("sqlite:///x.db", settings=old.settings("move")), []
    take(app)
    first = app.jobs.list()[0]
    with pytest.raises(Conflict, match="no task here has its name"):
        app.archive.restore(first.id)

    @app.task(aliases=["pay"])
    def pay_out(n: int, to: str = ""):
        ran.append((n, to))

    with running_worker(app):
        wait_until(lambda: app.status().workers)
        assert command(f"jobs retry {first.id} -u sqlite:///x.db").code == 0  # which knows only the worker's tasks
        wait_until(lambda: ran)
    result = app.jobs.retry_matching(status="completed", archived=True)
    assert (result.retried, result.skipped_because) == (2, {"no_task": 1, "arguments": 2})
    app.run_worker(drain=True)
    assert sorted(ran) == [(1, ""), (2, ""), (4, "ada")]


def test_the_dashboard_shows_each_source_and_asks_it_only_on_request(old, make_app):
    app = make_app("sqlite:///x.db", settings=old.settings("copy", after="1d"))
    site = TestClient(create_app(app, authenticate=lambda _: User("ada")))

    def row(path):
        return re.search(r'id="source-old".*?</tr>', site.get(path).text, re.DOTALL)[0]

    assert "has not been read yet" in row("/archive") and 'Backlog">2<' in row("/archive?measure=yes")
    take(app)
    old.sql("DROP TABLE old_jobs")
    assert 'Taken">2<' in row("/archive") and "on time" in row("/archive")
    assert "failing" in row("/archive?measure=yes")
