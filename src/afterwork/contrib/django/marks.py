"""Follows the commits and rollbacks of a Django connection, for which Django sends no signal.

`on_commit` would not do: it misses savepoints and transactions that are made by hand, and tests count its callbacks.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any


def mark_of(connection: Any) -> "_Mark | None":
    """The point that the open transaction has reached. A TestCase's own transaction counts as none."""
    if not _depth(connection):
        return None
    if not hasattr(connection, "afterwork_follower"):
        connection.afterwork_follower = _Follower(connection)
    follower: _Follower = connection.afterwork_follower
    return follower.mark()


def _depth(connection: Any) -> int:
    if connection.connection is None:
        return 0
    by_hand = not (connection.commit_on_exit if connection.in_atomic_block else connection.autocommit)
    return by_hand + sum(not block._from_testcase for block in connection.atomic_blocks)


class _Mark:
    def __init__(self, follower: "_Follower", depth: int) -> None:
        self._follower = follower
        self.last_depth = depth
        self.forgetters: list[Callable[[], object]] = []

    @property
    def depth(self) -> int:
        self._follower.note_depth()
        return self.last_depth

    def on_commit(self, action: Callable[[], object]) -> None:
        undone: list[bool] = []  # Django keeps a callback whose savepoint was rolled back by hand
        self.on_undo(lambda: undone.append(True))
        self._follower.connection.on_commit(lambda: undone or action())

    def on_undo(self, forget: Callable[[], object]) -> None:
        self.forgetters.append(forget)


class _Follower:
    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._marks: list[_Mark] = []
        self._marks_before: dict[str, int] = {}  # by savepoint
        self._follow("savepoint", self._note_savepoint)
        # A savepoint that is not known is older than every mark.
        self._follow("savepoint_rollback", lambda _, sid: self._undo(self._marks_before.get(sid, 0)))
        self._follow("commit", self._note_commit)
        self._follow("rollback", self._note_rollback)
        self._follow("close", self._note_close)

    def mark(self) -> _Mark:
        self.note_depth()
        self._marks.append(_Mark(self, _depth(self.connection)))
        return self._marks[-1]

    def note_depth(self) -> None:
        """The marks of blocks that have ended now belong to the block around those."""
        depth = _depth(self.connection)
        for mark in () if self.connection.needs_rollback else reversed(self._marks):
            if mark.last_depth <= depth:
                break
            mark.last_depth = depth

    def _follow(self, name: str, note: Callable[..., None]) -> None:
        method = getattr(self.connection, name)

        @wraps(method)
        def followed(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            note(result, *args, **kwargs)
            return result

        setattr(self.connection, name, followed)

    def _note_savepoint(self, sid: str) -> None:
        self.note_depth()
        self._marks_before[sid] = len(self._marks)

    def _note_commit(self, _: None) -> None:
        for mark in self._marks:
            mark.last_depth = 0
        self._marks, self._marks_before = [], {}

    def _note_rollback(self, _: None) -> None:
        self._undo(0)
        self._marks_before = {}

    def _note_close(self, _: None) -> None:
        if self.connection.connection is None or self.connection.closed_in_transaction:  # not SQLite's in memory
            self._note_rollback(None)

    def _undo(self, kept: int) -> None:
        while len(self._marks) > kept:
            for forget in self._marks.pop().forgetters:
                forget()
