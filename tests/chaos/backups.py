"""Backups that are taken at random moments of a chaos run, and the two faults that start from one."""

import threading
from contextlib import suppress

from afterwork import AfterworkError, ArchivalPolicy
from support import load_backup, take_backup
from tasks import make_app


class Backups:
    def __init__(self, plan, stage, chance, in_time):
        self._plan, self._stage, self._chance, self._in_time = plan, stage, chance, in_time
        self._timers = []
        self.broken = []
        self._take()
        self._take_later()

    def pass_by_a_copy(self):
        """It has the original's tiers, and would purge everything."""
        with make_app(self._plan, f"sqlite:///{self._plan.folder}/copy.db") as copy:
            load_backup(copy, self._backup)
            copy.archive.set_policy(ArchivalPolicy(delete_after="0s"))
            result = copy.archive.run_scheduled_pass()
        if result.jobs_moved or result.jobs_purged or not any("--as-copy" in error for error in result.errors):
            self.broken.append(f"a copy was not stopped: {result}")
        self._take_later()

    def restore(self):
        """Every job reaches a tier first, so that none may be lost or run again, whatever the backup had."""
        stage, stop = self._stage, self._plan.folder / "stop"
        stop.touch()
        stage.settle_down()
        with make_app(self._plan, self._plan.url) as app:
            stage.wait_for_jobs(app, self._in_time)
            while app.jobs.count(archived=False) or "local" in app.archive.stats().by_tier:
                self._in_time()
                stage.wait(0.2)
            stage.wait_for_passes(self._in_time)
            stage.kill_all()
            for timer in self._timers:
                timer.cancel(), timer.join()
            checkpoint = app.archive.checkpoint()
            load_backup(app, self._backup)
            app.archive.run_scheduled_pass()
            problems = app.archive.reconcile().problems + app.archive.verify(against=checkpoint).problems
        self.broken += [f"after a restore: {problem}" for problem in problems]
        stop.unlink()
        for actor in stage.actors:
            actor.start()
        self._take_later()

    def _take_later(self):
        # On a thread, because a fault may have locked a table.
        self._timers.append(timer := threading.Timer(self._chance.uniform(1, 6), self._take))
        timer.daemon = True
        timer.start()

    def _take(self):
        with suppress(AfterworkError, OSError), make_app(self._plan, self._plan.url) as app:
            self._backup = take_backup(app)
