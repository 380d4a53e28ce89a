"""An enqueue on the caller's connection in a sandbox. The caller's database has none of Afterwork's tables."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pymysql
import pytest
from sqlalchemy import create_engine, inspect, make_url
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from afterwork import App, JobNotFound

DRIVERS = {"sqlite": "sqlite", "postgresql": "postgresql+psycopg", "mysql": "mysql+pymysql"}


@pytest.fixture
def afterwork_app():
    return App("sqlite:///real.db")


@pytest.fixture
def note(afterwork):
    return afterwork.app.task(name="note")(lambda word: None)


@pytest.fixture
def engine(url, kind):
    engine = create_engine(make_url(url).set(drivername=DRIVERS[kind]))
    yield engine
    assert inspect(engine).get_table_names() == []
    engine.dispose()


def connect(url, autocommit=False):
    parts = make_url(url)
    if parts.drivername == "sqlite":
        return sqlite3.connect(parts.database, isolation_level=None if autocommit else "")
    if parts.drivername == "postgresql":
        return psycopg.connect(url, autocommit=autocommit)
    return pymysql.connect(**parts.translate_connect_args(username="user"), autocommit=autocommit)


def words(jobs):
    return [job.payload["word"] for job in jobs]


def test_a_commit_enqueues_and_a_rollback_does_not(afterwork, note, url):
    with closing(connect(url)) as connection:
        mine, run = note.using(connection=connection), connection.cursor().execute
        mine.enqueue("undone")
        connection.rollback()
        kept = mine.enqueue("kept")
        run("SAVEPOINT one")
        mine.enqueue_many([{"word": "undone with a savepoint"}])
        run("ROLLBACK TO SAVEPOINT one")
        assert afterwork.drain() == []
        connection.commit()
        mine.enqueue("never committed")
    assert afterwork.app.jobs.get(kept.id).status == "pending"
    assert words(afterwork.drain()) == ["kept"]


def test_autocommit_and_a_transaction_by_hand(afterwork, note, url):
    with closing(connect(url, autocommit=True)) as connection:
        note.using(connection=connection).enqueue("alone")
        assert words(afterwork.enqueued()) == ["alone"]
        for end in "ROLLBACK", "COMMIT":
            connection.cursor().execute("BEGIN")
            note.using(connection=connection).enqueue(end)
            connection.cursor().execute(end)
    assert words(afterwork.drain()) == ["alone", "COMMIT"]


def test_a_transaction_sees_its_own_jobs_and_no_undone_ones(afterwork, note, url):
    with closing(connect(url)) as connection:
        mine = note.using(connection=connection)
        undone = mine.using(unique_key="key").enqueue("undone")
        connection.rollback()
        with pytest.raises(JobNotFound):
            mine.using(after=undone).enqueue("orphan")
        with afterwork.app.batch("run", connection=connection) as run:
            mine.using(batch=run).enqueue("member")
        follower = mine.using(after=run, unique_key="key", priority=1).enqueue("follower")
        assert mine.using(unique_key="key").enqueue("twice").id == follower.id
        mine.using(after=follower, priority=2).enqueue("last")
        connection.commit()
    assert words(afterwork.drain()) == ["member", "follower", "last"]


@pytest.mark.parametrize("around", ["nothing", "a transaction of the test"])
def test_a_session(afterwork, note, engine, around):
    with engine.connect() as outer:
        outer.begin()
        with Session(engine if around == "nothing" else outer) as session:
            mine = note.using(connection=session)
            mine.enqueue("kept")
            nested = session.begin_nested()
            mine.enqueue("undone with a savepoint")
            nested.rollback()
            with session.begin_nested():
                mine.enqueue("kept with a savepoint")
            assert afterwork.enqueued() == []
            session.commit()
            mine.enqueue("undone")
            session.rollback()
    assert words(afterwork.drain()) == ["kept", "kept with a savepoint"]


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_async_connections(afterwork, note, url, kind):
    async def use(connection):
        for word, end in ("undone", connection.rollback), ("kept", connection.commit):
            await note.using(connection=connection).aenqueue(word)
            await end()
        await connection.close()
        assert words(await afterwork.adrain()) == ["kept"]

    async def main():
        engine = create_async_engine(url.replace(kind, "sqlite+aiosqlite" if kind == "sqlite" else DRIVERS[kind], 1))
        await use(AsyncSession(engine))
        await engine.dispose()
        if kind == "postgresql":
            await use(await psycopg.AsyncConnection.connect(url))

    asyncio.run(main())


def test_a_connection_in_memory_or_to_the_scratch_file_itself(afterwork, note):
    for url in "sqlite:///:memory:", afterwork.app.settings.url:
        with closing(connect(url)) as connection, connection:
            first = note.using(connection=connection).enqueue("first")
            note.using(connection=connection, after=first).enqueue("second")
        assert words(afterwork.drain()) == ["first", "second"]


def test_the_child_of_a_real_worker_hands_over_what_it_committed(afterwork, note):
    @afterwork.app.task(name="parent", timeout="60s")
    def parent():
        with closing(sqlite3.connect("mine.db")) as connection, connection:
            note.using(connection=connection, delay="1h").enqueue("from a child")

    parent.enqueue()
    afterwork.app.run_worker(drain=True)
    assert words(afterwork.enqueued()) == ["from a child"]
