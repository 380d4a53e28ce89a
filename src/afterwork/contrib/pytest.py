"""The pytest plugin: a fixture named `afterwork`."""

from collections.abc import Iterator

import pytest

from afterwork.app import App
from afterwork.loading import load_app
from afterwork.testing import Sandbox


@pytest.fixture
def afterwork_app() -> App:
    """The App under test: the one that afterwork.toml names, unless you override this fixture."""
    app = load_app()
    app.jobs.require_tasks()
    return app


@pytest.fixture
def afterwork(afterwork_app: App) -> Iterator[Sandbox]:
    """Your App on a scratch SQLite database, with a clock that can be moved."""
    with Sandbox(afterwork_app) as sandbox:
        yield sandbox
