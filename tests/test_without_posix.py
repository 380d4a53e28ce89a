"""A Python that lacks what Windows lacks can still enqueue and read."""

import subprocess
import sys

PROGRAM = """
import asyncio, os, psutil, signal, subprocess, sys  # these choose by the platform's name, so they must come first

for name in "register_at_fork fork forkpty getuid geteuid getgid setsid setpgid killpg getpgid WNOHANG".split():
    delattr(os, name)
for name in "SIGKILL SIGHUP SIGCHLD SIGALRM SIGQUIT SIGUSR1 SIGUSR2 SIGPIPE pthread_sigmask setitimer".split():
    delattr(signal, name)
sys.modules.update(dict.fromkeys(["fcntl", "pwd", "grp", "resource", "termios"]))
for name in ("LOGNAME", "USER", "LNAME", "USERNAME"):
    os.environ.pop(name, None)

from afterwork import App
from afterwork.cli import main

app = App(sys.argv[1])
app.migrate()
task = app.task(name="work")(lambda n: None)
first, second = task.enqueue(1), asyncio.run(task.aenqueue(2))
app.jobs.cancel(first.id)
assert [app.jobs.get(job.id).status for job in (first, second)] == ["cancelled", "pending"]
main(["jobs", "list", "--format", "json", "-u", sys.argv[1]])
"""


def test_enqueueing_and_reading_need_no_fork(url):
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, url], text=True).count('"work"') == 2
