"""How long a command takes that has almost nothing to do."""

import compileall
import subprocess
import sys
from functools import partial

import afterwork
from benchmarks.harness import median_seconds


def measure(bench):
    compileall.compile_dir(afterwork.__path__[0], quiet=1)  # as an installation does
    print("\nStart-up\n\n| Command | Seconds | Target |\n|---|--:|--:|")
    _row(bench, "`afterwork --help`", "-m afterwork --help", 0.15)
    _row(bench, "`from afterwork import App`", "-m afterwork.public")
    for kind in bench.kinds:
        with bench.database(kind) as url:
            with afterwork.App(url) as app:
                app.migrate()
            for words in ("queues list", "jobs list"):
                _row(bench, f"`afterwork {words}`, {kind}", f"-m afterwork {words} -u {url}", 0.4)


def _row(bench, title, arguments, target=None):
    run = partial(subprocess.run, [sys.executable, *arguments.split()], stdout=subprocess.DEVNULL, check=True)
    took = median_seconds(run, 3 * bench.rounds)
    verdict = "" if target is None else f"{target}" + ("" if took <= target else ", missed")
    print(f"| {title} | {took:.2f} | {verdict} |", flush=True)
