"""A reply's text as its tokens arrive."""

import re
from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary spells the other bytes with the letters from 256 on.
_BYTE_OF = dict(zip(range(256, 324), sorted(set(range(256)).difference(_PRINTABLE)), strict=True))


class TextStream:
    """Holds back a part of a character, or of a stop string, until the rest has come.

    `context` is a text that the tokens continue. Control tokens give no text, except those spelled in `markers`.
    """

    def __init__(
        self, tokenizer: Tokenizer, context: Sequence[int] = (), stops: Sequence[str] = (), markers: Sequence[str] = ()
    ) -> None:
        self.stopped = False
        """A stop string has come. It is not part of the text."""
        self._tokenizer, self._stops, self._opens_reply = tokenizer, stops, not context
        added = tokenizer.get_added_tokens_decoder() if stops or markers else {}
        self._shown = {
            index: token.content
            for index, token in added.items()
            if token.special and (token.content in stops or any(token.content in marker for marker in markers))
        }
        # Decoded along with the new tokens, so that a continuation keeps its leading space.
        self._stream = DecodeStream(list(context[-8:]), skip_special_tokens=True)
        self._held: list[int] = []
        self._unsure = ""

    def add(self, token: int) -> str:
        """The new text, if any."""
        if token in self._shown:
            return self._emit(self._flush() + self._shown[token])
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # Bytes that are no UTF-8 changed how the text before them decodes.
            piece = self._flush()
        if piece is None:
            return ""
        self._held = []
        return self._emit(piece)

    def finish(self) -> str:
        """What was held back."""
        return self._emit(self._flush(), last=True)

    def _flush(self) -> str:
        held, self._held = self._held, []
        if held:
            self._stream = DecodeStream(held[-1:], skip_special_tokens=True)
        return self._tokenizer.decode(held, skip_special_tokens=True)

    def _emit(self, piece: str, *, last: bool = False) -> str:
        if self.stopped:
            return ""
        if self._opens_reply:  # Some formats open a reply with white space of their own.
            piece = piece.lstrip("\n ")
            self._opens_reply = not piece
        piece = self._unsure + piece
        sure, self.stopped = before_stop(piece, self._stops, last=last)
        piece, self._unsure = piece[:sure], piece[sure:]
        return piece


def before_stop(text: str, stops: Sequence[str], *, last: bool) -> tuple[int, bool]:
    """How much of `text` surely comes before any stop string, and whether one has come. With `last`, none will."""
    if found := [(place + len(stop), place) for stop in stops if (place := text.find(stop)) >= 0]:
        return min(found)[1], True
    return len(text) if last else sure_length(text, stops), False


def sure_length(text: str, markers: Iterable[str]) -> int:
    """How much of `text` cannot be the beginning of one of `markers`, whatever follows."""
    starts = (
        start
        for marker in markers
        for start in range(max(0, len(text) - len(marker) + 1), len(text))
        if marker.startswith(text[start:])
    )
    return min(starts, default=len(text))


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    """What a token adds in the middle of a text, which may be a part of a character."""
    return tokens_bytes(tokenizer, [token])[0]


def tokens_bytes(tokenizer: Tokenizer, tokens: Sequence[int]) -> list[bytes]:
    before = tokenizer.encode("a", add_special_tokens=False).ids
    alone = tokenizer.decode(before, skip_special_tokens=False)

    def added_by(token: int) -> bytes:
        both, spelling = tokenizer.decode([*before, token], skip_special_tokens=False), tokenizer.id_to_token(token)
        if spelling and _BYTE_TOKEN.fullmatch(spelling) and not both.endswith(spelling):
            return bytes.fromhex(spelling[3:5])
        if spelling and "\ufffd" in both and all(ord(letter) < 324 for letter in spelling):
            return spelling.translate(_BYTE_OF).encode("latin-1")
        return both.removeprefix(alone).encode()

    return list(map(added_by, tokens))
