"""`app.holds`: legal holds."""

import builtins
from typing import Unpack
from uuid import UUID

from afterwork.context import Context, actor, optional_reason
from afterwork.model.async_wrappers import to_async
from afterwork.model.errors import InvalidInput, NotFound
from afterwork.model.filter import FilterKeys, parse_filter
from afterwork.model.ids import new_id, parse_id
from afterwork.model.instants import to_datetime
from afterwork.model.results import Hold
from afterwork.store import guards, journal
from afterwork.store.guards import StoredHold
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


class Holds:
    def __init__(self, context: Context) -> None:
        self._context = context

    def add(self, *, reason: str, by: str | None = None, **filter: Unpack[FilterKeys]) -> Hold:
        """Keeps every job that the filter matches, now or later, from being deleted, erased or redacted."""
        wanted = parse_filter(**filter)
        if wanted.archived is not None or {"pending", "running"} & set(wanted.status):
            raise InvalidInput("A hold cannot depend on `archived` or on an unfinished status, which do not last.")
        self._context.db.require_queue("keep holds")
        hold = StoredHold(new_id(), wanted, optional_reason(reason or "") or "", actor(by), self._context.db.now())

        def store(tx: Tx) -> None:
            guards.add_hold(tx, hold)
            self._journal(tx, "hold", hold, hold.by)

        self._context.db.write(store)
        return _public(hold)

    def list(self) -> builtins.list[Hold]:
        return [*map(_public, self._context.db.read(guards.read_holds))]

    alist = to_async(list)

    def release(self, hold_id: UUID | str, *, by: str | None = None) -> Hold:
        checked, who = parse_id(hold_id, "hold"), actor(by)

        def remove(tx: Tx) -> Hold:
            for hold in guards.read_holds(tx):
                if hold.id == checked and guards.remove_hold(tx, checked):
                    self._journal(tx, "release", hold, who)
                    return _public(hold)
            raise NotFound(f"There is no hold {checked}.")

        return self._context.db.write(remove)

    def _journal(self, tx: Tx, action: str, hold: StoredHold, by: str) -> None:
        details = {"hold_id": hold.id, "filter": hold.filter.outline()}
        journal.record(tx, Operation(action, by, self._context.clock.micros(), hold.filter.queue, hold.reason, details))


def _public(hold: StoredHold) -> Hold:
    return Hold(UUID(hold.id), hold.filter.as_keys(), hold.reason, hold.by, to_datetime(hold.created_at))
