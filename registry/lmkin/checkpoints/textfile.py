"""Text as editors and shells really write it."""

import codecs
import json
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

_CHUNK_BYTES = 2**20
_TITLES = {"gb18030": "GBK", "cp1252": "Windows-1252"}
# Offered to the detector only so that Japanese, Korean, Big5, Polish or Russian is not taken for one of the above.
_LOOKALIKES = ("cp932", "euc_jis_2004", "cp949", "big5hkscs", "cp1250", "ptcp154")
# The detector weighs only the start of what it is given, and plain ASCII tells it nothing.
_ASCII_RUN = re.compile(rb"(?<=[ -~]{8})[\t\n\r -~]{16,}")
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")


def decode_text(raw: bytes, source: str, encoding: str | None = None) -> str:
    """The text, without a byte order mark and with plain line ends. Messages name `source`."""
    return "".join(_decode(raw, encoding or _detect(raw), source, is_named=bool(encoding)))


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(path.read_bytes(), str(path), encoding)


def stream_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """What `read_text` gives, about a megabyte at a time."""
    return _decode(_chunks(path), encoding or encoding_of(path), str(path), is_named=bool(encoding))


def encoding_of(path: Path) -> str:
    """Judged by the file's start, and by the first chunk after it that is not ASCII."""
    telling = (chunk for number, chunk in enumerate(_chunks(path)) if not (number and chunk.isascii()))
    return _detect(b"".join(islice(telling, 2)))


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES), b"")


def _detect(raw: bytes) -> str:
    if raw.isascii():
        return json.detect_encoding(raw)
    import chardet

    sample, unicode = _ASCII_RUN.sub(b" ", raw), json.detect_encoding(raw)
    candidates = (unicode, *_TITLES, *_LOOKALIKES)
    found = chardet.detect(sample, include_encodings=candidates, compat_names=False)["encoding"]
    # Windows-1252 takes any bytes, and would turn UTF-8 with one damaged line into nonsense.
    is_garbled = found == "cp1252" and 2 * len(_UTF8_CHARACTER.findall(sample)) > len(
        re.findall(rb"[\xc2-\xff]", sample)
    )
    return found if found in _TITLES and unicode == "utf-8" and not is_garbled else unicode


def _decode(chunks: bytes | Iterable[bytes], encoding: str, source: str, *, is_named: bool) -> Iterator[str]:
    title = _TITLES.get(encoding, encoding.removesuffix("-sig").upper())
    lines, held, has_begun = 0, "", False
    try:
        b" ".decode(encoding, "ignore")  # Refuses the codecs that are not for text.
        for decoded in [chunks.decode(encoding)] if isinstance(chunks, bytes) else codecs.iterdecode(chunks, encoding):
            if not has_begun and not is_named and title != "UTF-8":
                logger.warning("%s is not UTF-8; reading it as %s.", source, title)
            text, has_begun = held + decoded if has_begun else decoded.lstrip("\ufeff"), True
            whole = text.rstrip("\r")  # The next chunk may hold the rest of this line end.
            lines, held = lines + whole.count("\n"), text[len(whole) :]
            yield re.sub(r"\r+\n|\r", "\n", whole)
    except LookupError:
        raise UsageError(f"{encoding!r} is no text encoding. Some are utf-8, gbk, big5, cp932 and cp1252.") from None
    except UnicodeError as error:
        before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
        line = lines + before.decode(encoding, "replace").count("\n") + 1
        raise UsageError(
            f"{source}, line {line}: damaged text, or text that is not {title}. Save it as "
            "UTF-8, or name the encoding of a file of examples with --encoding (such as big5, cp932 or cp1251)."
        ) from None
    yield "\n" * len(held)
