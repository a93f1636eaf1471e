"""Text as editors and shells really write it."""

import codecs
from pathlib import Path

from lmkin.errors import UsageError


def decode_text(raw: bytes, source: str) -> str:
    """UTF-8 or marked UTF-16, without the byte order mark and with plain line ends. Errors name `source`."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not UTF-8 text: {error.reason} at byte {error.start}.") from error


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), str(path))
