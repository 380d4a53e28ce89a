"""Looks after Django's connections around each job, as Django does around each request."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from afterwork.worker.running_job import RunningJob


def around_sync_job(job: RunningJob) -> AbstractContextManager[None]:
    return nullcontext() if job.definition.is_async else _tended(thread_lives_on=True)


@asynccontextmanager
async def around_async_job() -> AsyncIterator[None]:
    """Gives the job's `sync_to_async` calls a thread, and so connections, of their own."""
    async with ThreadSensitiveContext():
        stack = ExitStack()
        try:
            await sync_to_async(stack.enter_context)(_tended(thread_lives_on=False))
            yield
        finally:
            await sync_to_async(stack.close)()


@contextmanager
def _tended(*, thread_lives_on: bool) -> Iterator[None]:
    # A transaction that is open already belongs to a test that runs jobs inline.
    own: list[Any] = [connection for connection in connections.all() if not connection.in_atomic_block]
    for connection in own:
        connection.close_if_unusable_or_obsolete()
    try:
        yield
    finally:
        for connection in own:
            connection.close_if_unusable_or_obsolete() if thread_lives_on else connection.close()


def close_before_fork() -> None:
    """As before any fork in a Django program. Django opens new connections and pools when it needs them."""
    for connection in connections.all():
        if connection.connection is not None and not connection.in_atomic_block:
            connection.close()
        if pool := getattr(connection, "_connection_pools", {}).pop(connection.alias, None):
            pool.close()
