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
    "words", ["jobs list", "archive list", "batches list", "schedules list", "plans list", "archive history"]
)
def test_a_table_that_is_cut_short_says_so(sqlite_app, monkeypatch, words):
    monkeypatch.setattr(output, "TABLE_LIMIT", 2)
    task = sqlite_app.task(name="work")(lambda: None)
    add_finished(sqlite_app, 3)
    sqlite_app.archive.run(policy=AT_ONCE)
    for name in "abc":
        sqlite_app.schedules.create(task, "@daily", name=name)
        sqlite_app.plans.preview("retry", queue=name)
        with sqlite_app.batch(name):
            pass
    line = f"{words} -u {sqlite_app.settings.url}"
    cut, asked = command(line), command(line, "--limit", 3)
    assert (len(cut.out.splitlines()), len(asked.out.splitlines())) == (1 + 2, 1 + 3)
    assert "Only the first 2 are shown" in cut.err and not asked.err
    assert len(command(line, "--format", "json").json) >= 3


@pytest.mark.parametrize("limit", [-1, "3"])
def test_a_bad_limit_of_schedules_is_refused(sqlite_app, limit):
    with pytest.raises(InvalidInput, match="limit must be a whole number"):
        sqlite_app.schedules.list("active", limit=limit)
