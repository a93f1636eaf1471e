"""A tokenizer as llguidance needs it: the bytes that each token adds to a reply, and the usual tokens for a text."""

import threading
import weakref
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from lmkin.errors import UsageError
from lmkin.text.encoding import encode_text
from lmkin.text.spelling import any_of
from lmkin.text.streaming import tokens_bytes

_NEEDED = '{}[]",:0123456789 '


class Vocabulary:
    """`markup` are the control tokens that a reply's text shows. The others add no bytes, and so are never allowed."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int, markup: Mapping[int, str]) -> None:
        backend = tokenizer.backend_tokenizer
        hidden = {index for index, token in backend.get_added_tokens_decoder().items() if token.special}
        # To llguidance, the byte 255 opens a control token. No text has it.
        spelled = enumerate(tokens_bytes(backend, range(size)))
        self.tokens = [b"" if index in hidden or 255 in text else text for index, text in spelled]
        for index, text in markup.items():
            self.tokens[index] = text.encode()
        self.ids = {text: index for index, text in enumerate(self.tokens)}
        if lacking := [letter for letter in _NEEDED if letter.encode() not in self.ids]:
            raise UsageError(f"This model cannot write JSON, since it has no token for {' '.join(lacking)}.")
        self.leading_digits = np.array([len(text) - len(text.lstrip(b"0123456789")) for text in self.tokens], np.int16)
        self.most_digits = int(self.leading_digits.max())
        self._tokenizer, self._markup = weakref.ref(tokenizer), {text: index for index, text in markup.items()}
        self._markup_pattern = any_of(self._markup)
        self.usual_ids = lru_cache(maxsize=4096)(self._usual_ids)
        self.matchers: dict[tuple[str, str], Any] = {}
        """Compiled grammars, the least recently used first."""
        # Stop tokens differ between requests, so llguidance gets one that no model has.
        self.eos_token_id, self.special_token_ids = size, [size]
        self.tokens.append(b"<end>")
        self.for_llguidance = LLTokenizer(TokenizerWrapper(weakref.proxy(self)), slices=LLTokenizer.json_slices())

    def __call__(self, text: bytes) -> list[int]:
        return self.usual_ids(text)

    def _usual_ids(self, spelled: bytes) -> list[int]:
        text, ids, start = spelled.decode(errors="ignore"), [], 0
        for mark in self._markup_pattern.finditer(text):
            ids += [*self._plain_ids(text[start : mark.start()]), self._markup[mark[0]]]
            start = mark.end()
        return ids + self._plain_ids(text[start:])

    def _plain_ids(self, text: str) -> list[int]:
        """In the middle of a reply, where no space is put before it, and with not a letter normalised."""
        wanted = text.encode()
        for before in ("\n", "", "0") if text else ():
            ids, spelled = encode_text(self._tokenizer(), before + text, add_special_tokens=False), b""
            for start in reversed(range(len(ids))):
                if ids[start] >= self.eos_token_id or not self.tokens[ids[start]]:
                    break
                if (spelled := self.tokens[ids[start]] + spelled) == wanted:
                    return ids[start:]
        return self.for_llguidance.greedy_tokenize(text) if hasattr(self, "for_llguidance") else []


_known: weakref.WeakKeyDictionary[Any, dict[Any, Vocabulary]] = weakref.WeakKeyDictionary()
_building = threading.Lock()


def vocabulary_of(tokenizer: Any, size: int, markup: Mapping[int, str]) -> Vocabulary:
    """It takes some tenths of a second the first time."""
    with _building:
        known, key = _known.setdefault(tokenizer, {}), (size, *markup)
        if key not in known:
            known[key] = Vocabulary(tokenizer, size, markup)
        return known[key]
