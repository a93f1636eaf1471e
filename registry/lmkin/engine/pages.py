"""Attention's state: keys in pages and values in panels, as csrc/parts/attention.h reads them."""

import copy
import math
from typing import Self

import numpy as np

from lmkin.architecture import Attention
from lmkin.checkpoints.tensor_info import byte_count
from lmkin.engine.matrix import aligned_bytes

PAGE_TOKENS = PANEL = 32
_SPARE_TOKENS = 256


def pages_in(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def panels_in(dims: int) -> int:
    return -(-dims // PANEL)


def capacity_for(past: int, new_tokens: int) -> int:
    """Grows by half, so that all the copying stays in proportion to the length."""
    return pages_in(past + new_tokens + max(_SPARE_TOKENS, past // 2)) * PAGE_TOKENS


class KeyValuePages:
    """A `MixerState`. It keeps every token, so it can go back to any length."""

    needs_snapshots = False

    def __init__(self, attention: Attention, dtype: str) -> None:
        heads, size, item = attention.num_kv_heads, attention.head_dim, byte_count((1,), dtype)
        self._layouts = (heads, size * item), (heads * panels_in(size), PANEL * item)
        self._token_bytes, self.capacity = sum(map(math.prod, self._layouts)), 0
        self._pages: tuple[np.ndarray, ...] = ()
        """The keys, then the values, as bytes `[runs, capacity, bytes for each position]`."""

    @property
    def buffers(self) -> tuple[np.ndarray, ...]:
        return self._pages

    @property
    def nbytes(self) -> int:
        return self.capacity * self._token_bytes

    def bytes_for(self, length: int) -> int:
        return length * self._token_bytes

    def prepare(self, length: int, new_tokens: int, tentative: int) -> int:
        if length + new_tokens > self.capacity:
            self._move(range(pages_in(length) * PAGE_TOKENS), capacity_for(length, new_tokens))
        return self.capacity

    def advance(self, length: int) -> None:
        """The kernels have written the new tokens into their places."""

    def snapshot(self, length: int) -> None:
        """Every length is one already."""

    def nearest(self, length: int) -> int:
        return length

    def go_back(self, length: int) -> None:
        """The later tokens get overwritten."""

    def copy(self, length: int) -> Self:
        twin = copy.copy(self)
        twin._move(range(pages_in(length) * PAGE_TOKENS), capacity_for(0, length))
        return twin

    def contents(self, span: range | None, length: int) -> list[np.ndarray]:
        return [buffer[:, span.start : span.stop] for buffer in self._pages] if span else []

    def blank(self, length: int) -> Self:
        twin = copy.copy(self)
        twin._move(range(0), capacity_for(0, length))
        return twin

    def _move(self, used: range, capacity: int) -> None:
        """Put these whole pages at the start of new buffers."""
        buffers = tuple(
            aligned_bytes(runs * capacity * width).reshape(runs, capacity, width) for runs, width in self._layouts
        )
        for new, old in zip(buffers, self._pages, strict=False):
            new[:, : len(used)] = old[:, used.start : used.stop]
        self._pages, self.capacity = buffers, capacity
