"""One sequence's state in the engine: the list of its mixers' states."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from lmkin.architecture import Architecture, Attention
from lmkin.checkpoints.tensor_info import parse_dtype
from lmkin.engine.pages import KeyValuePages
from lmkin.engine.recurrence import Recurrence
from lmkin.engine.window import WindowPages
from lmkin.errors import UsageError


class MixerState(Protocol):
    """What one block's mixer keeps of a sequence. `SequenceState` explains the methods that it has too.

    The sequence counts the tokens, so a method that needs the present length is told it.
    """

    needs_snapshots: bool

    @property
    def buffers(self) -> tuple[np.ndarray, ...]:
        """After `prepare`, what its file in csrc/parts reads and writes."""

    @property
    def nbytes(self) -> int: ...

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

    def contents(self, span: range | None, length: int) -> Sequence[np.ndarray]:
        """Views of its bytes, by which a state goes to disk and comes back.

        A state that keeps every token gives those of a `span` of whole pages, which lie along the last axis but one.
        One that needs snapshots gives all that it holds now when `span` is `None`. Each gives nothing for the other.
        """

    def blank(self, length: int) -> Self:
        """A new state of this length, whose `contents` the caller fills."""


def _attention_state(mixer: Attention, dtype: str, context: int) -> MixerState | None:
    if mixer.keys_from is not None:
        return None
    return WindowPages(mixer, dtype, context) if mixer.window else KeyValuePages(mixer, dtype)


_STATES: dict[str, Callable[[Any, str, int], MixerState | None]] = {
    "attention": _attention_state,
    "gated_delta": lambda mixer, *_: Recurrence.of_delta(mixer),
    "short_conv": lambda mixer, *_: Recurrence.of_conv(mixer),
}
"""For each kind of mixer, its empty state, given the mixer, the name of a dtype and the context's length."""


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
        mixers = (block.mixer for block in architecture.blocks)
        states = (_STATES[mixer.kind](mixer, dtype, architecture.max_positions) for mixer in mixers)
        return cls([state for state in states if state], dtype)

    @property
    def nbytes(self) -> int:
        return sum(mixer.nbytes for mixer in self.mixers)

    def bytes_for(self, length: int) -> int:
        return sum(mixer.bytes_for(length) for mixer in self.mixers)

    def prepare(self, new_tokens: int, tentative: int = 0) -> None:
        if new_tokens and self.length + new_tokens > self._room:
            self._room = min(mixer.prepare(self.length, new_tokens, tentative) for mixer in self.mixers)
            self.buffers = tuple(buffer for mixer in self.mixers for buffer in mixer.buffers)

    def advance(self, new_tokens: int) -> None:
        self.length += new_tokens
        if new_tokens and self.length > self._room:
            self.buffers = ()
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
        self.length, self._room = self.nearest(length), 0
        for mixer in self.mixers:
            mixer.go_back(self.length)

    def copy(self) -> Self:
        return type(self)([mixer.copy(self.length) for mixer in self.mixers], self.dtype, self.length)

    def dump(self, span: range | None) -> list[np.ndarray]:
        return [part for mixer in self.mixers for part in mixer.contents(span, self.length)]

    def blank(self, tokens: Sequence[int]) -> Self:
        return type(self)([mixer.blank(len(tokens)) for mixer in self.mixers], self.dtype, len(tokens))

    def load(self, span: range | None, parts: Iterable[np.ndarray]) -> None:
        for own, part in zip(self.dump(span), parts, strict=True):
            own[...] = part
