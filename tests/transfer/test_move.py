import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from itertools import count as counter
from pathlib import Path

import pytest
from sqlalchemy import make_url

import servers
from afterwork import (
    AfterworkError,
    App,
    Conflict,
    DatabaseError,
    InvalidInput,
    OutOfStep,
    TierUnavailable,
    VerificationFailed,
)
from afterwork.model.keyring import new_key
from afterwork.store import tables, whole_tables
from afterwork.store.database import Database
from support import (
    add_finished,
    command,
    count,
    folder_url,
    ids,
    passes,
    peak_memory,
    refuse,
    running_worker,
    spread_over_tiers,
    sql,
    tiers_to,
    wait_until,
)

KEY = new_key("k")


class Killed(BaseException):
    pass


def declare(app):
    return app.task(name="work", encrypt=True)(lambda n: n)


def seen(app):
    return {
        "jobs": [(job, job.archived) for job in app.jobs.find()],
        "holds": app.holds.list(),
        "floors": app.archive.floors(),
        "schedules": app.schedules.list(),
        "queues": [(one.name, one.ready, one.scheduled, one.paused, one.rate) for one in app.queues.list()],
        "journal": [entry for entry in app.archive.history() if entry.action != "relocate"],
        "durations": sorted(map(repr, app.monitor.durations())),
    }


def stop_after(calls):
    seen = counter(1)

    def on_progress(done, total):
        if done and next(seen) == calls:
            raise Killed

    return on_progress


@pytest.mark.parametrize("target_kind", list(servers.KINDS))
def test_a_whole_queue_moves_between_any_two_databases(make_app, url, new_database, target_kind, monkeypatch):
    monkeypatch.setattr(whole_tables, "_PAGE", 3)
    options = {"settings": tiers_to("sqlite:///warm.db", folder_url()), "keys": KEY}
    old, target = make_app(url, **options), new_database(target_kind)
    work = declare(old)
    added = spread_over_tiers(old, lambda: add_finished(old, 3, payload=lambda n: {"n": n, "text": "é'\\😀"}))
    work.enqueue(0)
    old.run_worker(drain=True)
    waiting = [work.enqueue(1), work.using(unique_key="once").enqueue(2), work.using(delay="9d").enqueue(3)]
    old.schedules.create(work, "@yearly", payload={"n": 4})
    for queue in ("Zed", "é", "a_b", "a b", "ab"):
        old.queues.pause(queue)
    old.queues.limit("ab", rate="5/s")
    old.jobs.erase(where={"n": 2}, task="tasks.work")
    old.holds.add(where={"n": 1}, reason="case 😀")
    old.archive.set_floor("7y", "payroll")
    before, progress, checkpoint = seen(old), [], old.archive.checkpoint()
    result = old.move(target, by="ada", on_progress=lambda *step: progress.append(step))
    assert progress == sorted(progress) and progress[-1] == (2 * sum(result.rows.values()),) * 2
    new = make_app(target, migrate=False, **options)
    new.clock.advance("2d")
    assert seen(new) == seen(old) == before
    assert [entry.by for entry in new.archive.history(action="relocate")] == ["ada"]
    for refused in (lambda: work.enqueue(5), lambda: old.run_worker(drain=True), old.archive.run_scheduled_pass):
        with pytest.raises(Conflict, match="has handed its queue to another database"):
            refused()
    assert not old.status().healthy
    assert count(new, "unique_keys") == (target_kind != "sqlite")
    assert declare(new).using(unique_key="once").enqueue(9).id == waiting[1].id
    new.run_worker(drain=True)
    assert [new.jobs.get(job.id).status for job in waiting] == ["completed", "completed", "pending"]
    assert passes(new).jobs_moved and new.archive.verify().ok and new.status().healthy
    new.archive.purge(before="2200-01-01")
    assert ids(new.jobs.find(task="tasks.work")) == [group[1] for group in added]
    assert new.archive.verify(against=checkpoint).ok
    assert old.move(target) == result and count(new, "jobs") == 1


def test_what_version_1_stored_moves(released, make_app, new_database, kind):
    old, _ = released()
    old.migrate()
    before, target = seen(old), new_database("sqlite" if kind == "postgresql" else "postgresql")
    old.move(target)
    old.use_database(target)
    assert seen(old) == before and old.archive.verify().ok


def test_every_table_has_a_key_to_copy_it_by():
    assert all(table.primary_key for table in tables.metadata.sorted_tables)


def test_a_kill_before_any_write_leaves_at_most_one_queue_and_a_second_run_ends_it(make_app, monkeypatch):
    write, freezes = Database.write, len(whole_tables.portable())
    for allowed in chain(range(4), counter(freezes)):
        settings, target = tiers_to(folder_url(f"cold{allowed}")), f"sqlite:///new{allowed}.db"
        old, writes = make_app(f"sqlite:///old{allowed}.db", settings=settings), counter()
        add_finished(old, 2)
        passes(old)
        old.task(name="plain")(lambda: None).enqueue()
        before = seen(old)

        def write_or_die(database, *arguments):
            if next(writes) == allowed:  # noqa: B023
                raise Killed
            return write(database, *arguments)

        with monkeypatch.context() as patch, suppress(Killed):
            patch.setattr(Database, "write", write_or_die)
            old.move(target)
            break
        new = make_app(target, migrate=False, settings=settings)
        roles = [app.context.db.check_version().role for app in (old, new)]
        assert roles != ["queue", "queue"] or count(new, "jobs") == 0
        old.move(target)
        new.context.db.check_version()
        assert seen(new) == before and passes(new) and new.archive.verify().ok
    assert allowed > freezes + 6


def test_a_killed_process_is_resumed_by_the_command(make_app, url, processes):
    old = make_app("sqlite:///old.db")
    job_ids = add_finished(old, 12_000)
    dying = "lambda done, total: done >= 5000 and os.kill(os.getpid(), 9)"
    script = f"import os, afterwork; afterwork.App('sqlite:///old.db').move({url!r}, on_progress={dying})"
    assert processes.python("-c", script).wait() == -9
    new = make_app(url, migrate=False)
    assert count(new, "finished") == 5000
    with pytest.raises(Conflict, match="has not ended"):
        new.task(lambda: None).enqueue()
    assert "finish that move" in command("move -u sqlite:///old.db --to sqlite:///third.db").err
    run = command("move -u sqlite:///old.db --format json --to", url)
    assert (run.code, run.json["rows"]["afterwork_finished"]) == (0, 12_000) and ids(new.jobs.find()) == job_ids
    assert "has moved already" in command("move -u sqlite:///old.db --to sqlite:///third.db").err
    assert "cannot be cancelled" in command("move -u sqlite:///old.db --cancel").err


def test_a_copy_that_differs_is_refused_and_cancelling_gives_the_queue_back(app, url, make_app):
    work = app.task(name="work")(lambda n: n)
    job = work.enqueue(1)
    with pytest.raises(Killed):
        app.move("sqlite:///new.db", on_progress=stop_after(1))
    with sqlite3.connect("new.db") as new:
        assert new.execute("UPDATE afterwork_jobs SET task = 'other'").rowcount == 1
    with pytest.raises(VerificationFailed, match=r"afterwork_jobs in .* differs"):
        app.move("sqlite:///new.db")
    assert [command("move --cancel --by ada -u", url).code for _ in range(2)] == [0, 0]
    app.context.db.check_version()
    assert [(entry.action, entry.by) for entry in app.archive.history()] == [("cancel_move", "ada")]
    later = work.enqueue(2)
    app.run_worker(drain=True)
    app.move("sqlite:///new.db")
    assert [(one.id, one.result) for one in make_app("sqlite:///new.db").jobs.find()] == [(job.id, 1), (later.id, 2)]


def test_no_job_is_accepted_and_left_behind(app, url, make_app):
    producer, accepted, stop = make_app(url), [], threading.Event()
    work = producer.task(name="work")(lambda: None)

    def produce():
        while not stop.is_set():
            accepted.append(str(work.enqueue().id))

    with ThreadPoolExecutor(1) as thread:
        producing = thread.submit(produce)
        try:
            wait_until(lambda: accepted)
            app.move("sqlite:///new.db")
            with pytest.raises(AfterworkError, match="another database"):
                producing.result(30)
        finally:
            stop.set()
    assert ids(make_app("sqlite:///new.db").jobs.find()) == accepted


def test_a_move_waits_for_a_transaction_that_has_enqueued(app, make_app):
    work = app.task(name="work")(lambda: None)
    with ThreadPoolExecutor(1) as thread, app.context.db.engine.connect() as connection:
        connection.exec_driver_sql("BEGIN")
        job = work.using(connection=connection).enqueue()
        moving = thread.submit(app.move, "sqlite:///new.db")
        with pytest.raises(TimeoutError):
            moving.result(1)
        connection.exec_driver_sql("COMMIT")
        moving.result()
    assert ids(make_app("sqlite:///new.db").jobs.find()) == [str(job.id)]


def test_it_refuses_workers_and_any_target_that_is_in_use(make_app):
    app = make_app("sqlite:///old.db", settings=tiers_to("sqlite:///warm.db"))
    work = app.task(name="work")(lambda: None)
    with running_worker(app), pytest.raises(Conflict, match="while workers run"):
        app.move("sqlite:///new.db")
    other = make_app("sqlite:///other.db")
    add_finished(other)
    for target, cause in [("old", "own database"), ("warm", "is an archive"), ("other", "in use by another queue")]:
        with pytest.raises(Conflict, match=cause):
            app.move(f"sqlite:///{target}.db")
    with pytest.raises(InvalidInput, match="does not exist"):
        App("sqlite:///typo.db").move("sqlite:///new.db")
    assert [command(f"move -u sqlite:///old.db {flags}").code for flags in ("", "--cancel --to x", "--to x")] == [2] * 3
    assert work.enqueue() and other.jobs.count() == 1 and not Path("new.db").exists()


def test_a_target_that_was_only_migrated_is_taken_and_a_queue_can_move_twice(make_app):
    settings = tiers_to(folder_url(), keep_at_least="1y")
    app = make_app("sqlite:///first.db", settings=settings)
    job_ids = add_finished(app, 2)
    make_app("sqlite:///second.db", settings=settings)
    for name in ("second", "third"):
        passes(app)
        app.move(f"sqlite:///{name}.db")
        app.use_database(f"sqlite:///{name}.db")
    assert passes(app) and ids(app.jobs.find()) == job_ids and app.archive.verify().ok


def test_memory_does_not_grow_with_large_jobs(sqlite_app):
    for _ in range(8):
        add_finished(sqlite_app, 20, payload={"text": "x" * 500_000})
    assert peak_memory(lambda: sqlite_app.move("sqlite:///new.db")) < 30 << 20


def test_a_tier_that_goes_down_delays_only_its_own_handover(make_app):
    settings = tiers_to(folder_url())
    old = make_app("sqlite:///old.db", settings=settings)
    job_ids = add_finished(old, 2)
    passes(old)
    with pytest.raises(TierUnavailable, match="has moved and takes work"):
        old.move("sqlite:///new.db", on_progress=lambda *_: Path("cold").exists() and shutil.move("cold", "away"))
    new = make_app("sqlite:///new.db", migrate=False, settings=settings)
    job_ids.append(str(new.task(lambda: None).enqueue().id))
    shutil.move("away", "cold")
    old.move("sqlite:///new.db")
    assert passes(new) and ids(new.jobs.find()) == job_ids


def test_a_copy_does_not_get_the_originals_tiers_by_moving(make_app):
    settings = tiers_to(folder_url())
    original = make_app("sqlite:///original.db", settings=settings)
    add_finished(original, 2)
    passes(original)
    sql(original, "VACUUM INTO 'copy.db'")
    with pytest.raises(OutOfStep, match="in another place"):
        make_app("sqlite:///copy.db", migrate=False, settings=settings).move("sqlite:///new.db")
    assert passes(original)


def test_a_signed_ledger_holds_across_a_move(make_app, monkeypatch):
    keys = command("keys new --signing").out
    monkeypatch.setenv("AFTERWORK_SIGNING_KEY", keys.split()[0])
    app = make_app("sqlite:///old.db", settings=tiers_to(folder_url()))
    add_finished(app, 2)
    passes(app)
    checkpoint = app.archive.checkpoint()
    app.move("sqlite:///new.db")
    app.use_database("sqlite:///new.db")
    assert app.archive.purge(older_than="0s").jobs_purged == 2 and app.archive.verify(against=checkpoint).problems == []


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_user_who_may_not_make_triggers_leaves_the_queue_at_work(app, url, kind, make_app):
    name = f"plain_{make_url(url).database}"
    if kind == "mysql":
        sql(app, f"CREATE USER {name} IDENTIFIED BY 'pw'")
    else:
        sql(app, f"CREATE ROLE {name} LOGIN PASSWORD 'pw'")
    tables_of = f"{make_url(url).database}.*" if kind == "mysql" else "ALL TABLES IN SCHEMA public"
    sql(app, f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables_of} TO {name}")
    plain = make_app(make_url(url).set(username=name, password="pw").render_as_string(False), migrate=False)
    with pytest.raises(DatabaseError, match="takes work as before"):
        plain.move("sqlite:///new.db")
    job = plain.task(name="work")(lambda: None).enqueue()
    app.move("sqlite:///new.db")
    assert ids(make_app("sqlite:///new.db").jobs.find()) == [str(job.id)]


def test_a_move_that_fails_halfway_says_that_the_queue_stands_still(make_app, url):
    old, new = make_app("sqlite:///old.db"), make_app(url)
    add_finished(old)
    allow = refuse(new, "finished", "NEW.created_at > 0")
    with pytest.raises(DatabaseError, match=r"takes no work until .* again, or `afterwork move --cancel`"):
        old.move(url)
    allow()
    assert old.move(url).rows["afterwork_finished"] == 1


def test_a_binary_log_that_forbids_triggers_leaves_the_queue_at_work(server_of):
    server_of("mysql")  # says so if there is none
    with servers.MySQL(options=["--log-bin=changes"]) as server:
        url = make_url(server.new_database())
        server.sql("CREATE USER plain IDENTIFIED BY 'pw'")
        server.sql(f"GRANT ALL ON {url.database}.* TO plain")
        with App(url.set(username="plain", password="pw").render_as_string(False)) as app:
            app.migrate()
            with pytest.raises(DatabaseError, match=r"takes work as before.*log_bin_trust_function_creators"):
                app.move("sqlite:///new.db")
            assert app.task(name="work")(lambda: None).enqueue()
