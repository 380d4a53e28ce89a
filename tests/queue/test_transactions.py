"""Enqueueing inside the caller's own transaction."""

import asyncio
import sqlite3
from contextlib import closing

import psycopg
import pymysql
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from afterwork import InvalidInput, NotMigrated
from afterwork.store.urls import parse_url
from support import count

ASYNC_DRIVERS = {"sqlite": "sqlite+aiosqlite", "postgresql": "postgresql+psycopg", "mysql": "mysql+asyncmy"}


def driver_connection(url):
    parts = parse_url(url)
    if url.startswith("sqlite"):
        return sqlite3.connect(parts.database)
    if url.startswith("postgresql"):
        return psycopg.connect(url, row_factory=dict_row)
    where = {"host": parts.host, "port": parts.port, "user": parts.username, "database": parts.database}
    return pymysql.connect(**where, cursorclass=pymysql.cursors.DictCursor)


def engine(url):
    return sqlalchemy.create_engine(parse_url(url), poolclass=sqlalchemy.NullPool)


@pytest.fixture
def work(app):
    @app.task
    def work(n: int):
        return n

    return work


@pytest.mark.parametrize(
    "connect",
    [driver_connection, lambda url: engine(url).connect(), lambda url: Session(engine(url))],
    ids=["driver", "connection", "session"],
)
def test_jobs_follow_the_callers_transaction(app, url, work, connect):
    with closing(connect(url)) as connection:
        joined = work.using(connection=connection)
        for end, expected in ((connection.rollback, 0), (connection.commit, 4)):
            job = joined.enqueue(1)
            joined.enqueue_many([{"n": 2}, {"n": 3}])
            assert joined.using(unique_key="k").enqueue(4) == joined.using(unique_key="k").enqueue(5)
            assert count(app, "jobs") == 0
            end()
            assert count(app, "jobs") == expected
    app.run_worker(drain=True)
    assert app.jobs.get(job.id).result == 1


async def check_async(app, work, connection):
    joined = work.using(connection=connection)
    with pytest.raises(InvalidInput, match="aenqueue"):
        joined.enqueue(1)
    for end, expected in ((connection.rollback, 0), (connection.commit, 3)):
        await joined.aenqueue(1)
        await joined.aenqueue_many([{"n": 2}])
        assert await joined.using(unique_key="k").aenqueue(3) == await joined.using(unique_key="k").aenqueue(4)
        await end()
        assert count(app, "jobs") == expected


@pytest.mark.parametrize("open_on", [lambda engine: engine.connect(), AsyncSession], ids=["connection", "session"])
def test_async_sqlalchemy(app, url, kind, work, open_on):
    async def main():
        target = parse_url(url).set(drivername=ASYNC_DRIVERS[kind])
        async with open_on(create_async_engine(target, poolclass=sqlalchemy.NullPool)) as connection:
            await check_async(app, work, connection)

    asyncio.run(main())


@pytest.mark.parametrize("kind", ["postgresql"])
def test_async_psycopg(app, url, work):
    async def main():
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await check_async(app, work, connection)

    asyncio.run(main())


def test_the_first_job_in_a_new_sqlite_file_may_join_a_transaction(make_app):
    app = make_app("sqlite:///shop.db", migrate=False)
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        connection.execute("CREATE TABLE orders (n)")
        connection.execute("INSERT INTO orders VALUES (1)")
        job = app.task(lambda: None).using(connection=connection).enqueue()
    assert app.jobs.get(job.id) == job


def test_a_connection_to_elsewhere_is_refused(sqlite_app, make_app, new_database):
    task = sqlite_app.task(lambda: None)
    with closing(sqlite3.connect("other.db")) as connection, pytest.raises(InvalidInput, match=r"other\.db"):
        task.using(connection=connection).enqueue()
    with pytest.raises(InvalidInput, match="connection= takes"):
        task.using(connection="sqlite:///x.db").enqueue()
    url = new_database("postgresql")
    with psycopg.connect(url) as connection:
        with pytest.raises(InvalidInput, match="is to postgresql"):
            task.using(connection=connection).enqueue()
        with pytest.raises(NotMigrated):
            make_app(url, migrate=False).task(lambda: None).using(connection=connection).enqueue()
