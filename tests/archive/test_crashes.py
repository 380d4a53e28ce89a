"""Kills a real process at every step of a move, a restore, a purge and an erasure, then runs it again."""

import itertools
import os
import signal
import threading
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from pyarrow.parquet import ParquetFile

from afterwork import JobNotFound
from afterwork.archive.tiers.files import Folder
from afterwork.store.database import Database
from support import add_finished, count, files_in, folder_url, ids, passes, sql, tiers_to

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def killed_at(step, action, database):
    """Runs the action in a child that dies just before its nth durable change. Returns whether it got that far.

    The tiers are the same whatever the queue's database. So with SQLite every change counts, and with a server
    each of the server's own transactions.
    """
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    steps = itertools.count()

    def die_on_cue():
        if next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    def before(function):
        return lambda *arguments: die_on_cue() or function(*arguments)

    def write_and_die(self, work, *wait):
        # With the transaction's statements done and its commit not sent.
        return write(self, lambda tx: (work(tx), die_on_cue())[0], *wait)

    write = Database.write
    if database.dialect.name == "sqlite":
        Database.write = write_and_die
        Folder.publish, Folder.delete, Path.rename = before(Folder.publish), before(Folder.delete), before(Path.rename)
    else:
        database.write = partial(write_and_die, database)
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def assert_each_job_once(app, make_app, archived):
    passes(app)
    in_cold = [job_id for file in files_in() for job_id in ParquetFile(file).read(use_threads=False)["id"].to_pylist()]
    warm = make_app("sqlite:///warm.db", migrate=False)
    assert sorted(in_cold + ids(warm.jobs.find())) == archived == ids(app.archive.list())
    assert warm.archive.stats().jobs_archived + len(in_cold) == len(archived)
    assert count(app, "bodies") == 0 and app.archive.verify().ok
    warm.close()


def restore(app, job_id):
    with suppress(JobNotFound):
        app.archive.restore(job_id)
    passes(app)


@pytest.mark.parametrize("what", ["move", "restore", "purge", "erase"])
def test_a_kill_at_any_step_leaves_each_job_once(make_app, url, what):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))
    restored = []
    for step in itertools.count():
        app.clock.set("2030-03-02")
        mail, other = add_finished(app, 3, queue="mail"), add_finished(app, 2, queue="mail", status="dead")
        app.archive.run()
        app.clock.advance("2d")
        if what != "move":
            passes(app)
        action, left = {
            "move": (app.archive.run_scheduled_pass, mail + other),
            "restore": (lambda: restore(app, mail[0]), mail[1:] + other),  # noqa: B023
            "purge": (lambda: app.archive.purge(older_than="0s", status="dead"), mail),
            "erase": (lambda: app.jobs.erase(where={"n": 0}, archived=True), mail[1:] + other[1:]),
        }[what]
        restored += mail[:1] if what == "restore" else []
        died = killed_at(step, action, app.context.db)
        found = ids(app.jobs.find())
        assert set(left + restored) <= set(found) and len(found) == len(set(found))
        action()
        assert_each_job_once(app, make_app, left)
        assert ids(app.jobs.find(status="pending")) == restored
        app.archive.purge(older_than="0s")
        sql(app, "DELETE FROM afterwork_garbage")  # names that are swept for an hour would add steps for ever
        if not died:
            break
    assert step >= 6


def test_five_passes_fail_halfway_and_the_sixth_leaves_nothing_over(make_app, url, monkeypatch):
    app = make_app(url, settings=tiers_to("sqlite:///warm.db", folder_url()))
    job_ids = add_finished(app, 30)
    passes(app)
    app.clock.advance("2d")
    publish = Folder.publish

    def publish_and_fail(*arguments):
        publish(*arguments)
        if arguments[1].endswith(".parquet"):
            raise OSError("the disk went away")

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "publish", publish_and_fail)
        for _ in range(5):
            assert not app.archive.run_scheduled_pass().ok
            assert ids(app.jobs.find()) == job_ids
    assert_each_job_once(app, make_app, job_ids)
    assert count(app, "garbage") == 0


def test_passes_that_race_each_other_and_readers_leave_each_job_once(make_app, url):
    settings = tiers_to("sqlite:///warm.db", folder_url(), batch_size=20)
    apps = [make_app(url, settings=settings) for _ in range(3)]
    job_ids = add_finished(apps[0], 300)
    apps[0].archive.run()
    errors = []
    for app in apps:
        app.clock.advance("2d")
    racers = [
        threading.Thread(target=lambda app=app: errors.extend(app.archive.run_scheduled_pass().errors)) for app in apps
    ]
    for racer in racers:
        racer.start()
    while any(racer.is_alive() for racer in racers):
        assert ids(apps[0].jobs.find()) == job_ids and apps[1].jobs.get(job_ids[7])
    assert errors == []
    assert_each_job_once(apps[0], make_app, job_ids)
