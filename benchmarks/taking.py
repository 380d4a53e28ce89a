"""Imports, and taking from a source."""

import csv
import json
import random
import tempfile
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from sqlalchemy import NullPool, create_engine, text

from afterwork import App
from afterwork.store.urls import parse_url
from benchmarks.harness import number, seconds
from workload import orders, payloads

COLUMNS = ("id", "task", "queue", "status", "created_at", "started_at", "finished_at", "payload", "error", "priority")


def history(calls):
    """A job a second, of which one in fifty failed."""
    pick, start = random.Random(0), datetime(2025, 1, 1, tzinfo=UTC)
    for n, call in enumerate(calls, 1):
        made = start + timedelta(seconds=n + pick.random())
        times = [f"{made + timedelta(seconds=step):%Y-%m-%d %H:%M:%S.%f}" for step in (0, 0.05, 0.05 + pick.random())]
        error = "OSError: 503" if pick.random() < 0.02 else None
        yield n, f"shop.task_{n % 7}", "default", "failed" if error else "succeeded", *times, call, error, 0


def write_files(folder, calls):
    rows = [*history(calls)]
    with open(folder / "table.jsonl", "w") as file:
        file.writelines(json.dumps(dict(zip(COLUMNS, row, strict=True))) + "\n" for row in rows)
    for name, write in (("table.csv", json.dumps), ("celery.csv", lambda call: json.dumps(repr(call)))):
        with open(folder / name, "w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *((*row[:7], write(row[7]), *row[8:]) for row in rows)])
    with App(f"sqlite:///{folder}/exporting.db") as app:
        app.jobs.import_file(folder / "table.jsonl")
        app.jobs.export(folder / "export.jsonl")


def fill(url, kind, calls):
    time, payload = {"postgresql": ("timestamp", "jsonb"), "mysql": ("datetime(6)", "json")}.get(kind, ("text", "text"))
    kinds = ("bigint PRIMARY KEY", "text", "text", "text", time, time, time, payload, "text", "int")
    rows = [dict(zip(COLUMNS, (*row[:7], json.dumps(row[7]), *row[8:]), strict=True)) for row in history(calls)]
    with create_engine(parse_url(url), poolclass=NullPool).begin() as connection:
        connection.execute(text(f"CREATE TABLE old ({', '.join(map(' '.join, zip(COLUMNS, kinds, strict=True)))})"))
        connection.execute(text(f"INSERT INTO old VALUES (:{', :'.join(COLUMNS)})"), rows)


def importing(bench, kind, path, jobs):
    with bench.database(kind) as url, App(url) as app:
        app.migrate()
        took = seconds(lambda: app.jobs.import_file(path))
        assert app.jobs.count() == jobs
    return {"rate": jobs / took}


def taking(bench, kind, calls):
    rates = {}
    with bench.database(kind) as old:
        fill(old, kind, calls)
        source = {"kind": "table", "url": old, "table": "old", "columns": {name: name for name in COLUMNS[:-1]}}
        for action in ("copy", "move"):
            with (
                bench.database(kind) as url,
                App(url, settings={"sources": {"old": source | {"action": action}}}) as app,
            ):
                app.migrate()
                rates[action] = len(calls) / seconds(app.sources.run)
                assert app.archive.stats().jobs_archived == len(calls)
                if action == "copy":
                    rates["idle"] = len(calls) / seconds(app.sources.run)
    return rates


FILES = {
    "table.jsonl": "Import a table's dump, JSON Lines",
    "table.csv": "The same, CSV",
    "celery.csv": "The same, with Celery's reprs",
    "export.jsonl": "Import an export, JSON Lines",
}
RUNS = {
    "copy": "Copy from a source",
    "move": "Move from a source",
    "idle": "A copy that finds nothing new, rows a second",
}


def measure(bench):
    jobs = bench.size(200_000)
    for title, calls in (("200 bytes", payloads(jobs)), ("630 bytes, nested", orders(jobs))):
        print(f"\nJobs a second, of {jobs:,} with payloads of {title}\n\n| Work | {' | '.join(bench.kinds)} |")
        print("|---|" + "--:|" * len(bench.kinds), flush=True)
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), calls)
            for name, work in FILES.items():
                rates = bench.medians({k: partial(importing, bench, k, Path(folder, name), jobs) for k in bench.kinds})
                print(f"| {work} | {' | '.join(map(number, rates.values()))} |", flush=True)
        rates = bench.medians({kind: partial(taking, bench, kind, calls) for kind in bench.kinds})
        for run, work in RUNS.items():
            print(f"| {work} | {' | '.join(number(rates[kind, run]) for kind in bench.kinds)} |", flush=True)
