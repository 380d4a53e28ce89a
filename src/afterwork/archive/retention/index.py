"""Builds each segment's Bloom filter of values, and tallies its tasks. Archiving would take twice as long with it."""

import msgspec

from afterwork.archive.context import ArchiveContext
from afterwork.archive.format.bloom import value_bloom
from afterwork.model.errors import SegmentUnreadable
from afterwork.model.needles import may_be_unread
from afterwork.model.segment import ALL_REDACTED, PASSES_ALL, Segment
from afterwork.model.tally import encode_tallies
from afterwork.store import catalog


class _Indexed(msgspec.Struct, gc=False):
    id: str
    task: str
    created_at: int
    finished_at: int | None
    payload: msgspec.Raw
    redacted: bool = False


_decode_lines = msgspec.json.Decoder(_Indexed).decode_lines


def summary_for(header: Segment, plain: bytes) -> tuple[bytes, str]:
    """The filter of values, and the tallies."""
    lines = _decode_lines(plain)
    if all(line.redacted for line in lines):
        bloom = ALL_REDACTED
    elif header.encrypted or may_be_unread(plain):
        bloom = PASSES_ALL
    else:
        bloom = value_bloom(b"[%b]" % b",".join([line.payload for line in lines]), len(lines))
    return bloom, encode_tallies(lines)


def add_summary(context: ArchiveContext, header: Segment) -> None:
    try:
        summary = summary_for(header, context.tiers.plain(header))
    except SegmentUnreadable:
        return  # no answer is wrong for lack of it
    context.db.write(lambda tx: catalog.set_summary(tx, header.id, *summary))
