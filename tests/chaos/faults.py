"""The harm that is done to the actors and their databases."""

import os
import random
import resource
import signal
import threading
import time
from collections import Counter
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

import servers
from afterwork import App
from backups import Backups
from support import table_locked

_DAY = 86_400


class Faults:
    def __init__(self, plan, stage, source, warm, in_time):
        self._plan, self._stage, self._source, self._warm = plan, stage, source, warm
        self._random = random.Random(plan.seed)
        self.counts = Counter()
        # In the order of their first turns.
        self._weights = {"skew_clock": 2, "deploy": 5, "lock_table": 0.5, "kill": 8, "freeze": 5}
        if isinstance(source, servers.Server):
            self._weights |= {"partition": 3, "latency": 2}
        if isinstance(source, servers.Postgres) and (not plan.only or "fail_over" in plan.only):
            self._standby = stage.enter_context(servers.Standby(source))
            self._weights["fail_over"] = 0
        self._weights |= {"cut_connections": 4, "fill_tier": 2, "lock_tier": 2, "crash": 1}
        self._weights |= {"copy": 2, "restore": 0.3}
        self.backups = Backups(plan, stage, random.Random(plan.seed), in_time)
        self._weights = {name: self._weights[name] for name in plan.only or self._weights}

    def strike(self):
        # Each kind once to begin with, so that a short run has them all.
        untried = [name for name in self._weights if name not in self.counts]
        [name] = untried[:1] or self._random.choices(list(self._weights), self._weights.values())
        getattr(self, name)()
        self.counts[name] += 1

    def kill(self):
        actor = self._pick("kill")
        self._stage.harm("kill", actor)
        actor.process.kill()

    def deploy(self):
        actor = self._pick("deploy", "work")
        self._stage.harm("deploy", actor)
        actor.process.terminate()

    def freeze(self):
        actor = self._pick("freeze")
        pid, harm = actor.process.pid, self._stage.harm("freeze", actor)
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
        self._stage.repair_in(self._any_length(), lambda: os.kill(pid, signal.SIGCONT), harm)

    def partition(self):
        """Either the requests or the replies of one actor do not arrive."""
        actor, direction = self._pick("partition"), self._random.choice(["requests", "replies"])
        actor.proxy.held.add(direction)
        self._stage.repair_in(self._any_length(), actor.proxy.held.clear, self._stage.harm("partition", actor))

    def latency(self):
        actor = self._pick("latency")
        actor.proxy.round_trip = 0.04
        self._stage.repair_in(5, lambda: setattr(actor.proxy, "round_trip", 0), self._stage.harm("latency", actor))

    def skew_clock(self):
        actor = self._pick("skew_clock")
        actor.skew(self._random.choice([_DAY, -8 * 365 * _DAY]))
        self._stage.repair_in(5, lambda: actor.skew(0), self._stage.harm("skew_clock", actor))

    def lock_table(self):
        """For long enough that every lease lapses, and is seen to."""
        harm, release = self._stage.harm("lock_table"), threading.Event()

        def hold():
            with suppress(DBAPIError), App(self._plan.url) as app, table_locked(app, "jobs"):
                release.wait()

        threading.Thread(target=hold, daemon=True).start()
        self._stage.repair_in(self._plan.lease + 5, release.set, harm)

    def fail_over(self):
        """The address that the actors use then leads to the standby."""
        harm = self._stage.harm("fail_over")
        self._source.crash()
        self._standby.promote()
        self._source = self._standby
        self._plan.url = self._source.url(self._plan.url.rpartition("/")[2])
        for actor in self._stage.actors:
            actor.proxy.target = self._source.port
        harm.ended = time.time()

    def cut_connections(self):
        server, harm = self._random.choice(self._servers()), self._stage.harm("cut_connections")
        if isinstance(server, servers.Postgres):
            self._cut(server)
        else:
            for (session,) in server.sql("SELECT id FROM information_schema.processlist WHERE db IS NOT NULL"):
                with suppress(Exception):  # it may have ended by itself
                    server.sql(f"KILL {session}")
        harm.ended = time.time()

    def crash(self):
        server, harm = self._servers()[self.counts["crash"] % len(self._servers())], self._stage.harm("crash")
        server.crash()
        server.start()
        harm.ended = time.time()

    def fill_tier(self):
        """To an archiver that may write no file over 10 kB, the Parquet folder is full."""
        actor, unlimited = self._pick("fill_tier", "archive"), resource.RLIM_INFINITY
        pid, harm = actor.process.pid, self._stage.harm("fill_tier", actor)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (10_000, unlimited))
        self._stage.repair_in(2, lambda: resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited)), harm)

    def lock_tier(self):
        def make(read_only):
            name = self._plan.warm_url.rpartition("/")[2]
            self._warm.sql(f"ALTER DATABASE {name} SET default_transaction_read_only = {read_only}")
            self._cut(self._warm)

        make(True)
        self._stage.repair_in(1, lambda: make(False), self._stage.harm("lock_tier"))

    def copy(self):
        self.backups.pass_by_a_copy()

    def restore(self):
        harm = self._stage.harm("restore")
        self.backups.restore()
        harm.began = harm.ended = time.time()

    def _cut(self, server):
        server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'afterwork'")

    def _servers(self):
        return [server for server in (self._source, self._warm) if isinstance(server, servers.Server)]

    def _pick(self, fault, role=None):
        """Unless a role is given, a worker two times in three."""
        self._stage.keep_going()
        role = role or ("work" if self.counts[fault] % 3 < 2 else None)
        return self._random.choice([actor for actor in self._stage.actors if role in (None, actor.role)])

    def _any_length(self):
        return self._plan.lease * (5 if self._plan.without_fence else self._random.uniform(1, 5))
