"""Builds long histories without running their jobs."""

import random

import msgspec

from afterwork import ArchivalConfig
from afterwork.archive.format.segment import Stamp, seal, store_locally
from afterwork.model.instants import DAY, SECOND
from afterwork.model.record import AttemptRecord, Record, encode_record
from afterwork.store import finished
from workload import payloads


def id_at(micros, pick):
    text = f"{micros // 1000:012x}7{pick.getrandbits(12):03x}{pick.getrandbits(62) | 1 << 63:016x}"
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


def records(calls, start, step, queues=("default",), late_share=0.0, tagged=False):
    """Completed jobs that finish `step` microseconds apart. A late one was made up to 30 days earlier."""
    pick, made = random.Random(start), []
    for n, call in enumerate(calls):
        ended = start + n * step + pick.randrange(step)
        began = ended - pick.randrange(1000, 200_000)
        created = began - pick.randrange(30 * DAY if pick.random() < late_share else 50_000)
        attempt = AttemptRecord(1, "host:1234:abcd", began, ended, "completed")
        payload = msgspec.Raw(msgspec.json.encode(call))
        record = Record(id_at(created, pick), queues[n % len(queues)], "work", "completed", created, payload)
        record.finished_at, record.attempts = ended, (attempt,)
        record.tags = (f"customer:{call['customer']}",) if tagged else ()
        made.append(record)
    return made


def add_archived(app, batches, **options):
    """Ten jobs a second, up to now, in the segments that the archiver would make. Returns some of their ids."""
    at, sample = app.clock.micros() - len(batches) * 100 * SECOND - DAY, []
    for calls in batches:
        batch = records(calls, at, SECOND // 10, **options)
        at += 100 * SECOND
        sealed = seal(
            [*map(encode_record, batch)], "default", "completed", Stamp(at, "automatic", "bench"), ArchivalConfig()
        )
        app.context.db.write(lambda tx: store_locally(tx, sealed))  # noqa: B023
        sample += [record.id for record in batch[::333]]
    return sample


def add_finished(app, jobs):
    calls = payloads(10_000)
    for start in range(0, jobs, len(calls)):
        batch = records(calls[: jobs - start], app.clock.micros() - DAY + start * 1000, 1000)
        app.context.db.write(lambda tx: finished.add(tx, batch))  # noqa: B023
