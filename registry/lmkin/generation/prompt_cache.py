"""The states of prompts on disk, so that a later process need not compute them. docs/chat.md explains it.

An entry holds one block of tokens' keys and values. Its name is a hash of the model, the owner and every token up to
its end, so nothing has to be listed or locked. What a state keeps of all its tokens at once, such as a recurrence, has
an entry of its own at each length that later prompts are likely to share.
"""

from __future__ import annotations

import hashlib
import math
import os
import time
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, Self, cast

import numpy as np

from lmkin._version import __version__
from lmkin.engine.pages import PAGE_TOKENS
from lmkin.engine.step import Feed, SequenceState
from lmkin.errors import UsageError
from lmkin.generation.cache_folder import CacheFolder

if TYPE_CHECKING:
    from lmkin.generation.model import TextModel

BLOCK = PAGE_TOKENS
_BLOCKS_AT_ONCE = 12
_FORMAT_VERSION = 1
# Reading a token takes under this share of the time to compute it.
_READING_COST = 0.03


class StorableState(SequenceState, Protocol):
    """A `span` is whole blocks of tokens. `None` stands for what belongs to all tokens so far, and not to any one."""

    def dump(self, span: range | None) -> list[np.ndarray]:
        """As arrays of bytes, with a span's tokens along the last axis but one."""

    def blank(self, tokens: Sequence[int]) -> Self:
        """A new state of the same make and of these tokens, of which every part is still to be loaded."""

    def load(self, span: range | None, parts: Iterable[np.ndarray]) -> None:
        """The reverse of `dump`."""


class PromptCache:
    def __init__(self, place: str | os.PathLike[str], limit: int) -> None:
        self._folder = CacheFolder(place, limit)
        self._models: dict[int, tuple[bytes, StorableState]] = {}

    def take_on(self, model: TextModel) -> None:
        """Its files say which weights it has. Its logits for a few tokens say how they are rounded and computed."""
        sample, tokens = model.backend.new_cache(model.cache_dtype), [0, 1, 2, model.vocabulary // 2]
        (logits,) = model.backend.step([Feed(sample, tokens, 1, model.adapter, len(tokens))])
        if sample.nearest(len(tokens)) != len(tokens):
            raise UsageError(
                "--prompt-cache cannot save this model's state, which transformers keeps in a form of its own. "
                "Run it without that option."
            )
        facts = (__version__, _FORMAT_VERSION, model.cache_dtype, type(sample).__name__, model.backend.architecture)
        identity = hashlib.sha256(ascii(facts).encode() + logits.tobytes())
        for file in model.files:
            identity.update(self._folder.digest_of(file))
        self._models[id(model.adapter)] = identity.digest(), cast(StorableState, sample)

    def shelf(self, adapter: object, kind: Hashable, tokens: Sequence[int], forks: Collection[int]) -> Shelf:
        """`kind` is all else that tells states apart, and prints alike in every process."""
        identity, sample = self._models[id(adapter)]
        return Shelf(self._folder, identity + ascii(kind).encode(), sample, tokens, forks)


class Shelf:
    """The entries of one prompt, whether they exist yet or not."""

    def __init__(
        self, folder: CacheFolder, root: bytes, sample: StorableState, tokens: Sequence[int], forks: Collection[int]
    ) -> None:
        self._folder, self._sample, self._tokens, self._now = folder, sample, tokens, time.time_ns()
        self.stops = {fork - fork % BLOCK for fork in forks if fork >= BLOCK} if sample.needs_snapshots else set()
        """The lengths at which a step must end for the state to be saved."""
        chain, ids, self._names = hashlib.sha256(root), np.array(tokens, "<i4"), []
        for end in range(BLOCK, len(ids) + 1, BLOCK):
            chain.update(ids[end - BLOCK : end].data)
            self._names.append(chain.hexdigest())
        missing = (place for place, name in enumerate(self._names) if not folder.touch(name, self._rank(place)))
        self._present = next(missing, len(self._names))

    def longer_than(self, known: int) -> SequenceState | None:
        """The longest saved state, if reading it is quicker than going on from `known` tokens."""
        count = self._present
        while count * BLOCK * (1 - _READING_COST) > known:
            may_end_here = not self._sample.needs_snapshots or self._folder.touch(self._whole(count), self._rank(count))
            if may_end_here and (state := self._read(count)) is not None:
                return state
            count = min(count - 1, self._present)
        return None

    def save(self, state: SequenceState) -> None:
        """What it has computed of the prompt, as far as the folder lacks it."""
        state = cast(StorableState, state)
        count = min(state.nearest(state.length) // BLOCK, len(self._names))
        for place in range(self._present, count):
            self._write(self._names[place], state, _span(place), place)
        self._present = max(self._present, count)
        if state.length in self.stops and state.length == count * BLOCK:
            self._write(self._whole(count), state, None, count)

    def _write(self, name: str, state: StorableState, span: range | None, place: int) -> None:
        if not self._folder.touch(name, self._rank(place)):
            self._folder.write(name, [np.empty(0, np.uint8), *state.dump(span)], self._rank(place))

    def _read(self, count: int) -> SequenceState | None:
        state = self._sample.blank(self._tokens[: count * BLOCK])
        shapes = [part.shape for part in state.dump(_span(0))]
        rows = np.empty((_BLOCKS_AT_ONCE, sum(map(math.prod, shapes))), np.uint8)
        for first in range(0, count, _BLOCKS_AT_ONCE):
            places = range(first, min(first + _BLOCKS_AT_ONCE, count))
            for place, row in zip(places, rows, strict=False):
                if not self._folder.read(self._names[place], row):
                    for later in self._names[place:]:  # They will be computed again anyway, and may be damaged too.
                        self._folder.remove(later)
                    self._present = place
                    return None
            pieces = _pieces(rows[: len(places)], shapes)
            joined = (np.moveaxis(one, 0, -3).reshape(*one.shape[1:-2], -1, one.shape[-1]) for one in pieces)
            state.load(range(first * BLOCK, places.stop * BLOCK), joined)
        if state.needs_snapshots:
            shapes = [part.shape for part in state.dump(None)]
            if not self._folder.read(self._whole(count), row := np.empty(sum(map(math.prod, shapes)), np.uint8)):
                self._folder.remove(self._whole(count))
                return None
            state.load(None, (one[0] for one in _pieces(row[None], shapes)))
            state.snapshot()
        return state

    def _whole(self, count: int) -> str:
        return hashlib.sha256(self._names[count - 1].encode()).hexdigest()

    def _rank(self, place: int) -> int:
        """A prompt loses its end first, since a block is of no use without those before it."""
        return self._now - 100 * place


def _pieces(rows: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> Iterator[np.ndarray]:
    """Each row holds one array of each shape, one after another."""
    start = 0
    for shape in shapes:
        yield rows[:, start : (start := start + math.prod(shape))].reshape(len(rows), *shape)


def _span(place: int) -> range:
    return range(place * BLOCK, (place + 1) * BLOCK)
