"""Turns an entry of DATABASES into the URL that Afterwork's own connections use."""

import re
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote, urlsplit

from afterwork.model.errors import ConfigError
from afterwork.store.urls import write_url

_MYSQL_KEYS = ("host", "port", "unix_socket", "read_default_file", "read_default_group", "connect_timeout")
_MYSQL_TLS_NAMES = {"password": "ssl_key_password", "verify_mode": "ssl_verify_cert"}
_MYSQL_TLS_NAMES |= {key: f"ssl_{key}" for key in ("ca", "capath", "cert", "key", "cipher", "check_hostname")}


def url_of(connection: Any) -> str:
    match connection.vendor:
        case "sqlite":
            return write_url("sqlite", _sqlite_path(connection), {})
        case "postgresql":
            return _postgres_url(connection)
        case "mysql":
            return _mysql_url(connection.get_connection_params())
        case other:
            raise ConfigError(f"Afterwork needs SQLite, PostgreSQL or MySQL, but {connection.alias!r} is {other}.")


def is_in_memory(connection: Any) -> bool:
    return bool(connection.vendor == "sqlite" and connection.is_in_memory_db())


def _sqlite_path(connection: Any) -> str:
    name = str(connection.settings_dict["NAME"])
    if is_in_memory(connection):
        return f"{_scratch_folder(name).name}/jobs.db"
    return unquote(urlsplit(name).path) if name.startswith("file:") else name


@cache
def _scratch_folder(_database: str) -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="afterwork-")


def _postgres_url(connection: Any) -> str:
    if connection.Database.__name__ != "psycopg":
        raise ConfigError("Afterwork needs Django to use psycopg 3, not psycopg2; install afterwork[postgres].")
    # What is left is libpq's: sslmode, service, passfile, options and the like.
    params = {
        key: str(value)
        for key, value in connection.get_connection_params().items()
        if key not in ("context", "cursor_factory", "prepare_threshold", "client_encoding") and value is not None
    }
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = re.sub(r"([\\ ])", r"\\\1", role)
        params["options"] = f"{params.get('options', '')} -c role={escaped}".strip()
    user, password, name = (params.pop(key, "") for key in ("user", "password", "dbname"))
    return write_url("postgresql", name, params, user, password)


def _mysql_url(params: dict[str, Any]) -> str:
    """Reads both mysqlclient's and PyMySQL's spelling of the TLS options."""
    options = {key: value for key, value in params.items() if key in _MYSQL_KEYS or key.startswith("ssl_")}
    if isinstance(tls := params.get("ssl"), dict):
        known = {_MYSQL_TLS_NAMES[key]: tls[key] for key in tls.keys() & _MYSQL_TLS_NAMES.keys()}
        if isinstance(known.get("ssl_verify_cert"), int):  # such as ssl.CERT_REQUIRED
            known["ssl_verify_cert"] = bool(known["ssl_verify_cert"])
        options |= known or {"ssl": bool(tls) or None}  # to the drivers, any key at all asks for TLS
    elif tls is True:
        options["ssl"] = True
    elif tls:
        raise ConfigError("Afterwork needs MySQL's `ssl` option as a dict, such as {'ca': 'ca.pem'}.")
    given = {key: value for key, value in options.items() if value not in (None, "")}
    return write_url("mysql", params.get("database", ""), given, params.get("user", ""), params.get("password", ""))
