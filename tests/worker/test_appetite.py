from types import SimpleNamespace

import pytest

from afterwork.worker import appetite, state


def claims_of(monkeypatch, round_trip, jobs_per_second, rounds=8):
    """The sizes of the claims of a worker that finishes each before it asks again."""
    clock = SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(appetite, "time", clock)
    monkeypatch.setattr(state, "time", clock)
    held = state.WorkerState()
    hunger, sizes = appetite.Appetite(SimpleNamespace(round_trip=round_trip), held, 20), []
    for _ in range(rounds):
        sizes.append(hunger.wanted(0))
        clock.now += 6 * round_trip
        held.add(SimpleNamespace(token=1, jobs={}), [], {}, False)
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
