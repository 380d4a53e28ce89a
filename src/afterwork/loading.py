"""Finds the App that a command or a test is to work on."""

import importlib
import os
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path

from afterwork.app import App
from afterwork.config.loading import find_config, read_config
from afterwork.model.errors import AfterworkError, ConfigError
from afterwork.queue.identity import module_name


def load_app(name: str | None = None, url: str | None = None, config: str | None = None) -> App:
    """The named App, else the one of AFTERWORK_APP or afterwork.toml, else one with no tasks."""
    path = find_config(config)
    in_file = next((str(value) for key, value in read_config(path).items() if key.lower() == "app"), None)
    name = name or os.environ.get("AFTERWORK_APP") or in_file
    if not name:
        return App(url, config=config)
    # The module makes its App while it is imported, and only the environment can reach that call.
    os.environ.update({"AFTERWORK_DATABASE_URL": url} if url else {})
    os.environ.update({"AFTERWORK_CONFIG": str(path)} if config else {})
    sys.path[:0] = [
        folder for folder in (os.getcwd(), str(path.parent) if path else "") if folder and folder not in sys.path
    ]
    app = _import(name)
    if url:
        app.use_database(url)
    return app


def _import(name: str) -> App:
    module, _, attribute = name.partition(":")
    if module.endswith(".py"):
        folder, module = module_name(Path(module))
        sys.path.insert(0, str(folder))
    if not all(part.isidentifier() for part in module.split(".")):
        raise ConfigError(f"The app must be named as module:attribute, not {name!r:.80}.")
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not end up in a report
            imported = importlib.import_module(module)
    except AfterworkError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise ConfigError(f"There is no module {module!r}, in the working folder or installed.") from None
        frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in frame.filename]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise ConfigError(f"Importing {module} failed{place}: {type(error).__name__}: {error}") from error
    app = getattr(imported, attribute or "app", None)
    if not isinstance(app, App):
        raise ConfigError(f"Module {module} has no afterwork.App named {attribute or 'app'!r}.")
    return app
