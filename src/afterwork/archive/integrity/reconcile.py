"""Rebuilds the catalog from the tiers, after the database was lost or restored from a backup."""

from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.format.segment import index_for
from afterwork.archive.query.get import Hit, get_jobs
from afterwork.archive.tiers.base import Tier
from afterwork.model.errors import Conflict, SegmentDamaged, SegmentMissing, UnsupportedFormat
from afterwork.model.ids import FINGERPRINT_SIZE, id_fingerprints
from afterwork.model.record import decode_record, lines_of
from afterwork.model.results import ReconcileResult
from afterwork.model.segment import Segment
from afterwork.store import catalog, garbage, jobs, journal, lookup, meta
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


class Reconciliation:
    """Where the database and a tier both have a job, the copy whose life got further is kept."""

    def __init__(self, context: ArchiveContext, by: str) -> None:
        context.db.require_queue("reconcile")
        self._context = context
        self._operation = Operation("reconcile", by, context.db.now())
        self._result = ReconcileResult()

    def run(self, source: str | None, forget_missing: bool) -> ReconcileResult:
        context, result = self._context, self._result
        for error in self._context.tiers.check().values():
            raise error
        self._become(source)
        present = {tier.name: set(tier.objects(context.db.identity.name)) for tier in self._context.tiers.remote()}
        for tier in self._context.tiers.remote():
            # Newest first, so that of two equal copies the later one is kept.
            for name in sorted(present[tier.name], key=lambda name: name.rpartition("/")[2], reverse=True):
                try:
                    self._adopt_object(tier, name)
                except (SegmentDamaged, UnsupportedFormat) as error:
                    result.problems.append(str(error))
        dangling = [
            header
            for header in catalog.headers(context.db)
            if header.tier in present and header.object not in present[header.tier] and self._is_missing(header)
        ]
        for header in dangling:
            if forget_missing or self._found_elsewhere(header, {other.id for other in dangling}):
                context.db.write(lambda tx: self._forget(tx, header))  # noqa: B023
                result.headers_dropped += 1
            else:
                result.problems.append(
                    f"{self._context.tiers[header.tier].missing(header)} If it was purged after the backup was made, "
                    "reconcile with --forget-missing."
                )
        return result

    def _become(self, source: str | None) -> None:
        """A new database takes over a lost one's objects only when told whose, as tiers may be shared."""
        database = self._context.db
        own, sources = (
            database.identity.name,
            {name for tier in self._context.tiers.remote() for name in tier.sources()},
        )
        if source in (None, own) and (own in sources or not sources or source):
            return
        if source not in sources:
            raise Conflict(
                f"The tiers hold nothing of {source or 'this database'}; to take over the history of a lost one, "
                f"name it with --source: {', '.join(sorted(sources)) or '(none found)'}."
            )
        if own in sources:
            raise Conflict(f"This database already has objects in the tiers, as {own}, so it cannot become {source}.")
        database.write(lambda tx: meta.put(tx, "name", source))
        database.check_version()

    def _adopt_object(self, tier: Tier, name: str) -> None:
        database = self._context.db
        if not database.write(lambda tx: garbage.take_over(tx, tier.name, name)):
            return
        known = {header.id: header for header in database.read(lambda tx: catalog.in_object(tx, tier.name, name))}
        whole = [not known[one.id].removed if one.id in known else self._adopt(one) for one in tier.headers(name)]
        # Only now, or the collector could delete segments of the object that are not adopted yet.
        if not all(whole):
            database.write(lambda tx: garbage.record(tx, [(tier.name, name)]))

    def _adopt(self, header: Segment) -> bool:
        """Returns whether every job of the segment was taken."""
        context, plain = self._context, self._context.tiers.plain(header)
        found = [Hit(decode_record(line), line, header) for line in lines_of(plain)]
        ids = [hit.record.id for hit in found]

        def work(tx: Tx) -> tuple[int, int]:
            meta.lock_for_adding_history(tx)
            if catalog.versions(tx, [header.id]):  # a move that was under way has just listed it
                return len(found), 0
            existing = get_jobs(context, ids, self._pass_over_missing)
            erased = lookup.erased_among(tx, ids)
            kept = [
                hit.record.id
                for hit in found
                if (hit.record.redacted or hit.record.id not in erased)
                and _supersedes(hit, existing.get(hit.record.id))
            ]
            older = [existing[job_id] for job_id in kept if job_id in existing]
            ended = [hit for hit in older if hit.record.finished_at is not None]
            unfinished = [hit.record.id for hit in older if hit.record.finished_at is None]
            if len(removal.take(tx, ended)) + jobs.remove(tx, unfinished) != len(older):
                raise Conflict("Jobs changed during the reconciliation; stop the workers and run it again.")
            if kept:
                removed = tuple(sorted(set(ids).difference(kept)))
                catalog.add(tx, [(replace(header, jobs=len(kept), removed=removed), index_for(header, plain))])
                journal.record(tx, self._operation, len(kept), header.stored_bytes)
            return len(kept), len(older)

        added, superseded = context.db.write(work)
        self._result.segments_added += bool(added)
        self._result.jobs_added += added - superseded
        self._result.duplicates_removed += superseded + len(found) - added
        return added == len(found)

    def _pass_over_missing(self, _: Segment, error: Exception) -> None:
        if not isinstance(error, SegmentMissing):
            raise error

    def _is_missing(self, header: Segment) -> bool:
        try:
            self._context.tiers.plain(header)
        except SegmentMissing:
            return True
        return False

    def _found_elsewhere(self, header: Segment, dangling: set[str]) -> bool:
        """Its body is gone, but its locators still tell which jobs it had."""
        removed = id_fingerprints(header.removed)

        def check(tx: Tx) -> bool:
            index = catalog.index_of(tx, header.id)
            for low_id, high_id, _, marks in index.locators if index else ():
                others = [
                    found for owner, found in lookup.fingerprints_between(tx, low_id, high_id) if owner not in dangling
                ]
                if not _split(marks) <= _split(b"".join([removed, *others])):
                    return False
            return True

        return self._context.db.read(check)

    def _forget(self, tx: Tx, header: Segment) -> None:
        catalog.drop(tx, list(catalog.lock(tx, [header.id]).values()))
        details = {"segment": header.id, "tier": header.tier}
        journal.record(
            tx, Operation("forget", self._operation.by, self._operation.at, header.queue, None, details), header.jobs
        )


def _supersedes(found: Hit, existing: Hit | None) -> bool:
    if existing is None or found.recency > existing.recency:
        return True
    # Between equals, the tier's copy has the true archived_at; one in the database came back with a backup.
    return found.recency == existing.recency and (existing.segment is None or existing.segment.tier == "local")


def _split(fingerprints: bytes) -> set[bytes]:
    return {fingerprints[at : at + FINGERPRINT_SIZE] for at in range(0, len(fingerprints), FINGERPRINT_SIZE)}
