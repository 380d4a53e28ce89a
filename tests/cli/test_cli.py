import csv
import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec import Raw

from support import AT_ONCE, add_finished, command

ABSENT = "01890000-0000-7000-8000-000000000000"


def run(*arguments):
    return subprocess.run([sys.executable, "-m", "afterwork", *arguments], capture_output=True, text=True)


def test_the_main_job_from_the_command_line(url):
    Path("shop.py").write_text(
        "import logging\nfrom afterwork import App\napp = App('sqlite:///unused.db')\n@app.task(backoff='0s')\n"
        "def divide(n: int):\n    logging.info('dividing')\n    return 6 / n\n"
    )
    code = ("--app", "shop:app", "-u", url)
    assert command("migrate -u", url).code == 0
    assert "did you mean 'shop.divide'" in run("jobs", "enqueue", "shop.divid", *code).stderr
    assert run("jobs", "enqueue", "shop.divide", '{"n": NaN}', *code).returncode == 2
    job_id = run("jobs", "enqueue", "shop.divide", '{"n": 0}', "--tag", "t", *code).stdout.split()[1]
    assert run("worker", "--drain", "--concurrency", "2", *code).returncode == 0
    os.environ["AFTERWORK_DATABASE_URL"] = url
    assert "Archived 0 jobs" in command("archive run").out
    assert command("archive run --dead-after-days 0 --dry-run --format json").json["jobs_archived"] == 1
    assert "Archived 1 job " in command("archive run --dead-after-days 0 --reason compliance --archived-by ada").out
    [listed] = command("archive list --queue-name default --format json").json
    assert (listed["id"], listed["archived_by"], listed["archival_reason"]) == (job_id, "ada", "compliance")
    shown = command("jobs show", job_id).out
    assert "Attempt 3: failed" in shown and "INFO dividing" in shown and "ZeroDivisionError" in shown
    assert command("archive stats --format json").json["by_tier"]["local"]["jobs_archived"] == 1
    assert "will run again" in command("archive restore", job_id).out
    assert command("jobs cancel", job_id).out == f"Cancelled {job_id}.\n"
    command("archive run --after 0s --no-compress")
    assert command("archive purge --older-than-days 0").code == 2
    assert "Would purge 1 job " in command("archive purge --older-than-days 0 --dry-run").out
    assert command("archive purge --older-than-days 0 --confirm --format json").json["jobs_purged"] == 1
    actions = [row["action"] for row in csv.DictReader(command("archive history --format csv").out.splitlines())]
    assert actions == ["purge", "archive", "cancel", "restore", "archive", "enqueue"] and not Path("unused.db").exists()


@pytest.fixture
def here(sqlite_app):
    os.environ["AFTERWORK_DATABASE_URL"] = sqlite_app.settings.url
    return sqlite_app


def test_with_no_policy_archive_run_uses_7_and_30_days_and_says_so(here):
    for status, ago in (("completed", "6d"), ("completed", "8d"), ("dead", "29d"), ("dead", "31d")):
        add_finished(here, status=status, ago=ago)
    Path("own.toml").write_text('[archive]\ncompleted_after = "1y"')
    assert command("archive run --config own.toml --format json").json["jobs_archived"] == 0
    printed = command("archive run").out
    assert "Archived 2 jobs" in printed and "COMPLETED (UTC)" in printed


@pytest.mark.parametrize(
    "line",
    [
        *("jobs list", "archive list", "archive history", "queues list", "schedules list", "holds list", "logs"),
        *("jobs list --group-by status", "archive stats", "archive explain", "archive verify", "archive pass"),
        *("archive reconcile", "archive floor 1d", "status", "migrate", "queues pause q", "queues resume q"),
        *("queues limit q --rate 5/s", "holds add --reason why", "schedules show t", "jobs export x.csv"),
    ],
)
def test_every_report_comes_as_a_table_and_as_json(here, line):
    add_finished(here, 2)
    here.archive.run(policy=AT_ONCE)
    task = here.task(name="t")(lambda: None)
    (
        task.enqueue(),
        here.schedules.create(task, "@daily"),
        here.holds.add(reason="r"),
        here.monitor.log("info", "api", "m"),
    )
    table, as_json = command(line), command(line, "--format", "json")
    assert (table.code, as_json.code) == (0, 0) and table.out.strip() and as_json.json


def test_users_text_stays_text_in_terminals_and_spreadsheets(here):
    nasty = "\x1b[2J\x9b[bold]x[/bold]\u202e"
    [job_id] = add_finished(here, status="dead", queue="=1+1", error=nasty, payload={"s": nasty})
    for line in (f"jobs show {job_id}", "jobs list --group-by error", "jobs list --format json"):
        printed = command(line).out
        assert "[bold]x[/bold]" in printed and not set(printed) & set("\x1b\x9b\u202e")
    assert command("jobs list --format json").json[0]["payload"] == {"s": nasty}
    assert next(csv.DictReader(command("jobs list --format csv").out.splitlines()))["queue"] == "'=1+1"


def test_a_table_says_when_it_stops_and_csv_has_everything(here):
    add_finished(here, 150)
    table = command("jobs list --created-after '1 March 2025'")
    assert len(table.out.splitlines()) == 101 and "first 100" in table.err and "2025-03-01 00:00:00 UTC" in table.err
    assert len(command("jobs list --format csv").out.splitlines()) == 151


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("jobs show 12", 2, "is not a job id"),
        (f"jobs show {ABSENT}", 1, "There is no job"),
        (f"archive restore {ABSENT}", 1, "There is no job"),
        (f"holds release {ABSENT}", 1, "There is no hold"),
        ("jobs list --where employee", 2, "path=value"),
        ("jobs list --queue a --queue b", 2, "one --queue"),
        ("archive run --queue a --queue b", 2, "one --queue"),
        ("archive run --compression-level 10", 2, "0 to 9"),
        ("archive run --reason whim", 2, "Unknown reason"),
        ("worker --drain", 2, "No tasks are known"),
        ("worker --app nowhere:app", 2, "no module 'nowhere'"),
        ("worker --role coordinator --lease 30", 2, "lease must be a number with a unit"),
        ("jobs list --config nowhere.toml", 2, "Cannot read"),
        ("jobs import nowhere.csv", 2, "cannot be read"),
        ("jobs export no/folder.csv", 2, "Cannot write"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_input_gets_one_sentence(here, line, code, cause):
    result = command(line)
    assert (result.code, result.out, result.err.count("\n")) == (code, "", 1) and cause in result.err


def test_long_work_shows_a_progress_bar_on_a_terminal(here):
    add_finished(here, 1500)
    reader, terminal = pty.openpty()
    arguments = [sys.executable, "-m", "afterwork", *shlex.split("archive run --after 0s --batch-size 2 --format json")]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        drawn = b""
        with suppress(OSError):
            while chunk := os.read(reader, 65536):
                drawn += chunk
        os.close(reader)
        assert b"Archiving" in drawn and b"/1500" in drawn and process.stdout.read().startswith(b"{")


def test_the_demo_and_what_it_suggests(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    printed = run("demo").stdout
    assert "Archived 10,000 jobs" in printed and "Attempt 3: failed" in printed and "Purged" in printed
    suggestions = [line.strip().removeprefix("afterwork ") for line in printed.splitlines() if "--config" in line]
    assert len(suggestions) >= 3 and all(len(command(line).out.splitlines()) > 2 for line in suggestions)


def test_a_script_in_a_package_and_its_worker_agree_on_names():
    Path("shop").mkdir()
    Path("shop/__init__.py").touch()
    script = "from afterwork import App\napp = App('sqlite:///x.db')\n@app.task\ndef f(): ...\nprint('imported')\n"
    Path("shop/tasks.py").write_text(script + "if __name__ == '__main__': f.enqueue()")
    subprocess.run([sys.executable, "shop/tasks.py"], check=True)
    run("worker", "--drain", "--app", str(Path("shop/tasks.py").absolute()))
    [job] = json.loads(run("jobs", "list", "--format", "json", "--app", "shop.tasks").stdout)
    assert (job["task"], job["status"]) == ("shop.tasks.f", "completed")
    Path("broken.py").write_text("\nimport nowhere")
    assert "broken.py:2: ModuleNotFoundError" in run("worker", "--app", "broken").stderr


def test_a_mistyped_sqlite_path_gives_no_false_assurance():
    assert command("erase --tag t --confirm -u sqlite:///typo.db").code == 2 and not Path("typo.db").exists()
    assert "made a new database" in command("jobs list -u sqlite:///typo.db").err
    assert "no job matches" in command("holds add --tag a --reason r -u sqlite:///typo.db").err


def test_an_imported_job_that_failed_shows_its_result(here):
    [kept] = add_finished(here, status="failed", result=Raw(b'{"code":"card_declined"}'))
    [plain] = add_finished(here, status="failed")
    assert "card_declined" in command("jobs show", kept).out and "Result" not in command("jobs show", plain).out
