"""The real product against a small model of what it promises, through random sequences of everything."""

import itertools
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest.mock import patch

import duckdb
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from afterwork import AfterworkError
from support import folder_url, load_backup, passes, run_inline, take_backup, tiers_to

people, queues = st.sampled_from(["ada", "bob", "eve"]), st.sampled_from(["mail", "pay"])

# In days. Half days keep the model clear of the real time that passes during a step.
ARCHIVE_AFTER, TO_COLD, DELETE_AFTER, PAY_FLOOR = 1.5, 2.5, 8.5, 4.5


@dataclass
class Expected:
    person: str
    queue: str
    fails: bool
    status: str = "pending"
    attempts: int = 0
    finished: int | None = None
    archived: int | None = None
    redacted: bool = False


class History(RuleBasedStateMachine):
    numbers = itertools.count()

    def __init__(self, make_app, new_url):
        super().__init__()
        self.name = str(next(self.numbers))
        floors = {"pay": {"keep_at_least": f"{PAY_FLOOR}d"}}
        ages = {"archive_after": f"{ARCHIVE_AFTER}d", "delete_after": f"{DELETE_AFTER}d", "queues": floors}
        config = tiers_to(f"sqlite:///warm{self.name}.db", folder_url(self.name), batch_size=3, **ages)
        config["tiers"]["t1"]["move_after"] = f"{TO_COLD}d"
        self.app = make_app(new_url(), settings=config)
        self.task = self.app.task(name="work", max_attempts=2, backoff="0s")(lambda person, fails: 1 / (not fails))
        self.jobs, self.holds, self.erased, self.exported, self.day = {}, {}, set(), {}, 0
        self.copy = cache(lambda: make_app(new_url(), settings=config))
        self.started, self.checkpoint = self.app.clock.micros(), self.app.archive.checkpoint()
        self.gone = set()  # since the backup

    def teardown(self):
        self.app.close()
        if self.copy.cache_info().currsize:
            self.copy().close()

    def kept(self, job, redacting=False):
        under_floor = job.queue == "pay" and self.day - job.finished < PAY_FLOOR
        return (not job.redacted and job.person in self.holds) or (under_floor and not redacting)

    def destroy(self, chosen):
        gone = [job_id for job_id, job in self.jobs.items() if chosen(job) and not self.kept(job)]
        self.gone.update(gone)
        return len([self.jobs.pop(job_id) for job_id in gone])

    def archive_due(self):
        due = [job for job in self.jobs.values() if job.finished is not None and job.archived is None]
        for job in (due := [job for job in due if self.day - job.finished > ARCHIVE_AFTER]):
            job.archived = self.day
        return len(due)

    @initialize()
    def begin_with_history_in_every_tier(self):
        for days in (2, 3):
            self.enqueue([("ada", False), ("bob", False), ("eve", True)], "mail")
            self.enqueue([("ada", True), ("bob", False)], "pay")
            self.run_jobs(days)
            self.scheduled_pass()
        self.export("jsonl")
        self.back_up()

    @rule(calls=st.lists(st.tuples(people, st.booleans()), min_size=1, max_size=5), queue=queues)
    def enqueue(self, calls, queue):
        ids = self.task.using(queue=queue).enqueue_many({"person": person, "fails": fails} for person, fails in calls)
        self.jobs |= {
            job_id: Expected(person, queue, fails) for job_id, (person, fails) in zip(ids, calls, strict=True)
        }

    @rule(then_wait=st.integers(0, 4))
    def run_jobs(self, then_wait):
        run_inline(self.app)
        for job in self.jobs.values():
            if job.status == "pending":
                job.status, job.finished = "dead" if job.fails else "completed", self.day
                job.attempts += 1 + job.fails
        self.app.clock.advance(f"{then_wait}d")
        self.day += then_wait

    @rule()
    def archive(self):
        assert self.app.archive.run().jobs_archived == self.archive_due()

    @rule()
    def scheduled_pass(self):
        result = passes(self.app)
        assert result.jobs_archived == self.archive_due()
        assert result.jobs_purged == self.destroy(
            lambda job: job.archived is not None and self.day - job.archived > DELETE_AFTER
        )
        cold = {
            str(key) for key, job in self.jobs.items() if job.archived is not None and self.day - job.archived > TO_COLD
        }
        files = duckdb.connect().execute(f"SELECT file FROM glob('{self.name}/**/*.parquet')").fetchall()
        rows = duckdb.connect().execute(f"SELECT id FROM '{self.name}/**/*.parquet'").fetchall() if files else []
        assert sorted(row[0] for row in rows) == sorted(cold)

    @rule(pick=st.integers(0, 30))
    def restore(self, pick):
        for job_id, job in sorted(self.jobs.items())[pick % max(1, len(self.jobs)) :][:1]:
            try:
                self.app.archive.restore(job_id)
            except AfterworkError:
                assert job.archived is None or job.redacted
            else:
                assert job.archived is not None and not job.redacted
                job.status, job.finished, job.archived = "pending", None, None

    @rule(person=people)
    def hold_or_release(self, person):
        if person in self.holds:
            self.app.holds.release(self.holds.pop(person))
        else:
            self.holds[person] = self.app.holds.add(where={"person": person}, reason="case").id

    @rule(person=people, redact=st.booleans())
    def erase(self, person, redact):
        matching = {key: job for key, job in self.jobs.items() if job.person == person and not job.redacted}
        going = [key for key, job in matching.items() if job.finished is not None and not self.kept(job, redact)]
        result = self.app.jobs.erase(where={"person": person}, redact=redact)
        assert (result.erased, result.complete) == (len(going), len(going) == len(matching))
        self.erased.update(going)
        self.gone.update(going)
        for key in going:
            self.jobs[key].redacted = True
            if not redact:
                del self.jobs[key]

    @rule(days=st.integers(0, 3), queue=st.none() | queues)
    def purge(self, days, queue):
        purged = self.app.archive.purge(older_than=f"{days + 0.5}d", queue=queue).jobs_purged
        old = lambda job: job.archived is not None and self.day - job.archived > days + 0.5  # noqa: E731
        assert purged == self.destroy(lambda job: old(job) and queue in (None, job.queue))

    @rule(suffix=st.sampled_from(["jsonl", "csv", "parquet"]))
    def export(self, suffix):
        self.file = f"export{self.name}.{suffix}"
        assert self.app.jobs.export(self.file) == len(self.jobs)
        self.exported = {key: Expected(**vars(job)) for key, job in self.jobs.items() if job.finished is not None}

    @rule()
    def import_last_export(self):
        new = {
            key: Expected(**vars(job))
            for key, job in self.exported.items()
            if key not in self.jobs and key not in self.erased
        }
        assert self.app.jobs.import_file(self.file).imported == len(new)
        self.jobs |= new

    @rule()
    def back_up(self):
        self.backup, self.gone = take_backup(self.app), set()
        self.backed_up = {job.id for job in self.app.jobs.find() if not job.archived or job.archived.tier == "local"}

    @rule(step=st.integers(0, 12))
    def back_up_during_a_pass(self, step):
        database, writes = self.app.context.db, itertools.count()
        write = database.write
        with patch.object(database, "write", lambda *work: (next(writes) == step and self.back_up(), write(*work))[1]):
            self.scheduled_pass()

    @rule(pass_first=st.booleans())
    def restore_the_backup(self, pass_first):
        app = self.app
        in_tiers = {job.id: job for job in app.archive.list() if job.archived.tier != "local"}
        if pass_first:
            app.queues.pause("other"), app.queues.resume("other")
            self.checkpoint = app.archive.checkpoint()
        load_backup(app, self.backup)
        if pass_first:
            self.pass_touches_no_tier(app)
        assert app.archive.reconcile(forget_missing=True).problems == []
        found = {job.id: job for job in app.jobs.find()}
        assert {key: found.get(key) for key in in_tiers} == in_tiers and self.backed_up - self.gone <= found.keys()
        assert not any(found[key].payload for key in self.erased & found.keys())
        assert {hold.id for hold in app.holds.list()} == set(self.holds.values())
        assert app.archive.verify(against=self.checkpoint).problems == []
        # What never left the database is as the backup had it, so the model goes on from there.
        self.jobs = {key: self.as_expected(job) for key, job in found.items()}

    @rule()
    def pass_by_a_copy(self):
        load_backup(copy := self.copy(), self.backup)
        copy.clock.advance("30d")
        self.pass_touches_no_tier(copy)

    def pass_touches_no_tier(self, app):
        def tiers():
            with closing(sqlite3.connect(f"warm{self.name}.db")) as warm:
                return [*warm.iterdump()], sorted(Path(self.name).rglob("*"))

        before = tiers()
        [error] = app.archive.run_scheduled_pass().errors
        assert "afterwork archive reconcile" in error and tiers() == before

    def as_expected(self, job):
        def day(at):
            return at and round((at.timestamp() - self.started / 1e6) / 86400)

        person, fails = job.payload.get("person"), job.payload.get("fails")
        times = day(job.finished_at), day(job.archived and job.archived.at)
        return Expected(person, job.queue, fails, job.status, len(job.attempts), *times, redacted=not job.payload)

    @invariant()
    def every_job_is_there_once_as_expected(self):
        found = [
            (job.id, job.queue, job.status, len(job.attempts), bool(job.archived), job.payload.get("person"))
            for job in self.app.jobs.find()
        ]
        assert found == [
            (key, job.queue, job.status, job.attempts, job.archived is not None, None if job.redacted else job.person)
            for key, job in sorted(self.jobs.items())
        ]
        assert self.app.jobs.count() == len(self.jobs)


def test_the_product_follows_the_model(make_app, new_database, kind):
    examples = int(os.environ.get("MODEL_EXAMPLES", 15 if kind == "sqlite" else 4))
    run_state_machine_as_test(
        lambda: History(make_app, lambda: new_database(kind)),
        settings=settings(max_examples=examples, stateful_step_count=30),
    )
