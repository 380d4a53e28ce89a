"""Batches, dependencies and keys against a small model. Each start is checked as it happens, and none may be missing.

Jobs overlap because a running job drains the queue itself.
"""

import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from afterwork import Conflict, Fail, Limit, Retry, current_job
from support import AT_ONCE, other_session, run_inline, side_rows

LIMITS = {"plain": None, "ordered": Limit("o", ordered=True), "one": Limit("1", concurrency=1)}
LIMITS["two"] = Limit("2", concurrency=2)
ROOM = {"ordered": 1, "one": 1, "two": 2, "debounced": 1}
# In hours. Fractions keep the model clear of the real time that passes during a step.
DELAY, DEBOUNCE = 0.5, 0.25

picks = st.integers(0, 5)
endings = st.sampled_from(["own", "own", "commit", "rollback"])
orders = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["plain", *LIMITS]),
        "does": st.sampled_from(["work", "work", "fail", "retry", "add"]),
        "queue": st.sampled_from(["a", "b"]),
        "after": st.lists(picks, max_size=2),
        "when": st.sampled_from(["completed", "finished", "failed"]),
        "extra": st.sampled_from([None, None, None, "delay", "approval"]),
    }
)


@dataclass
class Expected:
    kind: str
    does: str
    created: float
    due: float
    batch: str | None = None
    after: tuple = ()
    when: str = "completed"
    unapproved: bool = False
    status: str = "pending"
    attempts: int = 0
    value: int = 0
    archived: bool = False
    waits: bool = False
    unmet: dict = field(default_factory=dict)  # how each has ended, of those that have not completed

    @property
    def unfinished(self):
        return self.status in ("pending", "running")

    def held_by(self):
        enough = {"completed": [], "failed": ["failed"], "finished": ["failed", "unknown"]}[self.when]
        return {key for key, end in self.unmet.items() if end not in enough}


class Model:
    """The rules, with no database. `jobs` is in the order of enqueueing."""

    def __init__(self):
        self.jobs, self.purged, self.batches, self.hour = {}, {}, [], 0

    def add(self, job_id, job):
        self.jobs.pop(job_id, None)
        self.jobs[job_id] = job
        job.unmet = {key: self.outcome(key) for key in job.after if self.outcome(key) != "completed"}
        job.waits = not job.attempts
        self.release()

    def go_ahead_of_followers(self, job_id):
        order, after_it = [*self.jobs], {job_id, self.jobs[job_id].batch}
        waiting = {key: job for key, job in self.jobs.items() if job.unfinished and job.waits}
        for _ in waiting:
            after_it |= {one for key, job in waiting.items() if after_it & job.unmet.keys() for one in (key, job.batch)}
        for key in [key for key in self.of_kind("ordered") if key in after_it - {job_id}][:1]:
            order.insert(order.index(key), order.pop())
        self.jobs = {key: self.jobs[key] for key in order}

    def members(self, batch):
        return [job for job in (self.jobs | self.purged).values() if job.batch == batch]

    def outcome(self, key):
        if key in self.purged:
            return "unknown"
        ends = [job.status for job in (self.members(key) if key in self.batches else [self.jobs[key]])]
        return None if {"pending", "running"} & {*ends} else "failed" if {*ends} - {"completed"} else "completed"

    def set_status(self, job_id, status):
        self.jobs[job_id].status = status
        for other in self.jobs.values():
            for key in {job_id, self.jobs[job_id].batch} & other.unmet.keys():
                other.unmet[key] = self.outcome(key)
            other.unmet = {key: end for key, end in other.unmet.items() if end != "completed"}
        self.release()

    def release(self):
        for job in self.jobs.values():
            job.waits &= bool(job.unapproved or job.held_by() or (job.when == "failed" and not job.unmet))

    def cancel_needless(self):
        for job_id, job in self.jobs.items():
            if job.unfinished and job.waits and job.when == "failed" and not job.unmet:
                self.set_status(job_id, "cancelled")
                return self.cancel_needless()

    def of_kind(self, kind):
        return {job_id: job for job_id, job in self.jobs.items() if job.kind == kind and job.unfinished}

    def may_start(self, job_id):
        job = self.jobs[job_id]
        in_key = self.of_kind(job.kind)
        full = job.kind in ROOM and sum(one.status == "running" for one in in_key.values()) >= ROOM[job.kind]
        behind = job.kind == "ordered" and next(iter(in_key), None) != job_id
        return job.status == "pending" and job.due <= self.hour and not (job.waits or full or behind)


class Waiting(RuleBasedStateMachine):
    def __init__(self, app):
        super().__init__()
        self.app, self.model, self.overlaps, self.value, self.broken = app, Model(), [], 0, []
        self.tasks = {kind: app.task(name=kind, limit=limit)(self.run) for kind, limit in LIMITS.items()}
        self.debounced = app.task(name="debounced", unique_key="d", debounce=f"{DEBOUNCE}h")(self.run)

    def teardown(self):
        self.app.close()

    def run(self, value=0):
        model, job_id = self.model, str(current_job().id)
        try:
            assert model.may_start(job_id) and value == model.jobs[job_id].value, model.jobs[job_id]
            job = model.jobs[job_id]
            job.status, job.attempts = "running", job.attempts + 1
            if job.does == "add" and job.batch:
                member = self.tasks[job.kind].using(batch=job.batch).enqueue()
                model.add(str(member.id), Expected(job.kind, "work", model.hour, 0, job.batch))
            if job.kind == "debounced" and self.overlaps:
                self.debounce("own")
            if self.overlaps:
                self.drain(self.overlaps.pop())
        except Exception as error:  # the product would take it for the job's own
            self.broken.append(error)
            return
        first = job.does if job.attempts == 1 else "work"
        model.set_status(job_id, {"fail": "failed", "retry": "pending"}.get(first, "completed"))
        model.cancel_needless()
        if first == "retry":
            job.due = model.hour + DELAY
            raise Retry(after=f"{DELAY}h")
        if first == "fail":
            raise Fail("planned")

    def drain(self, hours):
        self.wait(hours)
        self.model.cancel_needless()
        run_inline(self.app)
        for error in self.broken:
            raise error
        assert [job for job_id, job in self.model.jobs.items() if self.model.may_start(job_id)] == []

    def pick(self, place, wanted=lambda job: True, batches=False):
        """Counted from the newest, so that jobs are often tied to each other."""
        found = [job_id for job_id, job in self.model.jobs.items() if wanted(job)]
        # The summary of a batch may go with its jobs.
        whole = [key for key in self.model.batches if all(job.batch != key for job in self.model.purged.values())]
        found = sorted(found + whole if batches else found, reverse=True)
        return found[place % len(found) :][:1] if found else []

    @contextmanager
    def transaction(self, ending):
        with nullcontext() if ending == "own" else other_session(self.app) as session:
            yield {"connection": session} if session else {}
            if ending == "commit":
                session.commit()

    def place(self, order, after, **options):
        hour, delayed, unapproved = self.model.hour, order["extra"] == "delay", order["extra"] == "approval"
        options |= {"after": after, "when": order["when"]} if after else {}
        options |= {"delay": f"{DELAY}h"} if delayed else {}
        job = self.tasks[order["kind"]].using(queue=order["queue"], needs_approval=unapproved, **options).enqueue()
        ties = options.get("batch"), tuple(after), options.get("when", "completed"), unapproved
        return str(job.id), Expected(order["kind"], order["does"], hour, hour + DELAY * delayed, *ties)

    def targets(self, order):
        return sorted({key for place in order["after"] for key in self.pick(place, batches=True)})

    @initialize(members=st.lists(orders, min_size=2, max_size=4), follow_up=orders)
    def begin_with_a_batch(self, members, follow_up):
        self.batch(members, follow_up, "own")

    @rule(some=st.lists(orders, min_size=1, max_size=3), ending=endings)
    def enqueue(self, some, ending):
        for order in some:
            with self.transaction(ending) as connection:
                placed = self.place(order, self.targets(order), **connection)
            if ending != "rollback":
                self.model.add(*placed)

    @rule(members=st.lists(orders, max_size=4), follow_up=orders, ending=endings)
    def batch(self, members, follow_up, ending):
        with self.transaction(ending) as connection, self.app.batch("run", **connection) as block:
            key, placed = str(block.id), []
            for order in members:
                placed.append(self.place(order, [one for one, _ in placed[-1:] if order["after"]], batch=key))
            placed.append(self.place(follow_up, [key]))
        if ending != "rollback":
            self.model.batches.append(key)
            for one in placed:
                self.model.add(*one)

    @rule(ending=endings)
    def debounce(self, ending):
        model, self.value = self.model, self.value + 1
        with self.transaction(ending) as connection:
            job_id = str(self.debounced.using(**connection).enqueue(self.value).id)
        if ending == "rollback":
            return
        holders = model.of_kind("debounced")
        if unstarted := [key for key, job in holders.items() if not job.attempts]:
            assert job_id == max(unstarted)
        else:
            assert job_id not in model.jobs
            does, when = "retry" if self.value % 3 == 1 else "work", "finished" if holders else "completed"
            model.add(job_id, Expected("debounced", does, model.hour, 0, after=tuple(holders), when=when))
        job = model.jobs[job_id]
        job.value, job.due = self.value, max(job.due, min(model.hour + DEBOUNCE, job.created + 10 * DEBOUNCE))

    @rule(hours=st.integers(0, 1), overlaps=st.lists(st.integers(0, 1), max_size=4))
    def run_jobs(self, hours, overlaps):
        self.overlaps = list(overlaps)
        self.drain(hours)
        self.overlaps = []

    @rule(kind=st.sampled_from(["ordered", "one", "two"]), queues=st.text("ab", min_size=3, max_size=4))
    def crowd_a_key(self, kind, queues):
        order = {"kind": kind, "does": "work", "after": [], "extra": None}
        self.enqueue([order | {"queue": queue} for queue in queues], "own")
        self.run_jobs(0, [0] * 4)

    def wait(self, hours):
        self.app.clock.advance(f"{hours}h")
        self.model.hour += hours

    @rule()
    def let_a_worker_look(self):
        """It serves another queue, so it only settles what new jobs wait for."""
        run_inline(self.app, "other")
        self.model.cancel_needless()
        for job in self.app.jobs.find(status="pending"):
            expected = self.model.jobs[str(job.id)]
            shown = {str(wait.id or wait.kind): bool(wait.outcome) for wait in job.waiting_for if wait.kind != "key"}
            held = {key: bool(expected.unmet[key]) for key in expected.held_by() if expected.waits}
            assert shown == held | ({"approval": False} if expected.unapproved else {})

    @rule(place=picks)
    def approve(self, place):
        for job_id in self.pick(place, lambda job: job.unfinished and job.unapproved):
            self.app.jobs.approve(job_id, by="ada")
            self.model.jobs[job_id].unapproved = False
            self.model.release()
            self.let_a_worker_look()

    @rule(place=picks)
    def cancel(self, place):
        for job_id in self.pick(place, lambda job: job.unfinished):
            self.app.jobs.cancel(job_id)
            self.model.set_status(job_id, "cancelled")

    @rule(place=picks)
    def cancel_batch(self, place):
        for member in self.pick(place, lambda job: job.unfinished and job.batch):
            batch = self.model.jobs[member].batch
            going = [job_id for job_id, job in self.model.jobs.items() if job.batch == batch and job.unfinished]
            assert self.app.batches.cancel(batch).cancelled == len(going)
            for job_id in going:
                self.model.set_status(job_id, "cancelled")

    @rule(place=picks, completed=st.booleans())
    def retry(self, place, completed):
        # An end that is taken back before any worker has seen it may or may not release a job.
        self.let_a_worker_look()
        for job_id in self.pick(place, lambda job: not job.unfinished and (completed or job.status != "completed")):
            job = self.model.jobs[job_id]
            if job.kind == "debounced" and self.model.of_kind("debounced"):
                with pytest.raises(Conflict, match="unique key"):
                    self.app.jobs.retry(job_id)
                continue
            self.app.jobs.retry(job_id)
            job.due, job.archived = self.model.hour, False
            self.model.set_status(job_id, "pending")
            self.model.add(job_id, job)
            self.model.go_ahead_of_followers(job_id)
            self.let_a_worker_look()

    @rule(place=picks)
    def cancel_and_retry(self, place):
        self.cancel(place)
        self.retry(0, completed=False)

    @rule(purge=st.booleans())
    def archive(self, purge):
        self.app.archive.run(policy=AT_ONCE)
        for job in self.model.jobs.values():
            job.archived = not job.unfinished
        if purge:
            self.let_a_worker_look()
            going = [job_id for job_id, job in self.model.jobs.items() if job.archived]
            assert self.app.archive.purge(older_than="0s").jobs_purged == len(going)
            self.model.purged |= {job_id: self.model.jobs.pop(job_id) for job_id in going}

    @invariant()
    def jobs_and_batches_are_as_expected(self):
        found = {str(job.id): job for job in self.app.jobs.find()}
        assert found.keys() == self.model.jobs.keys()
        for key, job in self.model.jobs.items():
            ties = found[key].batch_id and str(found[key].batch_id), {*map(str, found[key].depends_on)}
            assert (found[key].status, len(found[key].attempts)) == (job.status, job.attempts)
            assert ties == (job.batch, {*job.after})
        stored = {str(batch.id): batch for batch in self.app.batches.list()}
        assert {job.batch for job in self.model.jobs.values()} - {None} <= stored.keys() <= {*self.model.batches}
        for key, batch in stored.items():
            members = self.model.members(key)
            left, completed = sum(job.unfinished for job in members), sum(job.status == "completed" for job in members)
            assert (batch.total, batch.completed, batch.unfinished) == (len(members), completed, left)
            assert bool(batch.finished_at) == (not left)

    @invariant()
    def no_side_row_outlives_the_jobs(self):
        assert any(job.unfinished for job in self.model.jobs.values()) or side_rows(self.app) == {}

    @rule()
    def finish_everything(self):
        self.drain(1)
        self.app.jobs.cancel_matching(status="pending")
        for job_id in [job_id for job_id, job in self.model.jobs.items() if job.unfinished]:
            self.model.set_status(job_id, "cancelled")


def test_waiting_jobs_follow_the_model(make_app, new_database, kind):
    examples = int(os.environ.get("MODEL_EXAMPLES", 12 if kind == "sqlite" else 2))
    run_state_machine_as_test(
        lambda: Waiting(make_app(new_database(kind))), settings=settings(max_examples=examples, stateful_step_count=40)
    )
