"""A restored backup, a copy of the database and a strange tier harm nothing, and one command sets each right."""

import itertools
import os
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from afterwork import JobNotFound, OutOfStep
from afterwork.archive.integrity import adopt
from afterwork.archive.tiers import custody, ledger_copy
from afterwork.archive.tiers.files import Folder
from afterwork.model.place import Place
from afterwork.store.place import place_of
from samples.load import load
from samples.write import KEY
from support import (
    SAMPLES,
    add_finished,
    command,
    count,
    files_in,
    folder_url,
    ids,
    load_backup,
    passes,
    spread_over_tiers,
    sql,
    take_backup,
    tiers_to,
)


def contents(folder="cold"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def advice(app):
    """The command that `status` names after a pass, which must have changed nothing in the tier."""
    before, [waiting] = contents(), add_finished(app, queue="meanwhile")
    assert not app.archive.run_scheduled_pass().ok
    assert contents() == before and app.jobs.get(waiting).archived.tier == "local"
    status = app.status(max_lag="10y")
    [problem] = status.problems
    assert not status.healthy
    return re.findall(r"`afterwork (.*?)`", problem)


def run(app, monkeypatch, line):
    monkeypatch.setattr("afterwork.cli.options.load_app", lambda *_: app)
    assert command(line).code == 0
    assert app.status(max_lag="10y").healthy and app.archive.verify().problems == []


@pytest.fixture
def cold(make_app, url):
    return make_app(url, settings=tiers_to(folder_url()))


@pytest.fixture
def quick(make_app):
    return make_app("sqlite:///jobs.db", settings=tiers_to(folder_url()))


def test_a_backup_from_the_middle_of_a_move_deletes_nothing(cold, monkeypatch):
    app, backups, publish = cold, [], Folder.publish
    job_ids = add_finished(app, 5)

    def publish_and_back_up(folder, name, content):
        publish(folder, name, content)
        backups.extend([take_backup(app)] if name.endswith(".parquet") else [])

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "publish", publish_and_back_up)
        passes(app)
    job_ids += add_finished(app, 1000)
    passes(app)
    load_backup(app, backups[0])
    assert advice(app) == ["archive reconcile"]
    job = app.task(name="t")(lambda: 7).enqueue()
    app.run_worker(drain=True)
    assert app.jobs.result(job.id) == 7
    for destroy in (lambda: app.archive.purge(older_than="0s"), lambda: app.jobs.erase(where={"n": 1})):
        with pytest.raises(OutOfStep, match="archive reconcile"):
            destroy()
    run(app, monkeypatch, "archive reconcile")
    passes(app)
    assert ids(app.jobs.find(task="tasks.work", queue="default")) == job_ids and app.archive.verify().ok


@pytest.mark.parametrize("tier", ["file", "database"])
def test_after_a_restore_erased_jobs_stay_erased_and_newer_guards_stand(make_app, url, tier):
    app = make_app(url, settings=tiers_to(folder_url() if tier == "file" else "sqlite:///warm.db"))
    groups = [add_finished(app, 4)]
    passes(app)
    groups.append(add_finished(app, 4))
    app.archive.run()
    groups.append(add_finished(app, 4))
    waiting = app.task(name="t")(lambda n: n).enqueue(1)
    old = app.holds.add(where={"n": 0}, reason="old")
    backup = take_backup(app)
    app.run_worker(drain=True, role="executor")
    app.holds.release(old.id)
    hold = app.holds.add(where={"n": 3}, reason="new")
    assert app.jobs.erase(where={"n": 1}).erased == 4 and app.jobs.erase(where={"n": 2}, redact=True).erased == 3
    app.archive.set_floor("7y", "pay")
    checkpoint, history = app.archive.checkpoint(), app.archive.history()
    load_backup(app, backup)
    own = app.holds.add(where={"n": 9}, reason="since the restore")
    result = app.archive.reconcile()
    assert (result.problems, result.holds_restored) == ([], 1)
    assert app.holds.list() == [hold, own] and app.archive.floors()["pay"].days > 2500
    # The first group's redacted record had not left the database again.
    assert [job.payload.get("n") for job in app.jobs.find()] == [0, 3] + [0, None, 3] * 2
    for job_id in (waiting.id, *(group[1] for group in groups)):
        with pytest.raises(JobNotFound):
            app.jobs.get(job_id)
    assert all(entry in app.archive.history() for entry in history)
    assert app.archive.verify(against=checkpoint).problems == []


def test_reconciling_says_that_jobs_which_the_backup_had_were_not_new(quick, monkeypatch):
    add_finished(quick, 3)
    backup = take_backup(quick)
    add_finished(quick, 1)
    passes(quick)
    load_backup(quick, backup)
    monkeypatch.setattr("afterwork.cli.options.load_app", lambda *_: quick)
    assert command("archive reconcile").out.startswith(
        "Took in 1 segment, with 1 job that this database lacked.\nDropped 3 outdated or second copies of jobs"
    )


def test_what_was_purged_after_the_backup_does_not_come_back_but_what_was_restored_does(quick):
    app = quick
    add_finished(app, 3, queue="moved")
    passes(app)
    gone, again = add_finished(app, 3, queue="gone"), add_finished(app, 2, queue="again")
    app.archive.run()
    backup = take_backup(app)
    app.archive.restore(again[0])
    passes(app)
    app.holds.add(queue="gone", where={"n": 0}, reason="case")
    assert [app.archive.purge(older_than="0s", queue=queue).jobs_purged for queue in ("moved", "gone")] == [3, 2]
    load_backup(app, backup)
    result = app.archive.reconcile()
    assert (result.problems, result.jobs_purged, ids(app.jobs.find())) == ([], 2, gone[:1] + again)
    assert app.archive.verify().problems == []


def test_a_lost_database_gets_its_guards_and_journal_back(quick, make_app):
    job_ids = add_finished(quick, 3)
    passes(quick)
    quick.jobs.erase(where={"n": 0})
    hold, checkpoint = quick.holds.add(queue="default", reason="case"), quick.archive.checkpoint()
    new = make_app("sqlite:///new.db", settings=tiers_to(folder_url()))
    passes(new)
    assert new.archive.reconcile(source=checkpoint.database).problems == []
    assert (ids(new.jobs.find()), new.holds.list(), count(new, "erased")) == (job_ids[1:], [hold], 1)
    assert new.archive.history()[1:] == quick.archive.history() and new.archive.verify(against=checkpoint).ok


def test_a_copy_touches_nothing_until_it_has_a_name_of_its_own(cold, make_app, new_database, kind, monkeypatch):
    job_ids = add_finished(cold, 5)
    passes(cold)
    staging = make_app(new_database(kind), settings=tiers_to(folder_url(), delete_after="0s"))
    load_backup(staging, take_backup(cold))
    replacing, copying = advice(staging)
    assert replacing == f"archive reconcile --source {cold.context.db.identity.name}"
    with pytest.raises(OutOfStep, match="--as-copy"):
        staging.archive.reconcile()
    run(staging, monkeypatch, copying)
    assert passes(staging).jobs_purged == 1
    passes(cold)
    assert ids(cold.jobs.find()) == job_ids and cold.archive.verify().ok and staging.archive.verify().ok


def test_a_new_server_takes_one_command_and_shuts_out_the_old_one(cold, make_app, new_database, kind, monkeypatch):
    job_ids = add_finished(cold, 5)
    passes(cold)
    checkpoint, new = cold.archive.checkpoint(), make_app(new_database(kind), settings=tiers_to(folder_url()))
    load_backup(new, take_backup(cold))
    run(new, monkeypatch, advice(new)[0])
    assert passes(new).jobs_moved == 1 and ids(new.jobs.find(queue="default")) == job_ids
    assert new.archive.verify(against=checkpoint).ok and "--as-copy" in advice(cold)[1]


def test_a_copied_sqlite_file_is_a_copy_and_a_renamed_one_is_not(quick, make_app):
    add_finished(quick)
    passes(quick)
    quick.close()
    shutil.copy("jobs.db", "copy.db"), os.rename("jobs.db", "renamed.db")
    assert len(advice(make_app("sqlite:///copy.db", settings=tiers_to(folder_url())))) == 2
    passes(make_app("sqlite:///renamed.db", settings=tiers_to(folder_url())))


def test_a_restart_a_failover_or_another_route_needs_no_command(cold, make_app, url, kind, monkeypatch):
    passes(cold)
    other_route = make_app(url.replace("127.0.0.1", "localhost"), settings=tiers_to(folder_url()))
    passes(other_route)
    monkeypatch.setattr(custody, "place_of", lambda tx: replace(place_of(tx), instance="a promoted replica"))
    passes(other_route), passes(cold)
    monkeypatch.setattr(custody, "place_of", lambda tx: Place(place_of(tx).lineage, "a clone", ("elsewhere",)))
    assert len(advice(cold)) == 2


@pytest.mark.parametrize("other", ["staging's", "an old copy"])
def test_another_tier_under_the_same_name_is_refused(cold, make_app, url, other):
    job_ids = add_finished(cold, 10)
    passes(cold)
    if other == "an old copy":
        shutil.copytree("cold", "other")
        job_ids += add_finished(cold)
        passes(cold)
    else:
        make_app("sqlite:///staging.db", settings=tiers_to(folder_url("other")))
    misled, before = make_app(url, migrate=False, settings=tiers_to(folder_url("other"))), contents("other")
    with pytest.raises(OutOfStep, match="mend its URL"):
        misled.archive.purge(older_than="0s")
    assert advice(misled) == ["archive reconcile"] and contents("other") == before
    if other == "staging's":
        with pytest.raises(OutOfStep, match="has none of its jobs"):
            misled.archive.reconcile()
    assert passes(cold).jobs_moved == 1 and ids(cold.jobs.find(queue="default")) == job_ids


def test_a_tier_may_be_carried_elsewhere_and_an_empty_one_replaced(quick, make_app, monkeypatch):
    passes(quick)
    app = make_app("sqlite:///jobs.db", settings=tiers_to(folder_url("second")))
    run(app, monkeypatch, *advice(app))
    passes(app)
    shutil.copytree("second", "third")
    app = make_app("sqlite:///jobs.db", settings=tiers_to(folder_url("third")))
    assert passes(app).ok and app.archive.verify().jobs == 1


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_version_1_queue_refuses_a_strange_tier_too(released, make_app):
    app, _ = released()
    app.migrate()
    shutil.rmtree("cold")
    make_app("sqlite:///staging.db", settings=tiers_to(folder_url()))
    with pytest.raises(OutOfStep, match=r"t2 .* is not the one"):
        app.archive.purge(older_than="0s")


def test_a_backup_from_before_the_upgrade_is_reconciled_too(released, make_app, new_database, kind):
    app, _ = released()
    app.migrate()
    app.clock.advance("2d")
    passes(app)
    app.jobs.erase(where={"n": 22})
    app.holds.add(queue="later", reason="case")
    jobs, holds, checkpoint = app.jobs.list(), app.holds.list(), app.archive.checkpoint()
    load(url := new_database(kind), SAMPLES / f"v1-{kind}/queue.sql")
    restored = make_app(url, settings=tiers_to(app.settings.tiers["t1"].url, folder_url()), keys=KEY)
    with pytest.raises(OutOfStep):
        restored.archive.purge(older_than="0s")
    assert restored.archive.reconcile(source=checkpoint.database).problems == []
    assert (restored.jobs.list(), restored.holds.list()) == (jobs, holds)
    assert restored.archive.verify(against=checkpoint).problems == []


def test_a_tier_that_allows_no_deleting_still_takes_jobs(quick, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "delete", refuse)
        for queue in "ab":
            add_finished(quick, queue=queue)
            quick.holds.release(quick.holds.add(where={"name": "Lovelace"}, reason="case").id)
            assert passes(quick).jobs_moved == 1 and quick.archive.verify().ok
    passes(quick)
    assert len(contents("cold/_ledger")) == 2 and b"Lovelace" not in b"".join(contents().values())


def test_a_deleted_catalog_row_is_named_and_taken_in_again(cold):
    job_ids = add_finished(cold, 5)
    passes(cold)
    [(segment_id,)] = sql(cold, "SELECT id FROM afterwork_segments")
    sql(cold, "DELETE FROM afterwork_segments")
    in_ledger, in_tier = cold.archive.verify().problems
    assert segment_id in in_ledger and files_in()[0].name in in_tier
    assert cold.archive.reconcile().jobs_added == 5 and ids(cold.jobs.find()) == job_ids and cold.archive.verify().ok


def test_a_lost_file_is_named_until_it_is_given_up(quick):
    backup = take_backup(quick)
    add_finished(quick, 5)
    passes(quick)
    checkpoint = quick.archive.checkpoint()
    files_in()[0].unlink()
    load_backup(quick, backup)
    [problem] = quick.archive.reconcile().problems
    assert "--forget-missing" in problem and not quick.archive.verify().ok
    assert quick.archive.reconcile(forget_missing=True).problems == []
    result = quick.archive.verify(against=checkpoint)
    assert (result.problems, [(one.action, one.jobs) for one in result.destroyed]) == ([], [("forget", 5)])


def test_a_reconciliation_that_stops_at_any_write_is_completed_by_the_next(make_app, monkeypatch):
    app = make_app("sqlite:///jobs.db", settings=tiers_to("sqlite:///warm.db", folder_url()))
    spread_over_tiers(app, lambda: add_finished(app, 2))
    backup = take_backup(app)
    app.clock.advance("2d")
    passes(app)
    app.jobs.erase(where={"n": 0})
    hold, job_ids, checkpoint = app.holds.add(reason="all"), ids(app.jobs.find()), app.archive.checkpoint()
    write = app.context.db.write
    for step in itertools.count(0, 3):
        load_backup(app, backup)
        writes = itertools.count()
        with monkeypatch.context() as patch:
            patch.setattr(app.context.db, "write", lambda work: 1 / (next(writes) - step) and write(work))  # noqa: B023
            try:
                app.archive.reconcile()
                break
            except ZeroDivisionError:
                pass
        app.archive.run_scheduled_pass()
        assert app.archive.reconcile().problems == []
        assert (ids(app.jobs.find()), app.holds.list()) == (job_ids, [hold])
        assert app.archive.verify(against=checkpoint).problems == []
    assert step >= 6


def test_reconciling_beside_a_worker_that_ends_a_job_meanwhile(cold, monkeypatch):
    job = cold.task(name="t")(lambda: "first").enqueue()
    backup = take_backup(cold)
    cold.run_worker(drain=True, role="executor")
    passes(cold)
    load_backup(cold, backup)
    looks = [adopt.get_jobs(cold.context, [str(job.id)])]
    cold.jobs.cancel(job.id)
    look = adopt.get_jobs
    monkeypatch.setattr(adopt, "get_jobs", lambda *given: looks.pop() if looks else look(*given))
    assert cold.archive.reconcile().problems == [] and not looks
    assert (cold.jobs.result(job.id), cold.archive.verify().problems) == ("first", [])


def test_a_tier_keeps_few_files_of_the_ledger_and_no_released_hold(quick, monkeypatch):
    for module in (custody, ledger_copy):
        monkeypatch.setattr(module, "PAGE", 8)
    backup = take_backup(quick)
    for _ in range(10):
        hold = quick.holds.add(where={"name": "Ada Lovelace"}, reason="case")
        assert b"Lovelace" in b"".join(contents().values())
        quick.holds.release(hold.id)
    assert b"Lovelace" not in b"".join(contents().values()) and len(contents("cold/_ledger")) == 3 + 1
    load_backup(quick, backup)
    assert quick.archive.reconcile().entries_added == 20 and quick.archive.verify().ok


@pytest.mark.parametrize("action", ["purge", "erase"])
def test_the_journal_says_what_a_deletion_left_and_later_when_it_was_done(cold, action):
    add_finished(cold, 3, queue="a"), add_finished(cold, 2, queue="b")
    passes(cold)
    cold.holds.add(queue="b", where={"n": 0}, reason="case")

    def refuse(folder, name):
        if name.endswith(".parquet"):
            raise PermissionError(13, "Permission denied")
        delete(folder, name)

    delete = Folder.delete
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Folder, "delete", refuse)
        result = cold.archive.purge(older_than="0s") if action == "purge" else cold.jobs.erase(task="tasks.work")
    assert result.errors and (action == "erase" or result.bytes_freed == 0 < result.bytes_left)
    held = {"hold": 1} if action == "erase" else {}
    [entry] = cold.archive.history(action=action)
    assert (entry.jobs, entry.left, entry.done_at) == (4, held | {"files": 2}, None)
    cold.clock.advance("1d")
    passes(cold)
    [entry] = cold.archive.history(action=action)
    assert entry.left == held and cold.archive.verify().ok
    assert entry.done_at is None if held else (entry.done_at - entry.at).days == 1


def test_an_erasure_that_was_cut_short_says_so_in_the_journal(quick):
    add_finished(quick, 3)
    with pytest.raises(ZeroDivisionError):
        quick.jobs.erase(where={"n": 1}, on_progress=lambda *_: 1 / 0)
    assert quick.archive.history(action="erase")[0].left == {"interrupted": 1}
