"""Holds one connection out of the pool between enqueues, since a trip through the pool costs as much as the job."""

import time
from contextlib import suppress

from sqlalchemy import Engine, event

from afterwork.store.dialects.base import Inserter
from afterwork.store.transaction import Tx

# In seconds. A connection idle for longer is pinged first, so that a restarted server fails no request.
TRUSTED_IDLE = 0.5
LAST_USED = "last_used"  # in a connection's `info`, if that was not when it came back to the pool


class Kept:
    def __init__(self, tx: Tx, inserter: Inserter) -> None:
        self.tx, self.inserter, self.info = tx, inserter, tx.connection.info
        tx.is_kept = True


class KeptConnection:
    """Any other use of the database releases it first, so a process has no more connections than without it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.slot: list[Kept] = []  # a list, whose `pop` needs no lock
        event.listen(engine, "engine_disposed", lambda _: self.release())

    def keep(self, kept: Kept) -> None:
        kept.info[LAST_USED] = time.monotonic()
        self.slot.append(kept)
        if len(self.slot) > 1 or kept.tx.pool is not self._engine.pool:
            self.release()

    def take(self) -> Kept | None:
        try:
            kept = self.slot.pop()
        except IndexError:
            return None
        if time.monotonic() - kept.info[LAST_USED] > TRUSTED_IDLE:
            kept.tx.connection.close()
            return None
        # If an event loop closes in mid-statement, the collector returns the connection, and its ping then fails.
        kept.info[LAST_USED] = float("-inf")
        return kept

    def release(self) -> None:
        while self.slot:
            with suppress(IndexError):  # another thread was quicker
                self.slot.pop().tx.connection.close()
