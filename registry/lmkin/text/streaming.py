"""A reply's text as its tokens arrive."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    """Holds back a part of a character until the rest has come. `context` is a text that the tokens continue."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self.text = ""
        self._tokenizer, self._is_reply = tokenizer, not context
        # Decoded along with the new tokens, so that a continuation keeps its leading space.
        self._stream = DecodeStream(list(context[-8:]), skip_special_tokens=True)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The new text, if any."""
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # Bytes that are no UTF-8 changed how the text before them decodes.
            self._stream = DecodeStream([token], skip_special_tokens=True)
            return self.finish()
        return "" if piece is None else self._emit(piece)

    def finish(self) -> str:
        """What was held back."""
        return self._emit(self._tokenizer.decode(self._held, skip_special_tokens=True))

    def _emit(self, piece: str) -> str:
        # Some formats open a reply with white space of their own.
        piece = piece.lstrip("\n ") if self._is_reply and not self.text else piece
        self.text, self._held = self.text + piece, []
        return piece
