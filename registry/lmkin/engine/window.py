"""The state of attention with a window: the latest pages, and those that its snapshots need."""

import copy
from typing import Self

import numpy as np

from lmkin.architecture import Attention
from lmkin.engine.pages import PAGE_TOKENS, KeyValuePages, capacity_for, pages_in
from lmkin.engine.snapshots import MAX_SNAPSHOTS, worth_keeping

Page = tuple[np.ndarray, ...]
"""Its share of each buffer. Nothing writes to it, so snapshots and copies have it in common."""
_LONG_STEP = 320


class WindowPages(KeyValuePages):
    """A `MixerState`. When its buffers are full, the window moves to the start of new ones."""

    def __init__(self, attention: Attention, dtype: str, context: int) -> None:
        super().__init__(attention, dtype)
        self._window = attention.window or context
        self.needs_snapshots = self._window < context
        self._first = self._settled = 0
        """The position at which the buffers start, and the length without tentative tokens."""
        self._snapshots: list[int] = []
        self._left_behind: dict[int, Page] = {}
        """By their positions, which are all before `_first`."""

    @property
    def buffers(self) -> tuple[np.ndarray, ...]:
        return (*self._pages, np.array([self._first], np.uint32))

    @property
    def nbytes(self) -> int:
        return super().nbytes + len(self._left_behind) * PAGE_TOKENS * self._token_bytes

    def bytes_for(self, length: int) -> int:
        return super().bytes_for(min(length, (1 + MAX_SNAPSHOTS) * (self._window + 2 * PAGE_TOKENS)))

    def prepare(self, length: int, new_tokens: int, tentative: int) -> int:
        """A long step has room for all its tokens until it is done, so that it can fail."""
        if length + new_tokens > self._first + self.capacity:
            self._slide(length, length, new_tokens)
        self._settled = length + new_tokens - tentative
        return 0 if self._is_oversized else self._first + self.capacity

    def advance(self, length: int) -> None:
        if self._is_oversized:
            self._slide(self._settled, length, 0)

    def snapshot(self, length: int) -> None:
        self._keep(worth_keeping([*self._snapshots, length]))

    def nearest(self, length: int) -> int:
        if self._start_for(length) >= self._first:
            return length
        return max((kept for kept in self._snapshots if kept <= length), default=0)

    def go_back(self, length: int) -> None:
        if (start := self._start_for(length)) < self._first:
            pages = [self._page(place) for place in range(start, length, PAGE_TOKENS)]
            self._first = start
            self._move(range(0), capacity_for(0, length - start))
            for number, page in enumerate(pages):
                for buffer, share in zip(self._pages, page, strict=True):
                    buffer[:, number * PAGE_TOKENS : (number + 1) * PAGE_TOKENS] = share
        if self._snapshots:
            self._keep([kept for kept in self._snapshots if kept <= length])

    def copy(self, length: int) -> Self:
        return super().copy(length - self._first)

    def contents(self, span: range | None, length: int) -> list[np.ndarray]:
        if not self.needs_snapshots:
            return super().contents(span, length)
        window = range(self._start_for(length) - self._first, pages_in(length) * PAGE_TOKENS - self._first)
        return [] if span else super().contents(window, length)

    def blank(self, length: int) -> Self:
        twin = copy.copy(self)
        twin._first, twin._snapshots, twin._left_behind = self._start_for(length), [], {}
        twin._move(range(0), capacity_for(0, length - twin._first))
        return twin

    @property
    def _is_oversized(self) -> bool:
        return self.needs_snapshots and self.capacity > capacity_for(0, self._window + _LONG_STEP)

    def _start_for(self, length: int) -> int:
        """Of the first page that the token after `length` sees."""
        return max(0, length + 1 - self._window) // PAGE_TOKENS * PAGE_TOKENS if self.needs_snapshots else 0

    def _page(self, place: int) -> Page:
        if place < self._first:
            return self._left_behind[place]
        return tuple(buffer[:, place - self._first :][:, :PAGE_TOKENS].copy() for buffer in self._pages)

    def _needed(self, end: int) -> set[int]:
        return {
            place for kept in self._snapshots for place in range(self._start_for(kept), min(kept, end), PAGE_TOKENS)
        }

    def _keep(self, snapshots: list[int]) -> None:
        self._snapshots = snapshots
        self._left_behind = {place: self._left_behind[place] for place in self._needed(self._first)}

    def _slide(self, settled: int, length: int, new_tokens: int) -> None:
        start = self._start_for(settled)
        left_behind = {place: self._page(place) for place in self._needed(start)}
        held = length - start
        capacity = min(capacity_for(held, new_tokens), capacity_for(0, max(held, self._window) + new_tokens))
        self._move(range(start - self._first, pages_in(length) * PAGE_TOKENS - self._first), capacity)
        self._first, self._left_behind = start, left_behind
