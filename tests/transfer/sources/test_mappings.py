"""The mappings that the docs give for other queues, on tables with those queues' columns and types."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from source_tables import run_sql, take

PAGE = (Path(__file__).parents[3] / "docs/reference/sources.md").read_text()
SOURCES = tomllib.loads("\n".join(re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)))["sources"]
A, B = (f"'00000000-0000-4000-8000-00000000000{n}'" for n in (1, 2))
BORN, ENDED = "'2025-03-01 12:00:00+00'", "'2025-03-01 12:00:09+00'"


@pytest.fixture
def moved(make_app, new_database):
    def move(name, table, *statements):
        url = new_database("postgresql")
        for statement in statements:
            run_sql(url, statement.replace(":", r"\:"))
        keys = {key: value for key, value in SOURCES[name].items() if key != "url_env"} | {"url": url, "action": "move"}
        app = make_app("sqlite:///x.db", settings={"sources": {name: keys}})
        assert take(app).warnings == []
        return sorted(app.jobs.find(), key=lambda job: job.tags), run_sql(url, f"SELECT COUNT(*) FROM {table}")[0][0]

    return move


def test_river_on_postgresql(moved):
    error = '{"at": "2025-03-01T12:00:0%d.123456789Z", "attempt": %d, "error": "refused", "trace": ""}'
    (dead, unique), left = moved(
        "river",
        "river_job",
        "CREATE TYPE river_job_state AS ENUM ('available', 'cancelled', 'completed', 'discarded', 'retryable')",
        """CREATE TABLE river_job (id bigserial PRIMARY KEY, state river_job_state, attempt smallint,
        created_at timestamptz, finalized_at timestamptz, unique_key bytea, errors jsonb[],
        args jsonb DEFAULT '{"n": 1}',
        attempted_at timestamptz, attempted_by text[] DEFAULT '{a,b}', kind text DEFAULT 'pay',
        metadata jsonb DEFAULT '{}',
        queue text DEFAULT 'default', tags varchar(255)[] DEFAULT '{x}', unique_states bit(8) DEFAULT '11110101')""",
        f"""INSERT INTO river_job VALUES
        (1, 'discarded', 2, {BORN}, {ENDED}, NULL, CAST(ARRAY['{error % (1, 1)}', '{error % (8, 2)}'] AS jsonb[])),
        (2, 'completed', 1, {BORN}, {ENDED}, 'key', NULL), (3, 'retryable', 1, {BORN}, NULL, NULL, NULL)""",
    )
    assert [(one.outcome, one.error) for one in dead.attempts] == [("failed", "refused")] * 2
    assert (dead.status, dead.task, dead.payload, dead.tags) == ("dead", "pay", {"n": 1}, ["source:1", "x"])
    assert (unique.attempts[0].worker, left) == ("b", 2)


def test_good_job_on_postgresql(moved):
    (done, failed), left = moved(
        "good_job",
        "good_job_executions",
        """CREATE TABLE good_jobs (id uuid PRIMARY KEY, active_job_id uuid, error text, created_at timestamp,
        finished_at timestamp, performed_at timestamp, queue_name text DEFAULT 'mail', job_class text DEFAULT 'PayJob',
        serialized_params jsonb DEFAULT '{"arguments": [7]}', batch_id uuid, batch_callback_id uuid, cron_key text)""",
        "CREATE TABLE good_job_executions (id uuid PRIMARY KEY, active_job_id uuid, error text)",
        f"INSERT INTO good_jobs VALUES ({A}, {A}, NULL, {BORN}, {ENDED}), ({B}, {B}, 'Error: no', {BORN}, {ENDED})",
        f"INSERT INTO good_jobs VALUES (gen_random_uuid(), NULL, 'Error: not yet', {BORN}, NULL)",
        f"INSERT INTO good_job_executions VALUES ({A}, {A}, 'Error: once'), ({B}, gen_random_uuid(), NULL)",
    )
    assert (done.status, done.payload, failed.status, failed.error) == (
        "completed",
        {"arguments": [7]},
        "failed",
        "Error: no",
    )
    assert (json.loads(done.attempts[0].logs[0].message)["good_job_executions"][0]["error"], left) == ("Error: once", 1)


def test_pg_boss_on_postgresql(moved):
    (done, failed), left = moved(
        "pg_boss",
        "pgboss.job",
        "CREATE SCHEMA pgboss",
        "CREATE TYPE pgboss.job_state AS ENUM ('created', 'retry', 'active', 'completed', 'cancelled', 'failed')",
        """CREATE TABLE pgboss.job (id uuid, name text, state pgboss.job_state, created_on timestamptz,
        completed_on timestamptz, started_on timestamptz, data jsonb DEFAULT '{"n": 1}', output jsonb DEFAULT '[2]',
        singleton_on timestamp, blocking boolean DEFAULT false, PRIMARY KEY (name, id)) PARTITION BY LIST (name)""",
        "CREATE TABLE pgboss.job_common PARTITION OF pgboss.job DEFAULT",
        f"""INSERT INTO pgboss.job VALUES ({A}, 'pay', 'completed', {BORN}, {ENDED}),
        ({B}, 'a\\"b', 'failed', {BORN}, {ENDED}), ({B}, 'pay', 'created', {BORN}, NULL)""",
    )
    assert (done.task, done.queue, done.payload, done.result) == ("pay", "pay", {"n": 1}, [2])
    assert (failed.task, left) == ('a\\"b', 1)


def test_hammerwork_on_postgresql(moved):
    (done, late), left = moved(
        "hammerwork",
        "hammerwork_jobs",
        """CREATE TABLE hammerwork_jobs (id uuid PRIMARY KEY, status varchar, created_at timestamptz,
        completed_at timestamptz, failed_at timestamptz, timed_out_at timestamptz, recurring boolean,
        started_at timestamptz, queue_name varchar DEFAULT 'mail', payload jsonb DEFAULT '{"n": 1}', error_message text,
        result_data jsonb, dependents jsonb DEFAULT '[]', workflow_id uuid, batch_id uuid)""",
        f"""INSERT INTO hammerwork_jobs VALUES ({A}, 'Completed', {BORN}, {ENDED}, {BORN}, NULL, true),
        ({B}, 'TimedOut', {BORN}, NULL, NULL, {ENDED}, false),
        (gen_random_uuid(), 'Failed', {BORN}, NULL, {ENDED}, NULL, false),
        (gen_random_uuid(), '"Failed"', {BORN}, NULL, {ENDED}, NULL, false),
        (gen_random_uuid(), 'Retrying', {BORN}, NULL, {ENDED}, NULL, false)""",
    )
    assert (done.finished_at.second, late.status, left) == (9, "timed_out", 4)
