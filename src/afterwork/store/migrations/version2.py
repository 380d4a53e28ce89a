"""Takes the tables of release 0.1.0 to version 2. It reads no finished or archived job."""

from sqlalchemy import text

from afterwork.store.dialects.base import Dialect
from afterwork.store.migrations.version1 import _column
from afterwork.store.session import Plan

OLDEST_VERSION, OLDEST_RELEASE = 2, "0.2.0"

# Release 0.1.0 checks the version only when it starts. Without these names, one of its processes that was frozen
# during the migration can still enqueue, but can neither claim a job nor write a segment.
_RENAMED = (
    ("jobs", "token", "claim_token"),
    ("segments", "tag_sieve", "tag_bloom"),
    ("segments", "value_sieve", "value_bloom"),
)
# A column that may be null is added without rewriting its table.
_ADDED = {
    "jobs": "interrupted_at:bigint? waits_for:word? key_unchecked:smallint? awaited:smallint?",
    "finished": "literal:smallint?",
    "queues": "configured_concurrency:integer? configured_rate:word?",
    "schedules": "fired_at:bigint? last_tick:bigint?",
    "segments": "salt:word? entry:bigint? tasks:text?",
    "holds": "salt:word?",
    "garbage": "operation:id?",
    "journal": "ending:text?",
}
_UNIQUE_KEYS = {
    "sqlite": ["CREATE TABLE IF NOT EXISTS afterwork_unique_keys (id VARCHAR(36) NOT NULL PRIMARY KEY)"],
    "postgresql": [
        "CREATE TABLE afterwork_unique_keys (id UUID PRIMARY KEY)",
        "INSERT INTO afterwork_unique_keys SELECT CAST(unique_key AS UUID) FROM afterwork_jobs WHERE unique_key > ''",
    ],
    "mysql": [
        "CREATE TABLE IF NOT EXISTS afterwork_unique_keys "
        "(id CHAR(36) CHARACTER SET ascii COLLATE ascii_bin PRIMARY KEY) ENGINE=InnoDB",
        "INSERT IGNORE INTO afterwork_unique_keys SELECT unique_key FROM afterwork_jobs WHERE unique_key > ''",
    ],
}
# A unique index locks the gaps beside a key, and so holds up enqueues that have nothing to do with it. Release 0.1.0
# relies on that index, so the statement that drops it also shuts out that release's jobs with a key.
_MYSQL_CHECK = "afterwork_upgrade_this_program_to_use_unique_keys"
_MYSQL_INDEX = (
    "ALTER TABLE afterwork_jobs DROP INDEX afterwork_jobs_unique, ADD INDEX afterwork_jobs_unique (unique_key), "
    "ALTER key_unchecked SET DEFAULT 1, "
    f"ADD CONSTRAINT {_MYSQL_CHECK} CHECK (unique_key IS NULL OR key_unchecked IS NULL)"
)
_MYSQL_FIND_CHECK = (
    "SELECT 1 FROM information_schema.table_constraints "
    f"WHERE table_schema = DATABASE() AND table_name = 'afterwork_jobs' AND constraint_name = '{_MYSQL_CHECK}'"
)
# Each table's key and columns, written as in version 1.
_TABLES = {
    "ledger": ("number", "number:bigint entry:bytes signature:name?"),
    "ledger_copies": ("name", "name:name content:bytes"),
    "erased_times": ("id, job_id", "id:id job_id:id times:text"),
    "namesakes": ("id", "id:id"),
    "receipts": ("id", "id:id source:queue hour:bigint jobs:integer weight:bigint digests:bytes"),
    "task_activity": (
        "width, minute, task, outcome, bucket",
        "width:smallint minute:bigint task:name outcome:word bucket:smallint attempts:bigint micros:bigint",
    ),
    "plans": (
        "id",
        "id:id phase:word done:bigint total:bigint alive_until:bigint usable_until:bigint expires_at:bigint "
        "details:text filter:bytes?",
    ),
    "plan_jobs": ("plan_id, high_id", "plan_id:id high_id:id members:bytes"),
    "request_keys": ("id", "id:id made:id expires_at:bigint"),
    "dependencies": ("id", "id:id job_id:id target_id:id outcome:word?"),
    "batches": (
        "id",
        "id:id name:name created_at:bigint total:bigint completed:bigint failed:bigint cancelled_at:bigint? "
        "finished_at:bigint? outcome:word? last_job_id:id?",
    ),
    "batch_additions": ("id", "id:id batch_id:id jobs:bigint"),
    "limit_keys": ("id", "id:id name:text? lanes:text? next_start:bigint? due_at:bigint?"),
    "key_places": ("id", "id:id key_id:id lane:id place:bigint"),
    "attempted": ("id", "id:id"),
}
_INDEXES = {
    "receipts_hour": "receipts (source, hour)",
    "dependencies_job": "dependencies (job_id)",
    "dependencies_target": "dependencies (target_id)",
    "dependencies_outcome": "dependencies (outcome, target_id) WHERE outcome IS NOT NULL",
    "batches_finished": "batches (finished_at)",
    "batch_additions_batch": "batch_additions (batch_id)",
    "limit_keys_due": "limit_keys (due_at)",
    "key_places_lane": "key_places (lane, place, id)",
}

_ATTEMPTED = (
    "INSERT INTO afterwork_attempted SELECT id FROM afterwork_jobs j "
    "WHERE NOT EXISTS (SELECT 1 FROM afterwork_attempted a WHERE a.id = j.id) AND"
)
_HAS_ATTEMPTS = {
    "sqlite": "instr(record, :mark) > 0",
    "postgresql": "position(:mark IN record) > 0",
    "mysql": "instr(record, :mark) > 0",
}


def apply(dialect: Dialect, role: str) -> Plan[None]:
    for table, old, new in _RENAMED:
        if (yield dialect.find_column(f"afterwork_{table}", old), None):
            yield text(f"ALTER TABLE afterwork_{table} RENAME COLUMN {old} TO {new}"), None
    yield from _add_columns(dialect)
    if dialect.name == "mysql" and not (yield text(_MYSQL_FIND_CHECK), None):
        yield text(_MYSQL_INDEX), None
    for statement in _UNIQUE_KEYS[dialect.name]:
        yield text(statement), None
    yield from _add_tables(dialect)
    # The ledger stays empty. Its first use enters what there is.
    if not (yield text("SELECT 1 FROM afterwork_meta WHERE name = 'ledger'"), None):
        yield text("INSERT INTO afterwork_meta VALUES ('ledger', '')"), None
    yield text(f"{_ATTEMPTED} {_HAS_ATTEMPTS[dialect.name]}"), {"mark": b'"attempts":[{'}


def _add_columns(dialect: Dialect) -> Plan[None]:
    for table, columns in _ADDED.items():
        for name, kind in (column.split(":") for column in columns.split()):
            if not (yield dialect.find_column(f"afterwork_{table}", name), None):
                yield text(f"ALTER TABLE afterwork_{table} ADD COLUMN {_column(dialect.name, name, kind)}"), None


def _add_tables(dialect: Dialect) -> Plan[None]:
    options = " ENGINE=InnoDB CHARSET=utf8mb4 COLLATE utf8mb4_bin" if dialect.name == "mysql" else ""
    for table, (key, columns) in _TABLES.items():
        listed = ", ".join(_column(dialect.name, *column.split(":")) for column in columns.split())
        yield text(f"CREATE TABLE IF NOT EXISTS afterwork_{table} ({listed}, PRIMARY KEY ({key})){options}"), None
    for name, index in _INDEXES.items():
        if not (yield dialect.find_index(f"afterwork_{name}"), None):
            possible = index.partition(" WHERE ")[0] if dialect.name == "mysql" else index
            yield text(f"CREATE INDEX afterwork_{name} ON afterwork_{possible}"), None
