"""Runs the examples in the README and the docs, as a reader would.

Each page gets an empty folder, and its fenced blocks are taken in order:
  ```python title="x.py"    (any language with a title) is saved under that name
  ```python                 is run; the blocks of one page share their variables
  ```sh                     is run by bash, and must succeed
Blocks in any other language, such as `py`, `shell`, `toml` or `text`, are only shown.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def script_of(page):
    steps = []
    for language, title, code in BLOCK.findall(page.read_text()):
        if title:
            steps.append(f"pathlib.Path({title!r}).write_text({code!r}); importlib.invalidate_caches()")
        elif language == "python":
            steps.append(f"exec(compile({code!r}, {page.name!r}, 'exec'))")
        elif language == "sh":
            steps.append(f"subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
    return "\n".join(["import importlib, pathlib, subprocess", *steps]) if steps else None


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=name_of)
def test_examples_run(page):
    Path("page.py").write_text(script_of(page))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    run = subprocess.run([sys.executable, "page.py"], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_each_guarantee_names_tests_that_exist():
    defined = {name for file in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", file.read_text())}
    page = (ROOT / "docs/guarantees.md").read_text().partition("## How this is checked")[0]
    promises = [re.findall(r"`(test_\w+)`", row) for row in re.findall(r"^\| (?!Promise).*", page, re.MULTILINE)]
    assert promises and all(promises) and {name for names in promises for name in names} - defined == set()
