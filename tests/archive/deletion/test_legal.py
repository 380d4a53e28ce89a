"""Holds, erasure and encryption."""

import logging
import os
from pathlib import Path

import duckdb
import pytest
from sqlalchemy import select

from afterwork import ArchivalPolicy, ConfigError, Conflict, InvalidInput, MissingKey, current_job
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.format import codec
from afterwork.model.keyring import new_key
from afterwork.store import catalog
from afterwork.store.tables import metadata
from support import AT_ONCE, add_finished, command, folder_url, ids, passes, spread_over_tiers, sql, tiers_to

MARKER = "ada.lovelace@example.com"
OLD_KEY, NEW_KEY = new_key("old"), new_key("new")


def everything_stored(*apps):
    """Every row of every table, every body decompressed, and every Parquet row."""
    found = []
    for app in apps:
        database = app.context.db
        found += [
            database.read(lambda tx, table=table: list(map(tuple, tx.rows(select(table)))))
            for table in metadata.tables.values()
        ]
        for header in catalog.headers(database, tier="local"):
            found.append(codec.decompress(header, app.context.tiers["local"].read(header)))
        assert sql(app, "SELECT COUNT(*) FROM afterwork_bodies") == [
            (len(list(catalog.headers(database, tier="local"))),)
        ]
    if list(Path("cold").rglob("*.parquet")):
        found.append(duckdb.connect().execute("SELECT CAST(t AS TEXT) FROM 'cold/**/*.parquet' t").fetchall())
    return repr(found)


@pytest.fixture
def shop(make_app, url):
    """Two people's jobs in each of four places, with one's address in payloads, results, errors, logs and tags."""

    def make(keys=None):
        app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()), keys=keys)

        @app.task(name="mail", encrypt=bool(keys), backoff="0s", tags=[] if keys else ["to:{to}"])
        def mail(to: str):
            logging.warning("mailing %s", to)
            if current_job().attempt == 1:
                raise ConnectionError(f"{to} is unreachable")
            return f"sent to {to}"

        def add():
            job_ids = mail.enqueue_many([{"to": MARKER}, {"to": "bob@example.com"}])
            app.run_worker(drain=True)
            return job_ids

        return app, spread_over_tiers(app, add), make_app("sqlite:///warm.db")

    return make


@pytest.mark.parametrize("redact", [False, True])
def test_after_erasure_no_record_in_any_tier_has_the_marker(shop, redact):
    app, _, warm = shop()
    before = app.jobs.list()
    app.jobs.export("before.jsonl")
    assert app.jobs.erase(where={"to": MARKER}, redact=redact, dry_run=True).erased == 4
    assert MARKER in everything_stored(warm) and app.jobs.list() == before
    result = app.jobs.erase(where={"to": MARKER}, redact=redact, by="dpo")
    assert (result.erased, result.complete) == (4, True)
    assert MARKER not in everything_stored(app, warm)
    assert app.jobs.list(where={"to": "bob@example.com"}) == before[1::2]
    assert app.jobs.import_file("before.jsonl").erased == 4 and MARKER not in everything_stored(app)
    entry = app.archive.history()[0]
    assert (entry.action, entry.jobs, entry.by) == ("redact" if redact else "erase", 4, "dpo")
    assert app.jobs.count() == (8 if redact else 4)
    for job, old in zip([job for job in app.jobs.find() if job.redacted], before[::2] if redact else [], strict=True):
        assert (job.payload, job.result, job.tags, job.finished_at) == ({}, None, [], old.finished_at)
        assert (job.archived_at, [one.outcome for one in job.attempts]) == (old.archived_at, ["failed", "completed"])
        with pytest.raises(Conflict, match="redacted"):
            app.jobs.retry(job.id)


def test_an_erasure_with_a_tier_down_is_incomplete_until_it_is_repeated(shop):
    app, _, warm = shop()
    os.rename("cold", "unmounted")
    result = app.jobs.erase(tag=f"to:{MARKER}")
    assert (result.erased, result.unreachable, result.complete) == (3, 2, False)
    os.rename("unmounted", "cold")
    assert app.jobs.erase(tag=f"to:{MARKER}").complete and MARKER not in everything_stored(app, warm)


def test_an_erasure_reports_what_it_must_leave(app, url):
    app.archive.set_policy(ArchivalPolicy(keep_at_least="7y"), queue="pay")
    for queue in ("pay", "held", "free"):
        add_finished(app, queue=queue, payload={"to": MARKER})
    task = app.task(name="t")(lambda to: None)
    task.enqueue(MARKER)
    app.schedules.create(task, "@daily", payload={"to": MARKER})
    app.holds.add(queue="held", reason="case 12")
    erase = f"erase --where to={MARKER} --confirm --format json -u {url}"
    run = command(erase)
    assert (run.code, run.json["erased"], run.json["unfinished"]) == (1, 1, 2)
    assert run.json["kept_because"] == {"floor": 1, "hold": 1}
    assert command(erase, "--redact").json["kept_because"] == {"hold": 1}
    assert MARKER not in command("archive history --format json -u", url).out
    assert command("erase --confirm -u", url).code == command("erase --queue pay -u", url).code == 2


def test_a_hold_covers_present_and_later_jobs_on_every_path_until_released(make_app, url):
    settings = tiers_to("sqlite:///warm.db", folder_url(), delete_after="10d", queues={"ttl": {"action": "delete"}})
    app = make_app(url, settings=settings)
    held = add_finished(app, 3)[1:2]
    hold = app.holds.add(where={"n": 1}, reason="case 12", by="legal")
    held += add_finished(app, 3)[1:2] + add_finished(app, 3, queue="ttl")[1:2]
    for _ in range(2):
        passes(app)
        app.clock.advance("11d")
    assert app.archive.purge(older_than="0s").kept_because == {"hold": 2}
    assert app.jobs.erase(task="tasks.work", redact=True).kept_because == {"hold": 3}
    assert ids(app.jobs.find()) == held and app.jobs.get(held[0]).archived.tier == "t2"
    assert app.holds.list() == [hold] and app.status().healthy
    app.holds.release(hold.id)
    passes(app)
    assert (app.jobs.count(), app.holds.list()) == (0, [])
    with pytest.raises(InvalidInput, match="do not last"):
        app.holds.add(archived=False, reason="x")


def test_a_hold_added_after_a_purge_was_planned_still_binds(app, monkeypatch):
    job_ids = add_finished(app, 5)
    app.archive.run(policy=AT_ONCE)
    destroy = Guard.destroy_segments
    monkeypatch.setattr(
        Guard, "destroy_segments", lambda *given: app.holds.add(where={"n": 2}, reason="late") and destroy(*given)
    )
    result = app.archive.purge(older_than="0s")
    assert (result.jobs_purged, result.jobs_kept, ids(app.jobs.find())) == (4, 1, [job_ids[2]])


def test_encrypted_contents_are_ciphertext_in_every_table_tier_and_export(shop, make_app, url):
    app, groups, warm = shop(OLD_KEY)
    app.tasks["mail"].using(delay="1y").enqueue(MARKER)
    app.schedules.create(app.tasks["mail"], "@yearly", payload={"to": MARKER})
    app.jobs.export("all.csv")
    assert MARKER not in everything_stored(app, warm) + Path("all.csv").read_text()
    job = app.jobs.get(groups[0][0])
    assert (job.encrypted, job.payload, job.result) == (True, {"to": MARKER}, f"sent to {MARKER}")
    assert MARKER in job.attempts[0].error and MARKER in job.attempts[0].traceback
    assert job.attempts[1].logs[0].message == f"mailing {MARKER}"
    assert app.jobs.count(where={"to": MARKER}) == 5 and app.jobs.count(error_contains=MARKER) == 4
    assert MARKER not in repr(app.jobs.page(decrypt=False)) + repr(app.schedules.list(decrypt=False))

    keyless = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))
    assert (keyless.jobs.get(job.id).locked, keyless.jobs.get(job.id).payload) == (True, None)
    with pytest.raises(MissingKey, match="9 encrypted job"):
        keyless.jobs.list(where={"to": MARKER})
    erased = keyless.jobs.erase(where={"to": MARKER})
    assert (erased.erased, erased.unreadable, erased.complete) == (0, 10, False)
    keyless.clock.advance("10d")
    passes(keyless)
    keyless.archive.restore(job.id)
    app.clock.advance("10d")
    app.run_worker(drain=True)
    assert len(app.jobs.get(job.id).attempts) == 3
    hold = keyless.holds.add(where={"to": "carol@example.com"}, reason="cannot be told without the key")
    assert keyless.archive.purge(older_than="0s").jobs_kept == 7
    keyless.holds.release(hold.id)
    assert keyless.archive.purge(older_than="0s").jobs_purged == 7


@pytest.mark.parametrize(
    ("keys", "why"), [(None, "have the encryption key 'old'"), (new_key("old"), "is wrong")], ids=["none", "wrong"]
)
def test_without_the_right_key_a_worker_leaves_the_job_waiting(make_app, url, keys, why):
    job = make_app(url, keys=OLD_KEY).task(name="t", encrypt=True)(lambda: None).enqueue()
    worker = make_app(url, keys=keys)
    worker.task(name="t", encrypt=True)(lambda: None)
    worker.run_worker(drain=True)
    job = worker.jobs.get(job.id, decrypt=False)
    assert (job.status, job.attempts) == ("pending", [])
    assert why in worker.monitor.logs(level="warning")[0].message


def test_ciphertext_is_bound_to_its_job(make_app):
    app = make_app("sqlite:///x.db", keys=OLD_KEY)
    task = app.task(encrypt=True)(lambda n: None)
    one, other = task.enqueue(1), task.enqueue(2)
    [(line,)] = sql(app, "SELECT record FROM afterwork_jobs WHERE id = :id", id=str(one.id))
    swapped = line.replace(str(one.id).encode(), str(other.id).encode())
    sql(app, "UPDATE afterwork_jobs SET record = :line WHERE id = :id", line=swapped, id=str(other.id))
    with pytest.raises(MissingKey, match="does not decrypt"):
        app.jobs.get(other.id)


def test_keys_rotate(shop, make_app, url):
    app, _, _ = shop(OLD_KEY)
    app.tasks["mail"].enqueue(MARKER)
    app.schedules.create(app.tasks["mail"], "@yearly", payload={"to": MARKER})
    before = [(job, job.archived_at) for job in app.jobs.find()]
    settings = tiers_to("sqlite:///warm.db", folder_url())
    assert make_app(url, settings=settings, keys=f"{NEW_KEY},{OLD_KEY}").archive.rekey() == 9
    rotated = make_app(url, settings=settings, keys=NEW_KEY)
    assert [(job, job.archived_at) for job in rotated.jobs.find()] == before
    assert rotated.schedules.get("mail").payload == {"to": MARKER}


def test_a_missing_or_bad_key_is_refused_without_showing_it(make_app):
    with pytest.raises(MissingKey, match="AFTERWORK_KEYS"):
        make_app("sqlite:///x.db").task(encrypt=True)(lambda: None).enqueue()
    with pytest.raises(ConfigError) as refusal:
        make_app("sqlite:///x.db", keys="k:hunter2")
    assert "hunter2" not in str(refusal.value) and OLD_KEY not in repr(
        make_app("sqlite:///x.db", keys=OLD_KEY).settings
    )


@pytest.mark.parametrize("keys", [None, OLD_KEY], ids=["plain", "encrypted"])
def test_running_again_keeps_the_earlier_result_and_slips_no_hold(make_app, url, keys):
    app = make_app(url, settings=tiers_to(folder_url()), keys=keys)
    job = app.task(encrypt=bool(keys))(lambda: {"receipt": current_job().attempt}).enqueue()
    app.run_worker(drain=True)
    hold = app.holds.add(status="completed", reason="audit")
    with pytest.raises(Conflict, match="hold"):
        app.jobs.retry(job.id)
    app.holds.release(hold.id)
    app.jobs.retry(job.id)
    app.run_worker(drain=True)
    passes(app)
    job = app.jobs.get(job.id)
    assert ([one.result for one in job.attempts], job.result) == ([{"receipt": 1}, None], {"receipt": 2})
    assert ("receipt" in everything_stored(app)) == (keys is None)
    assert app.jobs.erase(task=job.task, redact=True).complete and "receipt" not in everything_stored(app)
