"""Choosing the next token from its logits, in the order and by the rules of transformers' processors."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lmkin.errors import CheckpointError, UsageError

NOT_NUMBERS = (
    "The model's logits are NaN or infinite. Its weights or its adapter's are damaged, or it overflows in this dtype: "
    "fetch it again, or try --dtype float32."
)
_RANGES = {
    "temperature": (0, math.inf),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """For the tokens of the prompt and of the reply. The other two penalties count the reply's alone."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, int if name == "top_k" else int | float) or not low <= value <= min(high, 1e30):
                allowed = f"from {low} up" if high == math.inf else f"from {low} to {high}"
                raise UsageError(f"{name} must be a number {allowed}, not {value!r}.")


@dataclass(frozen=True)
class Score:
    """A token's log-probability before any sampling option, and the likeliest tokens in its place with theirs."""

    logprob: float
    likeliest: list[tuple[int, float]]


class Sampler:
    """One sequence's choices. Each takes one random number, so a seed gives the same reply with or without drafts."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._sampling = sampling
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        seed = None if sampling.seed is None else sampling.seed % 2**64
        self._random = np.random.default_rng(seed) if sampling.temperature else None

    def choose(self, logits: np.ndarray) -> int:
        """The next token, which from now on counts as part of the reply."""
        if self._random is None:
            token = _likeliest(self._penalised(logits))
        else:
            tokens, weights = self.candidates(logits)
            totals = weights.cumsum(dtype=np.float64)
            token = int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")])
        self._seen.add(token)
        self._counts[token] += 1
        return token

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and weights in proportion to their chances."""
        sampling, logits = self._sampling, self._penalised(logits)
        best = logits[_likeliest(logits)]
        tokens = _largest(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
        with np.errstate(over="ignore"):
            weights = (logits if tokens is None else logits[tokens]) - best
            weights /= max(sampling.temperature, 1e-30)
        np.exp(weights, out=weights)
        total = float(weights.sum())
        # All tokens under this floor together weigh less than top-p cuts off, so only the few above it need sorting.
        floor = min(1.0, max(sampling.min_p, (1 - sampling.top_p) * total / len(weights)))
        kept = np.flatnonzero(weights >= floor)
        if sampling.top_p < 1:
            kept = kept[np.argsort(-weights[kept])]
            kept = kept[: weights[kept].cumsum(dtype=np.float64).searchsorted(sampling.top_p * total) + 1]
        return kept if tokens is None else tokens[kept], weights[kept]

    def _penalised(self, logits: np.ndarray) -> np.ndarray:
        sampling = self._sampling
        counted = sampling.presence_penalty or sampling.frequency_penalty
        if not (counted or sampling.logit_bias or sampling.repetition_penalty != 1):
            return logits
        logits = logits.copy()
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp, len(self._seen))
            seen = seen[seen < len(logits)]
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if counted and self._counts:
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return logits


def score(logits: np.ndarray, token: int, alternatives: int) -> Score:
    shifted = logits - logits[_likeliest(logits)]
    shifted -= np.log(np.exp(shifted).sum())
    top = _largest(shifted, min(alternatives, len(shifted))) if alternatives else np.empty(0, np.intp)
    top = top[np.argsort(-shifted[top], kind="stable")][:alternatives]
    return Score(float(shifted[token]), list(zip(top.tolist(), shifted[top].tolist(), strict=True)))


def _likeliest(logits: np.ndarray) -> int:
    token = int(logits.argmax())  # The first NaN, if there is one.
    if not math.isfinite(logits[token]):
        raise CheckpointError(NOT_NUMBERS)
    return token


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest values, and of any that tie with the last."""
    return np.flatnonzero(values >= np.partition(values, -count)[-count])
