"""Times `afterwork migrate` from version 1, on a small history and a large one."""

from operator import attrgetter
from unittest.mock import patch

from afterwork import App
from afterwork.model.record import encode_record
from afterwork.store import migrations
from afterwork.store.tables import finished
from benchmarks import history
from benchmarks.harness import seconds


def _add_as_version_1(tx, records):
    names = ("id", "created_at", "finished_at", "queue", "status", "task")
    tx.insert(finished, (*names, "record"), [(*attrgetter(*names)(one), encode_record(one)) for one in records])


def _migrate(bench, kind, jobs):
    with bench.database(kind) as url:
        with patch.multiple(migrations, MIGRATIONS=migrations.MIGRATIONS[:1], VERSION=1), App(url) as old:
            old.context.db.migrate("queue")
            history.add_finished(old, jobs, _add_as_version_1)
        with App(url) as app:
            return seconds(app.migrate) * 1000


def measure(bench):
    sizes = 1000, bench.size(1_000_000)
    print(f"\nMigrating, in ms\n\n| Database | {sizes[0]:,} finished jobs | {sizes[1]:,} |\n|---|--:|--:|")
    for kind in bench.kinds:
        print(f"| {kind} | {' | '.join(f'{_migrate(bench, kind, jobs):,.0f}' for jobs in sizes)} |", flush=True)
