"""CRC-32, which guards against damage and edits, not against an attacker, and is several times quicker than a hash."""

import zlib
from typing import IO

_CHUNK = 2**20


def size_and_crc(stream: IO[bytes], limit: int = 2**63) -> tuple[int, int]:
    """Of the rest of `stream`, or of its next `limit` bytes."""
    size = checksum = 0
    while chunk := stream.read(min(_CHUNK, limit - size)):
        size, checksum = size + len(chunk), zlib.crc32(chunk, checksum)
    return size, checksum
