"""Caches that outlive their sequences, so that a prompt's known start is not computed again."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from lmkin.architecture import Rotary
from lmkin.engine.step import SequenceState

# Taking a cache over may cost its owner this many tokens. Otherwise it is copied.
_MAY_LOSE = 8
# Copying a token takes well under this share of the time to compute it.
_COPY_COST = 0.01


@dataclass(frozen=True, eq=False)
class Prefix:
    kind: Hashable
    """Caches of one kind hold the same keys and values for the same tokens."""
    tokens: np.ndarray
    cache: SequenceState


def frequency_kind(rotaries: Iterable[Rotary], prompt_length: int) -> Hashable:
    """Equal for two prompts only if the tokens that they share turn alike."""
    return tuple(
        (
            rotary.base_for(prompt_length),
            rotary.long_rope and prompt_length > rotary.long_rope.length,
            rotary.dynamic and max(prompt_length, rotary.dynamic.length),
        )
        for rotary in rotaries
    )


class Prefixes:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._kept: dict[Prefix, int] = {}
        """Each with its bytes, the least recently used first."""

    def keep(self, prefix: Prefix) -> None:
        self._kept[prefix] = prefix.cache.nbytes
        self.shrink_to(math.inf)

    def shrink_to(self, nbytes: float) -> None:
        while len(self._kept) > self._capacity or sum(self._kept.values()) > max(nbytes, 0):
            del self._kept[next(iter(self._kept))]

    def cache_for(
        self, kind: Hashable, tokens: Sequence[int], in_use: Sequence[Prefix]
    ) -> tuple[SequenceState | None, int]:
        """A cache of the caller's own with as much of `tokens` as any can go back to, and how many were seen before."""
        wanted = np.asarray(tokens)
        candidates = [prefix for prefix in (*reversed(self._kept), *in_use) if prefix.kind == kind]
        shared = {prefix: _shared(prefix.tokens, wanted) for prefix in candidates}
        matches = [(prefix.cache.nearest(length), prefix) for prefix, length in shared.items()]
        usable, best = max(matches, key=lambda match: (match[0], -len(match[1].tokens)), default=(0, None))
        seen = max(shared.values(), default=0)
        if best is None or not usable:
            return None, seen
        if best in self._kept and (len(best.tokens) - usable <= _MAY_LOSE or self._capacity == 1):
            del self._kept[best]
            cache = best.cache
        elif usable > _COPY_COST * len(best.tokens):
            cache = best.cache.copy()
        else:
            return None, seen
        cache.go_back(usable)
        return cache, seen


def _shared(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
