"""On PostgreSQL a transaction begins in the round trip of its first statement, whichever way that is sent."""

from select import select as wait_for_input

import pytest
from sqlalchemy import insert, select, text

from afterwork.model.errors import DatabaseError, DatabaseTimeout, DatabaseUnavailable
from afterwork.store.dialects import postgres
from afterwork.store.tables import meta
from support import sql, wait_until

ADD = insert(meta).values(name="test", value="1")
WAYS = {
    "compiled": lambda tx: tx.dialect.change(tx, tx.dialect.compile(ADD), {}),
    "built": lambda tx: tx.execute(ADD),
    "bulk": lambda tx: tx.insert(meta, ("name", "value"), [("test", "1"), ("other", "2")]),
    "many": lambda tx: tx.execute(insert(meta), [{"name": name, "value": "1"} for name in ("test", "other")]),
}


def stored(database):
    return database.read(lambda tx: tx.scalar(select(meta.c.value).where(meta.c.name == "test")))


def fetch(tx, query):
    return tx.dialect.fetch(tx, tx.dialect.compile(text(query)), {})


def test_the_first_statement_is_undone_or_committed_with_the_rest(app):
    database = app.context.db
    for add in WAYS.values():
        with pytest.raises(ZeroDivisionError):
            database.write(lambda tx, add=add: (add(tx), 1 / 0))
        assert stored(database) is None
    database.write(WAYS["compiled"])
    assert stored(database) == "1"


@pytest.mark.parametrize("pipelines", [True, False])
def test_settings_hold_for_every_statement_and_no_longer(make_app, new_database, caplog, monkeypatch, pipelines):
    if not pipelines:
        monkeypatch.setattr("psycopg.capabilities.has_pipeline", lambda check=False: False)
    database = make_app(new_database("postgresql")).context.db
    setting = "SELECT current_setting('enable_seqscan')"
    for use in database.probe, database.write:
        seen = use(lambda tx: [fetch(tx, setting), fetch(tx, setting), tx.rows(text(setting)), fetch(tx, setting)])
        assert seen == [[("off",)]] * 4
        with pytest.raises(DatabaseError, match="missing"):
            use(lambda tx: fetch(tx, "SELECT missing"))
        assert database.read(lambda tx: fetch(tx, setting)) == [("on",)]
    assert not caplog.records


def test_the_first_statement_waits_no_longer_for_a_lock_than_it_may(make_app, new_database):
    database, lock = make_app(new_database("postgresql")).context.db, "SELECT 1 FROM afterwork_meta FOR UPDATE"
    with pytest.raises(DatabaseTimeout):
        database.write(lambda tx: (fetch(tx, lock), database.write(lambda other: fetch(other, lock), 0.01)))


@pytest.mark.parametrize("way", WAYS)
def test_a_process_that_freezes_after_its_first_statement_loses_its_locks(make_app, new_database, monkeypatch, way):
    database = make_app(new_database("postgresql")).context.db
    monkeypatch.setitem(postgres._BEGIN["write"][1], "idle_in_transaction_session_timeout", "300ms")

    def freeze(tx):
        WAYS[way](tx)
        assert wait_for_input([tx.driver.fileno()], [], [], 10)[0], "the server still waits"

    with pytest.raises(DatabaseUnavailable):
        database.write(freeze)
    assert stored(database) is None


def test_a_first_statement_may_be_larger_than_a_socket_holds(make_app, new_database):
    database, large = make_app(new_database("postgresql")).context.db, "x" * 20_000_000
    measure = database.dialect.compile(text("SELECT length(:given)").bindparams(given=""))
    assert database.write(lambda tx: tx.dialect.fetch(tx, measure, {"given": large})) == [(len(large),)]


def test_a_connection_that_dies_in_its_first_statement_is_replaced_quietly(make_app, new_database, caplog):
    database = make_app(new_database("postgresql")).context.db
    for use in database.probe, database.write:
        with pytest.raises(DatabaseUnavailable):
            use(lambda tx: fetch(tx, "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(20)"))
        assert use(lambda tx: fetch(tx, "SELECT 1")) == [(1,)]
    assert not caplog.records


@pytest.mark.parametrize("pipelines", [True, False])
def test_a_pipeline_works_on_what_was_sent_before_its_block_ends(make_app, new_database, monkeypatch, pipelines):
    if not pipelines:
        monkeypatch.setattr("psycopg.capabilities.has_pipeline", lambda check=False: False)
        monkeypatch.delattr("psycopg.Connection.pipeline")
    database = make_app(new_database("postgresql"), migrate=False).context.db

    def lock(tx):
        with tx.dialect.pipeline(tx) as send:
            cursor = tx.driver.execute("SELECT 7 FROM pg_advisory_xact_lock(7)")
            send()
            wait_until(lambda: not database._run(lambda other: other.scalar(is_free), None))
        return cursor.fetchall()

    is_free = text("SELECT count(*) = 0 FROM pg_locks WHERE locktype = 'advisory' AND objid = 7")
    assert database._run(lock, "write") == [(7,)]


def test_the_tested_release_of_the_driver_saves_the_round_trip():
    assert postgres.has_pipeline()


def test_a_caller_goes_on_once_its_first_statement_has_been_sent(make_app, new_database):
    app, seen = make_app(new_database("postgresql")), []
    database, held = app.context.db, "SELECT COUNT(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 4711"

    def work(tx):
        tx.dialect.once_sent(tx, lambda: seen.append(wait_until(lambda: sql(app, held)[0][0])))
        return fetch(tx, "SELECT 1 FROM pg_advisory_xact_lock(4711)"), fetch(tx, "SELECT 2")

    assert (database.write(work), seen) == (([(1,)], [(2,)]), [1])


@pytest.mark.parametrize("way", WAYS)
def test_that_caller_is_called_once_however_the_statement_goes(app, way):
    calls = []
    app.context.db.write(lambda tx: (tx.dialect.once_sent(tx, lambda: calls.append(way)), WAYS[way](tx)))
    assert calls == [way]
