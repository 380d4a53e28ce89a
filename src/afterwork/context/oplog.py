"""Writes operational logs, to the `afterwork` logger and to their table."""

import logging
from collections import deque
from collections.abc import Iterable
from typing import Literal, get_args

from afterwork.model.errors import AfterworkError
from afterwork.model.ids import new_id
from afterwork.model.text import for_terminal, storable
from afterwork.store import logs
from afterwork.store.database import Database
from afterwork.store.transaction import Tx

Source = Literal["job", "worker", "schedule", "database", "archive", "api"]
SOURCES: tuple[str, ...] = get_args(Source)
LEVELS = ("debug", "info", "warning", "error", "critical")

logger = logging.getLogger("afterwork")
logger.addHandler(logging.NullHandler())

_MAX_MESSAGE = 2000
_MAX_UNWRITTEN = 10_000


class OperationalLog:
    """Messages never quote a payload or a task's error, which encryption and erasure could not reach here."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: deque[logs.Row] = deque(maxlen=_MAX_UNWRITTEN)

    def note(self, level: int, source: Source, message: str, job_id: str | None = None) -> None:
        """Keeps the line until the next `flush`."""
        self._unwritten.append(self._row(level, source, message, job_id))

    def add_in(self, tx: Tx, source: Source, lines: Iterable[tuple[int, str, str]]) -> None:
        """Writes lines about jobs with the change that they tell of, so that no crash can lose them."""
        logs.add(tx, [self._row(level, source, message, job_id) for level, message, job_id in lines])

    def _row(self, level: int, source: Source, message: str, job_id: str | None) -> logs.Row:
        message = storable(message, _MAX_MESSAGE)
        logger.log(level, "%s", for_terminal(message))
        return new_id(), self._database.clock.micros(), level, source, message, job_id

    def write(self, level: int, source: Source, message: str, job_id: str | None = None) -> None:
        self.note(level, source, message, job_id)
        self.flush()

    def flush_if_long(self) -> None:
        """For whoever notes lines so fast that the oldest would be dropped before the next `flush`."""
        if len(self._unwritten) > _MAX_UNWRITTEN // 4:
            self.flush()

    def flush(self) -> None:
        rows = []
        try:
            while True:
                rows.append(self._unwritten.popleft())
        except IndexError:
            if not rows:
                return
        try:
            self._database.write(lambda tx: logs.add(tx, rows))
        except AfterworkError:
            # An outage is worth reading about afterwards. New ids, in case the write did commit.
            self._unwritten.extendleft((new_id(), *row[1:]) for row in reversed(rows))
