"""One sequence's state in the engine: the list of its mixers' states."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from lmkin.architecture import Architecture
from lmkin.checkpoints.tensor_info import parse_dtype
from lmkin.engine.pages import KeyValuePages
from lmkin.errors import UsageError


class MixerState(Protocol):
    """What one block's mixer keeps of a sequence. `SequenceState` explains the methods that it has too.

    The sequence counts the tokens, so a method that needs the present length is told it.
    """

    needs_snapshots: bool
    buffers: tuple[np.ndarray, ...]
    """All its memory, as its file in csrc/parts reads and writes it."""

    def bytes_for(self, length: int) -> int: ...

    def prepare(self, length: int, new_tokens: int, tentative: int) -> int:
        """Make the buffers ready for a step. If the step fails, `advance` does not follow, and nothing may be lost.

        Returns the length up to which later steps need neither call, which is 0 if every step does.
        """

    def advance(self, length: int) -> None:
        """The step is done, and this is the new length."""

    def snapshot(self, length: int) -> None: ...

    def nearest(self, length: int) -> int: ...

    def go_back(self, length: int) -> None:
        """To a length that `nearest` gave."""

    def copy(self, length: int) -> Self: ...

    def contents(self, span: range | None) -> Sequence[np.ndarray]:
        """Views of its bytes, by which a state goes to disk and comes back.

        A state that keeps every token gives those of a `span` of whole pages, which lie along the last axis but one.
        One that needs snapshots gives all that it holds now when `span` is `None`. Each gives nothing for the other.
        """

    def blank(self, length: int) -> Self:
        """A new state of this length, whose `contents` the caller fills."""


_STATES: dict[str, Callable[[Any, str], MixerState]] = {"attention": KeyValuePages}
"""For each kind of mixer, its empty state, given the mixer and the name of a dtype."""


class NativeCache:
    """A `SequenceState` that the prompt cache can store."""

    def __init__(self, mixers: Sequence[MixerState], dtype: str, length: int = 0) -> None:
        self.mixers, self.dtype, self.length = mixers, dtype, length
        self.needs_snapshots = any(mixer.needs_snapshots for mixer in mixers)
        self.buffers: tuple[np.ndarray, ...] = ()
        """Those of each mixer in turn, as `prepare` left them."""
        self._room = 0

    @classmethod
    def empty(cls, architecture: Architecture, dtype: str) -> Self:
        dtype = parse_dtype(dtype) or "float16"
        return cls([_STATES[block.mixer.kind](block.mixer, dtype) for block in architecture.blocks], dtype)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for mixer in self.mixers for buffer in mixer.buffers)

    def bytes_for(self, length: int) -> int:
        return sum(mixer.bytes_for(length) for mixer in self.mixers)

    def prepare(self, new_tokens: int, tentative: int = 0) -> None:
        if self.length + new_tokens > self._room:
            self._room = min(mixer.prepare(self.length, new_tokens, tentative) for mixer in self.mixers)
            self.buffers = tuple(buffer for mixer in self.mixers for buffer in mixer.buffers)

    def advance(self, new_tokens: int) -> None:
        self.length += new_tokens
        if self.length > self._room:
            for mixer in self.mixers:
                mixer.advance(self.length)

    def snapshot(self) -> None:
        for mixer in self.mixers:
            mixer.snapshot(self.length)

    def nearest(self, length: int) -> int:
        """The mixers may have kept different snapshots, so it goes down until all agree."""
        length = min(self.length, int(length))
        while (agreed := min(mixer.nearest(length) for mixer in self.mixers)) < length:
            length = agreed
        return length

    def go_back(self, length: int) -> None:
        if length < 0:
            raise UsageError(f"A cache cannot go back to {length} tokens.")
        self.length = self.nearest(length)
        for mixer in self.mixers:
            mixer.go_back(self.length)

    def copy(self) -> Self:
        return type(self)([mixer.copy(self.length) for mixer in self.mixers], self.dtype, self.length)

    def dump(self, span: range | None) -> list[np.ndarray]:
        return [part for mixer in self.mixers for part in mixer.contents(span)]

    def blank(self, tokens: Sequence[int]) -> Self:
        return type(self)([mixer.blank(len(tokens)) for mixer in self.mixers], self.dtype, len(tokens))

    def load(self, span: range | None, parts: Iterable[np.ndarray]) -> None:
        for own, part in zip(self.dump(span), parts, strict=True):
            own[...] = part
