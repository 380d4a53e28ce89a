"""Runs the examples in the README and the docs, as a reader would.

Each page gets an empty folder, and its fenced blocks are taken in order:
  ```python title="x.py"    (any language with a title) is saved under that name
  ```python                 is run; the blocks of one page share their variables
  ```sh                     is run by bash, and must succeed
Blocks in any other language, such as `py`, `shell`, `toml` or `text`, are only shown.
"""

import ast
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


def test_the_payroll_example_is_its_how_to_and_prints_what_that_shows():
    example, blocks = ROOT / "examples/payroll.py", BLOCK.findall((ROOT / "docs/how-to/payroll.md").read_text())
    code, shown = ("".join(text for kind, _, text in blocks if kind == wanted) for wanted in ("python", "text"))
    assert [*map(ast.dump, ast.parse(code).body)] == [*map(ast.dump, ast.parse(example.read_text()).body[1:])]
    printed = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    shown, printed = (re.sub(r"[0-9a-f-]{36}", "ID", text).splitlines() for text in (shown, printed))
    assert printed == [
        *shown[:4],
        "Made 2027-01.xml; sending waits for approval",
        "Sent 2027-01 to the bank",
        *shown[4:],
    ]
