"""History that arrives for an encrypted task is encrypted like its other jobs."""

import json
from pathlib import Path

import pytest
from source_tables import OldQueue, at, numbers, take

from afterwork import MissingKey
from afterwork.model.keyring import new_key
from afterwork.store.foreign.table import ForeignTable
from samples.write import KEY

SECRETS = {"data": '{"n": 1, "iban": "secret"}', "output": '"secret"', "error": "secret", "note": "secret"}


@pytest.fixture
def old(new_database):
    return OldQueue(new_database("sqlite"))


@pytest.fixture
def encrypting(make_app, new_database):
    def make(url=None, keys=KEY, **options):
        app = make_app(url or new_database("sqlite"), keys=keys, **options)

        @app.task(name="salaries.pay", aliases=["pay"], encrypt=True)
        def pay(n: int, iban: str = ""):
            return iban

        return app

    return make


def load(app, *rows, **options):
    usual = {"id": 1, "task": "pay", "status": "failed", "created_at": at(0.25), "finished_at": at(1.5)}
    usual |= {"payload": {"n": 1, "iban": "secret"}, "result": "secret", "error": "secret", "note": "secret"}
    Path("in.jsonl").write_text("\n".join(json.dumps(usual | row) for row in rows or [{}]))
    return app.jobs.import_file("in.jsonl", **options)


def stored(app, name="out.jsonl", **options):
    app.jobs.export(name, **options)
    return Path(name).read_text()


def test_an_import_encrypts_the_jobs_of_such_a_task_alone(encrypting, url):
    app = encrypting(url)
    other = {"id": 2, "task": "ping", "payload": {"n": 2}, "result": None, "error": "down", "note": None}
    assert load(app, {}, other).imported == 2 and load(app, {}, other).already_present == 2
    [job], [plain] = app.jobs.list(where={"iban": "secret"}), app.jobs.list(task="ping")
    assert (job.encrypted, job.result, job.error, plain.encrypted) == (True, "secret", "secret", False)
    assert "secret" not in stored(app)


@pytest.mark.parametrize("action", ["copy", "move"])
def test_a_source_encrypts_them_and_joins_a_later_run(encrypting, old, url, action):
    app = encrypting(url, settings=old.settings(action))
    old.add(1, state="error", **SECRETS)
    assert take(app).taken == 1 and "secret" not in stored(app)
    old.sql("DELETE FROM old_jobs"), old.add(1, ended=at(9000), **SECRETS)
    assert take(app).updated == 1 and "secret" not in stored(app, "again.jsonl")
    [job] = app.jobs.list()
    assert (job.encrypted, [one.outcome for one in job.attempts]) == (True, ["failed", "completed"])
    assert app.archive.verify().ok


def test_a_move_that_was_cut_off_doubles_none(encrypting, old, monkeypatch):
    app = encrypting(settings=old.settings("move"))
    old.add(1, **SECRETS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ForeignTable, "delete", lambda *_, **__: 1 / 0)
        app.sources.run()
    assert (take(app).already_present, numbers(app), old.ids()) == (1, [1], [])


@pytest.mark.parametrize("dry_run", [False, True])
def test_without_a_key_nothing_is_stored_or_deleted(encrypting, old, dry_run):
    app = encrypting(keys="", settings=old.settings("move"))
    others = [{"id": n, "task": "ping"} for n in range(2, 6000)]
    with pytest.raises(MissingKey, match=r"Nothing was imported.*pay.*AFTERWORK_KEYS"):
        load(app, *others, {}, dry_run=dry_run)
    old.add(1)
    assert "AFTERWORK_KEYS" in app.sources.run(dry_run=dry_run)[0].error
    assert (app.jobs.count(), old.ids()) == (0, [1])


def test_a_program_that_lacks_the_task_keeps_its_job_encrypted(encrypting, make_app):
    load(app := encrypting("sqlite:///jobs.db"))
    with pytest.raises(MissingKey):
        load(make_app("sqlite:///jobs.db"), {"finished_at": at(9000)})
    assert load(make_app("sqlite:///jobs.db", keys=KEY), {"finished_at": at(9000)}).updated == 1
    assert [len(job.attempts) for job in app.jobs.find()] == [2] and "secret" not in stored(app)


def test_its_export_is_imported_without_the_key(encrypting):
    load(app := encrypting(), {}, {"id": 2, "task": "ping", "args": [2]})
    stored(app)
    locked = encrypting("sqlite:///other.db", keys="")
    assert (locked.jobs.import_file("out.jsonl").imported, locked.jobs.import_file("out.jsonl").imported) == (2, 0)
    assert encrypting("sqlite:///other.db").jobs.list() == app.jobs.list()


def test_an_exported_job_that_needs_another_id_still_decrypts(encrypting):
    here, there = encrypting(), encrypting()
    load(here), load(there, {"created_at": at(0.75), "finished_at": at(2.5), "payload": {"n": 2, "iban": "secret"}})
    stored(there)
    assert [here.jobs.import_file("out.jsonl").imported for _ in range(2)] == [1, 0]
    assert numbers(here) == [1, 2] and "secret" not in stored(here, "both.jsonl")


def test_an_export_in_plain_text_is_encrypted_again(encrypting):
    here, there = encrypting(), encrypting()
    job = there.tasks["salaries.pay"].enqueue(n=1, iban="secret")
    for name in ("first.jsonl", "second.jsonl"):
        there.run_worker(drain=True)
        assert "secret" in stored(there, name, plain_text=True)
        here.jobs.import_file(name)
        there.jobs.retry(job.id)
    assert len(here.jobs.get(job.id).attempts) == 2 and "secret" not in stored(here)


def test_it_runs_again_where_its_key_is(encrypting):
    load(app := encrypting("sqlite:///jobs.db"), {"payload": {"iban": "secret"}, "args": [1]})
    [job] = app.jobs.list()
    assert encrypting("sqlite:///jobs.db", keys="").jobs.retry_matching(task="pay").skipped_because == {"key": 1}
    app.jobs.retry(job.id), app.run_worker(drain=True)
    assert app.jobs.get(job.id).result == "secret" and "secret" not in stored(app)
    assert load(app, {"payload": {"iban": "secret"}, "args": [1]}).already_present == 1


@pytest.mark.parametrize("redact", [False, True])
def test_an_erased_one_does_not_come_back(encrypting, redact):
    load(app := encrypting())
    stored(app)
    app.jobs.erase(where={"iban": "secret"}, redact=redact)
    assert load(app).imported == app.jobs.import_file("out.jsonl").imported == app.jobs.count(where={"n": 1}) == 0


@pytest.mark.parametrize(
    "other",
    [{"created_at": at(0.75), "finished_at": at(2.5)}, {"finished_at": at(9000)}],
    ids=["a namesake", "a run with other arguments"],
)
def test_a_job_under_another_id_is_known_in_an_export(encrypting, other):
    here, there, other = encrypting(), encrypting(), other | {"payload": {"n": 2}}
    load(here), load(here, other), load(there, other), stored(there)
    assert (here.jobs.import_file("out.jsonl").already_present, numbers(here)) == (1, [1, 2])


def test_later_exports_are_imported_without_the_key(encrypting):
    app, locked = encrypting("sqlite:///jobs.db"), encrypting(keys="")

    def pass_on(name):
        stored(app, name)
        result = locked.jobs.import_file(name)
        return result.imported, result.updated, result.already_present

    load(app)
    assert pass_on("first.jsonl") == (1, 0, 0)
    load(app, {"finished_at": at(9000)})
    assert pass_on("joined.jsonl") == (0, 1, 0)
    app = encrypting("sqlite:///jobs.db", keys=f"{new_key('later')},{KEY}")
    assert app.archive.rekey() == 1 and pass_on("rotated.jsonl") == (0, 0, 1)
    app.jobs.retry_matching(task="pay"), app.run_worker(drain=True)
    assert pass_on("retried.jsonl") == (0, 1, 0)
    assert [(job.status, len(job.attempts)) for job in locked.jobs.find()] == [("completed", 3)]


def test_an_export_that_only_the_key_can_tell_from_a_job_here_says_so(encrypting):
    load(encrypting("sqlite:///jobs.db"))
    load(there := encrypting(), {"finished_at": at(9000), "payload": {"n": 2}}), stored(there)
    with pytest.raises(MissingKey, match="run this again"):
        encrypting("sqlite:///jobs.db", keys="").jobs.import_file("out.jsonl")
    assert encrypting("sqlite:///jobs.db").jobs.import_file("out.jsonl").imported == 1
