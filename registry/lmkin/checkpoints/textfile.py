"""Bytes as text: what their byte order mark says, else the encoding that the user names, else UTF-8."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from lmkin.errors import UsageError

_CHUNK_BYTES = 2**20
_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def decode_text(raw: bytes, source: str, encoding: str | None = None) -> str:
    """The text, without a byte order mark and with plain line ends. Messages name `source`."""
    return "".join(decode_chunks([raw], source, encoding))


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(path.read_bytes(), str(path), encoding)


def stream_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """What `read_text` gives, about a megabyte at a time."""
    with path.open("rb") as file:
        chunks = iter(lambda: file.read(_CHUNK_BYTES) + file.readline(_CHUNK_BYTES), b"")
        yield from decode_chunks(chunks, str(path), encoding)


def shown_encoding(opening: bytes) -> str:
    """What a byte order mark says, or the places of the zeros in the first bytes. Without either it is `utf-8`."""
    return json.detect_encoding(opening)


def decode_chunks(chunks: Iterable[bytes], source: str, encoding: str | None = None) -> Iterator[str]:
    rest = iter(chunks)
    opening = next(rest, b"")
    encoding = marked if (marked := shown_encoding(opening)) in _MARKED else encoding or "utf-8"
    lines, held = 0, ""
    try:
        b" ".decode(encoding, "ignore")  # Refuses the codecs that are not for text.
        for number, decoded in enumerate(codecs.iterdecode(chain([opening], rest), encoding)):
            text = held + decoded if number else decoded.lstrip("\ufeff")
            if "\0" in text:  # Valid UTF-8, but it comes from a binary file or from UTF-16 without its mark.
                raise _unreadable(source, lines + text.count("\n", 0, text.index("\0")), encoding)
            whole = text.rstrip("\r")  # The next chunk may hold the rest of this line end.
            lines, held = lines + whole.count("\n"), text[len(whole) :]
            yield re.sub(r"\r+\n|\r", "\n", whole)
    except LookupError:
        raise UsageError(f"{encoding!r} is no text encoding. Some are utf-8, gbk, big5, cp932 and cp1252.") from None
    except UnicodeError as error:
        before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
        raise _unreadable(source, lines + before.decode(encoding, "replace").count("\n"), encoding) from None
    yield "\n" * len(held)


def _unreadable(source: str, lines_before: int, encoding: str) -> UsageError:
    title = encoding.removesuffix("-sig").upper()
    return UsageError(
        f"{source}, line {lines_before + 1}: damaged text, or not {title} text. Save it as UTF-8 or, for "
        "your own data, name its encoding with --encoding (such as gbk, cp1252 or utf-16-le)."
    )
