"""The wheel, installed outside the checkout."""

import hashlib
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
EXTRAS = (
    "psycopg",
    "pymysql",
    "pyarrow",
    "duckdb",
    "cryptography",
    "fastapi",
    "uvicorn",
    "jinja2",
    "prometheus_client",
    "django",
)


def test_the_wheel_has_every_file_and_needs_no_extra():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path().absolute()], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
        sources = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
        assert {str(path.relative_to(ROOT / "src")) for path in sources} <= set(wheel.namelist())
    Path("site/sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({EXTRAS}))")

    def afterwork(line):
        environment = os.environ | {"PYTHONPATH": "site", "TMPDIR": os.getcwd()}
        return subprocess.run(
            [sys.executable, "-m", "afterwork", *line.split()], env=environment, capture_output=True, text=True
        )

    assert f"{os.getcwd()}/site/afterwork" in afterwork("demo --jobs 2000").stdout
    Path("made.db").touch()
    for extra, line in {
        "postgres": "status -u postgres://127.0.0.1/x",
        "mysql": "status -u mysql://127.0.0.1/x",
        "parquet": "jobs export x.parquet -u sqlite:///x.db",
        "encryption": "keys new",
        "sql": "sql SELECT -u sqlite:///made.db",
        "web": "web -u sqlite:///x.db",
    }.items():
        run = afterwork(line)
        assert (run.returncode, run.stderr.count("\n")) == (2, 1) and f"afterwork[{extra}]" in run.stderr


def test_each_bundled_file_is_as_its_makers_published_it():
    bundled = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["afterwork"]["bundled"]
    assert {hashlib.sha256((ROOT / one["file"]).read_bytes()).hexdigest(): name for name, one in bundled.items()} == {
        one["sha256"]: name for name, one in bundled.items()
    }
    folder = ROOT / "src/afterwork/web/static/vendor"
    assert {path.name for path in folder.iterdir()} == {
        file for name, one in bundled.items() for file in (Path(one["file"]).name, f"{name}.LICENSE")
    }
