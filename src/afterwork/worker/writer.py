"""Writes outcomes to the database, many to a transaction."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from afterwork.context import Context
from afterwork.model.errors import DatabaseError, DatabaseTimeout, RowRefused
from afterwork.model.instants import to_datetime
from afterwork.model.record import NULL, Record
from afterwork.model.text import counted
from afterwork.queue.lifecycle import SHORT_LOCK_WAIT, Release, end_claims
from afterwork.store import activity
from afterwork.worker.appetite import BATCH, largest_claim
from afterwork.worker.state import WorkerState

_IDLE = 60.0
_LOCKED_PAUSE = 0.05
# In seconds, for jobs that have met a lock before.
_BRIEF_WAIT = 0.02
# In seconds: how long outcomes are locked out before the log says so, and says so again.
_LOCKED_REPORT = 30.0


class Writer:
    def __init__(self, context: Context, state: WorkerState, on_room: Callable[[], None]) -> None:
        self._context = context
        self._state = state
        self._on_room = on_room
        self._unwritten: list[tuple[Sequence[Release], float]] = []  # each with how long it may wait for a lock
        self._locked: list[Release] = []
        self._locked_since = time.monotonic()
        self._tally = activity.Tally()
        self._tally_lock = threading.Lock()

    def run_once(self) -> float:
        outbox = self._state.outbox
        if not self._unwritten:
            if not (outbox or self._locked):
                return _IDLE
            if not self._locked:
                self._locked_since = time.monotonic()
            fresh = [outbox.popleft() for _ in range(min(len(outbox), BATCH + largest_claim(self._context.db)))]
            batches = (self._locked, _BRIEF_WAIT), (fresh, SHORT_LOCK_WAIT)
            self._unwritten, self._locked = [(batch, wait) for batch, wait in batches if batch], []
            self._on_room()
        # A batch stays on the stack through an outage. Writing it twice is harmless: its tokens are spent.
        while self._unwritten:
            batch, wait = self._unwritten[-1]
            try:
                refused, locked, released = end_claims(self._context.db, batch, wait)
            except RowRefused as error:
                self._unwritten[-1:] = [(part, wait) for part in self._narrow_down(batch, error)]
            except DatabaseTimeout:
                parts = _by_links(batch)
                self._locked += () if parts else batch
                self._unwritten[-1:] = [(part, _BRIEF_WAIT) for part in parts]
            else:
                self._unwritten.pop()
                self._state.released.update(released)
                self._locked += locked
                self._account(_without(batch, locked), refused)
        self._report_locked()
        self._on_room()
        return 0 if outbox else _LOCKED_PAUSE if self._locked else _IDLE

    def flush_activity(self) -> None:
        with self._tally_lock:
            tally, self._tally = self._tally, activity.Tally()
        if tally.counts:
            self._context.db.write(lambda tx: activity.add(tx, tally, self._context.clock.micros()))

    def _report_locked(self) -> None:
        if self._locked and time.monotonic() - self._locked_since >= _LOCKED_REPORT:
            self._locked_since, first = time.monotonic(), self._locked[0].record.id
            message = (
                f"The outcomes of {counted(len(self._locked))}, such as {first}, cannot be written, because another "
                "transaction holds a lock that they need; the worker goes on trying."
            )
            self._context.log.note(logging.WARNING, "database", message, first)

    def _narrow_down(self, batch: Sequence[Release], error: DatabaseError) -> list[Sequence[Release]]:
        if len(batch) > 1:
            return [batch[len(batch) // 2 :], batch[: len(batch) // 2]]
        release = batch[0]
        record = release.record
        if record.result is not NULL:
            return [[replace(release, record=self._without_result(record, error))]]
        message = f"Job {record.id} could not be written, so its lease will lapse. {error}"
        self._context.log.note(logging.CRITICAL, "database", message, record.id)
        self._state.forget(release.token, record.id)
        return []

    def _without_result(self, stored: Record, error: DatabaseError) -> Record:
        keyring = self._context.keyring
        record = keyring.decrypt(stored)
        last = replace(record.attempts[-1], outcome="failed", error=f"The result cannot be stored: {error}", logs=())
        record = replace(record, status="failed", result=NULL, attempts=(*record.attempts[:-1], last))
        return keyring.encrypt(record) if stored.key_id else record

    def _account(self, batch: Sequence[Release], refused: Sequence[Release]) -> None:
        for record in [release.record for release in refused if release.kind == "ran"]:
            message = f"An outcome of job {record.id} was dropped, because its claim had ended."
            self._context.log.note(logging.WARNING, "job", message, record.id)
        ran = [release.record for release in _without(batch, refused) if release.kind == "ran"]
        with self._tally_lock:
            self._tally.count(ran)
        for record in ran:
            if record.status != "completed" and record.attempts[-1].outcome != "snoozed":
                self._log_failure(record)
        forget = self._state.forget
        for release in batch:
            forget(release.token, release.record.id)
        self._context.log.flush_if_long()

    def _log_failure(self, record: Record) -> None:
        attempt = record.attempts[-1]
        level = logging.WARNING if record.status in ("pending", "cancelled") else logging.ERROR
        # Only the error's class: its text may quote the payload.
        kind = (attempt.error or "").partition(":")[0]
        how = f" with {kind}" if kind.isidentifier() and not record.key_id else ""
        now = record.status
        if record.run_at and not record.finished_at:
            now += f", due {to_datetime(record.run_at).isoformat(' ')[:19]} UTC"
        what = f"attempt {attempt.number} {attempt.outcome.replace('_', ' ')}{how}; now {now}"
        self._context.log.note(level, "job", f"Job {record.id} ({record.task}): {what}.", record.id)


def _by_links(batch: Sequence[Release]) -> list[list[Release]]:
    """Halves a batch, if it can, so that a locked key, batch or dependent holds up only the jobs that need it."""
    groups: dict[object, list[Release]] = {}
    for release in batch:
        groups.setdefault((release.record.limit_key, release.record.batch_id), []).append(release)
    # Any job may have a dependent.
    whole = [[release] for release in batch] if groups.keys() == {(None, None)} else [*groups.values()]
    halves = (whole[: len(whole) // 2], whole[len(whole) // 2 :]) if len(whole) > 1 else ()
    return [[release for group in half for release in group] for half in halves]


def _without(batch: Sequence[Release], others: Sequence[Release]) -> Sequence[Release]:
    left_out = set(map(id, others))
    return [release for release in batch if id(release) not in left_out] if others else batch
