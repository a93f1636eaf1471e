"""The engine's interface: one step over any mix of sequences."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from lmkin.adapters.peft_adapter import LoraAdapter
from lmkin.architecture import Architecture


class NotCovered(Exception):
    """Says why the ordinary path has to run."""


class SequenceCache(Protocol):
    """One sequence's keys and values. It grows as tokens are fed."""

    @property
    def length(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def crop(self, length: int) -> None:
        """Forget the tokens from `length` on."""

    def copy(self) -> Self: ...


@dataclass(frozen=True)
class Feed:
    """New tokens for one sequence."""

    cache: SequenceCache
    tokens: Sequence[int]
    wanted: int = 1
    """Logits are wanted for this many of the last tokens, which may be none."""
    adapter: object | None = None
    """From `Stepper.load_adapter`."""
    prompt_length: int = 0
    """Of the whole prompt. The token at position p turns by `frequencies(prompt_length, max(prompt_length, p + 1))`."""


class Stepper(Protocol):
    """A sequence's logits depend neither on its neighbours, nor on how many of its tokens go at once."""

    architecture: Architecture

    def new_cache(self, dtype: str = "float16") -> SequenceCache: ...

    def load_adapter(self, adapter: LoraAdapter) -> object:
        """Raises `NotCovered` for anything but plain LoRA and trained token rows."""

    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        """Append each feed's tokens to its cache, and give float32 `[wanted, vocabulary]` for each."""
