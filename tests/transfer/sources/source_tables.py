"""Tables of some other queue, made by hand."""

import json
from datetime import UTC, datetime, timedelta

from sqlalchemy import NullPool, create_engine, text

from afterwork.store.urls import parse_url

START = datetime(2025, 3, 1, 12, tzinfo=UTC)
COLUMNS = {"id": "id", "task": "name", "status": "state", "created_at": "born", "finished_at": "ended"}
COLUMNS |= {"payload": "data", "result": "output", "error": "error"}


def engine_of(url):
    return create_engine(parse_url(url), poolclass=NullPool)


def run_sql(url, statement, params=None):
    with engine_of(url).begin() as connection:
        result = connection.execute(text(statement), params)
        return [tuple(row) for row in result] if result.returns_rows else []


def at(seconds):
    return f"{START + timedelta(seconds=seconds):%Y-%m-%d %H:%M:%S.%f}"


class OldQueue:
    INSERT = "INSERT INTO old_jobs VALUES (:id, :name, :state, :born, :ended, :data, :output, :error, :note)"

    def __init__(self, url):
        self.url, time = url, "datetime(6)" if url.startswith("mysql") else "timestamp"
        texts = "data text, output text, error text, note text"
        self.sql(
            f"CREATE TABLE old_jobs (id int PRIMARY KEY, name text, state text, born {time}, ended {time}, {texts})"
        )

    def sql(self, statement, params=None):
        return run_sql(self.url, statement, params)

    def row(self, n, **values):
        usual = {"id": n, "name": "pay", "state": "done", "born": at(n + 0.25), "ended": at(n + 1.5)}
        return usual | {"data": json.dumps({"n": n}), "output": None, "error": None, "note": None} | values

    def add(self, *numbers, **values):
        self.sql(self.INSERT, [self.row(n, **values) for n in numbers])

    def ids(self):
        return sorted(n for (n,) in self.sql("SELECT id FROM old_jobs"))

    def source(self, action, **keys):
        return {"kind": "table", "url": self.url, "table": "old_jobs", "columns": COLUMNS, "action": action} | keys

    def settings(self, action, **keys):
        return {"sources": {"old": self.source(action, **keys)}}


def take(app, **options):
    [result] = app.sources.run(**options)
    assert result.error is None, result.error
    return result


def numbers(app, **filter):
    return sorted(job.payload["n"] for job in app.jobs.find(**filter))
