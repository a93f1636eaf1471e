"""Which snapshots a sequence keeps. All its mixers ask here, so that they keep the same ones."""

from collections.abc import Iterable
from itertools import pairwise

MAX_SNAPSHOTS = 4
_LATEST = 2
"""Those before the last turn and before its reply."""
_FEW_TOKENS = 64


def worth_keeping(lengths: Iterable[int]) -> list[int]:
    """The latest, and the others that save the largest share of their tokens, such as the end of a system prompt."""
    kept = sorted(set(lengths) - {0})
    while len(kept) > MAX_SNAPSHOTS:
        older = pairwise([0, *kept[:-_LATEST]])
        kept.remove(min(older, key=lambda pair: (pair[1] - pair[0]) / (pair[1] + _FEW_TOKENS))[1])
    return kept
