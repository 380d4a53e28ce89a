"""Times every page and API list that scans no payloads, on a small archive and on a large one."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from fastapi.testclient import TestClient
from msgspec import Raw

from afterwork import App
from afterwork.archive.format.segment import Stamp, seal, store_locally
from afterwork.model.ids import derived_id
from afterwork.model.instants import DAY
from afterwork.model.record import AttemptRecord, Record, encode_record
from afterwork.store import finished, journal
from afterwork.web import create_app

SIZES = (20_000, 2_000_000)
JOBS_A_DAY = 10_000
SEGMENT_JOBS = 1000
LIVE_JOBS = 2000
ROUNDS = 25
QUEUES = ("emails", "webhooks", "reports")

# {oldest} is the id of the first job ever, and {middle} that of one halfway through the archive.
PATHS = (
    *("/", "/queues", "/schedules", "/archive", "/holds", "/journal", "/logs", "/failures"),
    *("/jobs", "/jobs?archived=yes", "/jobs?queue=emails&archived=yes", "/jobs?status=dead", "/jobs?status=running"),
    *("/jobs?status=cancelled", "/jobs?after={middle}", "/jobs/{oldest}", "/schedules?status=terminated"),
    *("/api/jobs", "/api/jobs/{oldest}", "/api/archive/jobs", "/api/archive/jobs?after={middle}"),
    *("/api/archive/stats", "/api/journal", "/api/queues", "/api/status", "/health", "/metrics"),
)


def run(url_factory: Callable[[], str], sizes: Sequence[int] = SIZES) -> dict[str, list[float]]:
    """Prints, and returns, each path's median milliseconds at each size. `url_factory` makes an empty database."""
    with ExitStack() as stack:
        sites = []
        for size in sizes:
            app = stack.enter_context(App(url_factory()))
            ids = _fill(app, size)
            client = TestClient(create_app(app, token="benchmark"), headers={"Authorization": "Bearer benchmark"})
            sites.append((stack.enter_context(client), ids))
        print(f"{'median ms, by archived jobs':<36}{''.join(f'{size:>12,}' for size in sizes)}{'ratio':>8}")
        medians = {}
        for path in PATHS:
            # The sizes take turns, so that a busy moment on the machine slows them alike.
            rounds = [[_time(client, path.format(**ids)) for client, ids in sites] for _ in range(ROUNDS)]
            times = medians[path] = [statistics.median(column) for column in zip(*rounds, strict=True)]
            print(f"{path:<36}{''.join(f'{ms:>12.1f}' for ms in times)}{times[-1] / times[0]:>8.2f}")
        return medians


def _time(client: TestClient, path: str) -> float:
    started = time.perf_counter()
    client.get(path).raise_for_status()
    return (time.perf_counter() - started) * 1000


def _fill(app: App, size: int) -> dict[str, str]:
    """Both archives grow at one rate, so the larger one is the longer history."""
    app.migrate()
    now, days, first_ids = app.clock.micros(), max(1, size // JOBS_A_DAY), []
    for day in range(days):
        start = now - (days - day + 2) * DAY
        records = _records(start, size // days)
        first_ids.append(records[0].id)
        _archive(app, records, Stamp(start + DAY, "automatic", "benchmark"))
    app.context.db.write(lambda tx: finished.add(tx, _records(now - DAY, LIVE_JOBS)))
    return {"oldest": first_ids[0], "middle": first_ids[days // 2]}


def _records(start: int, count: int) -> list[Record]:
    pick, records = random.Random(count), []
    for n in range(count):
        at, dead = start + n * (DAY // count), pick.random() < 0.01
        attempt = AttemptRecord(1, "worker", at, at + 900, *(("failed", "OSError: 503") if dead else ("completed",)))
        payload = Raw(b'{"customer":%d,"to":"customer%d@example.com","subject":"Your order"}' % (at % 99_991, n))
        labels = derived_id(at, str(at)), pick.choice(QUEUES), "shop.work", "dead" if dead else "completed"
        records.append(Record(*labels, at, payload, finished_at=at + 900, attempts=(attempt,)))
    return records


def _archive(app: App, records: list[Record], stamp: Stamp) -> None:
    lines: dict[tuple[str, str], list[bytes]] = {}
    for record in records:
        lines.setdefault((record.queue, record.status), []).append(encode_record(record))
    segments = [
        seal(group[at : at + SEGMENT_JOBS], *labels, stamp, app.archive.get_config())
        for labels, group in lines.items()
        for at in range(0, len(group), SEGMENT_JOBS)
    ]

    def store(tx) -> None:
        for sealed in segments:
            store_locally(tx, sealed)
        journal.record(tx, journal.Operation("archive", stamp.by, stamp.at), len(records))

    app.context.db.write(store)


def measure(bench) -> None:
    run(bench.server("postgresql").new_database, (SIZES[0], max(SIZES[0], bench.size(SIZES[1]))))
