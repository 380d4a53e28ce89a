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
