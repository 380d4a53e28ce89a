"""Lets an enqueue commit and roll back with Django's transaction."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from asgiref.sync import sync_to_async


def in_transaction(connection: Any) -> bool:
    return bool(connection.in_atomic_block or (connection.connection is not None and not connection.autocommit))


def holds_sqlite_lock(connection: Any) -> bool:
    if connection.vendor != "sqlite" or not connection.in_atomic_block or connection.is_in_memory_db():
        return False
    return getattr(connection, "transaction_mode", None) in ("IMMEDIATE", "EXCLUSIVE")


@contextmanager
def driver_of(connection: Any) -> Iterator[Any]:
    connection.validate_no_broken_transaction()
    # Asking for a cursor makes Django connect, and check the connection's health.
    with connection.cursor(), connection.wrap_database_errors:
        yield connection.connection


def on_thread_of_transaction(is_open: Callable[[], bool], enqueue: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Coroutines share Django's thread, so an enqueue that needs nothing of it waits for its locks elsewhere."""

    async def run(*arguments: Any) -> Any:
        if await sync_to_async(is_open)():
            return await sync_to_async(enqueue)(*arguments)
        return await asyncio.to_thread(enqueue, *arguments)

    return run
