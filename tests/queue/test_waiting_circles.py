"""Ways in which jobs could wait for each other for ever, or be lost on their way into a batch."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from afterwork import Conflict, Fail, InvalidInput, Limit, current_job
from support import other_session, run_inline, side_rows

IN_ORDER = Limit("endpoint", ordered=True)


@pytest.mark.parametrize("through", ["job", "batch", "other key"])
def test_a_retried_job_goes_ahead_of_what_waits_for_it_in_its_ordered_key(app, through):
    ran, broken = [], {"first"}

    def step(name):
        if name in broken:
            raise Fail("broken")
        ran.append(name)

    deliver, plain = app.task(name="deliver", limit=IN_ORDER)(step), app.task(name="plain")(step)
    with app.batch("run") as run:
        first = deliver.using(batch=run).enqueue("first")
        target = plain.using(after=first).enqueue("between") if through == "other key" else first
        deliver.using(after=run if through == "batch" else target).enqueue("follower")
    deliver.enqueue("later")
    run_inline(app)
    broken.clear()
    app.jobs.retry(first.id)
    run_inline(app)
    assert [name for name in ran if name != "between"] == ["first", "follower", "later"] and not side_rows(app)


def test_an_added_member_goes_ahead_of_the_follow_up_in_its_ordered_key(app):
    ran = []

    @app.task(limit=IN_ORDER)
    def deliver(name):
        ran.append(name)
        if name in ("first", "second"):
            deliver.using(batch=current_job().batch_id).enqueue(f"added by {name}")

    with app.batch("run") as run:
        deliver.using(batch=run).enqueue_many([{"name": "first"}, {"name": "second"}])
        deliver.using(after=run).enqueue("follower")
        with pytest.raises(InvalidInput, match="ordered key 'endpoint'"):
            deliver.using(batch=run).enqueue("behind its follow-up")
    deliver.enqueue("later")
    run_inline(app)
    assert ran == ["first", "second", "added by first", "added by second", "follower", "later"]


def test_an_added_member_cannot_wait_for_what_waits_for_its_batch(app):
    step, refused = app.task(name="step")(lambda: None), []

    @app.task
    def member():
        add = step.using(batch=current_job().batch_id)
        for target in (follower, second, last):
            with pytest.raises(InvalidInput, match="cannot wait"):
                add.using(after=target).enqueue()
            refused.append(target)
        with pytest.raises(InvalidInput, match="cannot wait"), app.batch("inner") as inner:
            step.using(batch=inner, after=last).enqueue()
            add.using(after=inner).enqueue()
        with app.batch("harmless") as inner:
            step.using(batch=inner).enqueue()
        add.using(after=[inner, current_job().id]).enqueue()

    with app.batch("run") as run:
        member.using(batch=run, max_attempts=1).enqueue()
    with app.batch("second") as second:
        follower = step.using(batch=second, after=run).enqueue()
    last = step.using(after=second).enqueue()
    run_inline(app)
    assert len(refused) == 3 and app.jobs.count() == app.jobs.count(status="completed") == 5


def test_nested_blocks_cannot_wait_for_each_other(sqlite_app):
    step = sqlite_app.task(name="step")(lambda: None)
    outer, inner = sqlite_app.batch("outer"), sqlite_app.batch("inner")
    with pytest.raises(InvalidInput, match="cannot wait"), outer, inner:
        step.using(batch=outer, after=inner).enqueue()
        step.using(batch=inner, after=outer).enqueue()
    assert sqlite_app.jobs.count() == 0


@pytest.mark.parametrize("kind", ["postgresql", "mysql"])
def test_a_member_that_commits_after_its_batch_was_cancelled_does_not_run(app):
    ran = []
    step = app.task(name="step")(lambda: ran.append("added"))

    @app.task
    def member():
        with other_session(app) as session:
            step.using(batch=current_job().batch_id, connection=session).enqueue()
            app.batches.cancel(run)
            session.commit()

    with app.batch("run") as run:
        member.using(batch=run).enqueue()
    run_inline(app)
    assert ran == [] and app.jobs.count(task=step, status="cancelled") == 1
    assert app.batches.get(run).finished_at and not side_rows(app)


def test_a_thread_that_the_end_of_the_block_overtakes_is_refused(sqlite_app, monkeypatch):
    step, begun, ended = sqlite_app.task(name="step")(lambda: None), threading.Event(), threading.Event()
    encode = step.arguments.encode_and_read
    monkeypatch.setattr(
        step.arguments, "encode_and_read", lambda *given: (begun.set(), ended.wait(30), encode(*given))[2]
    )
    with ThreadPoolExecutor(1) as thread:
        with sqlite_app.batch("run") as run:
            late = thread.submit(step.using(batch=run).enqueue)
            begun.wait(30)
        ended.set()
        with pytest.raises(Conflict, match="has ended"):
            late.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_cannot_add_to_its_copy_of_a_block(sqlite_app):
    step = sqlite_app.task(name="step")(lambda: None)
    with sqlite_app.batch("run") as run:
        if not (child := os.fork()):
            try:
                step.using(batch=run).enqueue()
            except Conflict as error:
                os._exit(7 if "another process" in str(error) else 1)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
