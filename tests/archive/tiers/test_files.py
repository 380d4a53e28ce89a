"""A Parquet tier as other programs see it, and as storage that refuses some things."""

import errno
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest

from afterwork import ConfigError, SegmentDamaged, TierUnavailable
from afterwork.archive.tiers.files import Folder
from support import add_finished, folder_url, ids, passes, sql, tiers_to


@pytest.mark.parametrize("kind", ["sqlite"])
def test_query_engines_read_a_folder_of_old_and_new_files(released):
    app, _ = released()
    app.migrate()
    old = pq.read_table("cold")
    assert len(old) == app.archive.stats().by_tier["t2"].jobs_archived > 0
    added = add_finished(app, 2, queue="a/new queue")
    for _ in range(2):
        passes(app)
        app.clock.advance("2d")
    cold = sorted(str(job.id) for job in app.archive.list() if job.archived.tier == "t2")
    assert sorted(pq.read_table("cold")["id"].to_pylist()) == cold
    assert pq.read_table("cold", filters=[("queue", "=", "a/new queue")])["id"].to_pylist() == added
    query = "SELECT id FROM read_parquet('cold/**/*.parquet', hive_partitioning = true) WHERE month > '2' ORDER BY 1"
    assert [job_id for (job_id,) in duckdb.sql(query).fetchall()] == cold


def test_pyarrow_reads_a_new_folder(make_app):
    app = make_app("sqlite:///q.db", settings=tiers_to(folder_url()))
    added = add_finished(app, 3)
    passes(app)
    assert pq.read_table("cold", columns=["id", "queue"]).to_pydict() == {"id": added, "queue": ["default"] * 3}


def test_an_object_that_cannot_be_read_affects_only_its_own_jobs(make_app, monkeypatch):
    app = make_app("sqlite:///q.db", settings=tiers_to(folder_url(), on_unreachable="delete"))
    frozen = add_finished(app, 3)
    passes(app)
    sql(app, "UPDATE afterwork_segments SET value_bloom = NULL, tasks = NULL")
    (name,), really_open = [path.name for path in Path("cold").rglob("*.parquet")], Folder.open

    def open_unless_frozen(folder, path):
        if path.endswith(name):
            raise PermissionError(errno.EACCES, "The object is in cold storage")
        return really_open(folder, path)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "open", open_unless_frozen)
        later = add_finished(app, 2) + add_finished(app, queue="other")
        result = passes(app)
        assert (result.jobs_moved, result.jobs_dropped) == (3, 0)
        assert {app.jobs.get(job_id).archived.tier for job_id in later} == {"t1"}
        with pytest.raises(SegmentDamaged, match=f"{name} in tier t1 cannot be read: .*cold storage"):
            app.jobs.get(frozen[0])
        verified = app.archive.verify()
        assert (verified.jobs, len(verified.problems)) == (3, 1)
        erasure = app.jobs.erase(where={"n": 1})
        assert (erasure.erased, erasure.unreachable, erasure.complete) == (1, 3, False)
    assert ids(app.jobs.find()) == [*frozen, later[0], later[2]]


@pytest.mark.parametrize("scheme", ["gs", "az", "abfss"])
def test_another_clouds_url_is_refused_with_what_to_use(make_app, scheme):
    with pytest.raises(ConfigError, match=f"{scheme}:// is not supported; use the store's S3 interface"):
        make_app("sqlite:///q.db", settings=tiers_to(f"{scheme}://bucket/jobs"))


def test_a_bucket_that_may_not_be_listed_names_the_permission(make_app):
    class Denying(BaseHTTPRequestHandler):
        def do_HEAD(self):  # S3's answer for a missing object, without s3:ListBucket
            self.send_error(403)

    with ThreadingHTTPServer(("127.0.0.1", 0), Denying) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with pytest.raises(TierUnavailable, match="needs s3:ListBucket"):
                make_app(
                    "sqlite:///q.db", settings=tiers_to(f"s3://b/j?endpoint=http://127.0.0.1:{server.server_port}")
                )
        finally:
            server.shutdown()
