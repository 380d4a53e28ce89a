"""Small Bloom filters, kept in the catalog, that tell a search which segments it need not open.

A token sets three bits of one byte, so a database can test for it with one `substr`.
"""

import re
from collections.abc import Collection, Iterable
from itertools import combinations, cycle, islice, product, repeat, starmap
from zlib import crc32

import msgspec

from afterwork.model.filter import Filter
from afterwork.model.matching import POSITIONAL, plain_number
from afterwork.model.needles import as_json
from afterwork.model.reprs import misread
from afterwork.model.segment import PASSES_ALL, Probe, Probes

# With a byte for each probe of each distinct tag, three probes let 0.04% of segments through in vain.
_TAG_PROBES = 3
# Payloads with more than this per job are not indexed, so that the catalog stays small.
_MOST_VALUES = 64
_MOST_PAYLOAD_BYTES = 4096
# SQLite nests a condition for each, up to 1,000. So many would let every segment through anyway.
_MOST_FORMS = 400

_MASKS = bytes(islice(cycle(sum(1 << bit for bit in bits) for bits in combinations(range(8), 3)), 256))
_PASSING = {mask: bytes(byte for byte in range(256) if not mask & ~byte) for mask in set(_MASKS)}
_BRACKETS_TO_COMMAS = bytes.maketrans(b"{}[]", b",,,,")
# Any end of a path may be one key with dots in it, and each such guess lets more segments through in vain. Few payloads
# have such keys, so a filter says by this token that its own may.
_DOTTED_KEYS = b"."
_DOTTED_KEY = re.compile(rb'\.[^".]*+(?:":|(?<=\\)")')


def _plain(number: str) -> str | None:
    """The commonest floats are plain already."""
    return number if number[-1] != "0" and len(number) < 40 and "e" not in number.lower() else plain_number(number)


_in_one_spelling = msgspec.json.Decoder(float_hook=_plain).decode


def tag_bloom(tags: Collection[str]) -> bytes:
    size = len(tags) * _TAG_PROBES | 1
    bloom, masks = bytearray(size), _MASKS
    for code in _tag_codes(tags):
        bloom[code % size] |= masks[code >> 24]
    return bytes(bloom)


def probes_for(wanted: Filter, *, with_unparsed: bool = False) -> Probes:
    """`with_unparsed` also passes jobs that have a value by position, and so about twice as many segments in vain."""
    tags = [_probe(code, code >> 24) for code in _tag_codes((*wanted.tag, *wanted.links))]
    values = [_forms(path, texts, with_unparsed) for path, texts in wanted.where]
    return Probes(tags, [[*starmap(_value_probes, forms)] for forms in values if forms])


def value_bloom(payloads: bytes, jobs: int) -> bytes:
    """Takes the payloads as one JSON list. The filter's length is even, unlike those of release 0.1.0."""
    if len(payloads) > _MOST_PAYLOAD_BYTES * jobs:
        return PASSES_ALL
    try:
        json = msgspec.json.encode(_in_one_spelling(payloads.decode(errors="replace")))
    except (ValueError, RecursionError):
        return PASSES_ALL
    codes = set(map(crc32, _tokens(json)))
    if _DOTTED_KEY.search(json):
        codes.add(crc32(_DOTTED_KEYS))
    if len(codes) > _MOST_VALUES * jobs + 64:
        return PASSES_ALL
    # With a byte and a half for each distinct token, two probes let about 1.4% of segments through in vain.
    size = (len(codes) * 3 // 2 | 1) + 1
    bloom, masks = bytearray(size), _MASKS
    for code in codes:
        bloom[code % size] |= masks[code >> 24]
        bloom[(code >> 8) % size] |= masks[code & 255]
    return bytes(bloom)


def _forms(path: str, texts: tuple[str, ...], by_position: bool) -> list[tuple[bytes, bytes]]:
    """Each key and value by which a payload can have one of these values. Empty if they cannot be told."""
    spellings = sorted({*texts, *map(misread, texts), *filter(None, map(plain_number, texts))})
    # A key may itself hold dots, so any end of the path may be the last key.
    keys = sorted(
        {one.split(".", at)[-1] for one in (path, path.removesuffix(".")) for at in range(one.count(".") + 1)}
    )
    keys += [POSITIONAL] if by_position and "." not in path.removesuffix(".") else []
    extreme = any("e" in (plain_number(text) or "") for text in spellings)  # a payload may spell such a number out
    if extreme or 2 * len(keys) * len(spellings) > _MOST_FORMS:
        return []
    values = [form % as_json(text) for text in spellings for form in (b"%b", b"[%b]")]
    return [*product(map(as_json, keys), values)]


def _value_probes(key: bytes, value: bytes) -> list[Probe]:
    """Its longest tokens are the most telling."""
    tokens = sorted(filter(None, _tokens(b"%b:%b" % (key, value))), key=len, reverse=True)[:3]
    codes = map(crc32, [_DOTTED_KEYS, *tokens] if b"." in key else tokens)
    return [probe for code in codes for probe in (_probe(code, code >> 24), _probe(code >> 8, code & 255))]


def _tokens(json: bytes) -> list[bytes]:
    """Each value whole and with its key, since a rare name is made of common words, and a number may be anything."""
    return json.translate(_BRACKETS_TO_COMMAS, b'"').split(b",")


def _tag_codes(tags: Iterable[str]) -> list[int]:
    tokens = [tag.encode() for tag in tags]
    return [code for seed in range(_TAG_PROBES) for code in map(crc32, tokens, repeat(seed))]


def _probe(place: int, mask: int) -> Probe:
    return Probe(place, _PASSING[_MASKS[mask]])
