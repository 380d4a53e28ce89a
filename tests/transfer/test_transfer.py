"""Export and import."""

import csv
import json
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

import pytest
from msgspec import Raw

from afterwork import InvalidInput, TierUnavailable, UnsupportedFormat
from afterwork.model.keyring import new_key
from afterwork.transfer import files
from support import AT_ONCE, add_finished, command, count, folder_url, passes, tiers_to

CELERY = (Path(__file__).parents[2] / "examples/celery_history/results.csv").read_text()
KEY = new_key("k")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_export_imports_whole_and_twice_adds_nothing(make_app, url, kind, new_database, suffix):
    source = make_app(url, keys=KEY)

    def work(value):
        logging.warning("=cmd|%s", value)
        return -1 / value if isinstance(value, int) else value

    plain = source.task(name="=work", backoff="0s")(work).using(priority=-5, tags=["@a", "'b"], queue="-q")
    secret = source.task(name="secret", encrypt=True)(work)
    for by in ("ada", "+bob", None):
        plain.enqueue_many({"value": value} for value in (0, 4, "=1+1", 'é,"\r\n\0\u2028', [2**70, 1e300, None], ""))
        secret.using(unique_key="=k").enqueue("hidden")
        source.run_worker(drain=True)
        if by:
            source.archive.run(policy=AT_ONCE, by=by, reason="compliance")
    finished = [(job, job.archived) for job in source.jobs.find()]
    plain.enqueue(1)
    assert source.jobs.export(f"all.{suffix}") == 22
    target = make_app(new_database(kind), keys=KEY)
    assert (target.jobs.import_file(f"all.{suffix}", dry_run=True).imported, target.jobs.count()) == (21, 0)
    first, second = (target.jobs.import_file(f"all.{suffix}") for _ in range(2))
    assert (first.imported, first.unfinished, second.imported, second.already_present) == (21, 1, 0, 21)
    assert [(job, job.archived) for job in target.jobs.find()] == finished
    if suffix == "csv":
        rows = list(csv.DictReader(Path("all.csv").open(encoding="utf-8-sig", newline="")))
        texts = [cell for row in rows for name, cell in row.items() if name != "priority"]
        assert not any(cell.startswith(("=", "+", "-", "@")) for cell in texts if cell != "-0.25")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_export_that_fails_leaves_no_file_and_spares_the_old_one(make_app, suffix):
    app = make_app("sqlite:///x.db", settings=tiers_to(folder_url(), queues={"live": {"enabled": False}}))
    add_finished(app, 1500, queue="live")
    add_finished(app)
    passes(app)
    os.rename("cold", "unmounted")
    Path("out").mkdir()
    Path(f"out/all.{suffix}").write_text("old")
    with pytest.raises(TierUnavailable):
        app.jobs.export(f"out/all.{suffix}")
    assert [path.read_text() for path in Path("out").iterdir()] == ["old"]


def imported(app, text, name="in.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    app.jobs.import_file(name, **options)
    return app.jobs.list()


def test_django_celery_results(app):
    paid, declined, revoked = imported(app, CELERY, queue="celery")
    assert (paid.queue, paid.task, paid.status, paid.result) == (
        "celery",
        "billing.charge",
        "completed",
        {"cents": 1250},
    )
    assert (paid.payload, paid.finished_at) == (
        {"args": [17], "currency": "EUR"},
        datetime(2025, 3, 14, 9, 26, 54, 0, UTC),
    )
    assert (declined.status, declined.error) == ("failed", "CardDeclined: expired")
    assert (revoked.status, revoked.attempts[0].logs[0].message) == (
        "cancelled",
        '{"periodic_task_name":"daily report"}',
    )
    assert app.jobs.list(tag="source:0b9e1c33-41d7-4c55-8f0e-6d2a7b8c9d02") == [declined]
    app.archive.run(policy=AT_ONCE)
    assert app.jobs.import_file("in.csv", queue="celery").already_present == 3


def rewritten(text, **dialect):
    with open("scratch", "w", newline="") as file:
        csv.writer(file, **dialect).writerows(csv.reader(text.splitlines(keepends=True)))
    return Path("scratch").read_bytes()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: rewritten(text, delimiter=";"),
        lambda text: rewritten(text, delimiter="\t", quoting=csv.QUOTE_ALL),
        lambda text: "\ufeff" + text,
        lambda text: "Task results, March\n\n" + text + "\n,,,\n",
        lambda text: text.replace("task_id,task_name", "Task ID,TASK NAME").replace("SUCCESS", "Success "),
        lambda text: (
            text.replace("2025-03-14 ", "14/03/2025 ").replace("2025-03-15 ", "15 Mar 2025 ").replace("+00", "")
        ),
        lambda text: text.replace("2025-03-16 02:00:00+00", "1742090400"),
    ],
    ids=["semicolons", "tabs", "bom", "title", "case", "dates", "unix"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(make_app, save):
    assert imported(make_app("sqlite:///a.db"), save(CELERY)) == imported(make_app("sqlite:///b.db"), CELERY)


def test_the_minimum_of_columns_under_other_names_and_dumpdata(sqlite_app):
    options = {"columns": {"id": "Ref", "finished_at": "When"}, "date_order": "dmy"}
    [job] = imported(sqlite_app, "Ref,task,status,When\n7,pay,ok,01/02/2025\n8,pay,PENDING,\n", **options)
    assert (job.queue, job.finished_at.month, job.tags) == ("imported", 2, ["source:7"])
    fields = {"task_id": "a", "task_name": None, "status": "SUCCESS", "date_done": "2025-04-01T10:00:00.123Z"}
    dumped = json.dumps({"model": "django_celery_results.taskresult", "pk": 1, "fields": fields})
    assert imported(sqlite_app, f"\n{dumped}\r\n", "in.jsonl")[1].task == "unknown"


GOOD = "id,task,status,finished_at\n" + "".join(f"{n},t,completed,2025-01-01\n" for n in range(1500))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("in.csv", GOOD + "x,t,compleet,2025-01-01\n", "line 1502: Unknown status 'compleet'"),
        ("in.csv", GOOD + "x,t,dead,01/02/2025\n", "line 1502: .*--date-order"),
        ("in.csv", GOOD + "Total,1500,,\n", "line 1502: A row needs its status"),
        ("in.csv", GOOD + "x,t,dead,\n", "line 1502: .*finished_at"),
        ("in.csv", GOOD + "x,t,dead\n", "line 1502 has 3 values"),
        ("in.csv", GOOD + 'x,"t,dead,2025-01-01\n', "line 1502 is not valid CSV"),
        ("in.csv", GOOD + "1499,t,dead,2025-01-01\n", "line 1502: An earlier row has the same id"),
        ("in.csv", GOOD + "0,t,dead,2025-01-01\n", r"line 1502: An earlier row has the same id.*\(line 2\)"),
        ("in.csv", GOOD + "1.23457E+18,t,dead,2025-01-01\n", "rounded by a spreadsheet"),
        ("in.csv", GOOD.encode() + b"x,caf\xe9,dead,2025-01-01\n", "line 1502 is not UTF-8"),
        ("in.csv", "id,task,status\n1,t,dead\n", r"column\(s\) finished_at"),
        ("in.csv", "", "no header"),
        (
            "in.jsonl",
            '{"id":1,"task":"t","status":"dead","finished_at":"2025-01-01"}\n{"id":',
            "line 2 is not one whole",
        ),
        ("in.parquet", "PAR1", "not a whole Parquet export"),
        ("in.xlsx", "", "must end in"),
    ],
    ids=lambda value: str(value)[-25:],
)
def test_a_bad_row_is_named_and_nothing_is_imported(sqlite_app, name, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        imported(sqlite_app, text, name)
    assert count(sqlite_app, "finished") == 0


def test_a_line_at_and_past_the_limit(sqlite_app, monkeypatch):
    line = '{"id":1,"task":"t","status":"dead","finished_at":"2025-01-01"}\n'
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", len(line))
    assert len(imported(sqlite_app, line, "in.jsonl")) == 1
    with pytest.raises(InvalidInput, match="line 1 is over the limit"):
        imported(sqlite_app, f" {line}", "in.jsonl")


def test_a_newer_export_is_refused(sqlite_app):
    add_finished(sqlite_app)
    assert (
        command("jobs export out.jsonl -u", sqlite_app.settings.url).out
        == "Exported 1 job to out.jsonl.\nIts manifest is out.jsonl.manifest.\n"
    )
    with pytest.raises(UnsupportedFormat, match="upgrade Afterwork"):
        imported(
            sqlite_app,
            Path("out.jsonl").read_text().replace('"afterwork_format":2', '"afterwork_format":3'),
            "in.jsonl",
        )


def test_a_negative_result_stays_a_number_in_csv(sqlite_app, make_app):
    add_finished(sqlite_app, 2, result=lambda n: Raw([b"-1005", b"-1.5e-7"][n]), task="-1+2")
    sqlite_app.jobs.export("out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["task"], row["result"]) for row in rows] == [("'-1+2", "-1005"), ("'-1+2", "-1.5e-7")]
    other = make_app("sqlite:///other.db")
    other.jobs.import_file("out.csv")
    assert [job.result for job in other.jobs.list()] == [-1005, -1.5e-7]
