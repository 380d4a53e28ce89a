"""Every feature on every database, in shapes that nothing was tuned to."""

import os
import subprocess
import sys
import tempfile
import time
from collections import deque

import httpx

import servers
from afterwork import App, ArchivalPolicy
from benchmarks.harness import number, seconds


def life(url, folder, jobs, payload_bytes, queues, not_due):
    """Yields each step of the jobs' life, with the work to time."""
    with App(url) as app:
        app.migrate()

        @app.task(name="work", tags=["customer:{customer}"])
        async def work(customer: int, text: str): ...

        def enqueue():
            noise = os.urandom(1 << 20).hex()
            for queue in range(queues):
                places = ((n, n * 97 % 999_983) for n in range(queue, jobs, queues))
                calls = ({"customer": n, "text": noise[at : at + payload_bytes - 30]} for n, at in places)
                work.using(queue=f"q{queue}").enqueue_many(calls)

        def command(*words):
            return lambda: subprocess.run(
                [sys.executable, "-m", "afterwork", *words, "-u", url], check=True, stdout=subprocess.DEVNULL
            )

        work.using(queue="q0", delay="1y").enqueue_many({"customer": -1, "text": ""} for _ in range(not_due))
        yield "enqueue", enqueue
        yield "drain", lambda: app.run_worker(drain=True)
        yield "tag, live", lambda: app.jobs.list(tag="customer:7")
        yield "where, live", lambda: app.jobs.list(where={"customer": 4711})
        yield "group, live", lambda: app.jobs.group("task")
        yield "archive", lambda: app.archive.run(policy=ArchivalPolicy(archive_after="0s"))
        [job] = app.archive.list(tag="customer:7")
        yield "get", lambda: app.jobs.get(job.id)
        yield "where, archived", lambda: app.archive.list(where={"customer": 7})
        yield "pass", app.archive.run_scheduled_pass
        yield "where, after a pass", lambda: app.archive.list(where={"customer": 7})
        yield "group, after a pass", lambda: app.jobs.group("task")
        yield "SQL", lambda: app.jobs.sql("SELECT queue, max(duration) FROM attempts GROUP BY queue").read_all()
        yield "read all", lambda: deque(app.jobs.find(archived=True), 0)
        yield "export", lambda: app.jobs.export(f"{folder}/all.jsonl", archived=True)
        yield "status", app.status
        yield "CLI show", command("jobs", "show", str(job.id))
        yield "CLI list", command("jobs", "list", "--limit", "100")
        yield from over_http(url, job.id)
        yield "restore", lambda: app.archive.restore(job.id)
        yield "erase one", lambda: app.jobs.erase(tag="customer:8")
        yield "purge", lambda: app.archive.purge(older_than="0s")
        yield "import", lambda: app.jobs.import_file(f"{folder}/all.jsonl")


def over_http(url, job_id):
    port, quiet = servers.free_port(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    serve = [sys.executable, "-m", "afterwork", "web", "--port", str(port), "-u", url]
    with subprocess.Popen(serve, env=os.environ | {"AFTERWORK_WEB_TOKEN": "b" * 32}, **quiet) as server:
        try:
            while server.poll() is None and not servers.is_listening(port):
                time.sleep(0.05)
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}/api", headers={"Authorization": f"Bearer {'b' * 32}"}, timeout=600
            ) as client:
                client.get("/archive/stats")
                yield "HTTP get", lambda: client.get(f"/jobs/{job_id}").raise_for_status()
                yield "HTTP list", lambda: client.get("/archive/jobs").raise_for_status()
        finally:
            server.terminate()


def measure(bench):
    million = bench.size(1_000_000)
    shapes = {
        "10 jobs": (10, 200, 1, 0),
        f"{million:,} jobs of 50 B": (million, 50, 1, 0),
        "200 jobs of 1 MB": (200, 1_000_000, 1, 0),
        f"{million // 10:,} in 200 queues": (million // 10, 200, 200, 0),
        f"{million // 100:,} beside {million:,} not due": (million // 100, 200, 1, million),
    }
    for kind in bench.kinds:
        columns = []
        for shape in shapes.values():
            with bench.database(kind) as url, tempfile.TemporaryDirectory() as folder:
                columns.append({step: seconds(work) for step, work in life(url, folder, *shape)})
        print(f"\n{kind}, in milliseconds\n\n| | {' | '.join(shapes)} |\n|---|{'--:|' * len(shapes)}")
        for step in columns[0]:
            print(f"| {step} | {' | '.join(number(column[step] * 1000) for column in columns)} |", flush=True)
