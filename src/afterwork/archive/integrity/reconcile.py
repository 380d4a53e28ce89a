"""Brings the database into step with its tiers, after it was lost, restored from a backup, moved or copied."""

from collections.abc import Iterable
from functools import partial

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.deletion.guard import Guard
from afterwork.archive.integrity.adopt import Correct, adopt, take_out, was_erased, write_steadily
from afterwork.archive.integrity.catch_up import CaughtUp, LedgerBroken, catch_up
from afterwork.archive.integrity.replay import Replay
from afterwork.archive.integrity.takeover import choose_source
from afterwork.archive.query.get import Hit, get_jobs
from afterwork.archive.retention.garbage import collect_garbage
from afterwork.archive.retention.last_pass import forget_errors
from afterwork.archive.tiers import custody
from afterwork.archive.tiers.ledger_copy import LedgerCopy
from afterwork.model.chunks import chunks
from afterwork.model.errors import OutOfStep, SegmentDamaged, SegmentMissing, UnsupportedFormat
from afterwork.model.ids import id_fingerprints, split_fingerprints
from afterwork.model.record import DELETED, redact
from afterwork.model.results import ReconcileResult
from afterwork.model.segment import Segment
from afterwork.model.text import counted
from afterwork.store import catalog, garbage, journal, ledger, lookup, meta, receipts
from afterwork.store.journal import Operation
from afterwork.store.ledger_opening import begin_again, ensure_open
from afterwork.store.transaction import Tx

_BATCH = 500


class Reconciliation:
    def __init__(self, context: ArchiveContext, by: str, correct: Correct) -> None:
        context.db.require_queue("reconcile")
        self._context, self._correct = context, correct
        self._operation = Operation("reconcile", by, context.db.now())
        self._result = ReconcileResult()
        self._state = CaughtUp()

    def run(self, source: str | None, forget_missing: bool, new_ledger: bool) -> ReconcileResult:
        context, database, result = self._context, self._context.db, self._result
        for tier in context.tiers.remote() if forget_missing else ():
            if tier.is_new():  # `migrate` refuses an empty tier in the place of one with jobs
                tier.migrate(check_only=False)
        for error in context.tiers.check().values():
            raise error
        ensure_open(database)
        copies = choose_source(context, source, forget_missing)
        asked = {"source": source, "new_ledger": new_ledger}
        self._operation.details.update({name: value for name, value in asked.items() if value})
        try:
            self._state = catch_up(database, copies, self._operation)
        except LedgerBroken:
            if not new_ledger:
                raise
            database.write(begin_again)
            self._state = catch_up(database, [], self._operation)
        result.entries_added, result.holds_restored = self._state.entries, self._state.holds
        result.problems += [] if new_ledger else self._state.problems
        present = {tier.name: set(tier.objects(database.identity.name)) for tier in context.tiers.remote()}
        lost, needed = self._adopt_all(present)
        self._forget_dangling(present, needed, forget_missing)
        self._forget_awaited(lost, forget_missing)
        self._erase_again()
        self._purge_again(self._state.replay.returned - needed)
        database.write(_restore_receipts)
        self._finish(copies, new_ledger)
        return result

    def _adopt_all(self, present: dict[str, set[str]]) -> tuple[set[str], set[str]]:
        """Returns the ledger's segments that no tier has, and the segments that may have to stand in for them."""
        database, state = self._context.db, self._state
        unknown: list[Segment] = []
        stale: set[tuple[str, str]] = set()  # objects with jobs that must not stay in them
        for tier in self._context.tiers.remote():
            for name in present[tier.name]:
                if not database.write(lambda tx: garbage.take_over(tx, tier.name, name)):  # noqa: B023
                    continue
                known = {one.id: one for one in database.read(lambda tx: catalog.in_object(tx, tier.name, name))}  # noqa: B023
                stale.update((tier.name, name) for one in known.values() if one.removed)
                try:
                    unknown += [one for one in tier.headers(name) if one.id not in known]
                except (SegmentDamaged, UnsupportedFormat) as error:
                    self._result.problems.append(str(error))
        # Newest first, so that of two equal copies the later one is kept.
        unknown.sort(key=lambda header: header.id, reverse=True)
        unread: set[tuple[str, str]] = set()
        lost = state.awaited - self._adopt([one for one in unknown if one.id in state.awaited], stale, unread)
        needed = state.replay.still_needed(lost | self._unreadable_successors(present))
        others = [one for one in unknown if one.id not in state.awaited]
        wanted = {one.id for one in others if one.id in needed or one.id not in state.replay.entry_of}
        self._adopt([one for one in others if one.id in wanted], stale, unread)
        stale.update((one.tier, one.object) for one in others if one.id not in wanted)
        # Only now, or the collector could delete segments of an object that are not adopted yet.
        database.write(lambda tx: garbage.record(tx, stale - unread))
        return lost, needed

    def _adopt(self, headers: Iterable[Segment], stale: set[tuple[str, str]], unread: set[tuple[str, str]]) -> set[str]:
        adopted = set()
        for header in headers:
            try:
                if not adopt(self._context, header, self._state, self._operation, self._result, self._correct):
                    stale.add((header.tier, header.object))
                adopted.add(header.id)
            except (SegmentDamaged, UnsupportedFormat) as error:
                unread.add((header.tier, header.object))
                self._result.problems.append(str(error))
        return adopted

    def _unreadable_successors(self, present: dict[str, set[str]]) -> set[str]:
        return {one.id for one in self._without_object(present)} - self._state.replay.returned

    def _without_object(self, present: dict[str, set[str]]) -> list[Segment]:
        headers = catalog.headers(self._context.db)
        return [one for one in headers if one.tier in present and one.object not in present[one.tier]]

    def _forget_dangling(self, present: dict[str, set[str]], needed: set[str], forget_missing: bool) -> None:
        context = self._context
        dangling = [header for header in self._without_object(present) if self._is_missing(header)]
        ids, erased = {header.id for header in dangling}, split_fingerprints(id_fingerprints(self._state.replay.erased))
        for header in dangling:
            accounted = header.id in self._state.replay.returned and header.id not in needed
            accounted = accounted or self._found_elsewhere(header, ids, erased)
            if not (accounted or forget_missing):
                self._result.problems.append(
                    f"{context.tiers[header.tier].missing(header)} Restore it, or reconcile with --forget-missing."
                )
                continue
            operation = self._operation if accounted else self._forgetting(header.id, header.tier, header.queue)

            def forget(tx: Tx) -> None:
                catalog.drop(tx, list(catalog.lock(tx, [header.id]).values()))  # noqa: B023
                journal.record(tx, operation, 0 if accounted else header.jobs)  # noqa: B023

            context.db.write(forget)
            self._result.headers_dropped += 1

    def _forget_awaited(self, lost: set[str], forget_missing: bool) -> None:
        """Takes out of the ledger what was not adopted: segments whose jobs are all elsewhere, and lost ones."""
        for segment_id in sorted(self._state.awaited):
            known = self._state.replay.segments[segment_id]
            if segment_id in lost and not forget_missing:
                self._result.problems.append(
                    f"Segment {segment_id} ({counted(known.jobs)}) is in the ledger, but cannot be taken from tier "
                    f"{known.tier}. Restore it, or reconcile with --forget-missing."
                )
            elif segment_id not in self._state.entered:
                self._context.db.write(partial(self._unlist, segment_id, segment_id in lost))

    def _unlist(self, segment_id: str, lost: bool, tx: Tx) -> None:
        known = self._state.replay.segments[segment_id]
        catalog.discard_remains(tx, segment_id)
        ledger.pending(tx).entry.dropped[segment_id] = known
        journal.record(tx, self._forgetting(segment_id, known.tier) if lost else self._operation, lost * known.jobs)

    def _erase_again(self) -> None:
        """Not through the guard: these jobs were erased before any hold that covers them now."""
        context, state = self._context, self._state
        erasing, redacting = self._again("erase"), self._again("redact")

        def work(ids: list[str], tx: Tx) -> int:
            back = [hit for hit in get_jobs(context, ids, lambda *_: None).values() if was_erased(hit, state)]
            blanked = [hit for hit in back if hit.record.finished_at and not state.replay.erased[hit.record.id]]
            take_out(tx, back)
            self._correct(tx, [(hit.record, DELETED) for hit in back if not hit.record.finished_at], erasing.at)
            removal.put_back(tx, [(hit, redact(hit.record)) for hit in blanked], context.archival)
            for operation, jobs in ((erasing, len(back) - len(blanked)), (redacting, len(blanked))):
                if jobs:
                    journal.record(tx, operation, jobs)
            return len(back)

        for ids in chunks(sorted(state.replay.erased), _BATCH):
            self._result.jobs_erased += write_steadily(context, partial(work, ids))

    def _again(self, action: str) -> Operation:
        return Operation(action, self._operation.by, self._operation.at, None, "done again after a restore")

    def _purge_again(self, segment_ids: set[str]) -> None:
        """What adoption has left in a segment that the ledger had replaced was purged after the backup."""
        context, guard = self._context, Guard(self._context, in_step=True)
        operation = self._again("purge")
        for header in [one for one in catalog.headers(context.db) if one.id in segment_ids]:
            try:
                hits = [Hit(record, b"", header) for record in context.tiers.records(header)]
                self._result.jobs_purged += len(guard.destroy_jobs(operation, hits)[0])
            except (SegmentDamaged, UnsupportedFormat) as error:
                self._result.problems.append(str(error))

    def _finish(self, copies: list[LedgerCopy], new_ledger: bool) -> None:
        context, database = self._context, self._context.db
        # An entry of its own, so that a database which this one replaces finds itself behind.
        database.write(lambda tx: journal.record(tx, self._operation))
        if new_ledger:
            database.write(begin_again)
        known = database.read(custody.known_tiers)
        for copy in copies:
            tier = copy.tier
            same = tier.name in known and known[tier.name].identity == tier.identify()
            if same or not custody.lacks_objects(database, tier):
                custody.publish(database, copy, after=custody.shared_entries(database, copy))

        def end(tx: Tx) -> None:
            meta.put(tx, "reconciling", "")
            custody.set_behind(tx, "")
            forget_errors(tx, custody.RECONCILE)

        database.write(end)
        try:
            self._result.problems += collect_garbage(context).errors
            context.tiers.sync()
        except OutOfStep as error:
            self._result.problems.append(str(error))

    def _forgetting(self, segment_id: str, tier: str, queue: str | None = None) -> Operation:
        details = {"segment": segment_id, "tier": tier}
        return Operation("forget", self._operation.by, self._operation.at, queue, None, details)

    def _is_missing(self, header: Segment) -> bool:
        try:
            self._context.tiers.plain(header)
        except SegmentMissing:
            return True
        return False

    def _found_elsewhere(self, header: Segment, dangling: set[str], erased: set[bytes]) -> bool:
        """Its body is gone, but its locators still tell which jobs it had."""
        removed = id_fingerprints(header.removed)

        def check(tx: Tx) -> bool:
            index = catalog.index_of(tx, header.id)
            for low_id, high_id, _, marks in index.locators if index else ():
                others = [
                    found for owner, found in lookup.fingerprints_between(tx, low_id, high_id) if owner not in dangling
                ]
                if not split_fingerprints(marks) - erased <= split_fingerprints(b"".join([removed, *others])):
                    return False
            return True

        return self._context.db.read(check)


def _restore_receipts(tx: Tx) -> None:
    """So that a source gives again the jobs that were lost, and none that were purged."""
    replay = Replay().read(ledger.entries(tx))
    lost = replay.with_forerunners(replay.forgotten - replay.segments.keys())
    for stored in ledger.entries(tx):
        if b'"receipts":' in stored.text and (entry := stored.read()):
            void = [one for one in entry.receipts if one.segment in lost]
            receipts.restore(tx, [one for one in entry.receipts if one not in void], void)
