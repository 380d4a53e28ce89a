"""Puts back, in the claim's own transaction, the jobs whose keys do not let them start."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from afterwork.model.clock import Clock
from afterwork.model.instants import SECOND
from afterwork.model.record import Record, decode_record
from afterwork.queue.key_limits import LockedKeys, Verdict
from afterwork.queue.task import Task
from afterwork.store import claims, unique_keys
from afterwork.store.heads import Head
from afterwork.store.transaction import Tx

# In microseconds: how long a job is put aside while an open transaction counts on it, or has locked its key.
_COUNTED_PAUSE = 100_000
_LOCKED_PAUSE = SECOND


class Screening(NamedTuple):
    tasks: Mapping[str, Task[..., Any]]
    clock: Clock
    lead: float  # how many seconds before its start a job may be claimed
    keys_are_locked: bool = False

    def screen(self, tx: Tx, rows: list[tuple[int, bytes]], token: int) -> Verdict:
        """Takes each claimed job's turn and record. Only those that may have a key are parsed."""
        records = [decode_record(line) for _, line in sorted([row for row in rows if row[1].find(b'_key":') > 0])]
        counted = self._put_aside_counted(tx, records) if tx.dialect.concurrent_writers else set()
        keyed = [record for record in records if record.limit_key and record.id not in counted]
        if keyed and not self.keys_are_locked:
            limits = [(record, self.tasks[record.task].options.limit) for record in keyed]
            keys = LockedKeys(tx, keyed, token=token)
            verdict = keys.check_claimed(limits, self.clock.micros(), int(self.lead * SECOND))
            return verdict._replace(put_aside=verdict.put_aside | counted)
        claims.postpone(tx, [record.id for record in keyed], self.clock.micros() + _LOCKED_PAUSE)
        return Verdict(counted | {record.id for record in keyed}, {}, set[Head]())

    def _put_aside_counted(self, tx: Tx, records: list[Record]) -> set[str]:
        ids = {record.unique_key: record.id for record in records if record.unique_key}
        counted = [ids[key] for key in unique_keys.counted_on(tx, ids)] if ids else []
        claims.postpone(tx, counted, self.clock.micros() + _COUNTED_PAUSE)
        return set(counted)
