"""Finished jobs, from their enqueue to their purge, and the ways in which they come and go."""

import os
from collections import deque
from typing import NamedTuple

from afterwork import ArchivalPolicy
from afterwork.model.keyring import new_key
from afterwork.model.signing import new_signing_key
from benchmarks import taking
from benchmarks.wide.steps import drain, search


class Shape(NamedTuple):
    jobs: int
    payload_bytes: int = 200
    queues: int = 1
    not_due: int = 0


def plain_life(site, jobs):
    """Search, archive, proof, holds and erasure."""
    life(site, Shape(jobs))


def life(site, shape):
    tiers = {"cold": {"url": (site.folder / "cold").as_uri()}}
    signed = {"signing_key": new_signing_key()}
    app = site.open(settings={"archive": {"target": "cold"}, "tiers": tiers, "encryption": signed})
    run(site, app, shape)
    search(site, app, "tag, live", each=True, tag="customer:7")
    search(site, app, "where, live", each=True, where={"customer": 7})
    site.read("group, live", lambda: app.jobs.group("task"), each=True)
    policy = ArchivalPolicy(archive_after="0s")
    site.change(
        "archive",
        lambda: app.archive.run(policy=policy),
        each=True,
        awaited=lambda: app.archive.arun(policy=policy),
        command="archive run --after 0s",
        http=("POST /api/archive/jobs", {"policy": {"archive_after": "0s"}}),
    )
    search(site, app, "where, archived", each=True, where={"customer": 7}, archived="yes")
    site.change("pass, to Parquet", app.archive.run_scheduled_pass, each=True, command="archive pass")
    site.read("idle pass", app.archive.run_scheduled_pass, command="archive pass")
    [job] = app.archive.list(tag="customer:7")
    ask(site, app, job)
    prove(site, app)
    delete(site, app, job)


def run(site, app, shape):
    jobs, payload_bytes, queues, not_due = shape

    @app.task(name="work", tags=["customer:{customer}"])
    async def work(customer: int, text: str): ...

    def enqueue():
        """The queues take turns, so that their ids are mixed, as in a real history."""
        noise, turn = os.urandom(1 << 20).hex(), 1000 if queues == 1 else 10
        for start in range(0, jobs, turn):
            places = ((n, n * 97 % 999_983) for n in range(start, min(start + turn, jobs)))
            calls = ({"customer": n, "text": noise[at : at + payload_bytes - 30]} for n, at in places)
            work.using(queue=f"q{start // turn % queues}").enqueue_many(calls)

    work.using(queue="q0", delay="1y").enqueue_many({"customer": -1, "text": ""} for _ in range(not_due))
    site.change("enqueue", enqueue, each=True)
    drain(site, app, "drain")


def ask(site, app, job):
    site.read(
        "get",
        lambda: app.jobs.get(job.id),
        awaited=lambda: app.jobs.aget(job.id),
        command=f"jobs show {job.id}",
        http=f"GET /api/jobs/{job.id}",
    )
    site.read("get by short id", lambda: app.jobs.with_short_id(job.id.hex[-8:]), http=f"GET /find?q={job.id.hex[-8:]}")
    search(site, app, "list", archived="yes")
    search(site, app, "where, after a pass", where={"customer": 7}, archived="yes")
    site.read(
        "group, after a pass",
        lambda: app.jobs.group("task"),
        awaited=lambda: app.jobs.agroup("task"),
        command="jobs list --group-by task",
        http="GET /api/jobs/groups?by=task",
    )
    site.read("status", app.status, awaited=app.monitor.astatus, command="status", http="GET /api/status")
    query = "SELECT queue, max(duration) FROM attempts GROUP BY queue"
    site.read("SQL", lambda: app.jobs.sql(query).read_all(), each=True, command=f"sql '{query}'")
    rows = "SELECT id, task, finished_at FROM jobs"
    site.read("SQL, every row", lambda: app.jobs.sql(rows).read_all(), each=True, command=f"sql '{rows}' --format csv")

    async def read_all():
        async for _ in app.jobs.afind(archived=True):
            pass

    site.read(
        "read all",
        lambda: deque(app.jobs.find(archived=True), 0),
        each=True,
        awaited=read_all,
        command="jobs list --archived yes --format json",
    )
    site.read("read all as CSV", each=True, command="archive list --format csv")


def prove(site, app):
    site.read(
        "checkpoint",
        app.archive.checkpoint,
        each=True,
        awaited=app.archive.acheckpoint,
        command="archive checkpoint",
        http="POST /api/archive/checkpoint",
    )
    (pinned := site.folder / "checkpoint").write_text(str(app.archive.checkpoint()))
    site.read(
        "verify against it",
        lambda: app.archive.verify(against=pinned),
        each=True,
        awaited=lambda: app.archive.averify(against=pinned),
        command=f"archive verify --against {pinned}",
        http=("POST /api/archive/verify", {"checkpoint": pinned.read_text()}),
    )
    site.read("reconcile", app.archive.reconcile, each=True, command="archive reconcile")
    file = site.folder / "all.jsonl"
    site.read(
        "export, signed",
        lambda: app.jobs.export(file, archived=True),
        each=True,
        command=f"jobs export {file} --archived yes",
        http=("POST /api/jobs/export", {"filter": {"archived": True}}),
    )
    site.read(
        "journal", app.archive.history, awaited=app.archive.ahistory, command="archive history", http="GET /api/journal"
    )


def delete(site, app, job):
    site.change(
        "restore",
        lambda: app.archive.restore(job.id),
        awaited=lambda: app.archive.arestore(job.id),
        command=f"archive restore {job.id}",
        http=f"POST /api/archive/jobs/{job.id}/restore",
    )
    for step, each, key, value in (("hold one", False, "tag", "customer:9"), ("hold all", True, "task", "work")):
        site.change(
            step,
            lambda: app.holds.try_add(reason="audit", **{key: value}),  # noqa: B023
            each=each,
            command=f"holds add --{key} {value} --reason audit",
            http=("POST /api/holds", {"filter": {key: value}, "reason": "audit"}),
        )
    hold = app.holds.list()[-1]
    site.change(
        "release",
        lambda: app.holds.release(hold.id),
        command=f"holds release {hold.id}",
        http=f"DELETE /api/holds/{hold.id}",
    )
    site.change(
        "erase one, and rewrite its file",
        lambda: app.jobs.erase(tag="customer:8"),
        each=True,
        command="erase --tag customer:8 --confirm",
        http=("POST /api/jobs/erase", {"filter": {"tag": "customer:8"}, "dry_run": False}),
    )
    site.change(
        "purge all but the held one",
        lambda: app.archive.purge(older_than="0s"),
        each=True,
        awaited=lambda: app.archive.apurge(older_than="0s"),
        command="archive purge --older-than 0s --confirm",
        http=("DELETE /api/archive/purge", {"older_than": app.clock.now().isoformat(), "dry_run": False}),
    )
    assert app.archive.stats().jobs_archived == 1


def deadlines(site, jobs):
    """Encryption and deadlines."""
    policy = {"archive_after": "1d", "redact_after": "30d", "keep_at_most": "1y"}
    app = site.open(settings={"archive": policy}, keys=new_key("first"))

    @app.task(name="sign_up", tags=["user:{user}"], encrypt=True)
    async def sign_up(user: int): ...

    def run_pass(step, later):
        app.clock.advance(later)
        site.change(step, app.archive.run_scheduled_pass, each=True, command="archive pass")

    sign_up.enqueue_many({"user": n} for n in range(jobs))
    drain(site, app, "drain, encrypted")
    run_pass("pass that archives", "2d")
    search(site, app, "where, encrypted", each=True, where={"user": 7})
    file = site.folder / "plain.csv"
    site.read(
        "export as plain text",
        lambda: app.jobs.export(file, plain_text=True),
        each=True,
        command=f"jobs export {file} --plain-text",
        http=("POST /api/jobs/export", {"format": "csv", "plain_text": True}),
    )
    app.holds.add(tag="user:7", reason="audit")
    run_pass("pass that redacts", "30d")
    site.read("status", app.status, awaited=app.monitor.astatus, command="status", http="GET /api/status")
    site.read("idle pass", app.archive.run_scheduled_pass, command="archive pass")
    run_pass("pass that deletes", "1y")
    assert app.jobs.count() == 1


def arrivals(site, jobs):
    """Sources, import and moving."""
    taking.fill(old := site.new_database(), site.kind, [{"customer": n} for n in range(jobs)])
    columns = {name: name for name in taking.COLUMNS[:-1]}
    source = {"kind": "table", "url": old, "table": "old", "columns": columns, "action": "copy"}
    app = site.open(settings={"sources": {"old": source}})
    listing = {"awaited": app.sources.alist, "command": "sources list", "http": "GET /api/sources"}
    running = {"awaited": app.sources.arun, "command": "sources run", "http": "POST /api/sources/run"}
    site.read("a source's backlog", app.sources.list, each=True, **listing)
    site.change("copy from it", app.sources.run, each=True, **running)
    site.change("copy again, with nothing new", app.sources.run, each=True, **running)
    file = site.folder / "all.jsonl"
    assert app.jobs.export(file) == jobs
    new = site.new_database()
    site.change("move the queue", lambda: app.move(new), each=True, command=f"move --to '{new}'")
    app = site.open()
    for step in ("import", "import again"):
        site.change(step, lambda: app.jobs.import_file(file), each=True, command=f"jobs import {file}")
