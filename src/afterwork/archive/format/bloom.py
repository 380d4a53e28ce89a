"""Small Bloom filters, kept in the catalog, that tell a search which segments it need not open.

A token sets three bits of one byte, so a database can test for it with one `substr`.
"""

from collections.abc import Collection, Iterable
from itertools import combinations, cycle, islice
from zlib import crc32

from afterwork.model.filter import Filter
from afterwork.model.segment import Probe, Probes

# Each probe lets about 7% of segments through in vain, and costs a byte for each distinct token.
TAG_PROBES = 3
VALUE_PROBES = 1
PASSES_ALL = b"\xff"
# Payloads with more than this per job are not indexed, so that the catalog stays small.
_MOST_VALUES = 8
_MOST_PAYLOAD_BYTES = 2048

_MASKS = bytes(islice(cycle(sum(1 << bit for bit in bits) for bits in combinations(range(8), 3)), 256))
_PUNCTUATION_TO_SPACES = bytes.maketrans(b'",:{}[]', b" " * 7)


def tag_bloom(tags: Collection[str]) -> bytes:
    return _bloom([tag.encode() for tag in tags], TAG_PROBES)


def probes_for(wanted: Filter) -> Probes:
    tags = _probes([tag.encode() for tag in wanted.tag], TAG_PROBES)
    return Probes(tags, [[*map(value_probes, group)] for group in wanted.value_needles()])


def value_bloom(payloads: bytes, jobs: int) -> bytes:
    if len(payloads) > _MOST_PAYLOAD_BYTES * jobs:
        return PASSES_ALL
    words = _words(payloads)
    return _bloom(words, VALUE_PROBES) if len(words) <= _MOST_VALUES * jobs + 64 else PASSES_ALL


def value_probes(needle: bytes) -> list[Probe]:
    """For a whole value as JSON writes it, without its quotes. Its longest words are the most telling."""
    return _probes(sorted(_words(needle), key=lambda word: (len(word), word))[-3:], VALUE_PROBES)


def _words(json: bytes) -> set[bytes]:
    # Without ".0", because 4711.0 matches 4711.
    return set((json + b" ").translate(_PUNCTUATION_TO_SPACES).replace(b".0 ", b" ").split())


def _bloom(tokens: Collection[bytes], probes: int) -> bytes:
    size = len(tokens) * probes | 1
    bloom, masks = bytearray(size), _MASKS
    for seed in range(probes):
        for code in map(crc32, tokens, cycle([seed])):
            bloom[code % size] |= masks[code >> 24]
    return bytes(bloom)


def _probes(tokens: Iterable[bytes], probes: int) -> list[Probe]:
    codes = [crc32(token, seed) for token in tokens for seed in range(probes)]
    return [Probe(code, bytes(b for b in range(256) if not _MASKS[code >> 24] & ~b)) for code in codes]
