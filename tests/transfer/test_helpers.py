"""Large inputs are converted in other processes, and nothing but the time shows it."""

import json
import os
import signal
import sys
from functools import partial
from operator import call
from pathlib import Path

import psutil
import pytest
from sources.source_tables import OldQueue, take

from afterwork import InvalidInput
from afterwork.transfer import checking, files, helpers, import_
from afterwork.transfer.helpers import Helpers
from afterwork.transfer.sources import converting
from afterwork.transfer.sources import take as taking


@pytest.fixture
def helped(monkeypatch):
    def begin(convertible=None):
        """Only a helper can then convert."""
        monkeypatch.setattr(helpers, "available", lambda *_: 1)
        monkeypatch.setattr(import_, "_WORTH_HELPERS", 0), monkeypatch.setattr(taking, "_WORTH_HELPERS", 0)
        if convertible:
            monkeypatch.setattr(convertible, "__call__", None)

    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 200), monkeypatch.setattr(taking, "BATCH_ROWS", 3)
    return begin


def test_what_a_helper_fails_to_do_is_done_here():
    with Helpers(call, 1) as convert:
        other = convert(os.getpid)
        with pytest.raises(ZeroDivisionError):
            convert(partial(divmod, 1, 0))
        assert convert(os.getpid) == other != os.getpid()
        os.kill(other, signal.SIGKILL)
        assert [*convert.map([os.getpid] * 9)] == [os.getpid()] * 9
    assert not psutil.pid_exists(other)


def test_no_helper_is_needed_where_none_can_start(monkeypatch):
    monkeypatch.setattr(sys, "executable", "./uwsgi")
    with Helpers(call, 2) as convert:
        assert (helpers.available(), convert(os.getpid)) == (0, os.getpid())


def lines(*rows):
    usual = {"task": "t", "status": "ok", "finished_at": "2025-01-01"}
    return "".join(json.dumps(usual | {"id": n, "payload": {"n": n}} | row) + "\n" for n, row in enumerate(rows))


@pytest.mark.parametrize("name", ["in.jsonl", "in.csv"])
def test_a_file_reads_alike_with_helpers(make_app, helped, name):
    alone, app = make_app("sqlite:///a.db"), make_app("sqlite:///b.db")
    Path("in.jsonl").write_text(lines(*[{}, {"status": "queued"}, {"payload": "{'cut': 'sh..."}] * 9))
    expected = alone.jobs.import_file("in.jsonl")
    if name == "in.csv":
        alone.jobs.export(name)
        expected.unfinished = 0
    helped(checking.Checker)
    assert (app.jobs.import_file(name), app.jobs.list()) == (expected, alone.jobs.list())


def test_the_first_bad_line_is_named_though_a_later_one_was_read_meanwhile(sqlite_app, helped):
    helped()
    Path("in.jsonl").write_bytes(lines({}, {}, {}, {"status": "odd"}, {}, {}, {}).encode() + b"\xff\n")
    with pytest.raises(InvalidInput, match="line 4: Unknown status"):
        sqlite_app.jobs.import_file("in.jsonl")
    assert sqlite_app.jobs.count() == 0


def test_two_processes_agree_on_which_rows_are_one_run(sqlite_app, helped, monkeypatch):
    helped()
    monkeypatch.setattr(files, "_BLOCK_CHARACTERS", 1)
    Path("in.jsonl").write_text(lines({}, {"id": 0}))
    send = helpers._send

    def send_all_but_line_2(pipe, value):
        send(pipe, (lambda: None) if isinstance(value, files.Lines) and value.first == 2 else value)

    monkeypatch.setattr(helpers, "_send", send_all_but_line_2)
    with pytest.raises(InvalidInput, match=r"line 2: An earlier row has the same id"):
        sqlite_app.jobs.import_file("in.jsonl")


def test_a_source_reads_alike_with_helpers(make_app, new_database, helped):
    old = OldQueue(new_database("postgresql"))
    old.add(*range(10)), old.add(10, state="error", error="no", note="é")
    take(alone := make_app("sqlite:///a.db", settings=old.settings("copy", timezone="Asia/Tokyo")))
    helped(converting.Converter)
    take(app := make_app("sqlite:///b.db", settings=old.settings("move", timezone="Asia/Tokyo")))
    first, second = ([(job.id, job.payload, job.attempts) for job in one.jobs.find()] for one in (alone, app))
    assert (len(first), second, old.ids()) == (11, first, [])


def test_a_helper_runs_nothing_of_the_working_folder_and_may_print_as_it_starts(monkeypatch):
    Path("queue.py").write_text("open('ran', 'w')")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('agent started', flush=True)")
    monkeypatch.setenv("PYTHONPATH", f"{Path('site').resolve()}{os.pathsep}{Path(helpers.__file__).parents[2]}")
    monkeypatch.syspath_prepend(os.getcwd())
    with Helpers(call, 1) as convert:
        assert (convert(os.getpid) != os.getpid(), Path("ran").exists()) == (True, False)


@pytest.mark.parametrize(
    ("written", "count"),
    [
        ({}, 4),
        ({"cpu.max": "max 100000\n"}, 4),
        ({"cpu.max": "150000 100000\n"}, 0),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
    ],
)
def test_a_container_gets_no_more_helpers_than_its_quota(monkeypatch, written, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(helpers, "_CGROUP", Path(), raising=False)
    Path("cpu").mkdir()
    for name, text in written.items():
        Path(name).write_text(text)
    assert helpers.available() == count


def test_a_list_of_workers_is_kept_wherever_its_row_stands(sqlite_app):
    Path("in.jsonl").write_text(lines({"worker": "a,b"}, {"worker": ["a", "b"]}))
    sqlite_app.jobs.import_file("in.jsonl")
    kept = [[line.message for line in sqlite_app.jobs.list(where={"n": n})[0].attempts[0].logs] for n in (0, 1)]
    assert kept == [[], ['{"worker":["a","b"]}']]
