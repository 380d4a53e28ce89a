"""Compares the ledger with a checkpoint, with the tables that it speaks of, and with the tiers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.integrity.replay import Replay
from afterwork.archive.tiers import custody
from afterwork.archive.tiers.base import Tier
from afterwork.archive.tiers.ledger_copy import LedgerCopy
from afterwork.model.checkpoint import Checkpoint
from afterwork.model.errors import OutOfStep, SegmentDamaged, SegmentUnreadable
from afterwork.model.ledger import listed
from afterwork.model.segment import Segment
from afterwork.model.signing import PublicKey
from afterwork.model.text import counted
from afterwork.store import catalog, garbage, guards, journal, ledger
from afterwork.store.database import Database
from afterwork.store.transaction import Tx

_MOST_NAMED = 50


def audit(database: Database, replay: Replay) -> list[str]:
    """Replays the ledger, and returns how the database differs from it."""

    def compare(tx: Tx) -> list[str]:
        replay.read(ledger.entries(tx, replay.head.number))
        head = ledger.head(tx)
        if not head.number and not replay.head.number and not custody.known_tiers(tx):
            return []  # it is not open yet
        problems = [*_first(replay.breaks), *_first(replay.problems)]
        if head[:2] != replay.head[:2] or not head.number:
            problems.append(f"The ledger's last entries were removed or changed; it ends at {replay.head.number}.")
        for differences in (_in_catalog, _in_journal, _in_guards):
            problems += _first(differences(tx, replay))
        return problems

    # Most of it outside the snapshot, which would hold back the queue's clean-up.
    database.read(lambda tx: replay.read(ledger.entries(tx)))
    return database.snapshot(compare)


def against(database: Database, replay: Replay, checkpoint: Checkpoint | None, keys: Sequence[PublicKey]) -> list[str]:
    problems = []
    if checkpoint and checkpoint.database != database.identity.name:
        problems.append(f"The checkpoint is of the database {checkpoint.database}, not {database.identity.name}.")
    elif checkpoint and not checkpoint.entry:
        problems.append("The manifest is older than the ledger, and pins nothing; take a checkpoint, and export again.")
    elif checkpoint and replay.head.number < checkpoint.entry:
        problems.append(
            f"The ledger ends at entry {replay.head.number}, before the checkpoint's {checkpoint.entry}; "
            "the database was rolled back, or its ledger was cut short."
        )
    elif checkpoint and replay.trusted_hash != checkpoint.hash:
        problems.append(
            f"Entry {checkpoint.entry} of the ledger is not the checkpoint's; the ledger was rewritten, "
            "or the database was rolled back."
        )
    if keys and not replay.head.number:
        problems.append("The ledger is empty, so nothing is signed.")
    if replay.forged:
        problems.append(f"The history was changed without a trusted key, in {entries_text(replay.forged)}.")
    if keys and replay.unproved:
        problems.append(unproved_text(replay))
    return problems


def unproved_text(replay: Replay) -> str:
    return f"History was entered as it stood, with nothing to vouch for it, in {entries_text(replay.unproved)}."


def entries_text(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"the ledger's {'entries' if numbers[1:] else 'entry'} {', '.join(map(str, numbers[:5]))}{more}"


def in_tier(context: ArchiveContext, tier: Tier) -> list[str]:
    """What the tier has that the database does not know."""
    database = context.db
    try:
        copy = custody.require_own(database, tier)
    except OutOfStep as error:
        return [str(error)]

    def known(tx: Tx) -> set[str]:
        return catalog.objects_in(tx, tier.name) | {one.object for one in garbage.entries(tx) if one.tier == tier.name}

    present = set(tier.objects(database.identity.name))
    listed_objects = database.snapshot(known)
    if unknown := present - listed_objects:
        unknown &= set(tier.objects(database.identity.name))  # garbage may have gone since the first listing
    strays = (
        f"Tier {tier.name} has {name}, which the catalog does not list; `{custody.RECONCILE}` takes it in."
        for name in sorted(unknown)
    )
    changed = filter(None, (_in_object(database, tier, name) for name in sorted(present & listed_objects)))
    return _first(strays) + _first(changed) + _in_copy(database, copy)


def _in_object(database: Database, tier: Tier, name: str) -> str | None:
    """Whoever reads the tier alone, as with DuckDB, must find nothing but what the catalog lists."""

    def digests(headers: Iterable[Segment]) -> set[tuple[str, str]]:
        return {(one.id, listed(replace(one, salt=None)).digest) for one in headers}

    def settled(tx: Tx) -> list[Segment]:
        return [] if garbage.lists(tx, tier.name, name) else catalog.in_object(tx, tier.name, name)

    try:
        found, problem = tier.headers(name), f"The headers of {name} in tier {tier.name} are not those of the catalog."
    except SegmentUnreadable:
        return None  # reading its segments has said so
    except SegmentDamaged as error:
        found, problem = [], str(error)
    expected = database.snapshot(settled)
    return problem if expected and digests(found) != digests(expected) else None


def _in_copy(database: Database, copy: LedgerCopy) -> list[str]:
    last, shared = copy.last.number, custody.shared_entries(database, copy)
    return (
        [f"Entry {shared + 1} of the ledger differs from its copy in tier {copy.tier.name}."] if shared < last else []
    )


def _in_catalog(tx: Tx, replay: Replay) -> Iterator[str]:
    expected = dict(replay.segments)
    for headers in catalog.pages_in(tx):
        for header in headers:
            if (known := expected.pop(header.id, None)) != listed(header):
                how = "is not as the ledger lists it" if known else "is in the catalog, but not in the ledger"
                yield f"Segment {header.id} (queue {header.queue}, tier {header.tier}) {how}."
    for segment_id, one in expected.items():
        yield f"Segment {segment_id} ({counted(one.jobs)}, tier {one.tier}) is in the ledger, but not in the catalog."


def _in_journal(tx: Tx, replay: Replay) -> Iterator[str]:
    expected = dict(replay.lines)
    for line, ending in journal.rows(tx):
        if (known := expected.pop(line.id, None)) != line or ending != replay.endings.get(line.id):
            yield f"The journal's operation {line.id} ({line.action}) was {'changed' if known else 'added'}."
    for line in expected.values():
        yield f"The journal's operation {line.id} ({line.action}) was removed."


def _in_guards(tx: Tx, replay: Replay) -> Iterator[str]:
    yield from _differences("Hold {}", replay.holds, {hold.id: hold.digest for hold in guards.hold_rows(tx)})
    yield from _differences("The floor of queue {}", replay.floors, guards.read_floors(tx))
    yield from _differences('The delete_after = "never" of queue {}', replay.spared, guards.read_spared(tx))
    yield from _differences("The erased id {}", dict.fromkeys(replay.erased), dict.fromkeys(guards.erased_ids(tx)))
    both = replay.erased_times.values(), guards.all_erased_times(tx)
    expected, found = ({f"{one.job_id} under {one.id}": one.times for one in kept} for kept in both)
    yield from _differences("What is kept of the erased job {}", expected, found)


def _differences(what: str, expected: Mapping[str, object], found: Mapping[str, object]) -> Iterator[str]:
    for name in sorted({name for name, _ in expected.items() ^ found.items()}):
        how = "added" if name not in expected else "changed" if name in found else "removed"
        yield f"{what.format(name)} was {how}, and the ledger does not say so."


def _first(problems: Iterable[str]) -> list[str]:
    remaining = iter(problems)
    named = [*islice(remaining, _MOST_NAMED)]
    more = sum(1 for _ in remaining)
    return [*named, f"There are {more:,} more like that."] if more else named
