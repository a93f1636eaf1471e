"""Telling a control token that a template wrote from one that a text only spells."""

import re
import uuid
from bisect import bisect_left
from collections.abc import Mapping
from itertools import count
from typing import Any

from tokenizers import AddedToken, Tokenizer

Token = tuple[int, int, int]
"""Its id, and where it starts and ends in the text."""

_PRIVATE_USE = 0xF0000
_PRIVATE_CHARACTERS = re.compile("[\U000f0000-\U0010ffff]")
# Cutting a text can change the tokens just before the cut, so this many more are made than are needed.
_SPARE_TOKENS = 256
_CHARACTERS_PER_TOKEN = 6
_LONG_TEXT = 2**16


def any_of(spellings: Any) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or r"(?!)")


class Disguise:
    """Hides spelled tokens from a template by swapping one character each, which moves no offset."""

    def __init__(self, pattern: re.Pattern[str], everything: str) -> None:
        self._pattern = pattern
        taken = set() if everything.isascii() else set(_PRIVATE_CHARACTERS.findall(everything))
        self._free = (chr(code) for code in count(_PRIVATE_USE) if chr(code) not in taken)
        self._aliases: dict[tuple[str, bool], str] = {}

    def apply(self, value: Any, keep: frozenset[str] = frozenset()) -> Any:
        """Every string in `value`, keys too. The tokens in `keep` stay tokens."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: found[0] if found[0] in keep else self.hide(found[0]), value)
        if isinstance(value, Mapping):
            return {self.apply(name): self.apply(item, keep) for name, item in value.items()}
        return [self.apply(item, keep) for item in value] if isinstance(value, list | tuple) else value

    def hide(self, spelling: str, *, as_text: bool = True) -> str:
        """Without `as_text` only the template is deceived, and the token is still a token afterwards."""
        key = (spelling[0], as_text)
        if key not in self._aliases:
            self._aliases[key] = next(self._free)
        return self._aliases[key] + spelling[1:]

    def remove(self, rendered: str) -> tuple[str, list[int]]:
        """The true text, and where the tokens that must stay text start in it."""
        if not self._aliases:
            return rendered, []
        as_text = any_of(alias for (_, is_text), alias in self._aliases.items() if is_text)
        originals = {ord(alias): first for (first, _), alias in self._aliases.items()}
        return rendered.translate(originals), [found.start() for found in as_text.finditer(rendered)]


class Encoder:
    """A tokenizer, beside a twin that shares its model but knows no control tokens."""

    def __init__(self, backend: Tokenizer, templates: str) -> None:
        self.backend = backend
        added = backend.get_added_tokens_decoder()
        self.controls = {
            index: token.content
            for index, token in added.items()
            if token.special or (token.content.strip() and token.content in templates)
        }
        self.special = {token.content for token in added.values() if token.special}
        self.control_pattern = any_of(self.controls.values())
        self._plain = Tokenizer(backend.model)
        self._plain.normalizer, self._plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        ordinary = {index: token for index, token in added.items() if index not in self.controls}
        # Stands in for the control token before a stretch, since some tokenizers treat the start of a text specially.
        self._guard = uuid.uuid4().hex
        self._plain.add_tokens([*ordinary.values(), AddedToken(self._guard, normalized=False)])
        self._real_ids = {self._plain.token_to_id(token.content): index for index, token in ordinary.items()}

    def plain_ids(self, text: str, enough: int | None = None) -> list[int]:
        """With no control token recognised."""
        encoding, _ = _encode_start(self._plain, text, enough)
        return [self._real_ids.get(index, index) for index in encoding.ids]

    def around_a_text(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after any text."""
        self._reset()
        probe = self.backend.encode("a")
        added = probe.special_tokens_mask
        return probe.ids[: added.index(0)], probe.ids[len(added) - added[::-1].index(0) :]

    def encode(self, text: str, spelled: list[int], enough: int | None = None) -> list[Token]:
        """Encode `text`, then encode again as plain text each stretch in which a spelled token was recognised."""
        self._reset()
        encoding, text = _encode_start(self.backend, text, enough)
        tokens: list[Token] = []
        stretch: list[Token] = []
        stretch_start = 0
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if index in self.controls and bisect_left(spelled, start) == bisect_left(spelled, end):
                tokens += [*self._as_text(stretch, text, stretch_start, start), (index, start, end)]
                stretch, stretch_start = [], end
            else:
                stretch.append((index, start, end))
        return tokens + self._as_text(stretch, text, stretch_start, len(text))

    def _as_text(self, stretch: list[Token], text: str, start: int, end: int) -> list[Token]:
        if self.controls.keys().isdisjoint(index for index, _, _ in stretch):
            return stretch
        guard = self._guard if start else ""
        encoding, shift = _encode(self._plain, guard + text[start:end]), start - len(guard)
        pairs = zip(encoding.ids, encoding.offsets, strict=True)
        tokens = [(self._real_ids.get(index, index), first + shift, last + shift) for index, (first, last) in pairs]
        return tokens[bool(guard) :]

    def _reset(self) -> None:
        """transformers leaves the options of its last call on the backend."""
        if self.backend.truncation or self.backend.padding:
            self.backend.no_truncation()
            self.backend.no_padding()


def _encode_start(tokenizer: Tokenizer, text: str, enough: int | None) -> tuple[Any, str]:
    """As much of `text` as gives more than `enough` tokens. Encoding takes some 200 bytes for each character."""
    wanted = len(text) if enough is None else enough + _SPARE_TOKENS
    length = wanted * _CHARACTERS_PER_TOKEN
    while True:
        encoding = _encode(tokenizer, text[:length])
        if length >= len(text) or len(encoding) > wanted:
            return encoding, text[:length]
        length *= 2


def _encode(tokenizer: Tokenizer, text: str) -> Any:
    if len(text) > _LONG_TEXT:  # Only for a batch does the library let other threads, such as a server's, run.
        return tokenizer.encode_batch([text], add_special_tokens=False)[0]
    return tokenizer.encode(text, add_special_tokens=False)
