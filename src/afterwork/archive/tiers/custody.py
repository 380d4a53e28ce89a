"""Makes sure that a tier is this database's to change, and keeps the tier's copy of the ledger up to date."""

from collections.abc import Container
from itertools import takewhile

import msgspec

from afterwork.archive.tiers.base import Tier
from afterwork.archive.tiers.ledger_copy import PAGE, LedgerCopy, State
from afterwork.model.errors import OutOfStep
from afterwork.model.ledger import Head
from afterwork.store import catalog, guards, ledger, meta
from afterwork.store.database import Database
from afterwork.store.place import place_of
from afterwork.store.transaction import Tx

RECONCILE = "afterwork archive reconcile"
# Two databases that wrote at the same moment have each left a last file.
_LAST_FILES = 4


class Known(msgspec.Struct, frozen=True):
    """What the database remembers of a tier: its own name, and the last entry that was copied to it."""

    identity: str
    number: int


def known_tiers(tx: Tx) -> dict[str, Known]:
    return msgspec.json.decode(meta.get(tx, "tiers") or "{}", type=dict[str, Known])


def set_known_tiers(tx: Tx, known: dict[str, Known]) -> None:
    meta.put(tx, "tiers", msgspec.json.encode(known).decode())


def require_not_reconciling(database: Database) -> None:
    if database.read(lambda tx: meta.get(tx, "reconciling")):
        raise OutOfStep(f"A reconciliation has not ended, so nothing is moved or deleted; run `{RECONCILE}`.")


class Behind(OutOfStep):
    @classmethod
    def of(cls, tier: str) -> "Behind":
        return cls(
            f"Tier {tier} knows of changes that this database lacks, as after a restore from a backup, so "
            f"nothing is moved or deleted; run `{RECONCILE}`."
        )


def set_behind(tx: Tx, tier: str) -> None:
    """Keeps the name of the tier that is ahead of the database, for processes that cannot ask that tier."""
    meta.put(tx, "behind", tier)


def require_not_behind(database: Database, in_step: Container[str]) -> None:
    """`in_step` has the tiers that were just found to be this database's."""
    if tier := database.read(lambda tx: meta.get(tx, "behind")):
        if tier not in in_step:
            raise Behind.of(tier)
        database.write(lambda tx: set_behind(tx, ""))


def require_own(database: Database, tier: Tier) -> LedgerCopy:
    """Raises unless the database may write and delete in the tier. It changes nothing."""
    # Read before the tier is, so that what another process copies meanwhile cannot make the tier look old.
    known = database.read(known_tiers).get(tier.name)
    identity, copy = tier.identify(), LedgerCopy(tier, database.identity.name)
    if identity != known.identity if known else lacks_objects(database, tier):
        raise OutOfStep(
            f"Tier {tier.name} ({tier.label}) is not the one that this database knows, so nothing is moved or "
            f"deleted; mend its URL, or if it is meant to replace that one, run `{RECONCILE}`."
        )
    require_same_database(database, copy)
    if is_behind(database, copy):
        raise Behind.of(tier.name)
    # A listing can miss a file that is being replaced.
    if known and copy.last.number < known.number:
        if LedgerCopy(tier, database.identity.name).last.number >= known.number:
            return require_own(database, tier)
        raise OutOfStep(
            f"Tier {tier.name} ({tier.label}) lacks what this database wrote to it, as a copy or a backup of it "
            f"would, so nothing is moved or deleted; mend its URL, or if it was restored, run `{RECONCILE}`."
        )
    return copy


def is_behind(database: Database, copy: LedgerCopy) -> bool:
    last_page = [file for file in copy.pages if file.page == copy.pages[-1].page][-_LAST_FILES:]
    return not database.read(lambda tx: all(ledger.has(tx, file.number, file.hash) for file in last_page))


def require_same_database(database: Database, copy: LedgerCopy) -> None:
    if (state := copy.state()) and not database.read(place_of).continues(state.place):
        raise OutOfStep(
            f"Tier {copy.tier.name} was written by this database in another place, so nothing is moved or deleted; "
            f"if this one replaces it, run `{RECONCILE} --source {database.identity.name}`, "
            f"and if it is a copy, `{RECONCILE} --as-copy`."
        )


def lacks_objects(database: Database, tier: Tier) -> bool:
    """Whether the catalog places objects in the tier, and the tier has none of them."""

    def listed() -> set[str]:
        return database.read(lambda tx: catalog.objects_in(tx, tier.name))

    if not (before := listed()):
        return False
    return before.isdisjoint(tier.objects(database.identity.name)) and before <= listed()


def shared_entries(database: Database, copy: LedgerCopy) -> int:
    """How many entries, from the first on, are the same in the database and in the copy."""

    def count(tx: Tx) -> int:
        pairs = zip(ledger.entries(tx), copy.entries(), strict=False)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))

    return database.read(count)


def publish(database: Database, copy: LedgerCopy, *, after: int | None = None) -> None:
    """Copies the holds and the new entries. With `after`, what the tier has beyond that entry is replaced."""
    # In this order, so that what replaces the tier's state is never older than it.
    old, here = copy.state(), database.read(place_of)
    head, holds = database.snapshot(lambda tx: (ledger.head(tx), guards.hold_rows(tx)))
    state = State(here.joined(old.place) if old and here.continues(old.place) else here, holds)
    # First, so that the tier never has the entry of a hold without the hold.
    if state != old or after is not None:
        copy.put_state(state, head)
    done = copy.last.number if after is None else min(after, head.number - 1)
    while done < head.number:
        start = done // PAGE * PAGE
        entries = database.read(lambda tx: ledger.page(tx, start, PAGE))  # noqa: B023
        if [one.number for one in entries] != [*range(start + 1, start + 1 + len(entries))] or (
            start + len(entries) <= done
        ):
            raise OutOfStep(f"The ledger lacks entries, so nothing is moved or deleted; run `{RECONCILE}`.")
        copy.put_page(entries)
        done = entries[-1].number
    if after is not None:
        copy.keep_only(lambda file: database.read(lambda tx: ledger.has(tx, file.number, file.hash)))
    copy.sweep()
    _remember(database, copy.tier, copy.last, exactly=after is not None)


def _remember(database: Database, tier: Tier, last: Head, exactly: bool) -> None:
    def store(tx: Tx) -> None:
        ledger.head(tx, lock=True)
        known = known_tiers(tx)
        if exactly or tier.name not in known or known[tier.name].number < last.number:
            set_known_tiers(tx, known | {tier.name: Known(identity, last.number)})

    known = database.read(known_tiers).get(tier.name)
    if exactly or not known or known.number < last.number:
        identity = known.identity if known and not exactly else tier.identify()
        database.write(store)
