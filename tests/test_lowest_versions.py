import re
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parent.parent


def test_every_lower_bound_is_pinned_for_the_run_with_the_lowest_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [one for name, listed in project["optional-dependencies"].items() if name != "dev" for one in listed]
    pins = dict(re.findall(r"^([\w.-]+)==(.+)$", (ROOT / "constraints-lowest.txt").read_text(), re.MULTILINE))
    for requirement in map(Requirement, project["dependencies"] + extras):
        [bound] = [one.version for one in requirement.specifier if one.operator == ">="]
        assert Version(pins.get(requirement.name, "0")) == Version(bound), (
            f"constraints-lowest.txt should have {requirement.name}=={bound}"
        )
