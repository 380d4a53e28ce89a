"""What gets imported, which is what the start of a command costs."""

import importlib
import pkgutil
import subprocess
import sys

import pytest
import typer

import afterwork
from afterwork import cli, public


def loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr)); {code}"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return set(run.stderr.split())


def loaded_by_command(*words):
    return loaded_by(f"sys.argv[1:] = {words!r}; from afterwork.cli import main; main()")


def test_the_list_of_commands_loads_none_of_them():
    loaded = loaded_by_command("--help")
    ours = {name for name in loaded if name.startswith("afterwork.")}
    assert ours == {"afterwork.cli", "afterwork.model", "afterwork.model.errors"}
    assert not loaded & {"sqlalchemy", "msgspec", "asyncio"}


def test_a_simple_command_loads_no_other_command_and_no_extra():
    loaded = loaded_by_command("migrate", "--database-url", "sqlite:///queue.db")
    assert "afterwork.cli.operations" in loaded
    extras = {"fastapi", "pyarrow", "psycopg", "pymysql", "django", "cryptography", "prometheus_client"}
    assert loaded & {"afterwork.cli.archive", "afterwork.web", "rich.console", *extras} == set()
    assert loaded & {"afterwork.worker.worker", "psutil"} == set()


def test_a_job_that_uses_a_public_name_finds_its_module_loaded():
    assert loaded_by("from afterwork import Retry") - loaded_by("import afterwork.app") == {"afterwork.public"}


def test_the_package_offers_the_public_names_and_no_others():
    names = {}
    exec("from afterwork import *", names)
    assert set(names) - {"__builtins__"} == set(public.__all__) <= set(dir(afterwork))
    assert afterwork.App is public.App and not hasattr(afterwork, "Worker")


def test_every_command_has_a_row():
    rows = {place for place, _ in cli.COMMANDS.values()}
    made, in_groups = {}, []
    for module in pkgutil.iter_modules(cli.__path__):
        for name, value in vars(importlib.import_module(f"afterwork.cli.{module.name}")).items():
            if isinstance(value, typer.Typer):
                in_groups += [one.callback for one in value.registered_commands]
                in_groups += [one.typer_instance for one in value.registered_groups]
            if isinstance(value, typer.Typer) or getattr(value, "__qualname__", "").endswith("add.<locals>.run"):
                made[f"{module.name}:{name}"] = value
    assert {place for place, value in made.items() if value not in in_groups} == rows


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_each_row_leads_to_its_command(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--", name, "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert f"afterwork {name}" in shown and cli.COMMANDS[name][1] in shown
