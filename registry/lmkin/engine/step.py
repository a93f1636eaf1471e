"""The engine's interface: one step over any mix of sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from lmkin.architecture import Architecture


class NotCovered(Exception):
    """Says why the ordinary path has to run."""


class SequenceState(Protocol):
    """The state of every mixer for one sequence. A step advances it.

    It cannot be cut to any length: it goes back only to its start, to a snapshot, or to a tentative token of its latest
    feed. A state that keeps every token's keys has, in effect, a snapshot at each.
    """

    @property
    def length(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def needs_snapshots(self) -> bool:
        """False if it keeps every token's keys."""

    def bytes_for(self, length: int) -> int:
        """What such a state needs for `length` tokens, without its room to grow."""

    def snapshot(self) -> None:
        """Make the present length one to go back to. Of many snapshots, some may be dropped."""

    def nearest(self, length: int) -> int:
        """The greatest length up to `length` that it can go back to."""

    def go_back(self, length: int) -> None:
        """Return to `nearest(length)`."""

    def copy(self) -> Self: ...


@dataclass(frozen=True)
class Feed:
    """New tokens for one sequence."""

    cache: SequenceState
    tokens: Sequence[int]
    wanted: int = 1
    """Logits are wanted for this many of the last tokens, which may be none."""
    adapter: object | None = None
    """In the engine, one from `NativeDecoder.adapt`."""
    prompt_length: int = 0
    """Of the whole prompt. The token at position p turns by `frequencies(prompt_length, max(prompt_length, p + 1))`."""
    tentative: int = 0
    """This many of the last tokens are guesses. Until its next feed, the state can go back to before any of them."""


class Stepper(Protocol):
    """A sequence's logits depend neither on its neighbours, nor on how many of its tokens go at once."""

    architecture: Architecture

    def new_cache(self, dtype: str = "float16") -> SequenceState: ...

    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        """Append each feed's tokens to its cache, and give float32 `[wanted, vocabulary]` for each."""
