"""Text as editors and shells really write it."""

import json
import logging
import re
from pathlib import Path

from lmkin.errors import UsageError

logger = logging.getLogger(__name__)

_TITLES = {"gb18030": "GBK", "cp1252": "Windows-1252"}
# Offered to the detector only so that Japanese, Korean, Big5, Polish or Russian is not taken for one of the above.
_LOOKALIKES = ("cp932", "euc_jis_2004", "cp949", "big5hkscs", "cp1250", "ptcp154")
# The detector weighs only the start of what it is given, and plain ASCII tells it nothing.
_ASCII_RUN = re.compile(rb"(?<=[ -~]{8})[\t\n\r -~]{16,}")
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xf4][\x80-\xbf]")


def decode_text(raw: bytes, source: str, encoding: str | None = None) -> str:
    """The text, without a byte order mark and with plain line ends. Messages name `source`."""
    import chardet

    sample, unicode = _ASCII_RUN.sub(b" ", raw), json.detect_encoding(raw)
    candidates = (unicode, *_TITLES, *_LOOKALIKES)
    found = encoding or chardet.detect(sample, include_encodings=candidates, compat_names=False)["encoding"]
    # Windows-1252 takes any bytes, and would turn UTF-8 with one damaged line into nonsense.
    is_garbled = found == "cp1252" and 2 * len(_UTF8_CHARACTER.findall(sample)) > len(
        re.findall(rb"[\xc2-\xff]", sample)
    )
    chosen = encoding or (found if found in _TITLES and unicode == "utf-8" and not is_garbled else unicode)
    title = _TITLES.get(chosen, chosen.removesuffix("-sig").upper())
    try:
        text = raw.decode(chosen)
    except LookupError:
        raise UsageError(f"{encoding!r} is no text encoding. Some are utf-8, gbk, big5, cp932 and cp1252.") from None
    except UnicodeError as error:
        line = raw[: getattr(error, "start", 0)].decode(chosen, "replace").count("\n") + 1
        raise UsageError(
            f"{source}, line {line}: damaged text, or text that is not {title}. Save it as "
            "UTF-8, or name the encoding of a file of examples with --encoding (such as big5, cp932 or cp1251)."
        ) from None
    if not encoding and title != "UTF-8":
        logger.warning("%s is not UTF-8; reading it as %s.", source, title)
    return re.sub(r"\r+\n|\r", "\n", text.lstrip("\ufeff"))


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(path.read_bytes(), str(path), encoding)
