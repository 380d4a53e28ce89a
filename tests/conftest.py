import compileall
import gc
import os
import random
import shutil
from contextlib import ExitStack
from itertools import groupby

import msgspec
import pytest
from hypothesis import HealthCheck, settings

import afterwork
import servers
from afterwork import App
from samples.load import load
from samples.write import KEY
from support import SAMPLES, Processes, folder_url, tiers_to

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The AWS SDK inside pyarrow would otherwise ask the cloud's metadata address.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", AWS_REGION="us-east-1", AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test"
)


def pytest_configure():
    gc.set_threshold(10_000)  # at the default of 700, the collector takes a tenth of the time
    # Where PYTHONDONTWRITEBYTECODE is set, every process that a test starts would compile the package again.
    compileall.compile_dir(afterwork.__path__[0], quiet=2)
    if folder := servers.memory_folder():
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", folder)


def pytest_collection_modifyitems(config, items):
    """The workers' tests mostly wait. Spread among the other files, they leave no core idle at the end of a run."""
    if hasattr(config, "workerinput"):
        groups = groupby(items, lambda item: item if item.path.parent.name == "worker" else item.path)
        groups = [list(group) for _, group in groups]
        random.Random(0).shuffle(groups)
        items[:] = [item for group in groups for item in group]


def pytest_collection_finish():
    # The collector then passes over all that was imported, and a forked child need not copy it.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, and no settings from outside."""
    monkeypatch.chdir(tmp_path)
    # PyMySQL would spend 30 ms of each of the tests' own connections on reading the public certificate authorities.
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    saved = dict(os.environ)
    for name in [name for name in saved if name.startswith("AFTERWORK_")]:
        del os.environ[name]
    yield
    for name in [name for name in os.environ if name.startswith("AFTERWORK_")]:
        del os.environ[name]
    os.environ.update({name: value for name, value in saved.items() if name.startswith("AFTERWORK_")})


def missing(what):
    """A missing program is a visible skip for users, and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(str(what))


def needs_django_on(url):
    """Django refuses a PostgreSQL that is older than it supports."""
    if url.startswith("postgresql"):
        import psycopg
        from django.db.backends.postgresql.features import DatabaseFeatures

        with psycopg.connect(url) as connection:
            if (connection.info.server_version // 10_000,) < DatabaseFeatures.minimum_database_version:
                pytest.skip("Django needs a newer PostgreSQL")


@pytest.fixture(scope="session")
def server_of():
    """Starts each kind of server once, when a test first needs it."""
    with ExitStack() as stack:
        running = {}

        def server(kind):
            if kind not in running:
                try:
                    running[kind] = stack.enter_context(servers.KINDS[kind]())
                except servers.ServerMissing as error:
                    missing(error)
            return running[kind]

        yield server


@pytest.fixture(params=list(servers.KINDS))
def kind(request):
    return request.param


@pytest.fixture
def new_database(server_of):
    made = []

    def make(kind):
        made.append((server_of(kind), server_of(kind).new_database()))
        return made[-1][1]

    yield make
    for server, url in made:
        server.drop_database(url)


@pytest.fixture
def url(kind, new_database):
    """An empty database. A test that uses it runs on all three."""
    return new_database(kind)


@pytest.fixture
def make_app(new_database):
    """Makes migrated Apps, and closes them before their databases are dropped."""
    with ExitStack() as stack:

        def make(url, migrate=True, **options):
            app = stack.enter_context(App(url, **options))
            if migrate:
                app.migrate()
            return app

        yield make


@pytest.fixture
def app(make_app, url):
    return make_app(url)


@pytest.fixture
def sqlite_app(make_app, new_database):
    """For what cannot differ between databases."""
    return make_app(new_database("sqlite"))


@pytest.fixture
def processes(new_database):
    with Processes() as started:
        yield started


@pytest.fixture
def released(kind, new_database, make_app):
    """Loads a queue that release 0.1.0 wrote, with its tiers. Gives an App on it, and what that release read."""

    def open_sample():
        folder, queue, warm = SAMPLES / f"v1-{kind}", new_database(kind), new_database(kind)
        shutil.rmtree("cold", ignore_errors=True)
        shutil.copytree(folder / "cold", "cold")
        load(queue, folder / "queue.sql"), load(warm, folder / "warm.sql")
        app = make_app(queue, migrate=False, settings=tiers_to(warm, folder_url()), keys=KEY)
        return app, msgspec.json.decode((folder / "expected.json").read_bytes())

    return open_sample
