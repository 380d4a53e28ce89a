"""Keeps the actors running, each with a clock and a line to the database of its own."""

import math
import multiprocessing
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import actors
from proxy import Proxy

_STALL = 45  # seconds


@dataclass
class Harm:
    kind: str
    actor: "Actor | None"  # None for everyone
    began: float
    ended: float = math.inf


class Actor:
    def __init__(self, part, plan, number, proxy):
        self.role, self.proxy, self.process = part.__name__, proxy, None
        self.pids = set()  # of all its lives
        self._skew_file = plan.folder / f"skew-{number}"
        self._skew_file.write_bytes(actors.SKEW.pack(0))
        self._arguments = part, plan, proxy.url if proxy else plan.url, self._skew_file

    def start(self):
        self.process = multiprocessing.get_context("forkserver").Process(target=actors.act, args=self._arguments)
        self.process.start()
        self.pids.add(str(self.process.pid))

    def skew(self, seconds):
        with open(self._skew_file, "r+b") as file:
            file.write(actors.SKEW.pack(int(seconds * 1e9)))


class Stage(ExitStack):
    def __init__(self, plan, parts):
        super().__init__()
        multiprocessing.set_forkserver_preload(["actors", "psycopg", "pymysql", "pyarrow.parquet"])
        self.harms, self._repairs, self._folder = [], [], plan.folder
        direct = plan.url.startswith("sqlite")
        self.actors = [
            Actor(part, plan, number, None if direct else self.enter_context(Proxy(plan.url)))
            for number, part in enumerate(parts)
        ]
        self.callback(self.kill_all)

    def keep_going(self):
        for due, repair, harm in self._repairs[:]:
            if due <= time.monotonic():
                self._repairs.remove((due, repair, harm))
                with suppress(ProcessLookupError):
                    repair()
                harm.ended = time.time()
        for actor in self.actors:
            code = actor.process.exitcode if actor.process else "new"
            if code is not None and (code != 0 or actor.role != "produce"):
                self._restart(actor)

    def harm(self, kind, actor=None):
        self.harms.append(Harm(kind, actor, time.time()))
        return self.harms[-1]

    def repair_in(self, seconds, repair, harm):
        self._repairs.append((time.monotonic() + seconds, repair, harm))

    def wait(self, seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            self.keep_going()
            time.sleep(0.05)

    def settle_down(self):
        """Ends every fault, and waits for the producers to stop."""
        while self._repairs or any(one.process.exitcode != 0 for one in self.actors if one.role == "produce"):
            self.wait(0.05)

    def wait_for_jobs(self, app, in_time):
        """Ends the run if no job ends for a long time, although every fault is over."""
        left, since = None, time.monotonic()
        while (now := app.jobs.count(status=["pending", "running"])) and in_time():
            left, since = now, since if now == left else time.monotonic()
            if time.monotonic() - since > _STALL:
                for job in app.jobs.find(status=["pending", "running"], limit=10):
                    print(f"  BROKEN: {job.id} ({job.task}) stays {job.status}, and waits for {job.waiting_for}")
                raise SystemExit(f"{left} jobs never ended.")
            self.wait(0.25)

    def wait_for_passes(self, in_time):
        """Each archiver's pass shows the tiers its address, by which they know the database after a restart."""
        for path in self._folder.glob("passed-*"):
            path.unlink()
        archivers = [actor for actor in self.actors if actor.role == "archive"]
        self.keep_going()
        while not all((self._folder / f"passed-{one.process.pid}").exists() for one in archivers) and in_time():
            self.wait(0.1)

    def _restart(self, actor):
        for harm in self.harms:
            if harm.actor is actor and harm.kind in ("kill", "deploy"):
                harm.ended = min(harm.ended, time.time())
        actor.start()

    def kill_all(self):
        for actor in self.actors:
            if actor.process:
                actor.process.kill()
                actor.process.join()
