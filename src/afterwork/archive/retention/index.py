"""Gives segments their value sieves. Archiving leaves this to the pass, as it would take a third longer."""

import msgspec

from afterwork.archive.format.bloom import PASSES_ALL, value_sieve
from afterwork.archive.tiers import Tiers
from afterwork.context import Context
from afterwork.model.segment import Segment
from afterwork.store import catalog


class _Payload(msgspec.Struct, gc=False):
    payload: msgspec.Raw


_decode_payloads = msgspec.json.Decoder(_Payload).decode_lines


def value_bloom_for(header: Segment, plain: bytes) -> bytes:
    if header.encrypted:
        return PASSES_ALL
    lines = _decode_payloads(plain)
    return value_sieve(b"".join([line.payload for line in lines]), len(lines))


def add_value_bloom(context: Context, tiers: Tiers, header: Segment) -> None:
    sieve = value_bloom_for(header, tiers.plain(header))
    context.db.write(lambda tx: catalog.set_value_bloom(tx, header.id, sieve))
