"""How a decoder knows where its tokens are: rotary frequencies, or ALiBi."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkin.architecture.records import Record, optional

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, kw_only=True)
class Llama3Scaling:
    """Pairs that turn under `low` times within `length` are slowed by `factor`, and those over `high` not at all."""

    factor: float
    length: int
    low: float = 1.0
    high: float = 4.0


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """The same, with a ramp that is linear in the pair's number. It usually comes with a `Rotary.amplitude`."""

    factor: float
    length: int
    low: float = 1.0
    high: float = 32.0


@dataclass(frozen=True, kw_only=True)
class LongRope:
    """Each pair is slowed by its own factor: `short` up to `length` tokens, and `long`, for all tokens, beyond."""

    length: int
    short: tuple[float, ...]
    long: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class DynamicNtk:
    """Beyond `length` tokens the base grows with every pass, and cached keys keep the turn that they were given."""

    factor: float
    length: int


@dataclass(frozen=True, kw_only=True)
class QueryGrowth:
    """The whole query at 0-based position p is multiplied by `1 + beta * ln(1 + floor(p / length))`."""

    beta: float
    length: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Rotary(Record):
    """Pair i of the first `dims` dimensions of a head turns by `position / position_divisor * base ** (-2i / dims)`."""

    dims: int
    base: float = 10000.0
    interleaved: bool = False
    """Pairs are (2i, 2i + 1) instead of (i, i + dims / 2)."""
    position_divisor: float = 1.0
    ntk_length: int | None = None
    """Outside training, a prompt longer than this raises the base, which then stays for the life of its cache."""
    logn_length: int | None = None
    """Outside training, the query at 1-based position m beyond this is multiplied by `log(m, logn_length)`."""
    llama3: Llama3Scaling | None = None
    yarn: Yarn | None = None
    long_rope: LongRope | None = None
    dynamic: DynamicNtk | None = None
    amplitude: float = 1.0
    """Multiplies the cosines and sines."""
    smooth_yarn: bool = optional(False)
    """The ends of `yarn`'s ramp are not rounded to whole pairs."""
    turning_pairs: int | None = optional(None)
    """Only this many pairs turn, the first ones. The others have a frequency of zero."""
    query_growth: QueryGrowth | None = optional(None)

    def base_for(self, prompt_length: int) -> float:
        """The base for a row whose first pass holds `prompt_length` real tokens."""
        if self.ntk_length is None or prompt_length <= self.ntk_length:
            return self.base
        alpha = 2 ** (math.ceil(math.log2(prompt_length / self.ntk_length)) + 1) - 1
        return float(self.base * alpha ** (self.dims / (self.dims - 2)))

    def frequencies(self, prompt_length: int = 0, length: int = 0) -> np.ndarray:
        """Radians a position for each pair, in a pass after which the row holds `length` tokens.

        They are rounded to float32 at the steps at which the vendors' code rounds.
        """
        import numpy as np

        base = self.base_for(prompt_length)
        if self.dynamic and length > self.dynamic.length:
            growth = self.dynamic.factor * (length / self.dynamic.length - 1) + 1
            base *= growth ** (self.dims / (self.dims - 2))
        exponents = np.arange(0, self.dims, 2, dtype=np.float32) / np.float32(self.dims)
        periods = (float(np.float32(base)) ** exponents.astype(np.float64)).astype(np.float32)
        frequencies: np.ndarray = 1 / periods / self.slowdowns(length) / np.float32(self.position_divisor)
        if self.turning_pairs is not None:
            frequencies[self.turning_pairs :] = 0
        return frequencies

    def query_scales(self, positions: np.ndarray) -> np.ndarray:
        """What `logn_length` and `query_growth` multiply the queries at these 0-based positions by, in float32."""
        import numpy as np

        scales = np.ones(positions.shape)
        if self.logn_length:
            scales *= np.maximum(np.log1p(positions) / math.log(self.logn_length), 1)
        if self.query_growth:
            scales *= 1 + self.query_growth.beta * np.log1p(positions // self.query_growth.length)
        return scales.astype(np.float32)

    def slowdowns(self, length: int = 0) -> np.ndarray:
        """What `llama3`, `yarn` or `long_rope` divides each pair's frequency by."""
        import numpy as np

        pairs = np.arange(self.dims // 2)
        if self.long_rope:
            return np.array(self.long_rope.long if length > self.long_rope.length else self.long_rope.short, np.float32)
        if (scaling := self.llama3 or self.yarn) is None:
            return np.ones(len(pairs), np.float32)
        if isinstance(scaling, Llama3Scaling):
            turns = scaling.length / (2 * math.pi) * self.base ** (-2 * pairs / self.dims)
            slowed = (scaling.high - turns) / (scaling.high - scaling.low)
        else:
            fast, slow = (
                self.dims / 2 * math.log(scaling.length / (2 * math.pi * turns), self.base)
                for turns in (scaling.high, scaling.low)
            )
            if not self.smooth_yarn:
                fast, slow = math.floor(fast), math.ceil(slow)
            first, last = max(fast, 0), min(slow, self.dims - 1)
            slowed = (pairs - first) / ((last - first) or 0.001)
        return (1 / (1 - slowed.clip(0, 1) * (1 - 1 / scaling.factor))).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Alibi:
    """Head h adds `slopes[h] * (key position - query position)` to its scaled scores."""

    def slopes(self, num_heads: int) -> list[float]:
        power = 2 ** int(math.log2(num_heads))
        first = [2 ** (-8 * k / power) for k in range(1, power + 1)]
        return first + [2 ** (-4 * k / power) for k in range(1, 2 * (num_heads - power), 2)]
