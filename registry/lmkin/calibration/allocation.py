"""Spending a number of bytes where they save the most divergence."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from lmkin.engine import native
from lmkin.engine.rounding import CODEBOOK_TYPES
from lmkin.weights.block_formats import HELD_FORMATS, SUPER_BLOCK, BlockFormat

# The types that are best at their size, narrowest first, for rows that hold whole super-blocks and for others. The
# first kind may take types with blocks of 32 as well, for which llama.cpp rounds the inputs more finely.
_LADDERS = (
    (
        "q2_k",
        "iq3_xxs",
        "q3_k",
        "iq3_s",
        "iq4_xs",
        "q4_k",
        "iq4_nl",
        "q5_k",
        "sym_int5",
        "asym_int5",
        "q6_k",
        "sym_int8",
    ),
    ("iq4_nl", "sym_int5", "asym_int5", "sym_int8"),
)
_MOST_STEPS = 2**16


def types_for(run: int, narrowest: BlockFormat | None = None) -> list[BlockFormat]:
    """For a matrix whose columns stay together in runs of this many. A plain `narrowest` keeps to plain types."""
    is_plain = run % SUPER_BLOCK or (narrowest and narrowest.is_plain)
    left_out = CODEBOOK_TYPES if native.instruction_set() == native.REFERENCE else ()
    forms = [HELD_FORMATS[name] for name in _LADDERS[bool(is_plain)] if name not in left_out]
    if narrowest is None:
        return forms
    return [narrowest, *(form for form in forms if form.bits_per_weight > narrowest.bits_per_weight)]


def allocate(prices: Mapping[str, Sequence[int]], losses: Mapping[str, Sequence[float]], spare: int) -> dict[str, int]:
    """Which of its options each takes, for the least loss in all. The first is the cheapest, and is paid for."""
    extras = {name: [price - own[0] for price in own] for name, own in prices.items()}
    spare = min(max(spare, 0), sum(map(max, extras.values())))
    step = max(1, math.gcd(*(extra for own in extras.values() for extra in own)), -(-spare // _MOST_STEPS))
    if spare == sum(map(max, extras.values())):  # Prices are rounded up to steps, which must not spoil this case.
        return {name: int(np.argmin(losses[name])) for name in extras}
    least, choices = np.zeros(spare // step + 1), {}
    for name, own in extras.items():
        totals = np.full((len(own), len(least)), np.inf)
        for total, extra, loss in zip(totals, own, losses[name], strict=True):
            total[-(-extra // step) :] = least[: max(0, len(least) + -extra // step)] + loss
        least, choices[name] = totals.min(0), totals.argmin(0).astype(np.uint8)
    chosen, left = {}, len(least) - 1
    for name in reversed(extras):
        chosen[name] = int(choices[name][left])
        left += -extras[name][chosen[name]] // step
    return chosen
