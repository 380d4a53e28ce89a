"""`app.holds`: legal holds."""

import builtins
import time
from contextlib import suppress
from typing import Any
from uuid import UUID

from afterwork.archive.context import ArchiveContext
from afterwork.archive.query.aggregate import count
from afterwork.archive.query.search import Search
from afterwork.model.async_wrappers import to_async
from afterwork.model.errors import AfterworkError, InvalidInput, NotFound
from afterwork.model.filter import Filter, parse_filter
from afterwork.model.gaps import Gaps
from afterwork.model.ids import new_id, parse_id
from afterwork.model.instants import to_datetime
from afterwork.model.results import AddedHold, Hold
from afterwork.model.text import counted
from afterwork.store import guards, journal, request_keys
from afterwork.store.guards import StoredHold
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx

HIDDEN = "(hidden)"
# In seconds. A hold on millions of jobs is reported with a lower bound.
_COUNTING = 5.0


class Holds:
    def __init__(self, context: ArchiveContext) -> None:
        self._context = context

    def add(self, *, reason: str, by: str | None = None, **filter: Any) -> Hold:
        """Keeps every job that the filter matches, now or later, from being deleted, erased or redacted."""
        return _public(self._add(parse_filter(**filter), reason, by, None)[0])

    def try_add(self, *, reason: str, by: str | None = None, once: str | None = None, **filter: Any) -> AddedHold:
        """Also counts the jobs that it covers. While it stands, a second call with the same `once` adds none."""
        hold, added = self._add(parse_filter(**filter), reason, by, once)
        jobs, counted_all = self._count(hold.filter)
        covers = f"{'' if counted_all else 'at least '}{counted(jobs)}"
        message = f"Hold {hold.id} {'is' if added else 'was already'} in force. It covers "
        message += f"{f'every job, {covers}' if hold.filter.is_empty else covers} now."
        if not jobs and not hold.filter.is_empty:
            message += " Check the filter: a job must match every part of it, and have every tag."
        return AddedHold(_public(hold), added, jobs, counted_all, message)

    def _add(self, wanted: Filter, reason: str, by: str | None, once: str | None) -> tuple[StoredHold, bool]:
        if wanted.archived is not None or {"pending", "running"} & set(wanted.status):
            raise InvalidInput("A hold cannot depend on `archived` or on an unfinished status, which do not last.")
        hold_id = new_id()
        operation = self._operation("hold", by, hold_id, wanted, reason or "")
        hold = StoredHold(hold_id, wanted, operation.reason or "", operation.by, operation.at)

        def store(tx: Tx) -> StoredHold:
            if once and (first := request_keys.claim(tx, f"hold/{once}", hold_id, operation.at)) != hold_id:
                for earlier in guards.read_holds(tx):
                    if earlier.id == first:
                        return earlier
            guards.add_hold(tx, hold)
            journal.record(tx, operation)
            return hold

        stored = self._context.db.write(store)
        self._context.tiers.try_sync()
        return stored, stored is hold

    def _count(self, wanted: Filter) -> tuple[int, bool]:
        """Never raises, since the hold stands. What cannot be read is covered too."""
        context, gaps, jobs = self._context, Gaps(), 0
        search, deadline = Search(context, wanted, with_unparsed=True, on_unread=gaps), time.monotonic() + _COUNTING
        with suppress(AfterworkError):
            if wanted == Filter(queue=wanted.queue, status=wanted.status):
                return count(context, wanted, context.keyring), True
            for _ in search:
                jobs += 1
                if time.monotonic() > deadline:
                    break
            else:
                return jobs + search.unreadable + search.unparsed, not gaps.errors
        return jobs, False

    def list(self, *, decrypt: bool = True) -> builtins.list[Hold]:
        """Without `decrypt`, a filter lacks the values that it looks for in jobs, since those may be encrypted."""
        return [_public(hold, decrypt) for hold in self._context.db.read(guards.read_holds)]

    alist = to_async(list)

    def release(self, hold_id: UUID | str, *, by: str | None = None) -> Hold:
        checked = parse_id(hold_id, "hold")

        def remove(tx: Tx) -> Hold:
            for hold in guards.read_holds(tx):
                if hold.id == checked and guards.remove_hold(tx, checked):
                    request_keys.withdraw(tx, checked)
                    journal.record(tx, self._operation("release", by, hold.id, hold.filter, hold.reason))
                    return _public(hold)
            raise NotFound(f"There is no hold {checked}.")

        released = self._context.db.write(remove)
        self._context.tiers.try_sync()
        return released

    def _operation(self, action: str, by: str | None, hold_id: str, wanted: Filter, reason: str) -> Operation:
        return self._context.operation(action, by, wanted.queue, reason, hold_id=hold_id, filter=wanted.outline())


def _public(hold: StoredHold, decrypt: bool = True) -> Hold:
    keys = hold.filter.as_keys()
    if hidden := hold.filter.reads_contents and not decrypt:
        keys |= {name: HIDDEN for name in ("error_contains", "error_group") if name in keys}
        keys |= {"where": dict.fromkeys(keys["where"], HIDDEN)} if "where" in keys else {}
    return Hold(UUID(hold.id), keys, hold.reason, hold.by, to_datetime(hold.created_at), hidden)
