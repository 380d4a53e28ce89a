"""Makes the tables of release 0.1.0. It is released, so it must never change."""

import re
import secrets
from pathlib import PurePath

from sqlalchemy import text

from afterwork.store.dialects.base import Dialect
from afterwork.store.session import Plan

OLDEST_VERSION, OLDEST_RELEASE = 1, "0.1.0"

# Each table's key and columns. A column is NOT NULL unless its type ends in "?".
_TABLES = {
    "meta": ("name", "name:word value:text"),
    "jobs": (
        "id",
        "id:id turn:bigint created_at:bigint state:smallint queue:queue task:name due_at:bigint? key_id:word? "
        "unique_key:word? token:roomy_bigint? claimed_at:roomy_bigint? lease_until:roomy_bigint? worker:roomy_name? "
        "cancel_requested:smallint? record:bytes",
    ),
    "finished": (
        "id",
        "id:id created_at:bigint finished_at:bigint queue:queue status:word task:name key_id:word? record:bytes",
    ),
    "segments": (
        "id",
        "id:id format:smallint queue:queue status:word jobs:integer created_min:bigint created_max:bigint "
        "finished_min:bigint finished_max:bigint archived_min:bigint archived_at:bigint reason:word archived_by:name "
        "original_bytes:bigint stored_bytes:bigint codec:word checksum:digest encrypted:integer tier:name "
        "object:object part:integer version:integer removed:text? tag_sieve:bytes value_sieve:bytes?",
    ),
    "locators": ("low_id, segment_id", "low_id:id segment_id:id high_id:id fingerprints:bytes"),
    "bodies": ("id", "id:id body:bytes"),
    "garbage": ("id", "id:id tier:name object:object replaces:text?"),
    "journal": (
        "id",
        "id:id at:bigint action:word actor:name jobs:bigint bytes:bigint details:text queue:queue? reason:text?",
    ),
    "holds": ("id", "id:id filter:text reason:text actor:name created_at:bigint"),
    "floors": ("queue", "queue:queue keep_at_least:bigint"),
    "erased": ("id", "id:id"),
    "queues": ("name", "name:queue paused:smallint? concurrency:integer? rate:word? next_start:bigint?"),
    "schedules": ("name", "name:name definition:bytes next_at:bigint terminated:word?"),
    "workers": ("name", "name:name expires_at:bigint details:text"),
    "logs": ("id", "id:id at:bigint level:smallint source:word message:text job_id:id?"),
    "activity": (
        "minute, queue, outcome, bucket",
        "minute:bigint queue:queue outcome:word bucket:smallint attempts:bigint micros:bigint",
    ),
}
_INDEXES = {
    "jobs_turn": "INDEX {name} ON afterwork_jobs (state, queue, turn)",
    "jobs_due": "INDEX {name} ON afterwork_jobs (due_at) WHERE due_at IS NOT NULL",
    "jobs_unique": "UNIQUE INDEX {name} ON afterwork_jobs (unique_key) WHERE unique_key IS NOT NULL",
    "finished_age": "INDEX {name} ON afterwork_finished (queue, status, finished_at)",
    "segments_object": "INDEX {name} ON afterwork_segments (object)",
    "locators_segment": "INDEX {name} ON afterwork_locators (segment_id)",
    "journal_action": "INDEX {name} ON afterwork_journal (action, at)",
    "logs_at": "INDEX {name} ON afterwork_logs (at)",
}
_LENGTHS = {"word": 32, "digest": 64, "queue": 100, "name": 200, "object": 1500}
_TYPES = {
    "sqlite": {"id": "VARCHAR(36)", "bytes": "BLOB"},
    "postgresql": {"id": "UUID", "bytes": "BYTEA"},
    "mysql": {"id": "CHAR(36) CHARACTER SET ascii COLLATE ascii_bin", "bytes": "LONGBLOB", "text": "LONGTEXT"},
}
_POSTGRESQL = (
    "CREATE OR REPLACE FUNCTION afterwork_wake() RETURNS trigger LANGUAGE plpgsql AS "
    "$$ BEGIN NOTIFY afterwork; RETURN NULL; END $$",
    "CREATE TRIGGER afterwork_wake AFTER INSERT ON afterwork_jobs EXECUTE FUNCTION afterwork_wake()",
    # Shortening the file would take an exclusive lock on a table that soon grows again.
    "ALTER TABLE afterwork_jobs SET (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false)",
    # The default compression takes longer than all the rest of a large job's life. A build may lack lz4.
    "ALTER TABLE afterwork_jobs ALTER record SET STORAGE EXTERNAL",
    "DO $$ BEGIN EXECUTE 'ALTER TABLE afterwork_finished ALTER record SET COMPRESSION lz4'; "
    "EXCEPTION WHEN feature_not_supported OR syntax_error THEN NULL; END $$",
    # These are compressed or random already.
    "ALTER TABLE afterwork_bodies ALTER body SET STORAGE EXTERNAL",
    "ALTER TABLE afterwork_segments ALTER tag_sieve SET STORAGE MAIN, ALTER value_sieve SET STORAGE EXTERNAL",
    "ALTER TABLE afterwork_locators ALTER fingerprints SET STORAGE EXTERNAL",
)


def apply(dialect: Dialect, role: str) -> Plan[None]:
    mysql = dialect.name == "mysql"
    options = " ENGINE=InnoDB CHARSET=utf8mb4 COLLATE utf8mb4_bin" if mysql else ""
    for table, (key, columns) in _TABLES.items():
        listed = ", ".join(_column(dialect.name, *column.split(":")) for column in columns.split())
        yield text(f"CREATE TABLE IF NOT EXISTS afterwork_{table} ({listed}, PRIMARY KEY ({key})){options}"), None
    for name, index in _INDEXES.items():
        if not (yield dialect.find_index(f"afterwork_{name}"), None):
            index = index.partition(" WHERE")[0].replace("(object)", "(object(255))") if mysql else index
            yield text(f"CREATE {index.format(name=f'afterwork_{name}')}"), None
    for statement in _POSTGRESQL if dialect.name == "postgresql" else ():
        yield text(statement), None
    stem = re.sub(r"[^A-Za-z0-9_]", "_", PurePath(dialect.url.database or "afterwork").stem)[:40]
    rows = text("INSERT INTO afterwork_meta VALUES ('version', '1'), ('epoch', '0'), ('role', :role), ('name', :name)")
    yield rows.bindparams(role=role, name=f"{stem}-{secrets.token_hex(4)}"), None


def _column(database: str, name: str, kind: str) -> str:
    base = kind.removeprefix("roomy_").removesuffix("?")
    sql = f"VARCHAR({_LENGTHS[base]})" if base in _LENGTHS else _TYPES[database].get(base, base.upper())
    if database == "postgresql":
        # Byte order is the fastest to compare, and no upgrade of a locale can reorder an index.
        sql += ' COLLATE "C"' if base in _LENGTHS else ""
    elif kind.startswith("roomy_"):
        # It keeps room for the value, because a row that grows when it is claimed splits its page.
        sql += f" DEFAULT '{' ' * 48 if base == 'name' else -(1 << 62)}'"
    return f"{f'`{name}`' if database == 'mysql' else name} {sql}{'' if kind.endswith('?') else ' NOT NULL'}"
