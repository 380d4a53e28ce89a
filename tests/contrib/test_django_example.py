"""Runs examples/django_project as its README does, in real processes."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from sqlalchemy import make_url

from conftest import needs_django_on
from servers import free_port
from support import wait_until

PROJECT = Path(__file__).parents[2] / "examples" / "django_project"
TOKEN = "a-token-that-is-only-for-this-test"


@pytest.fixture
def environment(url):
    needs_django_on(url)
    url = make_url(url)
    parts = {"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port}
    database = {f"DB_{key}": str(value) for key, value in parts.items() if value}
    engine = url.drivername.replace("sqlite", "sqlite3")
    return os.environ | database | {"DB_ENGINE": engine, "PYTHONPATH": str(PROJECT), "AFTERWORK_WEB_TOKEN": TOKEN}


def python(environment, *arguments, status=0):
    run = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert run.returncode == status, run.stdout + run.stderr
    return run.stdout + run.stderr


def manage(environment, *arguments, **options):
    return python(environment, PROJECT / "manage.py", *arguments, **options)


def test_an_order_is_confirmed_and_its_result_outlives_archiving(environment, processes, url, make_app):
    manage(environment, "migrate")
    app, port = make_app(url, migrate=False), free_port()
    processes.python("-m", "uvicorn", "mysite.asgi:application", "--port", port, env=environment)
    worker = processes.python(PROJECT / "manage.py", "afterwork", "worker", "--processes", 2, env=environment)
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as site:

        def order():
            with suppress(httpx.ConnectError):
                return site.post("/orders", data={"item": "kettle"}).json()["confirmation"]

        result_id = wait_until(order)
        assert app.jobs.wait(result_id, "60s").tags == ["order:1"]
        assert [schedule.task for schedule in app.schedules.list()] == ["shop.tasks.count_orders"]
        worker.terminate()
        assert worker.wait() == 0

        admin = {"Authorization": f"Bearer {TOKEN}"}
        archival = site.post("/afterwork/api/archive/jobs", json={"policy": {"completed_after": "0s"}}, headers=admin)
        assert archival.is_success and app.jobs.get(result_id).archived
        assert site.get("/afterwork/api/archive/jobs").status_code == 401
        confirmation = site.get(f"/confirmations/{result_id}").json()
        assert confirmation == {"status": "SUCCESSFUL", "message": "Your kettle is on its way."}


def test_the_projects_own_tests_pass_and_leave_the_real_database_alone(environment, url, make_app):
    assert "Ran 2 tests" in manage(environment, "test", "shop", "--noinput")
    assert make_app(url, migrate=False).migrate(check=True)["local"] > 0


@pytest.mark.parametrize("kind", ["sqlite"])
def test_the_command_line_with_and_without_manage_py(environment):
    manage(environment, "migrate")
    job = json.loads(manage(environment, "afterwork", "jobs", "enqueue", "shop.tasks.count_orders", "--format", "json"))
    plain = environment | {"DJANGO_SETTINGS_MODULE": "mysite.settings"}
    python(plain, "-m", "afterwork", "worker", "--drain", "--app", "afterwork.contrib.django:app")
    shown = json.loads(manage(environment, "afterwork", "jobs", "show", job["id"], "--format", "json"))
    assert (shown["status"], shown["result"]) == ("completed", 0)
    assert "did you mean 'default'" in manage(environment, "afterwork", "--backend", "defualt", "status", status=2)
