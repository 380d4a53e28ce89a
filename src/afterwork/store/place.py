"""Asks a database where it is."""

import os
import socket

from sqlalchemy import URL, text

from afterwork.model.ledger import digest_of
from afterwork.model.place import Place
from afterwork.store.transaction import Tx

_THIS_MACHINE = ("", "localhost", "::1")
_DEFAULT_PORTS = {"postgresql": "5432", "mysql": "3306"}


def place_of(tx: Tx) -> Place:
    lineage, instance = {"sqlite": _sqlite, "postgresql": _postgresql, "mysql": _mysql}[tx.dialect.name](tx)
    return Place(_short(lineage), _short(instance), (address_of(tx.dialect.url),))


def address_of(url: URL) -> str:
    """The same for every process that the URL leads to the same database."""
    kind = url.get_backend_name()
    if kind == "sqlite":
        return _short([socket.gethostname(), os.path.realpath(url.database or "")])

    def option(name: str, in_url: object = None) -> str:
        inherited = os.environ.get(f"PG{name.upper()}") if kind == "postgresql" else None
        return str(url.query.get(name) or in_url or inherited or "")

    hosts, direct = option("host", url.host), option("unix_socket") or option("hostaddr")
    # "localhost" is another server on every machine, and so is a socket.
    local = any(one in _THIS_MACHINE or one.startswith(("127.", "/", "@")) for one in (direct or hosts).split(","))
    port = option("port", url.port) or _DEFAULT_PORTS.get(kind)
    return _short([socket.gethostname() if local else "", hosts, direct, port, option("service"), url.database])


def _sqlite(tx: Tx) -> tuple[object, object]:
    path = str(tx.dialect.url.database)
    return "sqlite", (os.statvfs(path).f_fsid, os.stat(path).st_ino)


def _postgresql(tx: Tx) -> tuple[object, object]:
    query = (
        "SELECT current_database(), current_schema(), date_part('epoch', pg_postmaster_start_time()), "
        "has_function_privilege('pg_control_system()', 'EXECUTE')"
    )
    [(database, schema, started, may_ask)] = tx.rows(text(query))
    cluster = tx.scalar(text("SELECT system_identifier FROM pg_control_system()")) if may_ask else None
    return (cluster, database, schema), started


def _mysql(tx: Tx) -> tuple[object, object]:
    [(database, *server)] = tx.rows(text("SELECT DATABASE(), @@hostname, @@port, @@datadir, @@server_id"))
    return database, server


def _short(value: object) -> str:
    return digest_of(value)[:16]
