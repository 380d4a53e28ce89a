"""Loads a sample's dump through the plain driver, with no client program."""

import sqlite3
from contextlib import closing
from pathlib import Path

from sqlalchemy import make_url


def load(url, path):
    """The database at `url` must be empty, and of the kind that the dump was taken from."""
    place, dump = make_url(url), Path(path).read_text(encoding="utf-8")
    if place.get_backend_name() == "sqlite":
        with closing(sqlite3.connect(place.database)) as database:
            database.executescript(dump)
    elif place.get_backend_name() in ("postgresql", "postgres"):
        import psycopg

        with psycopg.connect(url, autocommit=True, client_encoding="utf8") as database:
            database.execute(dump)
    else:
        import pymysql

        with pymysql.connect(**place.translate_connect_args(username="user"), autocommit=True) as database:
            for statement in filter(str.strip, dump.split(";\n")):
                database.cursor().execute(statement)
