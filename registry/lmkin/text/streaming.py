"""A reply's text as its tokens arrive."""

import re
from collections.abc import Collection, Iterable, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from lmkin.bpe import BYTE_OF

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


class Stops:
    """Passes text on as far as the first stop string, and holds back what may be the beginning of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.found: str | None = None
        self._strings, self._unsure = strings, ""

    def add(self, piece: str, *, last: bool = False) -> str:
        if self.found is not None:
            return ""
        text = self._unsure + piece
        sure, stopped = before_stop(text, self._strings, last=last)
        if stopped:
            self.found = min((stop for stop in self._strings if text.startswith(stop, sure)), key=len)
        self._unsure = text[sure:]
        return text[:sure]


class TextStream:
    """Holds back a part of a character, or of a stop string, until the rest has come.

    `context` is what the tokens continue. Control tokens give no text, except those among `stops` and `markers`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: Sequence[int] = (),
        stops: Sequence[str] = (),
        markers: Collection[str] = (),
    ) -> None:
        self.stops, self._tokenizer = Stops(stops), tokenizer
        added = tokenizer.get_added_tokens_decoder() if stops or markers else {}
        self.shown = {
            index: token.content
            for index, token in added.items()
            if token.special and (token.content in stops or token.content in markers)
        }
        # Decoded along with the new tokens, so that a continuation keeps its leading space.
        self._stream = DecodeStream(list(context[-8:]), skip_special_tokens=True)
        self._held: list[int] = []

    @property
    def stopped(self) -> bool:
        """A stop string has come. It is not part of the text."""
        return self.stops.found is not None

    def add(self, token: int) -> str:
        """The new text, if any."""
        if token in self.shown:
            return self.stops.add(self._flush() + self.shown[token])
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # Bytes that are no UTF-8 changed how the text before them decodes.
            piece = self._flush()
        if piece is None:
            return ""
        self._held = []
        return self.stops.add(piece)

    def finish(self) -> str:
        """What was held back."""
        return self.stops.add(self._flush(), last=True)

    def _flush(self) -> str:
        held, self._held = self._held, []
        if held:
            self._stream = DecodeStream(held[-1:], skip_special_tokens=True)
        return self._tokenizer.decode(held, skip_special_tokens=True)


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
            return spelling.translate(BYTE_OF).encode("latin-1")
        return both.removeprefix(alone).encode()

    return list(map(added_by, tokens))
