"""The usual ways to keep history in PostgreSQL: one row for each job."""

import gzip
import json

import psycopg

from afterwork.model.ids import new_id
from afterwork.model.instants import to_datetime

_COLUMNS = """id uuid PRIMARY KEY, queue text, task text, status text, attempts int, worker text,
    created_at timestamptz, started_at timestamptz, finished_at timestamptz"""
_NAMES = "id, queue, task, status, attempts, worker, created_at, started_at, finished_at"
_ELIGIBLE = """FROM jobs WHERE status = 'completed' AND finished_at < now()
    ORDER BY finished_at LIMIT 1000 FOR UPDATE SKIP LOCKED"""


def connect(url):
    return psycopg.connect(url, autocommit=True)


def create(database, archive_payload="jsonb"):
    database.execute(f"CREATE TABLE jobs ({_COLUMNS}, payload jsonb); CREATE INDEX ON jobs (status, finished_at)")
    stamp = "archived_at timestamptz DEFAULT now(), reason text DEFAULT 'manual', archived_by text DEFAULT 'ada'"
    database.execute(f"CREATE TABLE archive ({_COLUMNS}, payload {archive_payload}, {stamp})")
    database.execute("CREATE INDEX ON archive (archived_at); CREATE INDEX ON archive (queue)")


def add_records(database, records):
    with database.cursor().copy(f"COPY jobs ({_NAMES}, payload) FROM STDIN") as copy:
        for job in records:
            [attempt] = job.attempts
            times = map(to_datetime, (job.created_at, attempt.started_at, job.finished_at))
            copy.write_row(
                (job.id, job.queue, job.task, job.status, 1, attempt.worker, *times, str(job.payload, "utf-8"))
            )


def add_tags(database):
    """Each order's customer as a tag, with the index that a table would get for searches by tag."""
    tags = "ARRAY['customer:' || (payload #>> '{customer,id}')]"
    database.execute(f"CREATE UNLOGGED TABLE tagged AS SELECT *, {tags} AS tags FROM jobs")
    database.execute("CREATE INDEX tagged_tags ON tagged USING gin (tags); ANALYZE tagged")


def load(database, payloads, archive_payload="jsonb"):
    create(database, archive_payload)
    for name in ("created_at", "started_at", "finished_at"):
        database.execute(f"ALTER TABLE jobs ALTER {name} SET DEFAULT clock_timestamp()")
    with database.cursor().copy("COPY jobs (id, queue, task, status, attempts, worker, payload) FROM STDIN") as copy:
        for payload in payloads:
            copy.write_row((new_id(), "default", "work", "completed", 1, "host:1234:abcd", json.dumps(payload)))
    database.execute("VACUUM ANALYZE")


def archive_row_by_row(database):
    insert = f"INSERT INTO archive ({_NAMES}, payload) VALUES ({', '.join(['%s'] * 10)})"
    while True:
        with database.transaction():
            rows = database.execute(f"SELECT {_NAMES}, payload::text {_ELIGIBLE}").fetchall()
            if not rows:
                return
            for *columns, payload in rows:
                packed = gzip.compress(payload.encode(), 6)
                if gzip.decompress(packed).decode() != payload:
                    raise ValueError("the payload did not round-trip")
                database.execute(insert, [*columns, packed])
            database.execute("DELETE FROM jobs WHERE id = ANY(%s)", [[row[0] for row in rows]])


def archive_in_one_statement(database):
    moved = f"DELETE FROM jobs WHERE id = ANY(ARRAY(SELECT id {_ELIGIBLE})) RETURNING {_NAMES}, payload"
    while database.execute(
        f"WITH moved AS ({moved}) INSERT INTO archive ({_NAMES}, payload) SELECT * FROM moved"
    ).rowcount:
        pass


def purge(database):
    oldest = "SELECT id FROM archive WHERE archived_at < now() ORDER BY archived_at LIMIT 1000"
    while database.execute(f"DELETE FROM archive WHERE id = ANY(ARRAY({oldest}))").rowcount:
        pass


def bytes_on_disk(url):
    """Every table and index, once the space of deleted rows has been given back."""
    with connect(url) as database:
        database.execute("VACUUM (FULL, ANALYZE)")
        return int(database.execute("SELECT SUM(pg_total_relation_size(relid)) FROM pg_stat_user_tables").fetchone()[0])
