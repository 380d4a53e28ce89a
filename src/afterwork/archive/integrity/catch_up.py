"""Gives a restored database the entries that its tiers have and it lacks, and with them its journal and guards.

What the database did since the restore cannot stay in the chain, because a checkpoint may name the tiers' entries.
It is entered again after them, as the difference between the two.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from afterwork.archive.integrity.replay import Replay
from afterwork.archive.tiers.custody import RECONCILE
from afterwork.archive.tiers.ledger_copy import LedgerCopy
from afterwork.model.checkpoint import public_keys
from afterwork.model.chunks import chunks
from afterwork.model.errors import Conflict
from afterwork.model.job import LOCAL
from afterwork.model.ledger import Entry, Head, Stored
from afterwork.model.signing import signer_for
from afterwork.store import catalog, guards, journal, ledger, meta
from afterwork.store.database import Database
from afterwork.store.guards import HoldRow
from afterwork.store.journal import Operation
from afterwork.store.ledger_opening import PER_ENTRY
from afterwork.store.transaction import Tx


class LedgerBroken(Conflict):
    pass


@dataclass
class CaughtUp:
    replay: Replay = field(default_factory=Replay)
    awaited: set[str] = field(default_factory=set)  # segments that the ledger lists, and the catalog lacks
    entered: set[str] = field(default_factory=set)  # segments that were adopted since
    entries: int = 0
    holds: int = 0
    problems: list[str] = field(default_factory=list)


def catch_up(database: Database, copies: Sequence[LedgerCopy], operation: Operation) -> CaughtUp:
    chains = sorted((_chained(copy.entries()) for copy in copies), key=len, reverse=True)
    holds = [hold for copy in copies if (state := copy.state()) for hold in state.holds]

    def work(tx: Tx) -> CaughtUp:
        guards.bump_epoch(tx)
        head, result = ledger.head(tx, lock=True), CaughtUp()
        meta.put(tx, "reconciling", "yes")
        own = _mended(tx, head, chains)
        theirs = next((chain for chain in chains if chain != own[: len(chain)]), None)
        rows = [*guards.hold_rows(tx), *holds]
        if theirs:
            _Join(tx, own, theirs, head, result).enter(operation, rows)
        result.replay = Replay().read(ledger.entries(tx))
        _bring_tables_up(tx, result, rows)
        ledger.discard_pending(tx)
        present = {header.id for headers in catalog.pages_in(tx) for header in headers}
        result.awaited = result.replay.segments.keys() - present
        return result

    return database.write(work)


class _Join:
    def __init__(self, tx: Tx, own: list[Stored], theirs: list[Stored], head: Head, result: CaughtUp) -> None:
        self._tx = tx
        fork = next((n for n, pair in enumerate(zip(own, theirs, strict=False)) if pair[0] != pair[1]), len(own))
        signer = signer_for(tx.signing_key)
        self._common = Replay().read(own[:fork])
        self._own = Replay(public_keys(signer.public_key if signer else None), fork).read(own)
        self._theirs = Replay().read(theirs)
        self._last = self._theirs.head._replace(signer=self._theirs.head.signer or head.signer)
        ledger.cut_after(tx, fork)
        ledger.extend(tx, theirs[fork:], self._last)
        result.entries = len(theirs) - fork

    def enter(self, operation: Operation, rows: Sequence[HoldRow]) -> None:
        own, theirs = self._own, self._theirs
        added = {name: one for name, one in own.segments.items() if theirs.segments.get(name) != one}
        for name in own.segments.keys() - added.keys():
            if own.entry_of[name] != theirs.entry_of[name]:
                ledger.point_at(self._tx, theirs.entry_of[name], [name])
        lost = {name: one for name, one in theirs.segments.items() if one.tier == LOCAL and name not in own.segments}
        doubtful = bool(own.forged or own.unproved or own.problems)
        entries = [self._guards(rows), *self._journal()]
        entries += [Entry(erased=ids) for ids in _chunks(own.erased.keys() - theirs.erased.keys())]
        times = [one for ids, one in own.erased_times.items() if ids not in theirs.erased_times]
        entries += [Entry(erased_times=kept) for kept in chunks(times, PER_ENTRY)]
        entries += [Entry(added={name: added[name] for name in names}) for names in _chunks(added)]
        for entry in filter(Entry().__ne__, entries):
            entry.lines.append(operation.line())
            entry.unproved |= doubtful
            self._last = ledger.append(self._tx, self._last, entry)
        why = "archived into the database after its backup; those that the backup had are still here"
        forgetting = Operation("forget", operation.by, operation.at, None, why)
        for names in _chunks(lost):
            line = forgetting.line(sum(lost[name].jobs for name in names))
            entry = Entry(lines=[line], dropped={name: lost[name] for name in names})
            self._last = ledger.append(self._tx, self._last, entry)

    def _guards(self, rows: Sequence[HoldRow]) -> Entry:
        """Where both changed a guard, the stricter one stands."""
        own, theirs, common = self._own, self._theirs, self._common
        entry, at_hand = Entry(), {row.digest for row in rows}
        for row in rows:
            new = row.id not in theirs.released and row.id not in own.released
            if new and entry.holds.get(row.id, theirs.holds.get(row.id)) not in at_hand:
                entry.holds[row.id] = row.digest
                entry.unproved |= row.id in theirs.holds
        entry.released = sorted(theirs.holds.keys() & own.released)
        for queue, floor in own.floors.items() - common.floors.items():
            changed_too = theirs.floors.get(queue) != common.floors.get(queue)
            entry.floors[queue] = max(floor, theirs.floors[queue]) if changed_too else floor
        for queue, never in own.spared.items() - common.spared.items():
            entry.spared[queue] = never or (
                theirs.spared.get(queue) != common.spared.get(queue) and theirs.spared[queue]
            )
        return entry

    def _journal(self) -> Iterator[Entry]:
        own, theirs, lines = self._own, self._theirs, []
        for line in own.lines.values():
            if (other := theirs.lines.get(line.id)) is None:
                lines.append(line)
            elif line.jobs > other.jobs:
                lines.append(msgspec.structs.replace(line, jobs=line.jobs - other.jobs, bytes=line.bytes - other.bytes))
        yield from (Entry(lines=some) for some in chunks(lines, PER_ENTRY))
        yield Entry(endings={name: own.endings[name] for name in own.endings.keys() - theirs.endings.keys()})


def _chained(entries: Iterator[Stored]) -> list[Stored]:
    """As many entries as follow from each other."""
    chain: list[Stored] = []
    for stored in entries:
        entry = stored.read()
        if not entry or (entry.number, stored.number) != (len(chain) + 1,) * 2:
            break
        if chain and entry.previous != chain[-1].hash:
            return chain[:-1]  # either of the two may be the changed one
        chain.append(stored)
    return chain


def _mended(tx: Tx, head: Head, chains: Sequence[list[Stored]]) -> list[Stored]:
    """The database's own ledger, with what is damaged in it taken from a tier."""
    own = list(ledger.entries(tx))
    for chain in ([], *chains):
        whole = _chained(iter([*chain[: head.number], *(one for one in own if one.number > len(chain))]))
        if whole and (whole[-1].number, whole[-1].hash) == head[:2]:
            if whole != own:
                ledger.cut_after(tx, -1)
                ledger.extend(tx, whole, head)
            return whole
    raise LedgerBroken(
        "The ledger is damaged, and no tier has a whole copy; restore the database from a backup, "
        f"or give up all earlier checkpoints with `{RECONCILE} --new-ledger`."
    )


def _bring_tables_up(tx: Tx, result: CaughtUp, rows: Sequence[HoldRow]) -> None:
    replay = result.replay
    stored = {line.id: (line, ending) for line, ending in journal.rows(tx)}
    for name, line in replay.lines.items():
        if stored.get(name) != (line, ending := replay.endings.get(name)):
            journal.put(tx, line, ending)
    in_force, at_hand = {row.id: row.digest for row in guards.hold_rows(tx)}, {row.digest: row for row in rows}
    for hold_id, digest in replay.holds.items() - in_force.items():
        if digest not in at_hand:
            result.problems.append(f"Hold {hold_id} is in the ledger, but no tier has its filter; add it again.")
            continue
        guards.put_hold(tx, at_hand[digest])
        result.holds += 1
    for hold_id in in_force.keys() & (replay.released - replay.holds.keys()):
        guards.remove_hold(tx, hold_id)
    for queue, floor in replay.floors.items():
        guards.set_floor(tx, queue, floor)
    guards.set_spared(tx, guards.read_spared(tx) | replay.spared)
    for ids in _chunks(replay.erased.keys() - set(guards.erased_ids(tx))):
        guards.remember_erased(tx, ids)
    for kept in chunks(sorted({*replay.erased_times.values()}.difference(guards.all_erased_times(tx))), PER_ENTRY):
        guards.remember_times(tx, kept)


def _chunks(names: Iterable[str]) -> Iterator[list[str]]:
    return chunks(sorted(names), PER_ENTRY)
