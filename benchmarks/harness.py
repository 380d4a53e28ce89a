"""Servers, contenders and the table of results."""

import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

from oban_environment import oban_python

import servers
from benchmarks.redis_server import Redis

ROOT = Path(__file__).parent.parent
SERVERS = {kind: partial(server, durable=True) for kind, server in (servers.KINDS | {"redis": Redis}).items()}
SERVERS["unsynced redis"] = partial(Redis, durable=False)


class Bench(ExitStack):
    def __init__(self, rounds, scale, kinds, jobs, changers):
        super().__init__()
        self.rounds = rounds
        self.kinds = kinds
        self.jobs, self.changers = jobs, changers
        self.size = lambda jobs: max(1000, int(jobs * scale))
        self.server = cache(lambda kind: self.enter_context(SERVERS[kind]()))

    @contextmanager
    def database(self, kind="postgresql"):
        url = self.server(kind).new_database()
        try:
            yield url
        finally:
            self.server(kind).drop_database(url)

    def medians(self, contenders):
        """Runs the contenders in turn, round after round. Each returns a mapping of figures."""
        figures = {}
        for _ in range(self.rounds):
            for name, measure in contenders.items():
                for key, value in measure().items():
                    figures.setdefault((name, key), []).append(value)
        return {key: statistics.median(values) for key, values in figures.items()}


@cache
def peers_python():
    """The same interpreter, with the peers in an environment of their own."""
    folder = ROOT / ".venv-peers"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = ["install", "--quiet", "--disable-pip-version-check", "-r", ROOT / "benchmarks/peers.txt"]
    subprocess.run([folder / "bin/pip", *install], check=True)
    return folder / "bin/python"


def start(contender, operation, url, jobs=0):
    """Each operation has a process of its own, so that no workload sits in a worker's garbage collector."""
    python = {"afterwork": lambda: sys.executable, "oban": oban_python}.get(contender, peers_python)()
    script = ROOT / f"benchmarks/contenders/run_{contender}.py"
    return subprocess.Popen([python, script, operation, url, str(jobs)], stdout=subprocess.PIPE)


def result_of(process):
    return float(process.communicate(timeout=1200)[0])


def run(*arguments):
    return result_of(start(*arguments))


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def median_seconds(work, times):
    return statistics.median(seconds(work) for _ in range(times))


def heading(title):
    print(f"\n{title}\n\n| Work | Afterwork | Beside | | Ratio | Target |\n|---|--:|---|--:|--:|--:|", flush=True)


def row(work, ours, beside, theirs, target=None, *, unit="", lower_is_better=False):
    """A ratio above 1 is in Afterwork's favour."""
    ratio = theirs / ours if lower_is_better else ours / theirs
    verdict = "" if target is None else f"{target}x" + ("" if ratio >= target else ", missed")
    print(
        f"| {work} | {number(ours)}{unit} | {beside} | {number(theirs)}{unit} | {ratio:.2f}x | {verdict} |", flush=True
    )


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
