"""What a framework, or the test sandbox, knows of the transaction that is open around an enqueue."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from afterwork.model.record import Record
from afterwork.store import callers, jobs
from afterwork.store.batches import BatchRow
from afterwork.store.database import Database

# Records are made only once the database's clock has been read, which on a caller's connection is a step of the plan.
Make = Callable[[], Iterable[Record]]


class Mark(Protocol):
    """A point in an open transaction."""

    @property
    def depth(self) -> int:
        """How many blocks can still undo it. It is 0 once it has committed."""

    def on_commit(self, action: Callable[[], object]) -> None:
        """Calls this once the transaction has committed, unless this point was undone."""

    def on_undo(self, forget: Callable[[], object]) -> None:
        """Calls this if the transaction rolls back to an earlier point."""


class Transactions:
    """With neither, none is open. A framework overrides the first three, and the sandbox the others."""

    # Makes a function awaitable, on the thread that holds the transaction.
    run_sync: Callable[[Callable[..., Any]], Callable[..., Awaitable[Any]]] | None = None

    def join(self) -> AbstractContextManager[Any]:
        """Gives the connection that jobs must be written on, if any."""
        return nullcontext()

    def mark(self) -> Mark | None:
        return None

    def hold(self, make: Make, batches: Sequence[BatchRow]) -> Sequence[Record] | None:
        """Takes the jobs of a transaction that cannot be joined. Returns None to have them written now."""
        return None

    def divert(self, make: Make, batches: Sequence[BatchRow]) -> callers.Divert[Sequence[Record]] | None:
        return None

    def get(self, database: Database, job_id: str) -> Record | None:
        """A job as the open transaction sees it."""
        with self.join() as joined:
            return None if joined is None else callers.run(database, joined, jobs.get_plan(job_id))

    def defer(self, action: Callable[[], object]) -> bool:
        """Leaves this until the transaction has committed. Returns False if none is open."""
        if mark := self.mark():
            mark.on_commit(action)
        return mark is not None
