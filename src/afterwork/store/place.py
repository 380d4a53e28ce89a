"""Asks a database where it is."""

import os
import socket

from sqlalchemy import text

from afterwork.model.ledger import digest_of
from afterwork.model.place import Place
from afterwork.store.transaction import Tx

_THIS_MACHINE = ("", "localhost", "::1")


def place_of(tx: Tx) -> Place:
    url = tx.dialect.url
    lineage, instance = {"sqlite": _sqlite, "postgresql": _postgresql, "mysql": _mysql}[tx.dialect.name](tx)
    host = url.host or ""
    # "localhost" is another server on every machine.
    machine = socket.gethostname() if host in _THIS_MACHINE or host.startswith("127.") else ""
    name = os.path.realpath(url.database or "") if tx.dialect.name == "sqlite" else url.database
    route = [url.query.get(option) for option in ("host", "port", "unix_socket")]
    return Place(_short(lineage), _short(instance), (_short([machine, host, url.port, name, route]),))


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
