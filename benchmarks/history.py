"""Builds long histories without running their jobs."""

import random
from functools import partial

import msgspec

from afterwork import ArchivalConfig
from afterwork.archive.format.segment import Stamp, seal, store_locally
from afterwork.model.instants import DAY, SECOND
from afterwork.model.record import AttemptRecord, Record, encode_record
from afterwork.store import finished, journal
from workload import payloads


def id_at(micros, pick):
    text = f"{micros // 1000:012x}7{pick.getrandbits(12):03x}{pick.getrandbits(62) | 1 << 63:016x}"
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


def records(calls, start, step, queues=("default",), late_share=0.0, dead_share=0.0, tasks=("work",)):
    """Jobs that finish `step` microseconds apart. A late one was made up to 30 days earlier."""
    pick, made = random.Random(start), []
    for n, call in enumerate(calls):
        ended = start + n * step + pick.randrange(step)
        began = ended - pick.randrange(1000, 200_000)
        created = began - pick.randrange(30 * DAY if pick.random() < late_share else 50_000)
        attempt = AttemptRecord(1, "host:1234:abcd", began, ended, "completed")
        payload = msgspec.Raw(msgspec.json.encode(call))
        record = Record(
            id_at(created, pick), queues[n % len(queues)], pick.choice(tasks), "completed", created, payload
        )
        record.finished_at, record.attempts = ended, (attempt,)
        if dead_share and pick.random() < dead_share:
            record.status, attempt.outcome, attempt.error = "dead", "failed", "OSError: 503"
        made.append(record)
    return made


def add_archived(app, batches, step=SECOND // 10, **options):
    """Jobs up to now, in the segments that the archiver would make. Returns some of their ids."""
    at, sample = app.clock.micros() - len(batches) * 1000 * step - DAY, []
    for calls in batches:
        batch, lines = records(calls, at, step, **options), {}
        at += 1000 * step
        for record in batch:
            lines.setdefault((record.queue, record.status), []).append(encode_record(record))
        app.context.db.write(partial(_store, lines=lines, stamp=Stamp(at, "automatic", "bench")))
        sample += [record.id for record in batch[::333]]
    return sample


def _store(tx, lines, stamp):
    for labels, group in lines.items():
        store_locally(tx, seal(group, *labels, stamp, ArchivalConfig()))
    journal.record(tx, journal.Operation("archive", stamp.by, stamp.at), sum(map(len, lines.values())))


def add_finished(app, jobs, add=finished.add):
    calls = payloads(10_000)
    for start in range(0, jobs, len(calls)):
        batch = records(calls[: jobs - start], app.clock.micros() - DAY + start * 1000, 1000)
        app.context.db.write(partial(add, records=batch))
