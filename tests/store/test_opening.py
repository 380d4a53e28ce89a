"""On PostgreSQL a transaction begins in the round trip of its first statement, whichever way that is sent."""

import pytest
from sqlalchemy import insert, select, text

from afterwork.model.errors import DatabaseError, DatabaseTimeout
from afterwork.store.tables import meta

ADD = insert(meta).values(name="test", value="1")
WAYS = {
    "compiled": lambda tx: tx.dialect.change(tx, tx.dialect.compile(ADD), {}),
    "built": lambda tx: tx.execute(ADD),
    "bulk": lambda tx: tx.insert(meta, ("name", "value"), [("test", "1"), ("other", "2")]),
}


def stored(database):
    return database.read(lambda tx: tx.scalar(select(meta.c.value).where(meta.c.name == "test")))


def fetch(tx, sql):
    return tx.dialect.fetch(tx, tx.dialect.compile(text(sql)), {})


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
