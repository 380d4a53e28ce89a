"""Looks after Django's connections around each job, as Django does around each request."""

from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from afterwork.contrib.django.forking import sqlite_gate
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
    with sqlite_gate.job() if any(connection.vendor == "sqlite" for connection in own) else nullcontext():
        for connection in own:
            connection.close_if_unusable_or_obsolete()
        try:
            yield
        finally:
            for connection in own:
                if thread_lives_on and connection.vendor != "sqlite":
                    connection.close_if_unusable_or_obsolete()
                else:
                    connection.close()
