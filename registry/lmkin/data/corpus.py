"""A file to measure or calibrate a model on: plain text, or examples as `tune` reads them."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lmkin.checkpoints.textfile import stream_text
from lmkin.data.examples import Example, iter_examples
from lmkin.data.sources import RECORD_SUFFIXES, UnknownFormat, data_path
from lmkin.errors import UsageError
from lmkin.host.resolve import Location
from lmkin.text.encoding import encode_text

_PROSE_SUFFIXES = {".txt", ".text", ".md", ".rst", ".raw"}
# Where no tokenizer joins what comes before with what comes after, best first.
_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\w(?=\W)"))
_TOKENISED_AT_ONCE = 2**16
_CONTEXT_CHARACTERS = 256
# A larger file of examples is read again whenever it is needed.
_HELD_BYTES = 2**20


@dataclass(frozen=True)
class PlainText:
    path: Path
    encoding: str | None = None

    def pieces(self, size: int) -> Iterator[str]:
        """The whole text, cut between words into pieces of up to `size` characters."""
        return pieces_of(stream_text(self.path, self.encoding), size)

    def token_ids(self, tokenizer: Any) -> Iterator[list[int]]:
        """The ids of the whole text, a part at a time, with no control token."""
        before = ""
        for piece in self.pieces(_TOKENISED_AT_ONCE):
            # Alone, a piece would be taken for the start of a text, which some tokenizers give a space.
            known = len(encode_text(tokenizer, before, add_special_tokens=False))
            yield encode_text(tokenizer, before + piece, add_special_tokens=False)[known:]
            before = piece[-_CONTEXT_CHARACTERS:]


@dataclass(frozen=True)
class Examples:
    path: Path
    read: Callable[..., Iterator[Example]]

    def examples(self) -> Iterator[Example]:
        return self.read(quiet=True)


Corpus = PlainText | Examples


def pieces_of(chunks: Iterable[str], size: int) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        text, start = rest + chunk, 0
        while len(text) - start > size:
            cuts = (cut.match(text, start + size // 2, start + size) for cut in _CUTS)
            end = next((found.end() for found in cuts if found), start + size)
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


def open_corpus(
    source: Location,
    *,
    encoding: str | None = None,
    columns: str | Mapping[str, str] | None = None,
    splits: Sequence[str] = ("train",),
) -> Corpus:
    """Finds what is wrong with the file, before a model is loaded for it."""
    path = data_path(source)
    suffix = path.suffix.lower()
    if columns or suffix not in _PROSE_SUFFIXES or not path.is_file():
        try:
            return _examples(path, partial(iter_examples, path, encoding=encoding, columns=columns, splits=splits))
        except UnknownFormat as error:
            if columns or suffix in RECORD_SUFFIXES or not path.is_file():
                raise UsageError(f"{error} Plain text must be a .txt file, neither compressed nor piped.") from None
    if not sum(not chunk.isspace() for chunk in filter(None, stream_text(path, encoding))):
        raise UsageError(f"{path} holds no text.")
    return PlainText(path, encoding)


def _examples(path: Path, read: Callable[..., Iterator[Example]]) -> Examples:
    if path.is_file() and path.stat().st_size > _HELD_BYTES:
        deque(read(), maxlen=0)
        return Examples(path, read)
    held = list(read())
    return Examples(path, lambda quiet: iter(held))
