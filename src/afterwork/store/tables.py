"""The tables as queries see them. `migrations` makes them, and docs/reference/formats.md explains them."""

from enum import IntEnum
from typing import Any

from sqlalchemy import (
    UUID,
    BigInteger,
    Column,
    ColumnElement,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    String,
    Table,
    Text,
    cast,
)

from afterwork.model.text import MAX_NAME_LENGTH, MAX_QUEUE_LENGTH


class State(IntEnum):
    SCHEDULED = 0
    READY = 1
    CLAIMED = 2
    # These two are parked. With a `due_at` the job has arrived, and no worker has looked at it yet.
    WAITING = 3  # for other jobs, or for approval
    BLOCKED = 4  # by its key's limit


class _ReadAsBytes(LargeBinary):
    """SQLite keeps text in any column, as after a `replace()`. Such a change must be named, not stop `verify`."""

    def column_expression(self, colexpr: ColumnElement[bytes]) -> ColumnElement[bytes]:
        return cast(colexpr, LargeBinary)


ID = String(36).with_variant(UUID(as_uuid=False), "postgresql")
BYTES = LargeBinary()
VERIFIED = BYTES.with_variant(_ReadAsBytes(), "sqlite")
TEXT = Text()

metadata = MetaData()


QUEUE = String(MAX_QUEUE_LENGTH)
NAME = String(MAX_NAME_LENGTH)
WORD = String(32)
OBJECT = String(1500)


def _key(name: str, kind: Any) -> Column[Any]:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _columns(*, nullable: bool = False, **kinds: Any) -> list[Column[Any]]:
    return [Column(name, kind, nullable=nullable) for name, kind in kinds.items()]


def _table(name: str, *columns: Column[Any]) -> Table:
    return Table(f"afterwork_{name}", metadata, *columns)


meta = _table("meta", _key("name", WORD), *_columns(value=TEXT))

jobs = _table(
    "jobs",
    _key("id", ID),
    *_columns(turn=BigInteger, created_at=BigInteger, state=SmallInteger, queue=QUEUE, task=NAME),
    *_columns(nullable=True, due_at=BigInteger, key_id=WORD, unique_key=WORD),
    # These mean something only while the job is claimed.
    *_columns(nullable=True, claim_token=BigInteger, claimed_at=BigInteger, lease_until=BigInteger, worker=NAME),
    *_columns(nullable=True, cancel_requested=SmallInteger),
    *_columns(record=BYTES),
    *_columns(nullable=True, interrupted_at=BigInteger, waits_for=WORD),
    # On MySQL it defaults to 1, and a row with a unique key is refused unless its writer clears it.
    *_columns(nullable=True, key_unchecked=SmallInteger),
    *_columns(nullable=True, awaited=SmallInteger),
)
jobs_by_turn = Index("afterwork_jobs_turn", jobs.c.state, jobs.c.queue, jobs.c.turn)
jobs_by_due = Index("afterwork_jobs_due", jobs.c.due_at)
Index("afterwork_jobs_unique", jobs.c.unique_key, unique=True)

unique_keys = _table("unique_keys", _key("id", ID))

attempted = _table("attempted", _key("id", ID))

dependencies = _table(
    "dependencies", _key("id", ID), *_columns(job_id=ID, target_id=ID), *_columns(nullable=True, outcome=WORD)
)
dependencies_by_job = Index("afterwork_dependencies_job", dependencies.c.job_id)
dependencies_by_target = Index("afterwork_dependencies_target", dependencies.c.target_id)
dependencies_by_outcome = Index("afterwork_dependencies_outcome", dependencies.c.outcome, dependencies.c.target_id)

batches = _table(
    "batches",
    _key("id", ID),
    *_columns(name=NAME, created_at=BigInteger, total=BigInteger, completed=BigInteger, failed=BigInteger),
    *_columns(nullable=True, cancelled_at=BigInteger, finished_at=BigInteger, outcome=WORD, last_job_id=ID),
)
Index("afterwork_batches_finished", batches.c.finished_at)

batch_additions = _table("batch_additions", _key("id", ID), *_columns(batch_id=ID, jobs=BigInteger))
additions_by_batch = Index("afterwork_batch_additions_batch", batch_additions.c.batch_id)

limit_keys = _table(
    "limit_keys",
    _key("id", ID),
    *_columns(nullable=True, name=TEXT, lanes=TEXT, next_start=BigInteger, due_at=BigInteger),
)
keys_by_due = Index("afterwork_limit_keys_due", limit_keys.c.due_at)

key_places = _table("key_places", _key("id", ID), *_columns(key_id=ID, lane=ID, place=BigInteger))
places_by_lane = Index("afterwork_key_places_lane", key_places.c.lane, key_places.c.place, key_places.c.id)

finished = _table(
    "finished",
    _key("id", ID),
    *_columns(created_at=BigInteger, finished_at=BigInteger, queue=QUEUE, status=WORD, task=NAME),
    *_columns(nullable=True, key_id=WORD),
    *_columns(record=BYTES),
    *_columns(nullable=True, literal=SmallInteger),
)
finished_by_age = Index("afterwork_finished_age", finished.c.queue, finished.c.status, finished.c.finished_at)

segments = _table(
    "segments",
    _key("id", ID),
    *_columns(format=SmallInteger, queue=QUEUE, status=WORD, jobs=Integer),
    *_columns(created_min=BigInteger, created_max=BigInteger, finished_min=BigInteger, finished_max=BigInteger),
    *_columns(archived_min=BigInteger, archived_at=BigInteger, reason=WORD, archived_by=NAME),
    *_columns(original_bytes=BigInteger, stored_bytes=BigInteger, codec=WORD, checksum=String(64)),
    *_columns(encrypted=Integer, tier=NAME, object=OBJECT, part=Integer, version=Integer),
    *_columns(nullable=True, removed=TEXT),
    # Last, because SQLite reads through a large value to reach the columns after it.
    *_columns(tag_bloom=VERIFIED),
    *_columns(nullable=True, value_bloom=VERIFIED),
    *_columns(nullable=True, salt=WORD, entry=BigInteger, tasks=TEXT),
)
Index("afterwork_segments_object", segments.c.object)

locators = _table("locators", _key("low_id", ID), _key("segment_id", ID), *_columns(high_id=ID, fingerprints=VERIFIED))
Index("afterwork_locators_segment", locators.c.segment_id)

bodies = _table("bodies", _key("id", ID), *_columns(body=VERIFIED))

garbage = _table(
    "garbage",
    _key("id", ID),
    *_columns(tier=NAME, object=OBJECT),
    *_columns(nullable=True, replaces=TEXT, operation=ID),
)

journal = _table(
    "journal",
    _key("id", ID),
    *_columns(at=BigInteger, action=WORD, actor=NAME, jobs=BigInteger, bytes=BigInteger, details=TEXT),
    *_columns(nullable=True, queue=QUEUE, reason=TEXT, ending=TEXT),
)
Index("afterwork_journal_action", journal.c.action, journal.c.at)

ledger = _table(
    "ledger", _key("number", BigInteger), *_columns(entry=VERIFIED), *_columns(nullable=True, signature=NAME)
)

ledger_copies = _table("ledger_copies", _key("name", NAME), *_columns(content=VERIFIED))

holds = _table(
    "holds",
    _key("id", ID),
    *_columns(filter=TEXT, reason=TEXT, actor=NAME, created_at=BigInteger),
    *_columns(nullable=True, salt=WORD),
)

floors = _table("floors", _key("queue", QUEUE), *_columns(keep_at_least=BigInteger))

erased = _table("erased", _key("id", ID))

erased_times = _table("erased_times", _key("id", ID), _key("job_id", ID), *_columns(times=TEXT))

namesakes = _table("namesakes", _key("id", ID))

receipts = _table(
    "receipts", _key("id", ID), *_columns(source=QUEUE, hour=BigInteger, jobs=Integer, weight=BigInteger, digests=BYTES)
)
Index("afterwork_receipts_hour", receipts.c.source, receipts.c.hour)

queues = _table(
    "queues",
    _key("name", QUEUE),
    *_columns(nullable=True, paused=SmallInteger, concurrency=Integer, rate=WORD, next_start=BigInteger),
    *_columns(nullable=True, configured_concurrency=Integer, configured_rate=WORD),
)

schedules = _table(
    "schedules",
    _key("name", NAME),
    *_columns(definition=BYTES, next_at=BigInteger),
    *_columns(nullable=True, terminated=WORD, fired_at=BigInteger, last_tick=BigInteger),
)

plans = _table(
    "plans",
    _key("id", ID),
    *_columns(phase=WORD, done=BigInteger, total=BigInteger),
    *_columns(alive_until=BigInteger, usable_until=BigInteger, expires_at=BigInteger, details=TEXT),
    *_columns(nullable=True, filter=BYTES),
)

plan_jobs = _table("plan_jobs", _key("plan_id", ID), _key("high_id", ID), *_columns(members=BYTES))

request_keys = _table("request_keys", _key("id", ID), *_columns(made=ID, expires_at=BigInteger))

workers = _table("workers", _key("name", NAME), *_columns(expires_at=BigInteger, details=TEXT))

logs = _table(
    "logs",
    _key("id", ID),
    *_columns(at=BigInteger, level=SmallInteger, source=WORD, message=TEXT),
    *_columns(nullable=True, job_id=ID),
)
Index("afterwork_logs_at", logs.c.at)

activity = _table(
    "activity",
    _key("minute", BigInteger),
    _key("queue", QUEUE),
    _key("outcome", WORD),
    _key("bucket", SmallInteger),
    *_columns(attempts=BigInteger, micros=BigInteger),
)

task_activity = _table(
    "task_activity",
    _key("width", SmallInteger),
    _key("minute", BigInteger),
    _key("task", NAME),
    _key("outcome", WORD),
    _key("bucket", SmallInteger),
    *_columns(attempts=BigInteger, micros=BigInteger),
)
