"""Deletes recorded garbage from the tiers, after copying out whatever in it is still alive."""

from collections.abc import Callable
from dataclasses import dataclass, field

from afterwork.archive.context import ArchiveContext
from afterwork.archive.retention.move import Move, Overtaken
from afterwork.context import Context
from afterwork.model.errors import AfterworkError, DatabaseError, OutOfStep, TierUnavailable
from afterwork.model.ids import age_of
from afterwork.model.ledger import Ending
from afterwork.store import catalog, garbage, journal
from afterwork.store.garbage import Entry
from afterwork.store.transaction import Tx

_ROUNDS = 5


@dataclass
class Leftovers:
    errors: list[str] = field(default_factory=list)
    objects: set[tuple[str, str]] = field(default_factory=set)


def collect_garbage(context: ArchiveContext, should_stop: Callable[[], bool] = lambda: False) -> Leftovers:
    """Returns the objects that could not be deleted, and why."""
    left = Leftovers()
    reached: dict[str, bool] = {}
    swept: set[str] = set()
    for _ in range(_ROUNDS):  # a rewrite makes garbage of its own
        reached = {tier: False for tier, up in reached.items() if not up}
        by_object: dict[tuple[str, str], list[Entry]] = {}
        for entry in context.db.read(garbage.entries):
            place = entry.tier, entry.object
            if place not in left.objects and entry.id not in swept and _is_garbage(context, entry):
                by_object.setdefault(place, []).append(entry)
        for (tier, name), entries in by_object.items():
            if should_stop():
                return left
            try:
                if tier not in reached:
                    reached[tier] = False
                    reached[tier] = bool(context.tiers.writable(tier, deleting=True))
                if not reached[tier]:
                    left.objects.add((tier, name))
                    continue
                _delete(context, entries)
                swept.update(entry.id for entry in entries)
            except Overtaken:
                continue
            except (DatabaseError, OutOfStep):
                raise
            except AfterworkError as error:
                reached[tier] = not isinstance(error, TierUnavailable)
                left.objects.add((tier, name))
                left.errors.append(str(error))
        if not by_object:
            break
    else:
        left.objects.update(place for place, entries in by_object.items() if entries[0].id not in swept)
    return left


def _is_garbage(context: Context, entry: Entry) -> bool:
    if not entry.replaces:
        return True
    # Once a source has changed, the announced object can never be switched to.
    replaces = entry.replaces
    changed = context.db.read(lambda tx: catalog.versions(tx, replaces)) != replaces
    return changed and context.db.write(lambda tx: garbage.condemn(tx, entry.id))


def _delete(context: ArchiveContext, entries: list[Entry]) -> None:
    tier, name = context.tiers[entries[0].tier], entries[0].object
    if alive := context.db.read(lambda tx: catalog.in_object(tx, tier.name, name)):
        rewrite = Move(context, tier, [[segment] for segment in alive])
        rewrite.run()
        if rewrite.damaged:
            raise rewrite.damaged[0]
        context.tiers.writable(tier.name, deleting=True)
    tier.delete(name)
    done = [entry.id for entry in entries if entry.replaces is None or age_of(entry.id) > garbage.SLOW_WRITER]
    now = context.db.now()

    def forget(tx: Tx) -> None:
        # Locked first, so that of two collectors the later one sees that nothing is left.
        endings = {one: journal.lock_ending(tx, one) for one in sorted({e.operation for e in entries if e.operation})}
        garbage.forget(tx, done)
        for operation_id, ending in endings.items():
            if not garbage.is_charged(tx, operation_id):
                journal.set_ending(tx, operation_id, Ending(ending.left, now))

    context.db.write(forget)
