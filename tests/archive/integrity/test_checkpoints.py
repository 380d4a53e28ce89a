"""What an auditor's files go through, and what `verify` tells the auditor."""

import json
from pathlib import Path

import pytest

from afterwork import ArchivalPolicy, InvalidInput, UnsupportedFormat
from afterwork.model.checkpoint import read_checkpoint
from afterwork.model.signing import Signer, new_signing_key
from support import AT_ONCE, add_finished, command, folder_url, passes, spread_over_tiers, sql, tiers_to

KEY = new_signing_key()
PUBLIC = Signer(KEY).public_key


@pytest.fixture
def app(make_app, monkeypatch, request):
    monkeypatch.setenv("AFTERWORK_SIGNING_KEY", getattr(request, "param", KEY))
    monkeypatch.setenv("AFTERWORK_DATABASE_URL", "sqlite:///jobs.db")
    app = make_app(None)
    add_finished(app, 12)
    app.archive.run(policy=AT_ONCE)
    return app


@pytest.mark.parametrize("app", [KEY, ""], ids=["signed", "unsigned"], indirect=True)
def test_a_file_that_was_cut_short_anywhere_is_refused(app):
    app.jobs.export("all.csv")
    for text in (str(app.archive.checkpoint()), Path("all.csv.manifest").read_text()):
        for length in range(len(text) - 1):
            Path("cut.txt").write_text(text[:length])
            with pytest.raises(InvalidInput, match="not a whole checkpoint"):
                read_checkpoint("cut.txt")


def test_a_checkpoint_is_read_however_it_was_saved(app):
    text = str(checkpoint := app.archive.checkpoint())
    as_sent_over_http = json.dumps({"checkpoint": text})
    for data in (text.replace("\n", "\r").encode(), f"\ufeff{text}".encode("utf-16-be"), as_sent_over_http.encode()):
        Path("saved.txt").write_bytes(data)
        assert read_checkpoint("saved.txt") == checkpoint
    assert read_checkpoint(as_sent_over_http) == checkpoint


def test_only_a_higher_format_is_blamed_on_a_newer_release(app):
    text = str(app.archive.checkpoint())
    with pytest.raises(InvalidInput, match="not a whole checkpoint"):
        read_checkpoint(text.replace("\n", " "))
    with pytest.raises(UnsupportedFormat, match="newer release"):
        read_checkpoint(text.replace("checkpoint 1", "checkpoint 2"))


def test_one_text_may_hold_several_public_keys_but_not_none(app):
    checkpoint = app.archive.checkpoint()
    both = f"\ufeff{Signer(new_signing_key()).public_key}\r\n{PUBLIC}\n"
    assert app.archive.verify(against=checkpoint, public_key=both).ok
    for wrong in ("", "\n", KEY):
        with pytest.raises(InvalidInput, match="A public key is") as refused:
            app.archive.verify(against=checkpoint, public_key=wrong)
        assert KEY[-20:] not in str(refused.value)


def test_jobs_that_left_the_archive_to_run_again_are_listed(app):
    first, *_ = app.jobs.list()
    app.archive.restore(first.id)
    Path("c.txt").write_text(str(app.archive.checkpoint()))
    add_finished(app, 2)
    app.archive.restore(app.archive.list()[0].id, by="ada")
    assert app.jobs.retry_matching(status="completed", by="bob").retried == 12
    sql(app, "DELETE FROM afterwork_jobs")
    result = app.archive.verify(against="c.txt")
    assert (result.ok, result.destroyed) == (True, [])
    assert [(one.action, one.jobs, one.by) for one in result.revived] == [("restore", 1, "ada"), ("retry", 10, "bob")]
    assert "bob" in command("archive verify --against c.txt").out.partition("Taken out of the archive")[2]


def test_what_deadlines_destroyed_is_listed(make_app):
    settings = tiers_to("sqlite:///warm.db", folder_url()) | {"encryption": {"signing_key": KEY}}
    app = make_app("sqlite:///jobs.db", settings=settings)
    spread_over_tiers(app, lambda: [*add_finished(app, 2, ago="400d"), *add_finished(app, 3, ago="20d")])
    checkpoint = app.archive.checkpoint()
    app.archive.set_policy(ArchivalPolicy(redact_after="10d", keep_at_most="1y"), "default")
    passes(app)
    result = app.archive.verify(against=checkpoint, public_key=PUBLIC)
    assert (result.problems, result.notes, result.revived) == ([], [], [])
    assert sorted((one.action, one.jobs) for one in result.destroyed) == [("delete", 8), ("redact", 12)]


def test_a_manifest_from_before_the_ledger_was_opened_proves_nothing(released):
    app, _ = released()
    app.migrate()
    app.jobs.export("early.csv")
    app.archive.checkpoint()
    app.jobs.export("later.csv")
    assert "pins nothing" in app.archive.verify(against="early.csv.manifest").problems[0]
    assert app.archive.verify(against="later.csv.manifest").ok


def test_half_a_character_in_a_checkpoint_fails_like_any_other_change(app):
    text = str(app.archive.checkpoint()).replace("at: ", "at: \ud800")
    assert "was changed" in app.archive.verify(against=text).problems[0]


@pytest.mark.parametrize("column", ["afterwork_bodies.body", "afterwork_locators.fingerprints"])
def test_bytes_that_sql_has_turned_into_text_are_named(app, column):
    table, name = column.split(".")
    sql(app, f"UPDATE {table} SET {name} = replace({name}, 'a', 'b') || 'c'")
    assert "Segment" in app.archive.verify().problems[0]
