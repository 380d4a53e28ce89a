"""What operators do with a queue that has tiers: dumps, containers, staging copies, and a tier that is away or lost."""

import os
import shutil
import socket
import subprocess

import pytest
from msgspec.structs import replace

import servers
from afterwork import ConfigError, OutOfStep, TierUnavailable
from afterwork.archive.tiers import custody
from afterwork.store.place import address_of, place_of
from afterwork.store.urls import parse_url
from conftest import missing
from support import add_finished, folder_url, ids, load_backup, passes, take_backup, tiers_to


@pytest.fixture
def quick(make_app):
    return make_app("sqlite:///jobs.db", settings=tiers_to(folder_url()))


def program(*names):
    try:
        return servers.find_program(*names, patterns=["/usr/lib/postgresql/*/bin"])
    except servers.ServerMissing as error:
        missing(error)


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_real_dump_is_restored_in_place_and_as_a_copy(make_app, url, kind, server_of, new_database):
    def run(names, url, *options, given=None):
        login = ["--no-defaults", "-h127.0.0.1", f"-P{server_of(kind).port}", "-uroot", url.rpartition("/")[2]]
        where = login if kind == "mysql" else ["-d", url]
        return subprocess.run([program(*names), *where, *options], input=given, capture_output=True, check=True).stdout

    # A MySQL with GTIDs, as 9.6 has by default, refuses a dump that repeats its own.
    mysql_options = ["--single-transaction", "--loose-set-gtid-purged=OFF"]
    dump, restore, dumping, restoring = {
        "postgresql": (["pg_dump"], ["pg_restore"], ["-Fc"], ["--clean", "--if-exists"]),
        "mysql": (["mariadb-dump", "mysqldump"], ["mariadb", "mysql"], mysql_options, []),
    }[kind]
    app = make_app(url, settings=tiers_to(folder_url()))
    job_ids = add_finished(app, 3)
    passes(app)
    job_ids += add_finished(app, 2)
    app.archive.run()
    backup = run(dump, url, *dumping)
    job_ids += add_finished(app, 2)
    passes(app)
    hold, checkpoint = app.holds.add(where={"n": 1}, reason="case"), app.archive.checkpoint()
    run(restore, url, *restoring, given=backup)
    assert "as after a restore" in app.archive.run_scheduled_pass().errors[0]
    assert app.archive.reconcile().problems == []
    run(restore, other := new_database(kind), *restoring, given=backup)
    staging = make_app(other, settings=tiers_to(folder_url(), delete_after="0s"))
    assert "--as-copy" in staging.archive.run_scheduled_pass().errors[0]
    staging.archive.reconcile(as_copy=True)
    assert passes(staging).jobs_purged == 2 and passes(app).ok
    assert (ids(app.jobs.find()), app.holds.list()) == (job_ids, [hold]) and app.archive.verify(against=checkpoint).ok


@pytest.fixture
def address(monkeypatch):
    def address(url, machine="web-1", **environment):
        with monkeypatch.context() as patch:
            patch.setattr(socket, "gethostname", lambda: machine)
            for name in ("PGHOST", "PGHOSTADDR", "PGPORT", "PGSERVICE"):
                patch.delenv(name, raising=False)
            for name, value in environment.items():
                patch.setenv(name, value)
            return address_of(parse_url(url))

    return address


@pytest.mark.parametrize(
    ("url", "same"),
    [
        ("postgresql://db/jobs", True),
        ("postgresql://db1:5432,db2:5432/jobs", True),
        ("postgresql:///jobs?host=db", True),
        ("mysql://db/jobs", True),
        ("postgresql://localhost/jobs", False),
        ("postgresql://127.0.0.1:1,127.0.0.1:2/jobs", False),
        ("postgresql:///jobs?host=/run/postgresql", False),
        ("postgresql://db/jobs?hostaddr=127.0.0.1", False),
        ("postgresql:///jobs?service=jobs", False),
        ("mysql://db/jobs?unix_socket=/run/mysqld.sock", False),
        ("sqlite:///jobs.db", False),
    ],
)
def test_a_new_container_has_the_same_address_unless_the_database_is_on_its_machine(address, url, same):
    assert (address(url, "web-1") == address(url, "web-2")) == same


def test_an_address_is_what_the_driver_connects_to(address):
    bare = "postgresql:///jobs"
    assert address("postgresql://db/jobs") == address("postgresql://db:5432/jobs") == address(bare, PGHOST="db")
    assert address(f"{bare}?service=production") != address(f"{bare}?service=staging")
    for name in ("PGHOST", "PGHOSTADDR", "PGPORT", "PGSERVICE"):
        assert address(bare, **{name: "1"}) != address(bare, **{name: "2"})


@pytest.mark.parametrize("kind", ["postgresql"])
def test_a_clone_that_only_the_environment_names_is_a_copy(make_app, url, server_of, monkeypatch):
    port, settings = server_of("postgresql").port, tiers_to(folder_url())
    monkeypatch.setenv("PGPORT", str(port))
    monkeypatch.setenv("PGHOST", "127.0.0.1")
    app = make_app(url.replace(f"127.0.0.1:{port}", ""), settings=settings)
    passes(app)
    monkeypatch.setenv("PGHOST", "localhost")
    monkeypatch.setattr(custody, "place_of", lambda tx: replace(place_of(tx), instance="a clone"))
    assert "--as-copy" in "".join(app.archive.run_scheduled_pass().errors)


def test_a_database_that_is_known_to_be_restored_deletes_nothing_without_its_tier_either(quick, make_app):
    job_ids = add_finished(quick, 3)
    quick.archive.run()
    backup = take_backup(quick)
    quick.holds.add(where={"n": 1}, reason="case")
    load_backup(quick, backup)
    assert not quick.archive.run_scheduled_pass().ok
    web = make_app("sqlite:///jobs.db")
    worker = make_app("sqlite:///jobs.db", settings=tiers_to(folder_url(), delete_after="0s"))
    os.rename("cold", "away")
    for destroy in (lambda: web.archive.purge(older_than="0s"), lambda: web.jobs.erase(where={"n": 1})):
        with pytest.raises(OutOfStep, match="archive reconcile"):
            destroy()
    assert "archive reconcile" in worker.archive.run_scheduled_pass().errors[-1]
    assert ids(web.jobs.find()) == job_ids
    os.rename("away", "cold")
    assert quick.archive.reconcile().holds_restored == 1
    assert web.archive.purge(older_than="0s").jobs_purged == 2


def test_a_tier_that_is_restored_to_match_the_database_needs_no_command(quick, make_app):
    add_finished(quick, 3)
    passes(quick)
    shutil.copytree("cold", "earlier")
    backup = take_backup(quick)
    quick.holds.add(where={"n": 1}, reason="case")
    load_backup(quick, backup)
    assert not quick.archive.run_scheduled_pass().ok
    shutil.rmtree("cold"), os.rename("earlier", "cold")
    passes(quick)
    assert make_app("sqlite:///jobs.db", migrate=False).archive.purge(older_than="0s").jobs_purged == 3


@pytest.mark.parametrize("tier", ["file", "database"])
def test_a_tier_that_is_lost_for_good_can_be_given_up(make_app, tier):
    lost, empty = (folder_url(name) if tier == "file" else f"sqlite:///{name}.db" for name in ("lost", "empty"))
    app = make_app("sqlite:///jobs.db", settings=tiers_to(lost))
    add_finished(app, 3)
    passes(app)
    app = make_app("sqlite:///jobs.db", migrate=False, settings=tiers_to(empty))
    with pytest.raises(ConfigError, match="reconcile --forget-missing"):
        app.migrate()
    with pytest.raises(TierUnavailable):
        app.archive.reconcile()
    assert app.archive.reconcile(forget_missing=True).problems == []
    job_ids = add_finished(app, 2)
    assert passes(app).jobs_moved == 2 and ids(app.jobs.find()) == job_ids and app.archive.verify().ok
    assert [entry.jobs for entry in app.archive.history(action="forget")] == [3]


@pytest.mark.parametrize("tier", ["empty", "in use"])
def test_a_copy_with_a_tier_of_its_own_is_told_its_command(quick, make_app, tier):
    add_finished(quick, 3)
    passes(quick)
    make_app("sqlite:///staging.db", settings=tiers_to(folder_url("own")) if tier == "in use" else {})
    staging = make_app("sqlite:///staging.db", migrate=False, settings=tiers_to(folder_url("own")))
    load_backup(staging, take_backup(quick))
    with pytest.raises((ConfigError, OutOfStep), match="--as-copy"):
        (staging.migrate if tier == "empty" else staging.archive.reconcile)()
    staging.archive.reconcile(as_copy=True), staging.migrate()
    add_finished(staging)
    assert passes(staging).jobs_moved == 1 and quick.archive.verify().jobs == 3
