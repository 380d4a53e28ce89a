"""Reads a ledger from its first entry, and works out what the database must hold."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from afterwork.model.ledger import DESTROYING, Ending, Entry, Head, Line, Listed, Stored
from afterwork.model.namesakes import ErasedTimes
from afterwork.model.signing import PublicKey
from afterwork.store.guards import weakens

# After these, a dropped segment's jobs are in the segments that the same entry adds, or were meant to go.
_ACCOUNTED = DESTROYING - {"forget"} | {"move", "rekey"}


class Replay:
    def __init__(self, keys: Sequence[PublicKey] = (), trusted_until: int = 0) -> None:
        """With keys, each later entry that changes the history must be signed by one of them."""
        self._keys = keys
        self._trusted_until = trusted_until
        self.head = Head()
        self.trusted_hash = ""
        self.segments: dict[str, Listed] = {}
        self.entry_of: dict[str, int] = {}  # for every segment that there ever was, the last entry that added it
        self.digests: dict[str, str] = {}  # and its digest
        self.returned: set[str] = set()  # segments that had been dropped, and came back with a backup
        self.lines: dict[str, Line] = {}
        self.endings: dict[str, Ending] = {}
        self.erased: dict[str, bool] = {}  # whether even a redacted record must not come back
        self.erased_times: dict[tuple[str, str], ErasedTimes] = {}  # by its two ids
        self.holds: dict[str, str] = {}
        self.released: set[str] = set()
        self.floors: dict[str, int] = {}
        self.spared: dict[str, bool] = {}
        self._successions: list[tuple[tuple[str, ...], tuple[str, ...], bool]] = []
        self.forgotten: set[str] = set()  # segments that were lost, and given up
        self.breaks: list[str] = []  # in the chain itself
        self.problems: list[str] = []
        # Of the entries after the trusted ones:
        self.destroyed: dict[str, Line] = {}
        self.revived: dict[str, Line] = {}  # counting only the jobs that were taken from the archive
        self.forged: list[int] = []
        self.unsigned: list[int] = []
        self.unproved: list[int] = []

    def read(self, entries: Iterable[Stored]) -> "Replay":
        for stored in entries:
            entry = stored.read()
            self._follow(stored, entry)
            if entry:
                if stored.number > self._trusted_until:
                    self._judge(stored, entry)
                self._change_catalog(stored.number, entry)
                self._change_rest(entry)
        return self

    def still_needed(self, lost: Iterable[str]) -> set[str]:
        """The segments, dropped or not, that may have the last copy of a job which was never meant to go."""
        needed = set(lost)
        for dropped, added, accounted in reversed(self._successions):
            if not accounted or not needed.isdisjoint(added):
                needed.update(dropped)
        return needed

    def with_forerunners(self, segment_ids: Iterable[str]) -> set[str]:
        """These segments, and those that their jobs were in before."""
        found = set(segment_ids)
        for dropped, added, _ in reversed(self._successions):
            if not found.isdisjoint(added):
                found.update(dropped)
        return found

    def _follow(self, stored: Stored, entry: Entry | None) -> None:
        last, number = self.head, stored.number
        if number != last.number + 1:
            self.breaks.append(f"The ledger lacks its entries {last.number + 1} to {number - 1}.")
        elif entry is None or entry.number != number:
            self.breaks.append(f"Entry {number} of the ledger is damaged.")
        elif entry.previous != last.hash:
            self.breaks.append(f"Entry {number} of the ledger does not follow from the one before; one was changed.")
        signed = stored.signature or (last.signer and not (entry and entry.changes_history))
        self.head = Head(number, stored.hash, "signed" if signed else "")
        if number == self._trusted_until:
            self.trusted_hash = self.head.hash

    def _judge(self, stored: Stored, entry: Entry) -> None:
        if self._keys and not any(key.signed("entry", stored.text, stored.signature) for key in self._keys):
            (self.unsigned if self._is_harmless(entry) else self.forged).append(stored.number)
        # The first entry has only guards, and those of a new database are none.
        if entry.unproved and stored.number > 1:
            self.unproved.append(stored.number)
        for line in entry.lines:
            if line.action in DESTROYING:
                _add_up(self.destroyed, line)
            elif line.action in ("restore", "retry") and entry.dropped:
                _add_up(self.revived, replace(line, jobs=_jobs(entry.dropped) - _jobs(entry.added)))

    def _is_harmless(self, entry: Entry) -> bool:
        edits = any(line.jobs < 0 or self.lines.get(line.id, line).action != line.action for line in entry.lines)
        weaker = weakens(self.floors, entry.floors) or weakens(self.spared, entry.spared)
        return not (entry.changes_history or edits or weaker or entry.holds.keys() & self.holds.keys())

    def _change_catalog(self, number: int, entry: Entry) -> None:
        actions = {line.action for line in entry.lines}
        for segment_id, seen in entry.dropped.items():
            if self.segments.pop(segment_id, None) != seen:
                self.problems.append(
                    f"Segment {segment_id} was not as the ledger lists it when entry {number} took it."
                )
        if not actions - {"move"} and not entry.unproved and _jobs(entry.added) != _jobs(entry.dropped):
            self.problems.append(f"Entry {number} of the ledger adds or removes jobs, and names no cause.")
        if "reconcile" not in actions and not entry.unproved:
            for segment_id in entry.added.keys() & self.segments.keys():
                self.problems.append(f"Entry {number} of the ledger lists segment {segment_id} a second time.")
        self.returned |= {
            one
            for one in entry.added.keys() - entry.dropped.keys()
            if one in self.entry_of and one not in self.segments
        }
        self.segments |= entry.added
        self.entry_of |= dict.fromkeys(entry.added, number)
        self.digests |= {segment_id: one.digest for segment_id, one in entry.added.items()}
        if entry.dropped:
            self.forgotten.update(entry.dropped if "forget" in actions else ())
            self._successions.append((tuple(entry.dropped), tuple(entry.added), actions <= _ACCOUNTED))

    def _change_rest(self, entry: Entry) -> None:
        for line in entry.lines:
            _add_up(self.lines, line)
        self.endings |= entry.endings
        whole = bool(entry.lines) and entry.lines[-1].action == "erase"
        self.erased |= {job_id: whole or self.erased.get(job_id, False) for job_id in entry.erased}
        self.erased_times |= {one[:2]: one for one in entry.erased_times}
        self.holds |= entry.holds
        for hold_id in entry.released:
            self.holds.pop(hold_id, None)
            self.released.add(hold_id)
        self.floors |= entry.floors
        self.spared |= entry.spared


def _jobs(segments: dict[str, Listed]) -> int:
    return sum(one.jobs for one in segments.values())


def _add_up(lines: dict[str, Line], line: Line) -> None:
    old = lines.get(line.id)
    lines[line.id] = replace(old, jobs=old.jobs + line.jobs, bytes=old.bytes + line.bytes) if old else line
