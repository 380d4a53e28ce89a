"""Reads database URLs, and shows them without their secrets."""

import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode

from sqlalchemy import URL

from afterwork.model.errors import ConfigError

_DRIVERS = {
    "sqlite": "sqlite+pysqlite",
    "postgres": "postgresql+psycopg",
    "postgresql": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
}
_EXAMPLES = "sqlite:///jobs.db, postgresql://user@host/name or mysql://user@host/name"
_MALFORMED = f"The database URL is malformed; it should look like {_EXAMPLES}."
# SQLAlchemy's own reader takes one host only, drops empty options, and unquotes a name only from 2.1 on.
_PARTS = re.compile(r"(\w+)(?:\+\w+)?://(?:([^:/]*)(?::([^@]*))?@)?([^/?]*)/?([^?]*)\??(.*)", re.DOTALL)
_ADDRESS = re.compile(r"(?:\[(.+)\]|([^:]*))(?::(.*))?")
_OPTION_BEFORE_AT = re.compile(r"://[^:/@]*(?::\d+(?:[,/][^?@]*)?)?\?\w+=[^@]*@")

_Address = tuple[str, str]


def parse_url(text: str) -> URL:
    """No message repeats the text, because it may hold a password."""
    if not (parts := _PARTS.fullmatch(str(text))):
        raise ConfigError(_MALFORMED)
    scheme, user, password, hosts, name, query = parts.groups()
    if not (driver := _DRIVERS.get(scheme.lower())):
        raise ConfigError(f"The database URL's scheme {scheme!r} is not supported; use {_EXAMPLES}.")
    options = parse_qsl(query, keep_blank_values=True)
    if driver.startswith("sqlite"):
        return URL.create(driver, database=_sqlite_file("" if hosts or user else unquote(name), dict(options)))
    if "@" in f"{hosts}{name}{[key for key, _ in options]}" or _OPTION_BEFORE_AT.search(text):
        raise ConfigError("The database URL has a stray '@'; write an '@' in a password or an option as %40.")
    if "password=" in f"{hosts}{name}".lower():
        raise ConfigError("The database URL's options must follow a '?'.")
    url = URL.create(driver, user and unquote(user), password and unquote(password), database=unquote(name) or None)
    addresses = [_address(one) for one in hosts.split(",")]
    if driver.startswith("postgresql"):
        return _postgres_url(url, addresses, [(key, value) for key, value in options if value])
    if not name:
        raise ConfigError("A MySQL URL must name a database, as in mysql://user@host/name.")
    if len(addresses) > 1:
        raise ConfigError("A MySQL URL takes one host; name the address or proxy that follows the primary.")
    return _at(url, addresses[0]).set(query=_each_once([(key.replace("-", "_"), value) for key, value in options]))


def write_url(scheme: str, name: str, options: Mapping[str, object], user: str = "", password: str = "") -> str:
    """The text that `parse_url` reads back. A host and port may be among the options."""
    login = f"{quote(user, '')}:{quote(password, '')}@" if user or password else ""
    return f"{scheme}://{login}/{quote(name)}?{urlencode(options)}".removesuffix("?")


def describe(url: URL) -> str:
    hosts = str(url.query.get("host", url.host or "")).split(",")
    ports = str(url.query.get("port", url.port or "")).split(",")
    places = [
        (f"[{host}]" if ":" in host else quote(host, "")) + (port and f":{port}")
        for host, port in zip(hosts, ports, strict=False)
    ]
    user = f"{quote(url.username, '')}@" if url.username else ""
    return f"{url.get_backend_name()}://{user}{','.join(places)}{f'/{url.database}' if url.database else ''}"


def _sqlite_file(path: str, options: dict[str, str]) -> str:
    if path in ("", ":memory:"):
        raise ConfigError("A SQLite URL must name a file, as in sqlite:///jobs.db or sqlite:////srv/jobs.db.")
    # A URL that is shared with SQLAlchemy often has these two, which Afterwork sets for itself.
    for option in options.keys() - {"timeout", "check_same_thread"}:
        raise ConfigError(f"A SQLite URL does not take the option {option!r}.")
    # Absolute, so that a task that changes the working folder does not change the database.
    return str(Path(path).expanduser().absolute())


def _postgres_url(url: URL, addresses: list[_Address], options: list[tuple[str, str]]) -> URL:
    """Takes libpq's `a:1,b:2` and `?host=a,b&port=1,2`, and SQLAlchemy's `?host=a:1&host=b:2`."""
    hosts, ports = (
        [one for key, value in options if key == name for one in value.split(",")] for name in ("host", "port")
    )
    if hosts:
        usual = addresses[0][1]
        named = [_address(host) if host.count(":") == 1 or "[" in host else (host, "") for host in hosts]
        addresses = [(host, port or usual) for host, port in named]
    if ports:
        if len(ports) not in (1, len(addresses)):
            raise ConfigError("The database URL needs one port, or one for each host.")
        addresses = [(host, _port(ports[n % len(ports)])) for n, (host, _) in enumerate(addresses)]
    query = _each_once([(key, value) for key, value in options if key not in ("host", "port")])
    if len(addresses) == 1:
        return _at(url, addresses[0]).set(query=query)
    query["host"] = ",".join(host for host, _ in addresses)
    return url.set(query=query | {"port": ",".join(port for _, port in addresses)})


def _address(text: str) -> _Address:
    parts = _ADDRESS.fullmatch(text)
    assert parts is not None
    return unquote(parts[1] or parts[2]), _port(parts[3] or "")


def _port(text: str) -> str:
    if text and not (re.fullmatch("[0-9]{1,5}", text) and int(text) < 65536):
        raise ConfigError(_MALFORMED)
    return text


def _at(url: URL, address: _Address) -> URL:
    return url.set(host=address[0] or None, port=int(address[1]) if address[1] else None)


def _each_once(options: list[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, value in options:
        if found.setdefault(key, value) != value:
            raise ConfigError(f"The database URL gives the option {key!r} twice.")
    return found
