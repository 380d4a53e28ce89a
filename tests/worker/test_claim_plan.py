from afterwork.store.heads import Head
from afterwork.store.jobs import LAST_TURN, SUSPECT_TURN, TIME_BITS
from afterwork.worker.claim_plan import ClaimPlan

URGENT, USUAL, LOW = (level << TIME_BITS for level in (1, 2, 3))


def plan_of(**turns):
    plan = ClaimPlan()
    plan.restart((Head(turn, queue, False), 0) for queue, turn in turns.items())
    return plan


def test_a_claim_stops_at_the_priority_of_another_queues_job():
    plan = plan_of(low=LOW, urgent=URGENT + 9, usual=USUAL)
    steps = [plan.next_step(0) for _ in range(3)]
    assert [(step.head.queue, step.last) for step in steps] == [
        ("urgent", LOW - 1),
        ("usual", LOW + (1 << TIME_BITS) - 1),
        ("low", LAST_TURN),
    ]
    assert (plan.next_step(0), plan.next_try) == (None, float("inf"))


def test_queues_of_equal_priority_take_turns_also_across_readings():
    plan, served = plan_of(old=USUAL, new=USUAL + 1000), []
    for _ in range(2):
        served.append(step := plan.next_step(0))
        plan.note_more(step, step.head.turn + 1)
        served.append(plan.next_step(0))
        plan.restart((Head(turn, queue, False), 0) for queue, turn in {"old": USUAL, "new": USUAL + 1000}.items())
    assert [step.head.queue for step in served] == ["old", "new", "old", "new"]


def test_queues_that_come_and_go_do_not_starve_one_with_a_backlog():
    plan, served = plan_of(backlog=USUAL), []
    plan.next_step(0)
    waiting = {"backlog": USUAL, "tenant0": USUAL + 1}
    for n in range(1, 7):
        plan.restart((Head(turn, queue, False), 0) for queue, turn in waiting.items())
        served.append(queue := plan.next_step(0).head.queue)
        if queue != "backlog":
            waiting[f"tenant{n}"] = waiting.pop(queue)
    assert served == ["tenant0", "backlog", "tenant1", "backlog", "tenant3", "backlog"]


def test_it_asks_for_a_reading_before_it_passes_what_it_may_not_know():
    plan = plan_of(a=URGENT, b=URGENT + 1, c=LOW)
    plan.note_done(plan.next_step(0))  # a may still have jobs of the usual priority
    assert plan.next_step(0).head.queue == "b"
    assert (plan.next_step(0), plan.is_stale, plan.next_try) == (None, True, 0)


def test_a_resting_queue_holds_up_no_other_and_comes_back():
    plan = plan_of(limited=URGENT, other=USUAL)
    plan.note_more(plan.next_step(0), URGENT, not_before=5)
    assert (plan.next_step(1).head.queue, plan.next_step(1), plan.next_try) == ("other", None, 5)
    assert plan.next_step(5).head.queue == "limited"


def test_an_offered_head_passes_the_known_ones():
    plan = plan_of(a=USUAL, b=USUAL + 1)
    plan.offer(Head(URGENT, "b", False))
    assert [plan.next_step(0).head for _ in range(2)] == [Head(URGENT, "b", False), Head(USUAL, "a", False)]
    assert plan.next_step(0) is None


def test_one_suspect_is_claimed_alone():
    plan = plan_of(a=SUSPECT_TURN, b=SUSPECT_TURN)
    assert (plan.next_step(0).last, plan.next_step(0), plan.is_stale) == (SUSPECT_TURN, None, True)
