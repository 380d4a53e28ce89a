"""Compresses a segment's body, and opens one without trusting it."""

import gzip
import hashlib
import sys
import zlib

from afterwork.config.policy import ArchivalConfig
from afterwork.model.errors import SegmentDamaged
from afterwork.model.segment import MAX_SEGMENT_BYTES, Segment

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP_WRAPPER = 31
# Levels are gzip's scale, whose default, 6, stands for zstd's default, 3. zstd's own 6 is four times
# slower than that, for segments that are 5% smaller.
_ZSTD_LEVELS = dict(enumerate((1, 1, 1, 2, 2, 3, 6, 9, 15), 1))


def checksum(plain: bytes) -> str:
    return hashlib.sha256(plain).hexdigest()


def compress(plain: bytes, config: ArchivalConfig) -> tuple[str, bytes]:
    """The codec and the body. A body that compression would not shrink is stored plain."""
    level = config.compression_level
    if config.compression == "none" or level == 0:
        return "none", plain
    if config.compression == "gzip":
        body = gzip.compress(plain, level, mtime=0)
    else:
        parameter = zstd.CompressionParameter
        body = zstd.compress(
            plain, options={parameter.compression_level: _ZSTD_LEVELS[level], parameter.checksum_flag: 1}
        )
    return (config.compression, body) if len(body) < len(plain) else ("none", plain)


def decompress(header: Segment, body: bytes) -> bytes:
    """Never makes more bytes than the header states. Both codecs check a sum of their own."""
    header.check_format()
    if not 0 < header.original_bytes <= MAX_SEGMENT_BYTES:
        raise damaged(header, f"its header claims {header.original_bytes:,} bytes")
    if header.codec in ("none", "parquet"):
        return verified(header, body)
    if header.codec not in ("zstd", "gzip"):
        raise damaged(header, f"its codec {header.codec!r} is unknown")
    try:
        stream = zstd.ZstdDecompressor() if header.codec == "zstd" else zlib.decompressobj(_GZIP_WRAPPER)
        plain = stream.decompress(body, header.original_bytes + 1)
    except (zstd.ZstdError, zlib.error) as error:
        raise damaged(header, f"it does not decompress ({error})") from None
    if len(plain) != header.original_bytes or not stream.eof or stream.unused_data:
        raise damaged(header, "its size is not what its header states")
    return plain


def verified(header: Segment, plain: bytes) -> bytes:
    if header.codec != "parquet":  # whose rows were checked as they were read
        require_checksum(header, plain)
    return plain


def require_checksum(header: Segment, data: bytes) -> None:
    if checksum(data) != header.checksum:
        raise damaged(header, "its checksum does not match")


def damaged(header: Segment, why: str) -> SegmentDamaged:
    return SegmentDamaged(f"Segment {header.id} (queue {header.queue}, tier {header.tier}) is damaged: {why}.")
