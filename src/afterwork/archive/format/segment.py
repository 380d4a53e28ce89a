"""Makes segments out of records."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from afterwork.archive.format import codec
from afterwork.archive.format.bloom import tag_bloom
from afterwork.config.policy import ArchivalConfig, ArchivalPolicy
from afterwork.model.errors import SegmentDamaged, VerificationFailed
from afterwork.model.ids import new_id
from afterwork.model.instants import DAY, month_of
from afterwork.model.job import LOCAL
from afterwork.model.ledger import new_salt
from afterwork.model.record import Record, decode_record, encode_record
from afterwork.model.segment import ALL_REDACTED, Segment, SegmentIndex, locators_for
from afterwork.store import catalog
from afterwork.store.transaction import Tx


class Stamp(NamedTuple):
    """When, why and by whom a job was archived."""

    at: int
    reason: str
    by: str

    @classmethod
    def of(cls, segment: Segment, record: Record) -> "Stamp":
        return cls(segment.archived_at_of(record), segment.reason, record.archived_by or segment.archived_by)


class Sealed(NamedTuple):
    header: Segment
    segment_index: SegmentIndex
    body: bytes


class _Labels(Struct, gc=False):
    id: str
    created_at: int
    finished_at: int
    tags: tuple[str, ...] = ()
    key_id: str | None = None
    redacted: bool = False
    parent_id: str | None = None
    batch_id: str | None = None
    depends_on: tuple[str, ...] = ()
    approved_by: str | None = None


_decode_labels = msgspec.json.Decoder(_Labels).decode_lines

UNCOMPRESSED = ArchivalConfig(compression="none")


def config_for(policy: ArchivalPolicy, config: ArchivalConfig) -> ArchivalConfig:
    return config if policy.compress else UNCOMPRESSED.over(config)


def seal(lines: list[bytes], queue: str, status: str, stamp: Stamp, config: ArchivalConfig) -> Sealed:
    """A local segment of these records, which are of one queue, status and month."""
    try:
        plain, labels = _join(lines)
    except msgspec.DecodeError as error:
        raise VerificationFailed(f"A finished job of queue {queue} is damaged, so nothing moved: {error}.") from None
    created, ended = [label.created_at for label in labels], [label.finished_at for label in labels]
    name, body = codec.compress(plain, config)
    segment_id = new_id()
    header = Segment(
        id=segment_id,
        queue=queue,
        status=status,
        jobs=len(lines),
        created_min=min(created),
        created_max=max(created),
        finished_min=min(ended),
        finished_max=max(ended),
        archived_min=stamp.at,
        archived_at=stamp.at,
        reason=stamp.reason,
        archived_by=stamp.by,
        original_bytes=len(plain),
        stored_bytes=len(body),
        codec=name,
        checksum=codec.checksum(plain),
        encrypted=sum([label.key_id is not None for label in labels]),
        tier=LOCAL,
        object=segment_id,
        salt=new_salt(),
    )
    if len(labels) != len(lines) or (config.verify_compression and not _round_trips(header, body, plain)):
        raise VerificationFailed(f"A {name} body for queue {queue} did not read back whole, so nothing moved.")
    value_bloom = ALL_REDACTED if all(label.redacted for label in labels) else None
    return Sealed(header, _index(header, labels)._replace(value_bloom=value_bloom), body)


def _join(lines: list[bytes]) -> tuple[bytes, list[_Labels]]:
    plain = b"\n".join([*sorted(lines), b""])
    try:
        return plain, _decode_labels(plain)
    except msgspec.DecodeError:  # `decode_record` mends a result that is not JSON
        plain = b"\n".join([*sorted(encode_record(decode_record(line)) for line in lines), b""])
        return plain, _decode_labels(plain)


def index_for(header: Segment, plain: bytes) -> SegmentIndex:
    return _index(header, _decode_labels(plain))


def _index(header: Segment, labels: list[_Labels]) -> SegmentIndex:
    tags = {tag for label in labels for tag in label.tags}
    # What ties a job to others is found as its tags are.
    for one in [one for one in labels if one.parent_id or one.batch_id or one.depends_on or one.approved_by]:
        tags.update(one.depends_on, filter(None, (one.parent_id, one.batch_id, one.approved_by)))
    return SegmentIndex(
        locators_for(header.id, [label.id for label in labels]),
        tag_bloom(tags),
    )


def reseal(entries: Sequence[tuple[Record, Stamp]], config: ArchivalConfig) -> Sealed:
    """One segment of jobs that were archived before. Each keeps its own stamp."""
    first, latest = entries[0][0], max(stamp for _, stamp in entries)
    lines = [line_under(latest, record, stamp) for record, stamp in entries]
    sealed = seal(lines, first.queue, first.status, latest, config)
    sealed.header.archived_min = min(stamp.at for _, stamp in entries)
    return sealed


def reseal_all(entries: Iterable[tuple[Record, Stamp]], config: ArchivalConfig) -> Iterator[Sealed]:
    groups: dict[object, list[tuple[Record, Stamp]]] = {}
    for record, stamp in entries:
        month = month_of(record.finished_at or 0)
        key = (record.queue, record.status, record.redacted, stamp.reason, stamp.at // DAY, month)
        groups.setdefault(key, []).append((record, stamp))
    return (reseal(group, config) for group in groups.values())


def line_under(header: Stamp, record: Record, stamp: Stamp) -> bytes:
    at, by = None if stamp.at == header.at else stamp.at, None if stamp.by == header.by else stamp.by
    return encode_record(replace(record, archived_at=at, archived_by=by))


def store_locally(tx: Tx, *sealed: Sealed) -> None:
    catalog.add(tx, [(one.header, one.segment_index) for one in sealed])
    for one in sealed:
        catalog.add_body(tx, one.header.id, one.body)


def _round_trips(header: Segment, body: bytes, plain: bytes) -> bool:
    try:
        return codec.decompress(header, body) == plain
    except SegmentDamaged:
        return False
