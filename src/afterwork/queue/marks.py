"""What a framework tells of its transactions, for work that is kept in memory until later."""

from collections.abc import Callable
from typing import Protocol


class Mark(Protocol):
    """A point in an open transaction."""

    @property
    def depth(self) -> int:
        """How many blocks can still undo it. It is 0 once it has committed."""

    def on_commit(self, action: Callable[[], object]) -> None:
        """Calls this once the transaction has committed, unless this point was undone."""

    def on_undo(self, forget: Callable[[], object]) -> None:
        """Calls this if the transaction rolls back to an earlier point."""
