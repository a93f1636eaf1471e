"""One sequence's keys and values, in the layout that native attention reads (see csrc/lowbit.h)."""

import copy
import math
from typing import Self

import numpy as np

from lmkin.architecture import Architecture
from lmkin.checkpoints.tensor_info import byte_count, parse_dtype
from lmkin.engine.matrix import aligned_bytes
from lmkin.errors import UsageError
from lmkin.weights.block_formats import BLOCK, blocks_in

_SPARE_TOKENS = 256


def capacity_for(past: int, new_tokens: int) -> int:
    """Grows by half, so that all the copying stays in proportion to the length."""
    return blocks_in(past + new_tokens + max(_SPARE_TOKENS, past // 2)) * BLOCK


class NativeCache:
    """A `SequenceState`. It keeps the tokens that have left a window too, so it can be cropped to any length."""

    needs_snapshots = False

    def __init__(self, architecture: Architecture, dtype: str) -> None:
        self.architecture, self.dtype = architecture, parse_dtype(dtype) or "float16"
        self.length = self.capacity = 0
        self.buffers: tuple[np.ndarray, ...] = ()
        """Each layer's keys, then its values, as bytes `[runs, capacity, bytes for each position]`."""

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.buffers)

    def snapshot(self) -> None:
        """Every length is one already."""

    def nearest(self, length: int) -> int:
        return min(self.length, length)

    def go_back(self, length: int) -> None:
        if length < 0:
            raise UsageError(f"A cache cannot be cropped to {length} tokens.")
        self.length = min(self.length, int(length))

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._move(capacity_for(0, self.length))
        return twin

    def make_room(self, new_tokens: int) -> None:
        if self.length + new_tokens > self.capacity:
            self._move(capacity_for(self.length, new_tokens))

    def _move(self, capacity: int) -> None:
        heads, size = self.architecture.num_kv_heads, self.architecture.head_dim
        layouts = (heads, size), (heads * blocks_in(size), BLOCK)
        buffers, used = [], blocks_in(self.length) * BLOCK
        for index, (runs, width) in enumerate(layouts * self.architecture.num_layers):
            shape = runs, capacity, byte_count((width,), self.dtype)
            buffers.append(aligned_bytes(math.prod(shape)).reshape(shape))
            if used:
                buffers[-1][:, :used] = self.buffers[index][:, :used]
        self.buffers, self.capacity = tuple(buffers), capacity
