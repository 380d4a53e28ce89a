"""Builds each segment's Bloom filter of values. Archiving would take a third longer if it did so itself."""

import msgspec

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.bloom import value_bloom
from afterwork.model.errors import SegmentUnreadable
from afterwork.model.needles import may_be_unread
from afterwork.model.segment import ALL_REDACTED, PASSES_ALL, Segment
from afterwork.store import catalog


class _Payload(msgspec.Struct, gc=False):
    payload: msgspec.Raw
    redacted: bool = False


_decode_payloads = msgspec.json.Decoder(_Payload).decode_lines


def value_bloom_for(header: Segment, plain: bytes) -> bytes:
    lines = _decode_payloads(plain)
    if all(line.redacted for line in lines):
        return ALL_REDACTED
    if header.encrypted or may_be_unread(plain):
        return PASSES_ALL
    return value_bloom(b"[%b]" % b",".join([line.payload for line in lines]), len(lines))


def add_value_bloom(context: ArchiveContext, header: Segment) -> None:
    try:
        bloom = value_bloom_for(header, context.tiers.plain(header))
    except SegmentUnreadable:
        return  # no search is wrong for lack of a filter
    context.db.write(lambda tx: catalog.set_value_bloom(tx, header.id, bloom))
