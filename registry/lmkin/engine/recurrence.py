"""The state of a mixer that does not keep every token, as csrc/parts/recurrence.h reads it."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np

from lmkin.architecture import GatedDelta, ShortConv
from lmkin.engine.matrix import aligned_bytes
from lmkin.engine.pages import PANEL, panels_in
from lmkin.engine.snapshots import MAX_SNAPSHOTS, worth_keeping

_FLOAT_BYTES = 4
_ROWS_AT_ONCE = 8


@dataclass(eq=False)
class _Memory:
    data: np.ndarray
    settled: int
    """The length that its summary stands for. Its rows have the tokens after that."""
    is_shared: bool = False
    """With a snapshot or a copy, so no later step may write to it."""


class Recurrence:
    """A `MixerState` in float32. A step writes new memory, so a snapshot or a copy just holds on to the old."""

    needs_snapshots = True

    def __init__(self, summary: int, row: int, taps: int) -> None:
        """`summary` and `row` are numbers of floats."""
        self._summary, self._row_bytes = summary, _FLOAT_BYTES * row
        self._bytes = _FLOAT_BYTES * summary + (taps - 1) * self._row_bytes
        self._now: _Memory | None = None
        self._spare: np.ndarray | None = None
        self._snapshots: dict[int, _Memory] = {}
        self.buffers: tuple[np.ndarray, ...] = ()

    @classmethod
    def of_delta(cls, mixer: GatedDelta) -> Self:
        summary = mixer.value_heads * mixer.key_dim * panels_in(mixer.value_dim) * PANEL
        return cls(summary, mixer.channels + 2 * mixer.value_heads, mixer.taps)

    @classmethod
    def of_conv(cls, mixer: ShortConv) -> Self:
        return cls(0, mixer.channels, mixer.taps)

    @property
    def nbytes(self) -> int:
        held = sum(memory.data.nbytes for memory in {self._now, *self._snapshots.values()} if memory)
        return held + (0 if self._spare is None else self._spare.nbytes)

    def bytes_for(self, length: int) -> int:
        return (2 + min(length, MAX_SNAPSHOTS)) * self._bytes

    def prepare(self, length: int, new_tokens: int, tentative: int) -> int:
        if self._now is None:
            self._now = self._zeros(0)
        if self._spare is None or len(self._spare) < self._bytes + tentative * self._row_bytes:
            self._spare = aligned_bytes(self._bytes + (tentative + -tentative % _ROWS_AT_ONCE) * self._row_bytes)
        marks = np.array((length, self._now.settled, length + new_tokens - tentative), np.uint32)
        self.buffers = marks, self._now.data, self._spare
        return 0

    def advance(self, length: int) -> None:
        (marks, _, written), self.buffers, self._spare = self.buffers, (), None
        self._replace(_Memory(written, int(marks[-1])))

    def snapshot(self, length: int) -> None:
        if self._now:
            self._now.is_shared, self._snapshots[length] = True, self._now
            self._snapshots = {kept: self._snapshots[kept] for kept in worth_keeping(self._snapshots)}

    def nearest(self, length: int) -> int:
        if self._now and length >= self._now.settled:
            return length
        return max((kept for kept in self._snapshots if kept <= length), default=0)

    def go_back(self, length: int) -> None:
        if self._now and length < self._now.settled:
            self._replace(self._snapshots.get(length))
        if self._snapshots and max(self._snapshots) > length:
            self._snapshots = {kept: memory for kept, memory in self._snapshots.items() if kept <= length}

    def copy(self, length: int) -> Self:
        if self._now:
            self._now.is_shared = True
        twin = copy.copy(self)
        twin._spare, twin.buffers, twin._snapshots = None, (), dict(self._snapshots)
        return twin

    def contents(self, span: range | None, length: int) -> list[np.ndarray]:
        return [self._now.data[None, : self._bytes]] if span is None and self._now else []

    def floats(self) -> tuple[np.ndarray, np.ndarray]:
        """Views of the summary, and of the rows that come before any unsettled token's."""
        assert self._now is not None
        values = self._now.data[: self._bytes].view(np.float32)
        return values[: self._summary], values[self._summary :].reshape(-1, self._row_bytes // _FLOAT_BYTES)

    def blank(self, length: int) -> Self:
        twin = copy.copy(self)
        twin._now, twin._spare, twin.buffers, twin._snapshots = self._zeros(length), None, (), {}
        return twin

    def _zeros(self, settled: int) -> _Memory:
        (data := aligned_bytes(self._bytes)).fill(0)
        return _Memory(data, settled)

    def _replace(self, memory: _Memory | None) -> None:
        if self._now and not self._now.is_shared:
            self._spare = self._now.data
        self._now = memory
