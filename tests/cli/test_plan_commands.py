import re

import pytest

from afterwork.model.keyring import new_key
from support import AT_ONCE, add_finished, command


@pytest.fixture
def app(make_app, monkeypatch):
    app = make_app("sqlite:///queue.db", keys=new_key("k"))
    monkeypatch.setattr("afterwork.cli.options.load_app", lambda *_: app)
    return app


def test_a_plan_is_confirmed_later_and_once(app):
    add_finished(app, 2, status="dead")
    for asked, said in (
        ("jobs retry --queue default --rate 5/s", "2 jobs retried."),
        ("jobs cancel --queue default", "2 jobs cancelled."),
        ("erase --status cancelled --redact", "2 jobs redacted. The erasure is complete."),
        ("archive purge --older-than 0s --status cancelled", "2 jobs purged."),
    ):
        app.archive.run(policy=AT_ONCE)
        to_confirm = re.search(r"afterwork (plans confirm \S+)", command(f"{asked} --plan").out)[1]
        add_finished(app, status="failed")
        for run in (command(to_confirm), command(to_confirm), command(to_confirm.replace("confirm", "show"))):
            assert (run.code, run.out.splitlines()[0]) == (0, said)
    assert [plan["kind"] for plan in command("plans list --format json").json] == ["purge", "erase", "cancel", "retry"]
    assert command("erase --queue default --plan --confirm").code == 2


def test_an_archival_is_planned_with_the_ages_that_the_command_would_use(app, make_app):
    add_finished(app, ago="8d")
    add_finished(app, status="dead", ago="2d")
    add_finished(app, status="failed", ago="8d")
    plan = command("archive run --dead-after 1d --plan --format json").json
    assert plan["by_status"] == {"completed": 1, "dead": 1} and app.archive.list() == []
    assert make_app(app.settings.url).plans.confirm(plan["id"]).summary == "2 jobs archived."
    assert command("archive run --plan --dry-run").code == 2


def test_an_incomplete_erasure_fails_and_says_how_to_finish(app):
    plan = command("erase --tag ada --plan --format json").json["id"]
    add_finished(app, tags=("ada",))
    run = command(f"plans confirm {plan}")
    assert run.code == 1 and "1 that the preview did not include" in run.out
    rest = command(re.search(r"afterwork (plans preview-again \S+)", run.out)[1], "--format", "json").json["id"]
    assert command(f"plans confirm {rest}").code == 0 and app.jobs.count() == 0


def test_commands_say_what_happened(app):
    app.task(name="pay", unique_key="one", encrypt=True)(lambda: None)
    job = command("jobs enqueue pay --format json").json["id"]
    assert command("jobs enqueue pay").out.startswith(f"Nothing was added: job {job} has the same unique key")
    [done] = add_finished(app)
    run = command("jobs cancel", done, job)
    assert (run.code, run.out, "already completed" in run.err) == (1, f"Cancelled {job}.\n", True)
    assert "already cancelled" in command("jobs cancel", job).out
    assert "It covers 2 jobs now" in command("holds add --queue default --reason Audit").out
    assert "1 job are encrypted there" in command("jobs export all.csv").err
    assert command("jobs export all.csv --plain-text").err == ""
    assert "more than 6 minutes ago" in command("archive purge --older-than 6m --dry-run").out
