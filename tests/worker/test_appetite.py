from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from afterwork.worker import appetite, state


def claims_of(monkeypatch, round_trip, jobs_per_second, rounds=8, stall_at=None, long_jobs=0):
    """The sizes of the claims of a worker that finishes each before it asks again."""
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(appetite, "time", clock)
    monkeypatch.setattr(state, "time", clock)
    held = state.WorkerState()
    hunger, sizes = appetite.Appetite(SimpleNamespace(round_trip=round_trip), held, 20), []
    for number in range(rounds):
        sizes.append(hunger.wanted(0))
        clock.now += 6 * round_trip
        held.add(SimpleNamespace(token=1, jobs={}, size=0), [], {}, False)
        if number == stall_at:
            clock.now += 0.2
            held.give_back(Mock())
            held.running.update(range(long_jobs))
            hunger.wanted(0)
            held.running.clear()
        else:
            clock.now += sizes[-1] / jobs_per_second
            held.quick_finishes += sizes[-1]
        held.finish(None, None)
        held.outbox.clear()
    return sizes


def test_a_distant_worker_soon_claims_enough_to_last_until_the_next_claim(monkeypatch):
    sizes = claims_of(monkeypatch, 0.02, 50_000)
    assert (sizes[0], sizes[4:]) == (20, [6000] * 4)


@pytest.mark.parametrize("round_trip", [0, 0.002, 0.02, 0.1])
def test_no_worker_claims_more_than_it_can_soon_start(monkeypatch, round_trip):
    assert max(claims_of(monkeypatch, round_trip, 2000, 30)) <= 20 + 2000 * 0.151


@pytest.mark.parametrize(("long_jobs", "is_modest"), [(20, True), (0, False)])
def test_after_giving_back_a_worker_starts_small_if_long_jobs_were_the_cause(monkeypatch, long_jobs, is_modest):
    sizes = claims_of(monkeypatch, 0.02, 50_000, 14, stall_at=6, long_jobs=long_jobs)
    assert (sizes[6], sizes[7] == 20, sizes[-1]) == (6000, is_modest, 6000)
