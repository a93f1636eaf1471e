"""A user's file as text, whatever it was saved with."""

import codecs
import logging
import re
from pathlib import Path

from lmkin.errors import StorageError, UsageError

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 4 * 2**30
_SAMPLE_CHARACTERS = 20_000

# UTF-32's little-endian mark begins with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_BINARY_FORMATS = {
    b"PAR1": "a Parquet file",
    b"PK\x03\x04": "a workbook or zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "a gzip archive",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
}
_NON_ASCII_RUN = re.compile(r"[^\x00-\x7f]+")
_WESTERN_RUN = re.compile(r"[À-ÏÑ-Üß-ïñ-üœ€£¥§©®™°±²µ·«»¿¡ºª½‘’‚“”„–—…•\xa0]{1,3}")


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text without a byte-order mark, and with every kind of line end as a line feed."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB, the limit for a file of examples.")
        data = path.read_bytes()
    except OSError as error:
        raise StorageError(f"cannot read the examples in {path}: {error.strerror}") from error
    for magic, kind in _BINARY_FORMATS.items():
        if data.startswith(magic):
            raise UsageError(f"{path} is {kind}. Save it as JSON Lines, a JSON array or CSV.")
    encoding = encoding or _declared_encoding(data)
    text = _decode(data, encoding, path) if encoding else _decode_undeclared(data, path)
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Every format opens with ASCII, which UTF-16 spells with a zero beside each letter.
    if re.match(rb"(?:[^\0]\0){2}", data):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[^\0]){2}", data) else None


def _decode(data: bytes, encoding: str, path: Path) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise UsageError(f"{encoding!r} is no text encoding. Some are utf-8, gbk, big5, cp932 and cp1252.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(f"{path}, line {line}: damaged text, or text that is not {encoding}.") from None


def _decode_undeclared(data: bytes, path: Path) -> str:
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
    if _has_utf8_lines(data):
        raise UsageError(f"{path}, line {line}: damaged text, or another encoding than the UTF-8 of the other lines.")
    if (text := _try_decode(data, "gb18030")) and _reads_as_chinese(text):
        logger.info("Reading %s as GBK.", path)
        return text
    if (text := _try_decode(data, "cp1252")) and all(map(_WESTERN_RUN.fullmatch, _NON_ASCII_RUN.findall(text))):
        logger.warning("%s is not UTF-8; reading it as Windows-1252. If it is not, give --encoding.", path)
        return text
    raise UsageError(
        f"{path}, line {line}: the text is not UTF-8, UTF-16 or GBK, and its encoding cannot be told. "
        "Save it as UTF-8, or name it with --encoding (such as big5, cp932, cp949 or cp1251)."
    )


def _try_decode(data: bytes, encoding: str) -> str | None:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        return None


def _has_utf8_lines(data: bytes) -> bool:
    """Whether more lines are UTF-8 than chance allows: about one in eight two-byte characters passes for it."""
    lines = [line for line in data.split(b"\n") if not line.isascii()]
    return 2 * sum(_try_decode(line, "utf-8") is not None for line in lines) >= len(lines)


def _reads_as_chinese(text: str) -> bool:
    """Nearly any bytes decode as GBK. Only Chinese comes out as everyday characters."""
    sample = "".join(_NON_ASCII_RUN.findall(text))[:_SAMPLE_CHARACTERS]
    if sum(map(_commonness, sample)) <= 0.75 * len(sample):
        return False
    # Korean uses the first half of the same byte range, and puts spaces between its words.
    as_korean = sample.encode("gb18030").decode("cp949", "replace")
    if all("가" <= character <= "힣" for character in as_korean):
        return len(set(sample)) < 12 and not re.search(r"[^\x00-\x7f] [^\x00-\x7f]", text)
    return True


def _commonness(character: str) -> float:
    """GB2312 and Big5 each list their everyday characters first. Kana, Greek and Cyrillic count for nothing."""
    if simplified := character.encode("gb2312", "ignore"):
        return 0.5 if simplified >= b"\xd8" else float(not b"\xa4" <= simplified < b"\xb0")
    return float(b"\xa1" <= character.encode("big5", "ignore") < b"\xc7")
