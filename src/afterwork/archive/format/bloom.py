"""Small Bloom filters, kept in the catalog, that tell a search which segments it need not open.

A token sets three bits of one byte, so a database can test for it with one `substr`.
"""

from collections.abc import Collection, Iterable
from itertools import combinations, cycle, islice
from zlib import crc32

import msgspec

from afterwork.model.filter import Filter
from afterwork.model.matching import plain_number
from afterwork.model.needles import as_json
from afterwork.model.reprs import misread
from afterwork.model.segment import PASSES_ALL, Probe, Probes

# Each probe lets about 7% of segments through in vain, and costs a byte for each distinct token.
TAG_PROBES = 3
VALUE_PROBES = 1
# Payloads with more than this per job are not indexed, so that the catalog stays small.
_MOST_VALUES = 8
_MOST_PAYLOAD_BYTES = 2048

_MASKS = bytes(islice(cycle(sum(1 << bit for bit in bits) for bits in combinations(range(8), 3)), 256))
_PUNCTUATION_TO_SPACES = bytes.maketrans(b'",:{}[]', b" " * 7)
_in_one_spelling = msgspec.json.Decoder(float_hook=plain_number).decode


def tag_bloom(tags: Collection[str]) -> bytes:
    return _bloom([tag.encode() for tag in tags], TAG_PROBES, len(tags) * TAG_PROBES | 1)


def probes_for(wanted: Filter) -> Probes:
    tags = _probes([tag.encode() for tag in (*wanted.tag, *wanted.links)], TAG_PROBES)
    spellings = [{*texts, *map(misread, texts), *filter(None, map(plain_number, texts))} for _, texts in wanted.where]
    return Probes(tags, [[*map(_value_probes, sorted(texts))] for texts in spellings])


def value_bloom(payloads: bytes, jobs: int) -> bytes:
    """Takes the payloads as one JSON list. The filter's length is even, unlike those of release 0.1.0."""
    if len(payloads) > _MOST_PAYLOAD_BYTES * jobs:
        return PASSES_ALL
    try:
        words = _words(msgspec.json.encode(_in_one_spelling(payloads.decode(errors="replace"))))
    except (ValueError, RecursionError):
        return PASSES_ALL
    if len(words) > _MOST_VALUES * jobs + 64:
        return PASSES_ALL
    return _bloom(words, VALUE_PROBES, (len(words) * VALUE_PROBES | 1) + 1)


def _value_probes(text: str) -> list[Probe]:
    """A value's longest words are the most telling."""
    if "e" in (plain_number(text) or ""):  # an extreme number, which a payload may spell out
        return []
    return _probes(sorted(_words(as_json(text)), key=lambda word: (len(word), word))[-3:], VALUE_PROBES)


def _words(json: bytes) -> set[bytes]:
    return set(json.translate(_PUNCTUATION_TO_SPACES).split())


def _bloom(tokens: Collection[bytes], probes: int, size: int) -> bytes:
    bloom, masks = bytearray(size), _MASKS
    for seed in range(probes):
        for code in map(crc32, tokens, cycle([seed])):
            bloom[code % size] |= masks[code >> 24]
    return bytes(bloom)


def _probes(tokens: Iterable[bytes], probes: int) -> list[Probe]:
    codes = [crc32(token, seed) for token in tokens for seed in range(probes)]
    return [Probe(code, bytes(b for b in range(256) if not _MASKS[code >> 24] & ~b)) for code in codes]
