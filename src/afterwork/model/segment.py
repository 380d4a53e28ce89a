"""The catalog's entries: segment headers, and the locators that find a job's segment."""

from typing import NamedTuple

from msgspec import Struct

from afterwork.model.errors import UnsupportedFormat
from afterwork.model.ids import hour_spans, id_fingerprints
from afterwork.model.instants import to_datetime
from afterwork.model.job import Archived
from afterwork.model.record import Record
from afterwork.model.schedule import Count

SEGMENT_FORMAT = 2
# A batch ends with the record that crosses this size, which bounds memory and MySQL's packets.
BATCH_BYTES = 4 << 20
# What a header may claim. The largest record, an encrypted one at every limit, is well below it.
MAX_SEGMENT_BYTES = 256 << 20
PASSES_ALL = b"\xff\xff"  # as a Bloom filter
# The filter of values of a segment whose jobs are all redacted. It passes nothing, and no other is like it.
ALL_REDACTED = bytes(4)


class Segment(Struct, kw_only=True):
    """One stored copy of a batch of jobs of one queue, status and month.

    A move, merge or rewrite makes a new segment with a new id. Only the marks of removal change in place.
    """

    id: str
    format: int = SEGMENT_FORMAT
    queue: str
    status: str
    jobs: int  # not counting the removed ones
    created_min: int
    created_max: int
    finished_min: int
    finished_max: int
    archived_min: int
    archived_at: int  # the latest, where jobs differ
    reason: str
    archived_by: str
    original_bytes: int
    stored_bytes: int
    codec: str
    checksum: str  # SHA-256 of the uncompressed body, or of a row group's values
    encrypted: int  # how many of its records are
    tier: str
    object: str
    part: int = 0  # the row group, in a Parquet file
    version: int = 1
    salt: str | None = None  # of its digest in the ledger; version 1 has none until it is entered there
    removed: tuple[str, ...] = ()

    @property
    def count(self) -> Count:
        return Count.of(self.queue, self.jobs)

    def check_format(self) -> None:
        if self.format > SEGMENT_FORMAT:
            raise UnsupportedFormat(
                f"Segment {self.id} has format {self.format}, but this release reads up to "
                f"{SEGMENT_FORMAT}; upgrade Afterwork."
            )

    def archived_at_of(self, record: Record) -> int:
        return self.archived_at if record.archived_at is None else record.archived_at

    def archived(self, record: Record) -> Archived:
        at, by = to_datetime(self.archived_at_of(record)), record.archived_by or self.archived_by
        return Archived(self.tier, at, self.reason, by, self.codec != "none")


class Locator(NamedTuple):
    """The ids that one segment has from one hour. So an old job among new ones adds a short range, not a long one."""

    low_id: str
    high_id: str
    segment_id: str
    fingerprints: bytes


class SegmentIndex(NamedTuple):
    """What the catalog keeps of a segment's jobs, to find them without opening it."""

    locators: list[Locator]
    tag_bloom: bytes
    # The summary, once a pass has made it.
    value_bloom: bytes | None = None
    tasks: str | None = None

    def renamed(self, segment_id: str) -> "SegmentIndex":
        return self._replace(locators=[locator._replace(segment_id=segment_id) for locator in self.locators])


class Probe(NamedTuple):
    """A Bloom filter may hold a token if its byte at `place`, modulo its length, is one of `passing`."""

    place: int
    passing: bytes


class Probes(NamedTuple):
    tags: list[Probe]
    values: list[list[list[Probe]]]  # for each path, those of each value that it may have


def locators_for(segment_id: str, sorted_ids: list[str]) -> list[Locator]:
    hours = [sorted_ids[start:end] for _, start, end in hour_spans(sorted_ids)]
    return [Locator(ids[0], ids[-1], segment_id, id_fingerprints(ids)) for ids in hours]
