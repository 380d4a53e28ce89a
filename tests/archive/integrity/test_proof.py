"""Checkpoints pass after everything honest, and fail after each kind of tampering with a scratch database."""

import io
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from zipfile import ZipFile

import msgspec
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient

from afterwork import ConfigError, InvalidInput, MissingKey, SegmentDamaged, VerificationFailed, verify_export
from afterwork.archive.deletion import removal
from afterwork.archive.format.segment import UNCOMPRESSED, Stamp, seal, store_locally
from afterwork.archive.query.get import get_job
from afterwork.model.ids import new_id
from afterwork.model.keyring import new_key
from afterwork.model.ledger import listed
from afterwork.model.record import encode_record
from afterwork.model.signing import Signer, new_signing_key
from afterwork.store import catalog, finished, guards, journal, ledger
from afterwork.web import User, create_app
from support import (
    AT_ONCE,
    add_finished,
    command,
    count,
    files_in,
    folder_url,
    load_backup,
    passes,
    spread_over_tiers,
    sql,
    take_backup,
    tiers_to,
)

KEY = new_signing_key()
PUBLIC = Signer(KEY).public_key


def signed(key=KEY, **archive):
    return tiers_to("sqlite:///warm.db", folder_url(), **archive) | {"encryption": {"signing_key": key}}


class Scene:
    """A signed history in every tier, its checkpoint, and someone who has the database, the tiers and the code."""

    def __init__(self, make_app, url):
        self.app = make_app(url, settings=signed())
        self.cold, self.warm, self.local, _ = spread_over_tiers(self.app, lambda: add_finished(self.app, 3))
        self.hold = self.app.holds.add(where={"n": 0}, reason="case")
        self.app.archive.set_floor("1s", "pay")
        self.app.jobs.erase(where={"n": 2}, archived=False)
        self.checkpoint = self.app.archive.checkpoint()
        self._make_app, self._url = make_app, url
        self.other = self.process("none")

    def process(self, key):
        app = self._make_app(self._url, migrate=False, settings=signed(key))
        app.clock.advance("2d")
        return app

    def sql(self, statement):
        sql(self.app, statement)

    def write(self, work, entered):
        self.other.context.db.write(lambda tx: (work(tx), entered or ledger.discard_pending(tx)))

    def problems(self):
        return " ".join(self.app.archive.verify(against=self.checkpoint).problems)

    def resealed(self, change):
        """The local segment with other records, and a header and checksum that fit them."""
        old = get_job(self.app.context, self.local[0]).segment
        lines = change([encode_record(one) for one in self.app.context.tiers.records(old)])
        new = seal(lines, old.queue, old.status, Stamp(old.archived_at, old.reason, old.archived_by), UNCOMPRESSED)
        return old, new

    def alter(self, entered=False):
        old, new = self.resealed(lambda lines: [line.replace(b'"n":1', b'"n":7') for line in lines])
        self.write(lambda tx: (catalog.drop(tx, [old]), store_locally(tx, new)), entered)

    def add(self, entered=False):
        _, new = self.resealed(lambda lines: [lines[0].replace(self.local[0].encode(), new_id().encode())])
        operation = self.other.context.operation("archive", "worker_pool")
        self.write(lambda tx: (store_locally(tx, new), entered and journal.record(tx, operation, 1)), entered)

    def remove(self, entered=False):
        hit, operation = get_job(self.app.context, self.cold[1]), self.other.context.operation("purge", "worker_pool")
        self.write(lambda tx: (removal.take(tx, [hit]), entered and journal.record(tx, operation, 1)), entered)


@pytest.fixture
def scene(make_app):
    return Scene(make_app, "sqlite:///jobs.db")


def test_everything_honest_passes_and_what_was_destroyed_is_listed(make_app, url):
    old, new = new_key("old"), new_key("new")
    app = make_app(url, settings=signed(), keys=old)
    checkpoints = [app.archive.checkpoint()]
    app.task(name="secret", encrypt=True)(lambda n: n).enqueue_many({"n": n} for n in range(10, 13))
    app.run_worker(drain=True, role="executor")
    cold, *_ = spread_over_tiers(app, lambda: add_finished(app, 4))
    app = make_app(url, settings=signed(), keys=f"{new},{old}")
    app.clock.advance("2d")
    steps = [
        lambda: app.archive.run(),
        lambda: passes(app).segments_merged,
        lambda: app.archive.restore(cold[0]),
        lambda: app.jobs.cancel(cold[0]),
        lambda: app.archive.rekey(),
        lambda: app.jobs.erase(where={"n": 1}, by="ada").erased,
        lambda: app.jobs.erase(where={"n": 2}, redact=True).erased,
        lambda: app.holds.release(app.holds.add(where={"n": 3}, reason="case").id),
        lambda: app.jobs.export("all.jsonl"),
        lambda: app.archive.purge(older_than="1d").jobs_purged,
        lambda: app.jobs.import_file("all.jsonl").imported,
        lambda: app.archive.reconcile(),
        lambda: app.clock.advance("2d") or passes(app).jobs_moved,
    ]
    for step in steps:
        assert step()
        checkpoints.append(app.archive.checkpoint())
    results = [app.archive.verify(against=str(one), public_key=PUBLIC) for one in checkpoints[::4]]
    assert [(result.problems, result.notes, result.signed) for result in results] == [([], [], True)] * 4
    destroyed = [[(one.action, one.jobs) for one in result.destroyed] for result in results]
    assert destroyed[0] == destroyed[1] == [("erase", 4), ("redact", 4), ("purge", 5)]
    assert destroyed[2:] == [[("purge", 5)], []] and results[0].destroyed[0].by == "ada"


@pytest.mark.parametrize("change", [Scene.alter, Scene.add, Scene.remove])
def test_a_job_that_was_altered_added_or_removed_is_found_without_a_checkpoint(make_app, url, change):
    change(scene := Scene(make_app, url))
    assert "Segment" in scene.app.archive.verify().problems[0]
    with pytest.raises(VerificationFailed, match="no checkpoint"):
        scene.app.archive.checkpoint()


@pytest.mark.parametrize("change", [Scene.alter, Scene.add, Scene.remove])
def test_a_forged_entry_fails_even_after_signed_ones(scene, change):
    change(scene, entered=True)
    passes(scene.other), passes(scene.app), scene.app.queues.pause("q")
    assert scene.app.archive.verify().ok and "changed without a trusted key" in scene.problems()


@pytest.mark.parametrize(
    ("statement", "named"),
    [
        ("UPDATE afterwork_journal SET actor = 'bob' WHERE action = 'erase'", "(erase) was changed"),
        ("UPDATE afterwork_journal SET jobs = 0 WHERE action = 'erase'", "(erase) was changed"),
        ("DELETE FROM afterwork_journal", "(hold) was removed"),
        ("DELETE FROM afterwork_holds", "was removed, and the ledger does not say so"),
        ('UPDATE afterwork_holds SET filter = \'{"queue": "q"}\'', "was changed, and the ledger"),
        ("UPDATE afterwork_floors SET keep_at_least = 0", "floor of queue pay was changed"),
        ("DELETE FROM afterwork_erased", "The erased id"),
        ("DELETE FROM afterwork_ledger WHERE number = 3", "lacks its entries 3 to 3"),
        ("DELETE FROM afterwork_ledger", "before the checkpoint's"),
        ("UPDATE afterwork_ledger SET entry = CAST(replace(entry, 'case', 'fake') AS BLOB)", "one was changed"),
        ("UPDATE afterwork_ledger SET entry = replace(entry, 'case', 'fake')", "one was changed"),
    ],
)
def test_an_edited_journal_guard_or_ledger_is_named_and_mended_from_the_tiers(scene, statement, named):
    scene.sql(statement)
    assert named in scene.problems()
    assert scene.app.archive.reconcile().problems == [] and scene.problems() == ""
    assert scene.app.holds.list() == [scene.hold]


def test_a_ledger_written_anew_with_another_key_fails(scene):
    scene.alter()
    forger = scene.process(new_signing_key())
    forger.archive.reconcile(new_ledger=True)
    for _ in range(scene.checkpoint.entry):
        forger.queues.pause("q"), forger.queues.resume("q")
    assert forger.archive.verify().ok and "is not the checkpoint's" in scene.problems()
    assert "without a trusted key" in " ".join(forger.archive.verify(public_key=PUBLIC).problems)
    assert "another key" in forger.archive.verify(against=forger.archive.checkpoint(), public_key=PUBLIC).problems[0]


def test_a_rollback_of_the_database_with_its_tiers_fails(scene, make_app):
    warm = make_app("sqlite:///warm.db")
    backups = [take_backup(scene.app), take_backup(warm)]
    shutil.copytree("cold", "old")
    passes(scene.app)
    scene.checkpoint = scene.app.archive.checkpoint()
    load_backup(scene.app, backups[0]), load_backup(warm, backups[1])
    shutil.rmtree("cold"), os.rename("old", "cold")
    assert scene.app.archive.verify().ok and "rolled back" in scene.problems()
    add_finished(scene.app, 2, queue="a"), add_finished(scene.app, 2, queue="b")
    passes(scene.app)
    assert "is not the checkpoint's" in scene.problems()


def test_no_honest_process_rewrites_purges_or_exports_a_changed_segment(scene):
    scene.sql("UPDATE afterwork_segments SET archived_at = 1, archived_min = 1 WHERE tier = 'local'")
    app = scene.app
    assert "not as the ledger lists it" in app.archive.run_scheduled_pass().errors[0]
    assert "not as the ledger lists it" in app.archive.purge(older_than="10y").errors[0]
    for use in (lambda: app.archive.restore(scene.local[1]), lambda: app.jobs.export("x.csv")):
        with pytest.raises(SegmentDamaged, match="not as the ledger lists it"):
            use()
    assert app.jobs.get(scene.local[1]).archived.tier == "local" and list(Path().glob("x.csv*")) == []
    assert app.archive.reconcile(new_ledger=True).problems == [] and passes(app) and app.archive.verify().ok


def test_an_entry_that_is_false_only_while_an_honest_process_looks_is_found(scene):
    header = get_job(scene.app.context, scene.local[0]).segment
    [(number,)] = sql(scene.app, "SELECT entry FROM afterwork_segments WHERE tier = 'local'")
    [(true,)] = sql(scene.app, "SELECT entry FROM afterwork_ledger WHERE number = :n", n=number)
    false = true.replace(
        *[listed(one).digest.encode() for one in (header, msgspec.structs.replace(header, reason="x"))]
    )
    scene.sql("UPDATE afterwork_segments SET reason = 'x' WHERE tier = 'local'")
    put = "UPDATE afterwork_ledger SET entry = :entry WHERE number = :n"
    sql(scene.app, put, entry=false, n=number)
    with pytest.raises(VerificationFailed):
        scene.app.jobs.export("x.csv")
    passes(scene.app)
    sql(scene.app, put, entry=true, n=number)
    assert f"Segment {header.id} was not as the ledger lists it when" in scene.problems()


def test_a_file_planted_in_a_tier_is_not_made_good_by_reconciling(scene, make_app):
    outsider = make_app("sqlite:///outsider.db", settings=tiers_to(folder_url("theirs")))
    add_finished(outsider)
    passes(outsider)
    shutil.copy(files_in("theirs")[0], files_in()[0].parent)
    assert "which the catalog does not list" in scene.problems()
    assert scene.app.archive.reconcile().jobs_added == 1 and "nothing to vouch for it" in scene.problems()


def test_a_second_copy_that_hides_an_archived_job_is_found(scene):
    record = get_job(scene.app.context, scene.cold[1]).record
    scene.write(lambda tx: finished.add(tx, [msgspec.structs.replace(record, task="other")]), entered=False)
    assert scene.app.jobs.get(record.id).task == "other"
    assert f"Job {record.id} of segment" in scene.problems() and "also in the job tables" in scene.problems()
    scene.app.archive.run()
    assert "also in segment" in scene.problems()


@pytest.mark.parametrize(("change", "named"), [("alter", "checksum does not match"), ("add", "belong to no segment")])
def test_a_parquet_file_that_was_written_anew_is_found(scene, change, named):
    [path] = files_in()
    table, kept = pq.ParquetFile(path).read(), pq.read_metadata(path).metadata[b"afterwork.segments"]
    other = table.set_column(table.column_names.index("task"), "task", [["other"] * len(table)])
    with pq.ParquetWriter(path, table.schema) as writer:
        for rows in [other] if change == "alter" else [table, other]:
            writer.write_table(rows)
        writer.add_key_value_metadata({"afterwork.segments": kept})
    scene.app.close()
    assert named in scene.problems()


def test_an_edited_copy_of_the_ledger_in_a_tier_is_named_and_written_again(scene):
    [path] = Path("cold/_ledger").rglob("entries-*")
    path.write_bytes(path.read_bytes().replace(b"case", b"fake"))
    assert "differs from its copy in tier t2" in scene.problems()
    assert scene.app.archive.reconcile().problems == [] and scene.problems() == ""


def test_verifying_beside_passes_erasures_and_restores_finds_nothing(make_app, url):
    app = make_app(url, settings=signed(batch_size=5))
    checkpoint = app.archive.checkpoint()

    def work():
        for n in range(5):
            job_ids = add_finished(app, 12)
            passes(app), app.archive.restore(job_ids[-1]), app.jobs.erase(where={"n": n})
            app.clock.advance("13h")

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not working.done():
            assert app.archive.verify(against=checkpoint).problems == []
            checkpoint = app.archive.checkpoint()
        working.result()


def test_a_restore_from_a_backup_passes_but_a_forged_one_does_not(scene):
    backup = take_backup(scene.app)
    for forged in (False, True):
        passes(scene.app)
        scene.checkpoint = scene.app.archive.checkpoint()
        load_backup(scene.app, backup)
        scene.add(entered=True) if forged else scene.app.archive.run()
        scene.app.archive.reconcile()
        assert ("nothing to vouch for it" in scene.problems()) if forged else scene.problems() == ""


def test_a_process_without_the_key_may_work_but_not_change_the_history(scene):
    keyless = scene.process("")
    keyless.queues.pause("q"), keyless.holds.add(queue="q", reason="urgent"), keyless.archive.set_floor("1y", "pay")
    archive = keyless.archive
    for change in (archive.run, lambda: keyless.holds.release(scene.hold.id), lambda: archive.set_floor("0s", "pay")):
        with pytest.raises(MissingKey, match="AFTERWORK_SIGNING_KEY"):
            change()
    result = scene.app.archive.verify(against=scene.checkpoint)
    assert result.ok and "without the signing key" in result.notes[0]
    scene.write(lambda tx: guards.set_floor(tx, "pay", 0), entered=True)
    assert "without a trusted key" in scene.problems()


def test_the_signing_key_can_be_changed(scene, make_app):
    new = new_signing_key()
    passes(scene.process(new))
    assert "without a trusted key" in scene.problems()
    assert scene.app.archive.verify(against=scene.checkpoint, public_key=[PUBLIC, Signer(new).public_key]).ok
    with pytest.raises(ConfigError, match="keys new --signing") as refused:
        make_app("sqlite:///jobs.db", settings=signed(new[:-1]))
    assert new[-20:-1] not in str(refused.value)


def test_no_entry_holds_a_payload_or_lets_a_guess_be_tested(sqlite_app):
    app = sqlite_app
    add_finished(app, payload={"name": "Lovelace"}, tags=("Lovelace",))
    app.archive.run(policy=AT_ONCE)
    [header] = catalog.headers(app.context.db)
    app.holds.release(app.holds.add(where={"name": "Lovelace"}, tag="Lovelace", reason="case").id)
    assert app.jobs.erase(where={"name": "Lovelace"}).erased == 1
    entries, everything = str(sql(app, "SELECT entry FROM afterwork_ledger")), str([*take_backup(app).values()])
    assert listed(header).digest in entries and listed(msgspec.structs.replace(header, salt=None)).digest not in entries
    assert not any(secret in everything for secret in ("Lovelace", header.salt, header.checksum))


def test_version_1_is_entered_as_it_stands_by_the_first_use_and_not_by_migrate(released):
    app, _ = released()
    app.migrate()
    assert count(app, "ledger") == 0 and app.archive.verify().ok
    jobs, checkpoint = app.jobs.list(), app.archive.checkpoint()
    assert checkpoint.jobs == len(app.archive.list()) and app.jobs.list() == jobs
    app.clock.advance("2d")
    assert passes(app).jobs_moved and app.archive.verify(against=checkpoint).problems == []
    sql(app, "DELETE FROM afterwork_segments WHERE format = 1")
    assert "not in the catalog" in app.archive.verify(against=checkpoint).problems[0]
    assert app.archive.reconcile().problems == [] and app.jobs.list() == jobs and app.archive.verify().ok


def test_an_auditor_goes_from_a_checkpoint_to_a_verified_export(monkeypatch, make_app):
    made = command("keys new --signing")
    monkeypatch.setenv("AFTERWORK_SIGNING_KEY", made.out.strip())
    monkeypatch.setenv("AFTERWORK_DATABASE_URL", "sqlite:///jobs.db")
    public = command("keys public").out.strip()
    assert public in made.err and made.out.strip() not in made.err
    app = make_app(None)
    add_finished(app, 3)
    command("archive run --after 0s")
    Path("c.txt").write_text(command("archive checkpoint").out.replace("\n", " \r\n"), encoding="utf-16")
    assert app.archive.verify(against=command("archive checkpoint --format json").out, public_key=public).ok
    command("erase --where n=1 --confirm --by ada")
    checked = command("archive verify --against c.txt --public-key", public)
    assert checked.code == 0 and "erase" in checked.out.partition("Destroyed since")[2]
    assert (
        command("jobs export out.csv --where n=2").code
        == command("archive verify --against out.csv.manifest").code
        == 0
    )
    monkeypatch.delenv("AFTERWORK_DATABASE_URL")
    assert "It has 1 job, 1 of them archived" in command("archive verify-export out.csv --public-key", public).out
    assert command("archive verify-export out.csv --public-key", PUBLIC).code == 1
    manifest = Path("out.csv.manifest").read_text()
    Path("other.manifest").write_text(manifest.replace("jobs: 1", "jobs: 2"))
    Path("unsigned.manifest").write_text(re.sub("(public_key|signature): .*\n", "", manifest))
    for name in ("other.manifest", "unsigned.manifest"):
        with pytest.raises(VerificationFailed, match="The manifest"):
            verify_export("out.csv", manifest=name, public_key=public)
    Path("out.csv").write_text(Path("out.csv").read_text().replace("completed", "dead"))
    assert "is not the file" in command("archive verify-export out.csv").err
    for bad in ("missing.txt", "out.csv", "jobs.db", "afterwork checkpoint 1\nentry: x"):
        with pytest.raises(InvalidInput):
            app.archive.verify(against=bad)


def test_proof_over_http(scene):
    site = TestClient(create_app(scene.app, authenticate=lambda _: User("ada", admin=True)))
    site.headers["Authorization"] = "Bearer x"
    asked = site.post("/api/archive/checkpoint").json() | {"public_keys": [PUBLIC]}
    scene.app.jobs.erase(where={"n": 1})
    verdict = site.post("/api/archive/verify", json=asked).json()
    assert (verdict["ok"], verdict["signed"], verdict["destroyed"][0]["jobs"]) == (True, True, 4)
    ZipFile(io.BytesIO(site.post("/api/jobs/export", json={"with_manifest": True}).content)).extractall()
    assert verify_export("jobs.jsonl", public_key=PUBLIC).by == "ada"
    # Text only: the server reads no file for a caller.
    assert site.post("/api/archive/verify", json={"checkpoint": "jobs.jsonl.manifest"}).status_code == 422
    scene.alter()
    assert not site.post("/api/archive/verify").json()["ok"]
    assert site.post("/api/archive/checkpoint").status_code == 409
