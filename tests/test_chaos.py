"""The short form of `make chaos`."""

import json
import subprocess
from pathlib import Path

TIED = "members", "follow-ups", "tenant", "ordered", "debounced"


def chaos(processes, *arguments):
    run = processes.python(
        Path(__file__).with_name("chaos"), *arguments, "--minutes", 5, stdout=subprocess.PIPE, text=True
    )
    return run.communicate()[0], run.returncode


def test_no_job_is_lost_or_doubled_under_faults(processes, kind, server_of):
    server_of(kind), server_of("postgresql")
    printed, code = chaos(processes, kind, "--jobs", 3000, "--faults", 14)
    assert code == 0, printed
    figures = json.loads(printed)
    assert figures["broken"] == 0 and all(figures[name] for name in TIED), printed


def test_the_check_fails_when_stale_workers_may_write(processes, server_of):
    server_of("postgresql")
    # Whether a frozen worker holds a job that another then runs is a matter of chance.
    options = "--jobs", 100, "--faults", 2, "--only", "freeze", "--without-fence"
    runs = (chaos(processes, "postgresql", *options, "--seed", n) for n in range(5))
    assert any(code == 1 and "BROKEN" in printed and "stays" not in printed for printed, code in runs)
