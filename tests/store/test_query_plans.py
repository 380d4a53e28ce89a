"""Claiming, archiving, purging and showing a few jobs must not read the many others."""

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, event

from afterwork.model.ids import derived_id, new_id
from afterwork.store import failed_waits, logs
from afterwork.worker.head_reader import HeadReader
from support import add_finished, ids, sql, wait_until


def work_meter(app, kind, server):
    """A function that gives the database's own running count of the rows that it has read."""
    if kind == "mysql":
        return lambda: sum(int(value) for _, value in server.sql("SHOW GLOBAL STATUS LIKE 'Handler_read%'"))
    if kind == "sqlite":
        steps = []
        event.listen(
            app.context.db.engine, "checkout", lambda db, *_: db.set_progress_handler(lambda: steps.append(1), 10)
        )
        return lambda: len(steps)

    def rows_read():
        app.close()  # a backend reports its counts when it ends
        ours = "datname = current_database() AND application_name = 'afterwork'"
        wait_until(lambda: sql(app, f"SELECT COUNT(*) FROM pg_stat_activity WHERE {ours}") == [(1,)])
        if int(sql(app, "SHOW server_version_num")[0][0]) < 150000:  # its collector's figures can be half a second old
            ended = sql(app, "SELECT now()")[0][0]
            wait_until(lambda: sql(app, "SELECT pg_stat_get_snapshot_timestamp()")[0][0] > ended)
        tables = "SELECT SUM(seq_tup_read) FROM pg_stat_user_tables"
        return sql(app, f"SELECT ({tables}) + (SELECT SUM(idx_tup_read) FROM pg_stat_user_indexes)")[0][0]

    return rows_read


def test_few_rows_are_read_with_stale_or_fresh_statistics(app, kind, server_of, monkeypatch):
    # On a busy machine a worker would take the heads for dear, and read a page of the newest jobs instead.
    monkeypatch.setattr(HeadReader, "_is_affordable", lambda _: True)

    def analyze():
        sql(app, "ANALYZE TABLE afterwork_jobs, afterwork_finished" if kind == "mysql" else "ANALYZE")

    task = app.task(lambda: None)
    analyze()
    for _ in range(4):
        add_finished(app, 50_000)
    task.using(delay="1d").enqueue_many([{}] * 20_000)
    task.using(queue="unserved").enqueue_many([{}] * 20_000)
    meter = work_meter(app, kind, server_of(kind))
    for prepare in (lambda: None, analyze):
        add_finished(app, 10, ago="40d")
        task.enqueue_many([{}] * 10)
        prepare()
        before = meter()
        app.run_worker(drain=True, queues=["default"])
        assert app.archive.run().jobs_archived == app.archive.purge(older_than="0s").jobs_purged == 10
        assert 0 < meter() - before < 3000

    hour_ago = app.clock.micros() - 3600 * 10**6
    [parent] = add_finished(app, id=derived_id(hour_ago, "parent"), ago="1h")
    children = add_finished(app, id=derived_id(hour_ago, "child"), ago="1h", parent_id=parent)
    lines = [(new_id(), hour_ago + n, 30, "job", "A line", None) for n in range(10_000)]
    app.context.db.write(lambda tx: logs.add(tx, lines))
    before = meter()
    assert ids(app.jobs.children(parent).items) == children
    for newest_first in (True, False):
        assert len(app.monitor.logs(after=lines[5000][0], newest_first=newest_first, limit=50)) == 50
    assert app.monitor.workers() == [] and app.monitor.tasks()
    assert 0 < meter() - before < 1000


def test_old_rows_and_waiting_jobs_are_not_read_to_find_links_or_failures(app, kind, server_of):
    task, long_ago = app.task(lambda: None), app.clock.micros() - 48 * 3600 * 10**6
    add_finished(app, 10_000, id=lambda n: derived_id(long_ago, str(n)))
    with app.batch("run") as run:
        member = task.using(batch=run).enqueue()
    meter = work_meter(app, kind, server_of(kind))
    before = meter()
    assert ids(app.jobs.find(batch=run)) == ids([member]) and app.jobs.list(parent=member) == []
    assert app.jobs.list(depends_on=run) == [] and 0 < meter() - before < 1000
    for target in (run, *add_finished(app, status="dead")):
        task.using(after=target).enqueue_many([{}] * 5000)
    before = meter()
    assert app.queues.get("other").ready == 0
    assert len(app.context.db.probe(failed_waits.awaited_failures)) == 1 and 0 < meter() - before < 1500


def test_failures_are_grouped_without_reading_the_other_jobs(app, kind, server_of):
    task = app.task(max_attempts=2, backoff="1h")(lambda n: 1 / n)
    task.enqueue(0)
    app.run_worker(drain=True)
    app.jobs.retry(*add_finished(app, status="dead"))
    task.enqueue_many([{"n": 1}] * 8000)
    add_finished(app, 8000)
    add_finished(app, 3, status="dead", queue="other")
    sql(app, "ANALYZE TABLE afterwork_jobs, afterwork_finished" if kind == "mysql" else "ANALYZE")
    meter = work_meter(app, kind, server_of(kind))
    before = meter()
    for by in ("error", "task"):
        trying = app.jobs.group(by, status=["pending", "running"], failed_after="1d ago", archived=False)
        ended = app.jobs.group(by, status=["dead", "failed"], finished_after="1d ago")
        assert [group.count for group in (*trying, *ended)] == [1, 1, 3]
    assert 0 < meter() - before < 1000


@pytest.mark.parametrize("kind", ["postgresql"])
def test_jobs_drain_behind_an_old_snapshot_which_status_names(app, url, kind):
    task = app.task(lambda: None)
    with psycopg.connect(url) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        old.execute("SELECT 1 FROM afterwork_jobs")
        task.enqueue_many([{}] * 20_000)
        app.run_worker(drain=True)
        assert app.jobs.count(status="completed") == 20_000
        assert f"session {old.info.backend_pid} " in app.status(max_lag="0s").warnings[0]


@pytest.mark.parametrize("kind", ["postgresql"])
@pytest.mark.parametrize("listed_before", [0, 12])
def test_waiting_jobs_are_described_by_index_though_the_table_was_last_seen_empty(app, kind, server_of, listed_before):
    task = app.task(lambda: None)
    waiting = task.using(after=task.enqueue())
    sql(app, "ALTER TABLE afterwork_dependencies SET (autovacuum_enabled = off)")
    sql(app, "VACUUM ANALYZE")
    waiting.enqueue()
    for _ in range(listed_before):  # enough for the server to keep the plan of a prepared statement
        app.jobs.list()
    waiting.enqueue_many([{}] * 10_000)
    assert all(job.waiting_for for job in app.jobs.list(limit=200, newest_first=True))
    work_meter(app, kind, server_of(kind))()
    [(scanned, found)] = sql(app, "SELECT seq_tup_read, idx_scan FROM pg_stat_user_tables WHERE relname ~ 'dependenc'")
    assert (scanned < 100, found > 0) == (True, True)


@pytest.mark.parametrize("kind", ["postgresql"])
@pytest.mark.parametrize("through_sqlalchemy", [False, True])
def test_a_callers_connection_keeps_no_scan_of_a_table_that_was_small(app, url, through_sqlalchemy):
    task = app.task(lambda: None)
    first = task.enqueue()
    sql(app, "ALTER TABLE afterwork_jobs SET (autovacuum_enabled = off)")
    sql(app, "VACUUM ANALYZE")
    with psycopg.connect(url) as driver:
        engine = create_engine("postgresql+psycopg://", creator=lambda: driver, poolclass=NullPool)
        with engine.connect() as wrapped:
            waiting = task.using(after=first, connection=wrapped if through_sqlalchemy else driver)
            for _ in range(12):  # enough for psycopg to prepare a statement, and for the server to keep its plan
                waiting.enqueue()
            task.enqueue_many([{}] * 10_000)
            waiting.enqueue()
            query = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'afterwork_jobs'"
            assert driver.execute(query).fetchone()[0] < 1000 and driver.prepare_threshold == 5
