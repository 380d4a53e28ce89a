"""`app.holds`: legal holds."""

import builtins
from typing import Any
from uuid import UUID

from afterwork.archive.context import ArchiveContext
from afterwork.model.async_wrappers import to_async
from afterwork.model.errors import InvalidInput, NotFound
from afterwork.model.filter import Filter, parse_filter
from afterwork.model.ids import new_id, parse_id
from afterwork.model.instants import to_datetime
from afterwork.model.results import Hold
from afterwork.store import guards, journal
from afterwork.store.guards import StoredHold
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


class Holds:
    def __init__(self, context: ArchiveContext) -> None:
        self._context = context

    def add(self, *, reason: str, by: str | None = None, **filter: Any) -> Hold:
        """Keeps every job that the filter matches, now or later, from being deleted, erased or redacted."""
        wanted = parse_filter(**filter)
        if wanted.archived is not None or {"pending", "running"} & set(wanted.status):
            raise InvalidInput("A hold cannot depend on `archived` or on an unfinished status, which do not last.")
        hold_id = new_id()
        operation = self._operation("hold", by, hold_id, wanted, reason or "")
        hold = StoredHold(hold_id, wanted, operation.reason or "", operation.by, operation.at)

        def store(tx: Tx) -> None:
            guards.add_hold(tx, hold)
            journal.record(tx, operation)

        self._context.db.write(store)
        self._context.tiers.try_sync()
        return _public(hold)

    def list(self) -> builtins.list[Hold]:
        return [*map(_public, self._context.db.read(guards.read_holds))]

    alist = to_async(list)

    def release(self, hold_id: UUID | str, *, by: str | None = None) -> Hold:
        checked = parse_id(hold_id, "hold")

        def remove(tx: Tx) -> Hold:
            for hold in guards.read_holds(tx):
                if hold.id == checked and guards.remove_hold(tx, checked):
                    journal.record(tx, self._operation("release", by, hold.id, hold.filter, hold.reason))
                    return _public(hold)
            raise NotFound(f"There is no hold {checked}.")

        released = self._context.db.write(remove)
        self._context.tiers.try_sync()
        return released

    def _operation(self, action: str, by: str | None, hold_id: str, wanted: Filter, reason: str) -> Operation:
        return self._context.operation(action, by, wanted.queue, reason, hold_id=hold_id, filter=wanted.outline())


def _public(hold: StoredHold) -> Hold:
    return Hold(UUID(hold.id), hold.filter.as_keys(), hold.reason, hold.by, to_datetime(hold.created_at))
