"""What holds alike for Python, the command line and HTTP."""

import getpass
import shlex
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from afterwork import ArchivalPolicy, InvalidInput
from afterwork.config.policy import ArchivalConfig
from afterwork.config.sections import SECTIONS, QueueLimits
from afterwork.model.filter import Filter
from afterwork.model.keys import keys_of
from afterwork.queue.options import EnqueueOptions, TaskOptions
from afterwork.web import User, create_app
from afterwork.worker.options import WorkerOptions
from support import command

DOCS = Path(__file__).parents[1] / "docs/reference"
CHANGES = {
    "enqueue": ("jobs enqueue work", "POST /api/jobs", {"task": "work"}),
    "cancel": ("jobs cancel {job}", "POST /api/jobs/{job}/cancel", None),
    "cancel matching": (
        "jobs cancel --task work --confirm",
        "POST /api/jobs/cancel",
        {"filter": {"task": "work"}, "dry_run": False},
    ),
    "pause": ("queues pause q", "POST /api/queues/q/pause", None),
    "resume": ("queues resume q", "POST /api/queues/q/resume", None),
    "limit": ("queues limit q --rate 5/s", "PUT /api/queues/q/limits", {"rate": "5/s"}),
    "unschedule": ("schedules cancel work", "POST /api/schedules/work/cancel", None),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("interface", ["command", "http"])
def test_every_change_names_who_made_it(sqlite_app, monkeypatch, change, interface):
    app, (line, request, body) = sqlite_app, CHANGES[change]
    work = app.task(name="work")(lambda: None)
    app.schedules.create(work, "@daily")
    job = work.enqueue().id
    if interface == "command":
        monkeypatch.setattr("afterwork.cli.options.load_app", lambda *_: app)
        assert command(line.format(job=job), "--by", "ada").code == 0
    else:
        site = TestClient(create_app(app, authenticate=lambda _: User("ada", admin=True)))
        reply = site.request(*shlex.split(request.format(job=job)), json=body, headers={"Authorization": "Bearer x"})
        assert reply.is_success
    journal = [(entry.action, entry.by) for entry in app.archive.history()]
    assert journal == [(change.split()[0], "ada"), ("schedule", getpass.getuser())]


def test_an_enqueue_for_a_person_does_not_pretend_to_join_a_transaction(sqlite_app):
    sqlite_app.task(name="work")(lambda: None)
    with closing(sqlite3.connect(sqlite_app.context.db.dialect.url.database)) as connection:
        with pytest.raises(InvalidInput, match="connection"):
            sqlite_app.jobs.enqueue("work", {}, connection=connection)
        connection.rollback()
    assert sqlite_app.jobs.count() == 0


def test_what_changes_nothing_is_not_journalled_and_never_is(sqlite_app):
    work = sqlite_app.task(name="work", unique_key="one")(lambda: None)
    for _ in range(2):
        sqlite_app.schedules.create(work, "@daily")
        sqlite_app.jobs.enqueue("work", {})
        sqlite_app.jobs.cancel_matching(task="other")
        sqlite_app.archive.set_policy(ArchivalPolicy(delete_after="never"), "payroll")
    assert [entry.action for entry in sqlite_app.archive.history()] == ["spare", "enqueue", "schedule"]


@pytest.mark.parametrize(
    ("kind", "schema"),
    [
        (Filter, "FilterBody"),
        (ArchivalPolicy, "Policy"),
        (ArchivalConfig, "Config"),
        (QueueLimits, "Limits"),
        (EnqueueOptions, "NewJob"),
    ],
)
def test_http_describes_each_declared_key(sqlite_app, kind, schema):
    described = create_app(sqlite_app, token="t" * 40).openapi()["components"]["schemas"][schema]["properties"]
    assert all(described[name]["description"] == key.help for name, key in keys_of(kind).items() if key.takes)


def test_the_docs_name_each_declared_key():
    python, settings = (DOCS / "python.md").read_text(), (DOCS / "settings.md").read_text()
    pages = dict.fromkeys((Filter, TaskOptions, EnqueueOptions, WorkerOptions), python)
    pages |= {kind: settings for kinds in SECTIONS.values() for kind in kinds}
    assert [name for kind, page in pages.items() for name in keys_of(kind) if name not in page] == []
