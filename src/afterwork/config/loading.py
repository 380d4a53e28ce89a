"""Finds and reads afterwork.toml, and layers the environment and code over it."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from afterwork.config.settings import Settings, parse_settings
from afterwork.model.errors import ConfigError

DEFAULT_FILE = "afterwork.toml"
MAX_FILE_BYTES = 1 << 20

ConfigPath = str | os.PathLike[str]


def find_config(config: ConfigPath | None) -> Path | None:
    named = config or os.environ.get("AFTERWORK_CONFIG")
    return Path(named).absolute() if named else Path(DEFAULT_FILE).absolute() if os.path.exists(DEFAULT_FILE) else None


def read_config(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        return _anchor_sqlite_paths(tomllib.loads(path.read_text(encoding="utf-8-sig")), path.parent)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}; text and durations need straight quotes.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None


def load_settings(url: str | None, config: ConfigPath | None, *overrides: Mapping[str, Any]) -> Settings:
    def database(url: str | None) -> dict[str, Any]:
        return {} if url is None else {"database": {"url": url}}

    environment = database(os.environ.get("AFTERWORK_DATABASE_URL") or None)
    return parse_settings([read_config(find_config(config)), environment, *overrides, database(url)], os.environ)


def _anchor_sqlite_paths(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A relative path in the file counts from the file, so that every working folder finds one database."""
    prefix = "sqlite:///"
    for key, value in table.items():
        if isinstance(value, dict):
            _anchor_sqlite_paths(value, folder)
        elif key.lower() == "url" and str(value).startswith(prefix) and value[len(prefix) :][:1] not in "/~:":
            table[key] = f"{prefix}{folder}/{value[len(prefix) :]}"
    return table
