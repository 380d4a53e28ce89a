"""Commands that take several ids, and tables that are cut short."""

import pytest

from afterwork import InvalidInput
from afterwork.cli import output
from support import AT_ONCE, add_finished, command

ABSENT = "01890000-0000-7000-8000-000000000000"


@pytest.mark.parametrize("words", ["jobs retry", "jobs cancel", "archive restore"])
def test_one_bad_id_neither_stops_nor_hides_the_changes_to_the_others(sqlite_app, words):
    ids = add_finished(sqlite_app, 3, status="dead")
    sqlite_app.archive.run(policy=AT_ONCE)
    if words == "jobs cancel":
        sqlite_app.jobs.retry_matching(status="dead")
    run = command(words, ids[0], ABSENT, ids[1], ids[0], "-u", sqlite_app.settings.url)
    assert (run.code, run.out.count(ids[0]), run.out.count(ids[1])) == (1, 1, 1)
    assert run.err.count("Error:") == 1 and ABSENT in run.err
    # Several ids always give a list, however many of them were good.
    [changed] = command(words, ABSENT, ids[2], "--format", "json", "-u", sqlite_app.settings.url).json
    assert changed["id"] == ids[2]
    assert sqlite_app.jobs.count(status="cancelled" if words == "jobs cancel" else "pending") == 3


@pytest.mark.parametrize(
    "words", ["jobs list", "archive list", "batches list", "schedules list", "plans list", "archive history", "logs"]
)
def test_a_table_that_is_cut_short_says_so(sqlite_app, monkeypatch, words):
    monkeypatch.setattr(output, "TABLE_LIMIT", 2)
    task = sqlite_app.task(name="work")(lambda: None)
    add_finished(sqlite_app, 3)
    sqlite_app.archive.run(policy=AT_ONCE)
    for name in "abc":
        sqlite_app.schedules.create(task, "@daily", name=name)
        sqlite_app.plans.preview("retry", queue=name)
        sqlite_app.monitor.log("info", "api", name)
        with sqlite_app.batch(name):
            pass
    line = f"{words} -u {sqlite_app.settings.url}"
    cut, asked = command(line), command(line, "--limit", 3)
    assert (len(cut.out.splitlines()), len(asked.out.splitlines())) == (1 + 2, 1 + 3)
    assert "Only the first 2 are shown" in cut.err and not asked.err
    assert len(command(line, "--format", "json").json) >= 3


def test_logs_as_json_are_all_of_them(sqlite_app, monkeypatch):
    monkeypatch.setattr("afterwork.cli.operations._LOGS_PER_READ", 50)
    for n in range(101):
        sqlite_app.context.log.note(20, "api", f"line {n}")
    sqlite_app.context.log.flush()
    for limit, lines in (("", 101), ("--limit 100", 100), ("--limit 0", 0)):
        found = command(f"logs --source api --format json {limit} -u", sqlite_app.settings.url).json
        assert [line["message"] for line in found] == [f"line {100 - n}" for n in range(lines)]


def test_ctrl_c_does_not_hide_the_changes_so_far(sqlite_app, monkeypatch):
    first, second = add_finished(sqlite_app, 2, status="dead")
    jobs = type(sqlite_app.jobs)

    def interrupted(self, job_id, retry=jobs.retry, **options):
        if job_id == second:
            raise KeyboardInterrupt
        return retry(self, job_id, **options)

    monkeypatch.setattr(jobs, "retry", interrupted)
    run = command("jobs retry", first, second, "-u", sqlite_app.settings.url)
    assert run.code != 0 and run.out == f"Job {first} will run again.\n"


@pytest.mark.parametrize("limit", [-1, "3"])
def test_a_bad_limit_of_schedules_is_refused(sqlite_app, limit):
    with pytest.raises(InvalidInput, match="limit must be a whole number"):
        sqlite_app.schedules.list("active", limit=limit)
