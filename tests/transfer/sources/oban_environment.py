"""Oban needs Python 3.12, so it gets an environment of its own, made on first use."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import missing

FOLDER = Path(__file__).parents[3] / ".venv-oban"
PINS = Path(__file__).with_name("queues") / "oban.txt"
# Taken at collection, because an installer needs the certificate authorities that each test does without.
_OUTSIDE = dict(os.environ)


def oban_python():
    python, done = FOLDER / "bin/python", FOLDER / PINS.name
    if not (python.exists() and done.exists() and done.read_text() == PINS.read_text()):
        shutil.rmtree(FOLDER, ignore_errors=True)
        install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r", PINS]
        if not any(map(_succeeds, _ways_to_make_it())):
            missing("Oban needs Python 3.12 or newer, on PATH or from pyenv, micromamba or conda.")
        if not _succeeds(install):
            missing(f"Oban could not be installed in {FOLDER}.")
        shutil.copy(PINS, done)
    return python


def _ways_to_make_it():
    pyenv = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
    found = [sys.executable] if sys.version_info >= (3, 12) else []
    for version in ("3.12", "3.13", "3.14"):
        found += [shutil.which(f"python{version}"), *glob.glob(f"{pyenv}/versions/{version}.*/bin/python")]
    yield from ([python, "-m", "venv", FOLDER] for python in found if python)
    for program in filter(shutil.which, ("micromamba", "conda")):
        yield [program, "create", "--yes", "--quiet", "-p", FOLDER, "-c", "conda-forge", "python=3.12", "pip"]


def _succeeds(command):
    return subprocess.run(command, env=_OUTSIDE).returncode == 0
