"""Copies segments into a fresh object and switches the catalog to it. Moves, merges and rewrites all do this.

The order is what makes a crash harmless: announce the name, write, read back, switch, record the garbage.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from afterwork.archive.context import ArchiveContext
from afterwork.archive.deletion import removal
from afterwork.archive.format import codec
from afterwork.archive.format.segment import UNCOMPRESSED, Sealed, Stamp, config_for, reseal
from afterwork.archive.tiers.base import Tier
from afterwork.model.errors import AfterworkError, SegmentDamaged, SegmentMissing, VerificationFailed
from afterwork.model.ids import age_of, new_id
from afterwork.model.ledger import new_salt
from afterwork.model.segment import Segment, SegmentIndex
from afterwork.store import catalog, garbage, journal, ledger
from afterwork.store.journal import Operation
from afterwork.store.transaction import Tx


class Overtaken(Exception):
    """Another process changed one of the segments first. Nothing was lost; what is left is done later."""


class Move:
    def __init__(self, context: ArchiveContext, target: Tier, groups: Sequence[Sequence[Segment]]) -> None:
        """Each group becomes one new segment, and they all go into one object."""
        self._context = context
        self._target = target
        self._groups = groups
        self._sources = [segment for group in groups for segment in group]
        self._id = new_id()
        self._indexes: list[SegmentIndex] = []
        self._unlisted: set[str] = set()
        self.copied: list[Segment] = []
        self.damaged: list[SegmentDamaged] = []  # these stay where they are, and block no other

    def run(self, operation: Operation | None = None) -> None:
        database, target = self._context.db, self._context.tiers.writable(self._target.name)
        self._unlisted = {one.id for one in database.read(lambda tx: ledger.unlisted(tx, self._sources))}
        name = target.object_name(database.identity.name, self._sources[0], self._id)
        database.write(lambda tx: garbage.announce(tx, self._id, target.name, name, self._sources))
        try:
            headers = target.write(name, self._copies())
            for header in headers:
                self._read_back(header)
            database.write(lambda tx: self._switch(tx, headers, operation))
        except Exception:
            with suppress(AfterworkError):
                database.write(lambda tx: self._disown(tx, name))
            raise

    def _copies(self) -> Iterator[Sealed]:
        for position, group in enumerate(self._groups):
            try:
                header, index, body = self._copy(group)
            except SegmentDamaged as error:
                if isinstance(error, SegmentMissing):
                    self._context.db.read(self._require_unchanged)
                self.damaged.append(error)
                continue
            # A database's object is named after its one segment.
            fresh_id = new_id() if position else self._id
            self._indexes.append(index.renamed(fresh_id))
            self.copied += group
            yield Sealed(replace(header, id=fresh_id, version=1, part=0, salt=new_salt()), self._indexes[-1], body)

    def _copy(self, group: Sequence[Segment]) -> Sealed:
        first, context = group[0], self._context
        for segment in group:
            if segment.id in self._unlisted:
                raise removal.unlisted(segment)
        to_files = bool(self._target.object_bytes)
        if len(group) == 1 and not first.removed and (to_files or first.codec != "parquet"):
            body = self._context.tiers[first.tier].read(first)
            codec.verified(first, codec.decompress(first, body))
            index = context.db.read(lambda tx: catalog.index_of(tx, first.id))
            if index is None:
                raise Overtaken
            return Sealed(first, index, body)
        entries = [(one, Stamp.of(segment, one)) for segment in group for one in self._context.tiers.records(segment)]
        config = UNCOMPRESSED if to_files else config_for(context.policies.for_queue(first.queue), context.archival)
        return reseal(entries, config)

    def _read_back(self, header: Segment) -> None:
        try:
            self._context.tiers.plain(header)
        except SegmentDamaged as error:
            self._context.db.read(self._require_unchanged)
            raise VerificationFailed(f"A copy did not read back, so nothing moved. {error}") from None

    def _require_unchanged(self, tx: Tx, lock: bool = False) -> None:
        as_read = {segment.id: segment.version for segment in self._sources}
        if catalog.versions(tx, as_read, lock=lock) != as_read:
            raise Overtaken

    def _switch(self, tx: Tx, headers: list[Segment], operation: Operation | None) -> None:
        self._require_unchanged(tx, lock=True)
        if not garbage.adopt(tx, self._id):
            raise Overtaken
        removal.drop(tx, self.copied)
        catalog.add(tx, list(zip(headers, self._indexes, strict=True)))
        if operation and (moved := [one for one in self.copied if one.tier != self._target.name]):
            journal.record(tx, operation, sum(one.jobs for one in moved), sum(one.stored_bytes for one in moved))

    def _disown(self, tx: Tx, name: str) -> None:
        # An announcement that is gone was adopted after all, or taken over by a reconciliation.
        if garbage.forget(tx, [self._id]) or age_of(self._id) > garbage.SLOW_WRITER:
            garbage.record(tx, [(self._target.name, name)])
