import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from afterwork import ArchivalPolicy, Conflict, InvalidInput, MissingKey, NotFound
from afterwork.model.keyring import new_key
from support import AT_ONCE, add_finished, count, folder_url, ids, passes, sql, tiers_to, wait_until

ADA = {"where": {"to": "ada@example.com"}}


def stored(app):
    rows = sql(app, "SELECT p.details, p.filter FROM afterwork_plans p")
    return repr([(details, bytes(sealed or b"")) for details, sealed in rows])


def add_secret_failure(app):
    @app.task(name="mail", encrypt=True, max_attempts=1)
    def mail(to):
        raise ValueError(to)

    mail.enqueue("ada@example.com")
    app.run_worker(drain=True)


def test_a_plan_takes_the_jobs_that_it_showed_and_only_once(app, make_app):
    work = app.task(name="work")(lambda n: None)
    shown = work.enqueue_many({"n": n} for n in range(5))
    plan = app.plans.preview("cancel", task="work", by="ada")
    assert (plan.summary, plan.by_status, plan.example_ids) == ("5 jobs would be cancelled.", {"pending": 5}, shown)
    work.enqueue_many({"n": n} for n in range(4))
    other = make_app(app.settings.url)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda one: one.plans.confirm(plan.id, by="bob"), [app, other] * 2))
    done = other.plans.confirm(plan.id)
    assert (done.summary, done.by, done.done, done.total) == ("5 jobs cancelled.", "bob", 5, 5)
    assert done.left == ["Left alone: 4 that the preview did not include."]
    assert [job.id for job in app.jobs.list(status="cancelled")] == shown
    assert [(entry.action, entry.by, entry.jobs) for entry in app.archive.history()] == [("cancel", "bob", 5)]
    assert count(app, "plan_jobs") == 0


def test_a_plan_of_several_batches_leaves_what_changed(sqlite_app):
    app = sqlite_app
    dead = add_finished(app, 2100, status="dead")
    plan = app.plans.preview("retry", status=["dead", "cancelled"])
    app.archive.run(policy=AT_ONCE)
    app.jobs.cancel(app.jobs.retry(dead[1500]).id)
    done = app.plans.confirm(plan.id)
    assert done.jobs == 2099 and "1 that had changed since the preview" in done.left[0]
    assert ids(app.jobs.list(status="cancelled")) == [dead[1500]]


def test_cancelled_and_completed_jobs_run_again_only_by_name(sqlite_app):
    app = sqlite_app
    picked = [add_finished(app, status=status)[0] for status in ("dead", "cancelled", "completed")]
    add_finished(app, status="failed")
    assert app.jobs.retry_matching(queue="default", dry_run=True).retried == 2
    plan = app.plans.preview("retry", ids=picked)
    assert plan.by_status == {"dead": 1} and "2 whose status rules it out" in plan.left[0]
    named = app.plans.preview("retry", ids=picked, status=["cancelled", "completed"])
    assert named.by_status == {"cancelled": 1, "completed": 1}
    app.plans.confirm(named.id)
    assert ids(app.jobs.list(status="pending")) == picked[1:]


def test_an_erasure_that_meets_new_jobs_says_so_and_can_be_finished(app):
    add_finished(app, 2, payload=ADA["where"])
    add_finished(app, payload=ADA["where"], queue="kept")
    hold = app.holds.add(reason="Dispute", queue="kept")
    plan = app.plans.preview("erase", **ADA)
    assert plan.summary == "2 jobs would be erased. The erasure would be incomplete."
    app.holds.release(hold.id)
    add_finished(app, payload=ADA["where"])
    done = app.plans.confirm(plan.id)
    assert (done.result.erased, done.result.unplanned, done.result.complete) == (2, 2, False)
    assert app.archive.history()[0].left == {"unplanned": 2}
    rest = app.plans.confirm(app.plans.preview_again(plan.id).id)
    assert rest.summary == "2 jobs erased. The erasure is complete."
    assert "ada@" not in stored(app) and not app.plans.get(plan.id).can_preview_again


def test_an_erasure_warns_of_an_old_file_in_a_tier_that_is_down(make_app):
    app = make_app("sqlite:///queue.db", settings=tiers_to(folder_url()))
    add_finished(app, 2, payload=lambda n: ADA["where"] if n else {})
    passes(app)
    app.jobs.cancel(app.jobs.retry(app.jobs.list(**ADA)[0].id).id)  # its old copy waits in the file
    Path("cold").rename("away")
    plan = app.plans.preview("erase", queue="default", status="cancelled")
    assert (plan.result.old_files, plan.result.complete, plan.can_confirm) == (1, False, True)
    assert "Tier t1" in plan.error and not app.plans.confirm(plan.id).result.complete
    shutil.move("away", "cold")
    rest = app.plans.confirm(app.plans.preview_again(plan.id).id)
    assert (rest.jobs, rest.result.old_files, rest.result.complete) == (0, 0, True)


def test_an_erasure_ends_the_plans_that_name_what_it_erased(sqlite_app):
    app = sqlite_app
    add_finished(app, status="dead", payload=ADA["where"], tags=("user:7",))
    add_finished(app, status="dead", payload={"to": "bob@example.com"})
    by_value, by_job = app.plans.preview("cancel", tag="user:7"), app.plans.preview("retry", **ADA)
    other = app.plans.preview("retry", where={"to": "bob@example.com"})
    app.jobs.erase(tag="user:7")
    assert "ada@" not in stored(app) and "user:7" not in stored(app)
    for plan in (by_value, by_job):
        with pytest.raises(Conflict, match="an erasure"):
            app.plans.confirm(plan.id)
    assert app.plans.confirm(other.id).jobs == 1


def test_a_plan_holds_no_value_of_an_encrypted_job(make_app):
    app = make_app("sqlite:///queue.db", keys=new_key("k"))
    keyless = make_app("sqlite:///queue.db")
    add_secret_failure(app)
    plan = app.plans.preview("retry", **ADA)
    assert (plan.jobs, plan.filter) == (1, ADA)
    assert app.plans.get(plan.id, decrypt=False).filter == keyless.plans.get(plan.id).filter == {"where": ["to"]}
    with pytest.raises(MissingKey):
        keyless.plans.confirm(plan.id)

    # With no key to encrypt it, the filter is not stored at all.
    add_finished(app, payload=ADA["where"])
    bystander = add_finished(app)
    blind = keyless.plans.preview("erase", **ADA)
    assert "ada@" not in stored(app)
    done = keyless.plans.confirm(blind.id)
    assert (done.jobs, done.result.unreadable, done.result.unplanned, done.result.complete) == (1, 1, 0, False)
    assert ids(app.jobs.list(status="completed")) == bystander and "ada@" not in stored(app)
    with pytest.raises(Conflict, match="no longer has its filter"):
        keyless.plans.preview_again(blind.id)


def test_a_plan_that_has_run_shows_the_same_instants(sqlite_app):
    add_finished(sqlite_app, status="dead")
    plan = sqlite_app.plans.preview("retry", finished_after="1h ago")
    assert sqlite_app.plans.confirm(plan.id).filter == plan.filter


def test_of_two_who_both_found_a_plan_unconfirmed_only_one_runs_it(sqlite_app, monkeypatch):
    app = sqlite_app
    add_finished(app, status="dead")
    plan, write = app.plans.preview("retry", status="dead"), app.context.db.write

    def overtaken(work):
        monkeypatch.setattr(app.context.db, "write", write)
        app.plans.confirm(plan.id, by="bob")
        return write(work)

    monkeypatch.setattr(app.context.db, "write", overtaken)
    done = app.plans.confirm(plan.id, by="ada")
    assert (done.summary, done.by) == ("1 job retried.", "bob")


def test_an_erasure_that_runs_for_over_an_hour_keeps_its_jobs(sqlite_app):
    app = sqlite_app
    add_finished(app, payload=ADA["where"])
    work = app.plans.begin_confirmed(app.plans.preview("erase", **ADA).id)
    app.clock.advance("61m")
    sql(app, f"UPDATE afterwork_plans SET alive_until = {app.clock.micros() + 10**9}")
    passes(app)
    work.run()
    assert app.plans.get(work.id).summary == "1 job erased. The erasure is complete."


def test_a_plan_expires(sqlite_app):
    app = sqlite_app
    add_finished(app, status="dead", payload=ADA["where"])
    plan = app.plans.preview("retry", **ADA)
    app.clock.advance("61m")
    with pytest.raises(Conflict, match="expired"):
        app.plans.confirm(plan.id)
    passes(app)
    assert "ada@" not in stored(app) and count(app, "plan_jobs") == 0
    app.clock.advance("7d")
    with pytest.raises(NotFound):
        app.plans.get(plan.id)
    passes(app)
    assert count(app, "plans") == 0


def test_any_process_sees_progress_and_then_that_the_work_has_stopped(sqlite_app, make_app):
    app, other = sqlite_app, make_app(sqlite_app.settings.url)
    add_finished(app, 1001, status="dead")
    plan, seen = app.plans.preview("retry", status="dead"), threading.Event()

    def stop(done, total):
        seen.wait()
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as thread:
        thread.submit(app.plans.confirm, plan.id, on_progress=stop)
        try:
            wait_until(
                lambda: [one.summary for one in other.plans.list(running=True)] == ["1,000 of 1,001 jobs so far."]
            )
        finally:
            seen.set()
    assert other.plans.get(plan.id).summary == "It did not end; at least 1,000 of 1,001 jobs were done."
    rest = other.plans.preview_again(plan.id)
    app.plans.begin_confirmed(rest.id)  # and its process is killed
    assert other.plans.get(rest.id).state == "running"
    other.clock.advance("21s")
    stopped = other.plans.get(rest.id)
    assert (stopped.state, stopped.can_preview_again, rest.jobs) == ("failed", True, 1) and "stopped" in stopped.error


def test_a_purge_and_an_archival_take_no_more_than_they_showed(sqlite_app):
    app = sqlite_app
    add_finished(app, 2, ago="2h", tags=lambda n: (f"user:{n}",))
    add_finished(app, ago="50m")
    plan = app.plans.preview("archive", policy=ArchivalPolicy(archive_after="1h"))
    app.clock.advance("20m")
    assert app.plans.confirm(plan.id).summary == "2 jobs archived."

    app.archive.run(policy=AT_ONCE)
    app.archive.set_floor("80m")
    hold = app.holds.add(reason="Dispute", tag="user:0")
    app.clock.advance("7m")
    first, second = (app.plans.preview("purge", older_than="6m", reason="Tidy") for _ in range(2))
    assert (first.jobs, first.options["older_than"]) == (1, "6 minutes")
    app.clock.advance("20m")  # the floor no longer keeps the third job
    assert app.plans.confirm(first.id).jobs == 1 and app.archive.history()[0].reason == "Tidy"
    app.holds.release(hold.id)
    with pytest.raises(Conflict, match="hold was released"):
        app.plans.confirm(second.id)

    app.archive.set_floor("2h")
    third = app.plans.preview("purge", older_than="0s")
    app.archive.set_floor("0s")
    with pytest.raises(Conflict, match="floor was lowered"):
        app.plans.confirm(third.id)


def test_a_purge_and_an_archival_show_their_statuses_and_some_jobs(app):
    done, dead = add_finished(app, 8), add_finished(app, 2, status="dead", tags=lambda n: (f"user:{n}",))
    plan = app.plans.preview("archive", policy=AT_ONCE)
    assert plan.by_status == {"completed": 8, "dead": 2} and len(plan.example_ids) == 6
    assert {*map(str, plan.example_ids)} <= {*done, *dead}
    app.plans.confirm(plan.id)
    app.holds.add(reason="Dispute", tag="user:0")
    plan = app.plans.preview("purge", older_than="0s")
    assert plan.by_status == {"completed": 8, "dead": 1}
    examples = {*map(str, plan.example_ids)}
    assert examples - {*done} == {dead[1]} and len(examples) >= 5


def test_a_purge_takes_no_other_jobs_in_place_of_those_it_showed(sqlite_app):
    app = sqlite_app
    add_finished(app, queue="shown")
    add_finished(app, queue="kept")
    app.archive.run(policy=AT_ONCE)
    app.archive.set_floor("1d", queue="kept")
    plan = app.plans.preview("purge", older_than="0s")
    app.holds.add(reason="Dispute", queue="shown")
    app.archive.set_floor("0s", queue="kept")
    with pytest.raises(Conflict, match="floor was lowered"):
        app.plans.confirm(plan.id)
    assert app.jobs.count() == 2


def test_a_purge_stops_when_a_hold_is_released_under_it(sqlite_app):
    app = sqlite_app
    add_finished(app, 2, tags=lambda n: (f"user:{n}",))
    app.archive.run(policy=AT_ONCE)
    hold = app.holds.add(reason="Dispute", tag="user:0")
    work = app.plans.begin_confirmed(app.plans.preview("purge", older_than="0s").id)
    app.holds.release(hold.id)
    with pytest.raises(Conflict, match="hold was released"):
        work.run()
    assert app.jobs.count(tag="user:0") == 1


def test_a_purge_is_refused_if_a_tier_that_is_back_has_more(make_app):
    app = make_app("sqlite:///queue.db", settings=tiers_to(folder_url()))
    add_finished(app, 2, tags=lambda n: (f"user:{n}",))
    passes(app)
    add_finished(app)
    app.archive.run(policy=AT_ONCE)
    app.holds.add(reason="Dispute", tag="user:0")
    Path("cold").rename("away")
    plan = app.plans.preview("purge", older_than="0s")
    shutil.move("away", "cold")
    with pytest.raises(Conflict, match="now purge 2 jobs, not 1"):
        app.plans.confirm(plan.id)


def test_an_archival_is_refused_if_the_policy_would_now_take_more(sqlite_app):
    app = sqlite_app
    add_finished(app, ago="40d")
    add_finished(app)
    plan = app.plans.preview("archive")
    app.archive.set_policy(AT_ONCE)
    with pytest.raises(Conflict, match="policy has changed"):
        app.plans.confirm(plan.id)


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("has_key", [False, True])
def test_an_unfinished_erasure_keeps_a_name_beyond_an_hour_only_encrypted(make_app, has_key, killed):
    app = make_app("sqlite:///queue.db", **{"keys": new_key("k")} if has_key else {})
    add_finished(app, payload=ADA["where"])
    app.holds.add(reason="Dispute", queue="default")
    plan = app.plans.preview("erase", **ADA)
    (app.plans.begin_confirmed if killed else app.plans.confirm)(plan.id)
    app.clock.advance("61m")
    passes(app)
    later = app.plans.get(plan.id)
    assert "ada@" not in stored(app) and later.can_preview_again == has_key
    assert any("run the erasure again" in line for line in later.left) != has_key


@pytest.mark.parametrize(
    ("kind", "asked"),
    [
        ("drop", {}),
        ("erase", {}),
        ("purge", {"tag": "x"}),
        ("retry", {"ids": []}),
        ("retry", {"task": "x", "rate": "?"}),
    ],
)
def test_a_wrong_request_stores_nothing(sqlite_app, kind, asked):
    with pytest.raises(InvalidInput):
        sqlite_app.plans.preview(kind, **asked)
    assert sqlite_app.plans.list() == []
