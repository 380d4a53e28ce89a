"""Arguments that Celery kept as Python's repr of them."""

import csv
import json
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterwork.model.ids import derived_id
from afterwork.model.reprs import read_repr
from support import AT_ONCE, add_finished, command, ids, passes

CUT = {"...": "..."}
ROWS = [
    "{'employee': 4711}",
    "{'amount': Decimal('1.5'), 'employee': 4711}",
    "{'day': datetime.date(2025, 1, 31), 'run': UUID('5f0c7d52-8c1e-4f0b-9a57-2f6f3f1d9a01'), 'employee': 4711}",
    "{'employee': 4711, 'note': 'a long...', ...}",
    "{'employee': 4712, 'amount': Decimal('2.5'), 'note': 'a long...', ...}",
]
UNJUDGED = ["{'name': 'Ada', 'note': 'a long...', ...}", "{'employee': 47", "{'employee': <Employee: Ada>}", "?!{"]


def test_a_repr_gives_what_a_job_enqueued_here_would_store():
    zones = [None, UTC, timezone(timedelta(hours=-3)), ZoneInfo("Europe/Berlin")]
    value = {
        "times": [datetime(2025, 1, 2, 3, 4, 5, 6, zone) for zone in zones] + [date(2025, 1, 2), time(9, 30)],
        "others": (Decimal("1.50"), UUID(int=7), timedelta(days=2), {1}, set(), b"\xff", 'it\'s "é"\n\\'),
        7: [None, True, -1, 1e-7, (1,), {}],
    }
    assert read_repr(repr(value)) == msgspec.json.decode(msgspec.json.encode(value))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'a': {'b': {...}}, 'c': [1, ...]}", {"a": {"b": CUT}, "c": [1, {"...": "...]}"}]} | CUT),
        ("{'a': 1, 'b': , ...}", {"a": 1, "...": "'b': , ..."}),
        ("{'a': 1, 'b', ...}", {"a": 1, "...": "'b', ..."}),
        ("{'a': [1, 47...]}", {"a": [1, {"...": "47...]}"}]} | CUT),
        ("{'a': 'two\nlines', 'b': 'C:\\Users'}", {"a": "two\nlines", "b": "C:\\Users"}),
        ("[Person(id=7), <Row 1>, nan]", [{"id": 7}, {"...": "<Row 1>"}, {"...": "nan"}]),
        ("[open('made', 'w'), 1]", [{"...": "open('made', 'w')"}, 1]),
    ],
)
def test_what_is_cut_or_unknown_is_marked_and_never_run(text, expected):
    assert read_repr(text) == expected and not Path("made").exists()


PIECES = [
    *"{}[](),:'\\ 1.e<>=",
    "...",
    "'a'",
    "b'é'",
    "date(",
    "Decimal(",
    "set(",
    "OrderedDict(",
    "datetime.UTC",
    "x=",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.integers(1, 5000).map("[".__mul__))
def test_any_text_gives_json(text):
    assert msgspec.json.encode(read_repr(f"[{text}"))


def import_now(app, texts, column="task_kwargs"):
    with Path("rows.csv").open("w", newline="") as file:
        rows = [[n, "pay", "SUCCESS", "2025-01-31", json.dumps(text)] for n, text in enumerate(texts)]
        csv.writer(file).writerows([["task_id", "task_name", "status", "date_done", column], *rows])
    return app.jobs.import_file("rows.csv")


def import_as_version_1(app, texts):
    for n, text in enumerate(texts):
        payload = {"payload": text}
        with suppress(ValueError):
            payload = json.loads(text.replace("'", '"'))
        add_finished(app, payload=payload, task="pay", tags=(f"source:{n}",), id=derived_id(10**15, f"pay\n{n}"))


def saferepr(value):
    """The run with the lowest versions has no Celery."""
    return pytest.importorskip("celery.utils.saferepr").saferepr(value)


def tags(jobs):
    return sorted(int(job.tags[0].removeprefix("source:")) for job in jobs)


@pytest.mark.parametrize("bring", [import_now, import_as_version_1])
@pytest.mark.parametrize("archived", [False, True])
def test_imported_jobs_are_found_by_their_fields_or_said_to_be_unsearchable(app, url, bring, archived):
    bring(app, ROWS + UNJUDGED)
    native = add_finished(app, queue="native", payload={"payload": "{'employee': 4711", "...": 1}, tags=("source:web",))
    if archived:
        app.archive.run(policy=AT_ONCE)
        passes(app)
    assert tags(app.jobs.find(where={"amount": "1.5"})) == [1]
    assert tags(app.jobs.find(where={"day": date(2025, 1, 31), "employee": 4711})) == [2]
    hold = app.holds.add(where={"employee": 4711}, reason="case")
    assert app.jobs.erase(task="pay", dry_run=True).kept == 8
    app.holds.release(hold.id)
    run = command("erase --where employee=4711 --confirm --format json -u", url)
    assert (run.code, run.json["erased"], run.json["unparsed"]) == (1, 4, 4)
    assert "4 jobs could not be searched" in run.err
    assert tags(app.jobs.find(task="pay")) == [4, 5, 6, 7, 8] and ids(app.jobs.find(queue="native")) == native
    assert all(app.jobs.erase(tag=f"source:{n}").complete for n in range(5, 9))
    assert app.jobs.erase(where={"employee": 4711}).complete


def test_an_import_stores_fields_and_counts_what_it_could_not_read(sqlite_app):
    result = import_now(sqlite_app, ROWS + UNJUDGED)
    assert (result.imported, result.unparsed) == (9, 6)
    assert sqlite_app.jobs.list(tag="source:1")[0].payload == {"amount": "1.5", "employee": 4711}
    assert "the arguments of 6 jobs" in command("jobs import rows.csv -u sqlite:///other.db").out


def test_a_value_that_was_cut_may_be_any_that_starts_so(sqlite_app):
    import_now(sqlite_app, ["{'to': 'ada@exa...'}"])
    assert [sqlite_app.jobs.erase(where={"to": to}).unparsed for to in ("ada@example.com", "bob@example.com")] == [1, 0]


def test_a_keyword_called_args_hides_no_other(sqlite_app):
    Path("rows.csv").write_text(
        "task_id,task_name,status,date_done,task_args,task_kwargs\n"
        "1,pay,SUCCESS,2025-01-31,[7],\"{'args': [], 'employee': 4711}\""
    )
    sqlite_app.jobs.import_file("rows.csv")
    assert sqlite_app.jobs.erase(where={"employee": 4711}).erased == 1


@pytest.mark.parametrize("archived", [False, True])
def test_a_backslash_that_celery_did_not_escape_is_not_taken_for_a_miss(sqlite_app, archived):
    app = sqlite_app
    import_now(app, [r"{'user': 'CORP\tom'}", r"{'user': 'CORP\nancy'}"], "kwargs")
    if archived:
        app.archive.run(policy=AT_ONCE)
        passes(app)
    assert app.jobs.erase(where={"user": r"CORP\tom"}).unparsed == 1
    app.holds.add(where={"user": r"CORP\tom"}, reason="case")
    assert app.jobs.erase(task="pay").kept == 1 and tags(app.jobs.find()) == [0]


@pytest.mark.parametrize("path", [r"C:\new\table.csv", r"\\host\share", 'it\'s "\\x41"\n', r'{"a": "\u00e9\n"}'])
def test_a_job_of_celery_runs_again_with_the_backslashes_that_it_had(sqlite_app, path):
    app = sqlite_app

    @app.task(aliases=["pay"])
    def read(path: str) -> str:
        return path

    import_now(app, [saferepr({"path": path})])
    [job] = app.jobs.list(where={"path": path})
    app.jobs.retry(job.id)
    app.run_worker(drain=True)
    assert app.jobs.result(job.id) == path


@given(st.text("\\'\"\n\0ntxé,: }"))
def test_a_text_of_celery_is_read_as_it_was_or_marked(text):
    value = {"a": text, "b": [Decimal(1), "c"]}
    read = read_repr(saferepr(value), by_celery=True)
    assert read == {"a": text, "b": ["1", "c"]} or "..." in json.dumps(read)


def test_an_object_in_a_text_of_celery_has_the_escapes_of_python():
    assert read_repr(saferepr([Path("a\\n"), "a\\n"]), by_celery=True) == ["a\\n", "a\\n"]


@pytest.mark.parametrize("archived", [False, True])
def test_an_argument_given_by_position_may_be_the_one_that_is_named(app, archived):
    Path("rows.csv").write_text(
        "task_id,task_name,status,date_done,task_args,task_kwargs\n"
        "0,pay,SUCCESS,2025-01-31,\"[3, 'ada@example.com']\",{}\n"
        "1,pay,SUCCESS,2025-01-31,\"[{'id': 4711}]\",{}\n"
        "2,pay,SUCCESS,2025-01-31,\"['ada@example.com']\",\"{'to': 'bob@example.com'}\"\n"
        "3,pay,SUCCESS,2025-01-31,\"['eve@example.com']\",{}\n"
    )
    app.jobs.import_file("rows.csv")
    add_finished(app, queue="native", payload={"args": ["ada@example.com"]})
    if archived:
        app.archive.run(policy=AT_ONCE)
        passes(app)
    for where in {"to": "ada@example.com"}, {"employee.id": 4711}:
        result = app.jobs.erase(where=where)
        assert (result.erased, result.unparsed, result.complete, app.jobs.list(where=where)) == (0, 1, False, [])
        app.holds.add(where=where, reason="case")
    assert app.jobs.erase(where={"to": "nobody@example.com"}).complete
    assert app.jobs.erase(task="pay").kept == 2 and tags(app.jobs.find(task="pay")) == [0, 1]


@pytest.mark.parametrize(("positional", "path"), [("4711", "employee"), ("[4711]", "employee.")])
def test_a_hold_by_name_keeps_a_segment_with_a_lone_argument_by_position(sqlite_app, positional, path):
    app = sqlite_app
    Path("rows.csv").write_text(f"id,task,status,finished_at,args\n0,pay,completed,2025-01-31,{positional}\n")
    app.jobs.import_file("rows.csv")
    assert app.jobs.erase(where={path: 4711}).unparsed == 1
    app.archive.run(policy=AT_ONCE)
    passes(app)
    app.holds.add(where={path: 4711}, reason="case")
    assert app.archive.purge(older_than="0s").jobs_purged == 0
    assert app.jobs.erase(where={path: 4711}).unparsed == 1
