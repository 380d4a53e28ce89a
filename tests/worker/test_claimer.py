"""The claimer by itself, one call at a time."""

from afterwork.worker import claimer
from afterwork.worker.options import WorkerOptions
from afterwork.worker.state import WorkerState


def test_a_job_that_arrives_between_whole_batches_is_claimed_before_the_claimer_rests(app, monkeypatch):
    monkeypatch.setattr(claimer, "BATCH", 10)
    monkeypatch.setattr(claimer, "_LONGEST_ROUND", 3600)
    monkeypatch.setattr(claimer.Appetite, "wanted", lambda *_: 10)
    work, state = app.task(name="work")(lambda: None), WorkerState()
    work.enqueue_many([{}] * 15)
    claiming = claimer.Claimer(app.context, state, lambda: app.parts.runnable, WorkerOptions(), "worker", lambda: None)
    assert (claiming.run_once(), state.in_hand) == (0, 10)
    work.using(queue="other").enqueue()  # the next call uses up its notification
    while not claiming.run_once():
        pass
    assert state.in_hand == 16


def test_a_rate_is_claimed_further_ahead_beside_a_backlog(app, monkeypatch):
    monkeypatch.setattr(claimer, "BATCH", 10)
    monkeypatch.setattr(claimer, "_POLL", 3600)
    monkeypatch.setattr(claimer, "_BUSY_LEAD", 5)
    monkeypatch.setattr(claimer.Appetite, "wanted", lambda *_: 10)
    work, state = app.task(name="work")(lambda: None), WorkerState()
    app.queues.limit("paced", rate="1/s")
    work.enqueue_many([{}] * 100)
    work.using(queue="paced").enqueue_many([{}] * 20)
    claiming = claimer.Claimer(app.context, state, lambda: app.parts.runnable, WorkerOptions(), "worker", lambda: None)
    for _ in range(30):
        claiming.run_once()
    assert len(state.paced) >= 4
