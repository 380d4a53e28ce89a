"""Small Bloom filters, kept in the catalog, that tell a search which segments it need not open.

A token sets three bits of one byte, so a database can test for it with one `substr`.
"""

from collections.abc import Collection, Iterable
from itertools import combinations, cycle, islice, repeat
from zlib import crc32

import msgspec

from afterwork.model.filter import Filter
from afterwork.model.matching import plain_number
from afterwork.model.needles import as_json
from afterwork.model.reprs import misread
from afterwork.model.segment import PASSES_ALL, Probe, Probes

# With a byte for each probe of each distinct tag, three probes let 0.04% of segments through in vain.
TAG_PROBES = 3
# With a byte and a half for each distinct value, two let about 1.3% through.
VALUE_PROBES = 2
# Payloads with more than this per job are not indexed, so that the catalog stays small.
_MOST_VALUES = 64
_MOST_PAYLOAD_BYTES = 4096
# SQLite nests a condition for each, up to 1,000. So many would let every segment through anyway.
_MOST_FORMS = 400

_MASKS = bytes(islice(cycle(sum(1 << bit for bit in bits) for bits in combinations(range(8), 3)), 256))
_PASSING = {mask: bytes(byte for byte in range(256) if not mask & ~byte) for mask in set(_MASKS)}
_BRACKETS_TO_COMMAS = bytes.maketrans(b"{}[]", b",,,,")


def _plain(number: str) -> str | None:
    """The commonest floats are plain already."""
    return number if number[-1] != "0" and len(number) < 40 and "e" not in number.lower() else plain_number(number)


_in_one_spelling = msgspec.json.Decoder(float_hook=_plain).decode


def tag_bloom(tags: Collection[str]) -> bytes:
    return _bloom([tag.encode() for tag in tags], TAG_PROBES, len(tags) * TAG_PROBES | 1)


def probes_for(wanted: Filter) -> Probes:
    tags = _probes([tag.encode() for tag in (*wanted.tag, *wanted.links)], TAG_PROBES)
    values = [_forms(path, texts) for path, texts in wanted.where]
    return Probes(tags, [[_probes(tokens, VALUE_PROBES) for tokens in forms] for forms in values if forms])


def value_bloom(payloads: bytes, jobs: int) -> bytes:
    """Takes the payloads as one JSON list. The filter's length is even, unlike those of release 0.1.0."""
    if len(payloads) > _MOST_PAYLOAD_BYTES * jobs:
        return PASSES_ALL
    try:
        tokens = _tokens(msgspec.json.encode(_in_one_spelling(payloads.decode(errors="replace"))))
    except (ValueError, RecursionError):
        return PASSES_ALL
    if len(tokens) > _MOST_VALUES * jobs + 64:
        return PASSES_ALL
    return _bloom([*tokens], VALUE_PROBES, (len(tokens) * 3 // 2 | 1) + 1)


def _forms(path: str, texts: tuple[str, ...]) -> list[list[bytes]]:
    """The tokens of each way in which a payload can have one of these values. Empty if they cannot be told."""
    spellings = sorted({*texts, *map(misread, texts), *filter(None, map(plain_number, texts))})
    # A key may itself hold dots, so any end of the path may be the last key.
    keys = sorted(
        {one.split(".", at)[-1] for one in (path, path.removesuffix(".")) for at in range(one.count(".") + 1)}
    )
    extreme = any("e" in (plain_number(text) or "") for text in spellings)  # a payload may spell such a number out
    if extreme or 2 * len(keys) * len(spellings) > _MOST_FORMS:
        return []
    forms = []
    for key in map(as_json, keys):
        for value in map(as_json, spellings):
            forms += [_telling(b"%b:%b" % (key, value)), _telling(b"%b:[%b]" % (key, value))]
    return forms


def _telling(json: bytes) -> list[bytes]:
    return sorted(_tokens(json), key=lambda token: (len(token), token))[-3:]


def _tokens(json: bytes) -> set[bytes]:
    """Each value whole and with its key, since a rare name is made of common words, and a number may be anything."""
    return set(filter(None, json.translate(_BRACKETS_TO_COMMAS, b'"').split(b",")))


def _bloom(tokens: Collection[bytes], probes: int, size: int) -> bytes:
    bloom, masks = bytearray(size), _MASKS
    for seed in range(probes):
        for code in map(crc32, tokens, repeat(seed)):
            bloom[code % size] |= masks[code >> 24]
    return bytes(bloom)


def _probes(tokens: Iterable[bytes], probes: int) -> list[Probe]:
    codes = [crc32(token, seed) for token in tokens for seed in range(probes)]
    return [Probe(code, _PASSING[_MASKS[code >> 24]]) for code in codes]
