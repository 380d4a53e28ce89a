"""Commits one job's row by itself, outside any transaction. The next one finds its connection ready."""

import asyncio
from collections.abc import Callable
from functools import partial

from afterwork.store import tables
from afterwork.store.database import Database
from afterwork.store.dialects.base import Finish
from afterwork.store.jobs import COLUMNS, Row
from afterwork.store.kept_connection import Kept
from afterwork.store.transaction import Tx


def add(database: Database, row: Row) -> None:
    if kept := _take(database):
        try:
            kept.inserter.insert(row)
        except BaseException as error:
            if failure := _give_up(database, kept, error):
                raise failure from failure.__cause__
        else:
            return database.kept.keep(kept)
    if kept := database.read(partial(_add_first, row)):
        database.kept.keep(kept)


def start_adding(database: Database, row: Row, done: Finish, redo: Callable[[], None]) -> bool:
    """For an event loop, which it never blocks. Returns False if that cannot be done now.

    Otherwise the loop later calls `done`, or `redo` if nothing was written and `add` may yet succeed.
    """
    if not (kept := _take(database)):
        return False

    def finish(error: BaseException | None) -> None:
        try:
            if error is None:
                database.kept.keep(kept)
            elif (error := _give_up(database, kept, error)) is None:
                return redo()
        except Exception as unexpected:  # the loop would only log it, and the caller would wait for ever
            error = unexpected
        done(error)

    if not (started := kept.inserter.start(row, asyncio.get_running_loop(), finish)):
        database.kept.keep(kept)
    return started


def _take(database: Database) -> Kept | None:
    identity = database.fresh_identity
    return database.kept.take() if identity and identity.role == "queue" and not database.before_use else None


def _add_first(row: Row, tx: Tx) -> Kept | None:
    tx.dialect.insert_one(tx, tables.jobs, COLUMNS, row)
    inserter = tx.dialect.inserter(tx, tables.jobs, COLUMNS)
    return Kept(tx, inserter) if inserter else None


def _give_up(database: Database, kept: Kept, error: BaseException) -> BaseException | None:
    """Returns what to raise, or None if the server was demoted, and so wrote nothing."""
    with kept.tx.connection:
        database.abandon(kept.tx, error)
    if not isinstance(error, database.dialect.driver_error):
        return error
    if database.dialect.is_read_only(error):
        return None
    failure = database.translate(error)
    failure.__cause__ = error
    return failure
