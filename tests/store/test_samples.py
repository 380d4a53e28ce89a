"""Files that this project once wrote. Every later release must open them whole, so never change them.

`python tests/test_samples.py FOLDER` writes a new set, for a new format version.
"""

import logging
import os
import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from afterwork import App, ArchivalConfig, current_job
from support import folder_url, passes, tiers_to

SAMPLES = sorted((Path(__file__).parents[1] / "samples").iterdir()) if __name__ != "__main__" else []
KEY = "sample:" + "A" * 43


def open_app():
    return App("sqlite:///queue.db", settings=tiers_to("sqlite:///warm.db", folder_url()), keys=KEY)


def described(jobs):
    return msgspec.json.decode(msgspec.json.encode(jobs))


def without_place(jobs):
    return [
        job | {"archived": job["archived"] and job["archived"] | {"tier": None, "compressed": None}} for job in jobs
    ]


@pytest.fixture(params=SAMPLES, ids=lambda folder: folder.name)
def expected(request):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    for name in ("queue", "warm"):
        with closing(sqlite3.connect(f"{name}.db")) as database:
            database.executescript(Path(f"{name}.sql").read_text())
    return msgspec.json.decode(Path("expected.json").read_bytes())


def test_tables_segments_and_parquet_open_whole(expected):
    with open_app() as app:
        app.migrate()
        assert described(app.jobs.list()) == expected and app.archive.verify().ok
        assert {job["archived"] and job["archived"]["tier"] for job in expected} == {None, "local", "t1", "t2"}
        assert [one.status for one in app.schedules.list()] == ["active", "terminated"]
        assert app.holds.list()[0].filter == {"where": {"n": "7"}}


@pytest.mark.parametrize("name", ["export.jsonl", "export.csv", "export.parquet"])
def test_exports_import_whole(expected, name):
    with App("sqlite:///new.db", keys=KEY) as app:
        app.jobs.import_file(name)
        assert without_place(described(app.jobs.list())) == without_place(
            [job for job in expected if job["finished_at"]]
        )


def write_samples():
    source = "def work(n):\n logging.warning('é %s', n)\n return 1 / (current_job().attempt - 1) * n"
    exec(
        compile(source, "tasks.py", "exec"),
        scope := {"logging": logging, "current_job": current_job, "__name__": "tasks"},
    )
    with open_app() as app:
        app.migrate()
        plain = app.task(name="plain", backoff="0s")(scope["work"]).using(tags=["t"], priority=2)
        secret = app.task(name="secret", backoff="0s", encrypt=True)(scope["work"])
        app.schedules.cancel(app.schedules.create(plain, "@yearly", payload={"n": 1}).id)

        def run_some():
            plain.enqueue(7), secret.enqueue(8)
            app.run_worker(drain=True)

        for wait in ("2d", "0s"):
            run_some()
            passes(app)
            app.clock.advance(wait)
        for compression in ("zstd", "gzip", "none"):
            run_some()
            app.archive.run(config=ArchivalConfig(compression=compression), by="sample")
        run_some()
        plain.enqueue(9)
        app.schedules.create(plain, "@yearly", payload={"n": 2})
        app.holds.add(where={"n": 7}, reason="sample", by="sample")
        Path("expected.json").write_bytes(msgspec.json.encode(app.jobs.list()))
        for suffix in ("jsonl", "csv", "parquet"):
            app.jobs.export(f"export.{suffix}")
    for name in ("queue", "warm"):
        with closing(sqlite3.connect(f"{name}.db")) as database:
            Path(f"{name}.sql").write_text("\n".join(database.iterdump()))
        os.remove(f"{name}.db")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_samples()
