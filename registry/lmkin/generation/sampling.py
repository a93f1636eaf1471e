"""Choosing the next token from its logits, in the order and by the rules of transformers' processors."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from lmkin.errors import CheckpointError, UsageError
from lmkin.generation.biases import Biases

NOT_NUMBERS = (
    "The model's logits are NaN or infinite. Its weights or its adapter's are damaged, or it overflows in this dtype: "
    "fetch it again, or try --dtype float32."
)
_COUNTS = ("top_k", "no_repeat_ngram_size", "min_length", "min_new_tokens")
_RANGES = {
    **dict.fromkeys(("temperature", *_COUNTS), (0, math.inf)),
    **dict.fromkeys(("top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"), (0, 1)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-2, 2)),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The names are those of transformers, or else of OpenAI."""

    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float = 1.0
    """For the tokens of the prompt and of the reply. The other two penalties count the reply's alone."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    sequence_bias: Any = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, int if name in _COUNTS else int | float) or not low <= value <= min(high, 1e30):
                allowed = f"from {low} up" if high == math.inf else f"from {low} to {high}"
                raise UsageError(f"{name} must be a number {allowed}, not {value!r}.")


@dataclass(frozen=True)
class Score:
    """A token's log-probability before any sampling option, and the likeliest tokens in its place with theirs."""

    logprob: float
    likeliest: list[tuple[int, float]]


class Constraint(Protocol):
    """Which tokens may come next in one reply."""

    def forced(self) -> Sequence[int]:
        """Tokens that must come next. They need no logits, and so no step of their own."""

    def allowed(self, size: int) -> np.ndarray:
        """A mask for that many logits, where nothing is forced."""

    def ending(self, logits: np.ndarray) -> int | None:
        """The stop token, if the reply is whole and the model wants to go on with what it may not."""

    def likely(self) -> Sequence[int]:
        """A draft of what comes next."""

    def add(self, token: int) -> None: ...


class Sampler:
    """One sequence's choices. Each takes one random number, so a seed gives the same reply with or without drafts."""

    def __init__(
        self,
        sampling: Sampling,
        history: Sequence[int],
        stop_ids: Collection[int] = (),
        constraint: Constraint | None = None,
    ) -> None:
        self._sampling, self._constraint, self.is_constrained = sampling, constraint, constraint is not None
        self._biases = Biases(sampling, history, stop_ids)
        self._seen = set(history) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self._dictated: list[int] = []
        seed = None if sampling.seed is None else sampling.seed % 2**64
        self._random = np.random.default_rng(seed) if sampling.temperature else None

    def choose(self, logits: np.ndarray) -> int:
        """The next token, which from now on counts as part of the reply."""
        if (token := self.take_forced()) is not None:
            return token
        if self._constraint and (ending := self._constraint.ending(logits)) is not None:
            return self._add(ending)
        if self._random is None:
            adjusted, allowed = self._adjusted(logits), self._allowed(logits)
            token = _likeliest(adjusted, logits)
            if allowed is not None and not allowed[token]:
                token = _likeliest(np.where(allowed, adjusted, np.float32(-np.inf)), logits)
            return self._add(token)
        tokens, weights = self.candidates(logits)
        totals = weights.cumsum(dtype=np.float64)
        return self._add(int(tokens[totals.searchsorted(self._random.random() * totals[-1], side="right")]))

    def dictate(self, tokens: Sequence[int]) -> None:
        """These come next, whatever the model wants."""
        self._dictated = self._dictated or list(tokens)

    def take_forced(self) -> int | None:
        """`choose`, if there is no choice. That takes no random number."""
        if self._dictated:
            return self._add(self._dictated.pop(0))
        forced = self._constraint.forced() if self._constraint else ()
        return self._add(forced[0]) if forced else None

    def expected(self) -> list[int]:
        if self._dictated:
            return list(self._dictated)
        return list(self._constraint.forced() or self._constraint.likely()) if self._constraint else []

    def _add(self, token: int) -> int:
        self._seen.add(token)
        self._counts[token] += 1
        self._biases.add(token)
        if self._constraint:
            self._constraint.add(token)
        return token

    def candidates(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, and weights in proportion to their chances."""
        sampling, own, logits = self._sampling, logits, self._adjusted(logits)
        tokens, logits = _within(self._allowed(logits), logits)
        best = logits[_likeliest(logits, own)]
        if 0 < sampling.top_k < len(logits):
            largest = _largest(logits, sampling.top_k)
            tokens, logits = largest if tokens is None else tokens[largest], logits[largest]
        with np.errstate(over="ignore"):
            weights = logits - best
            weights /= max(sampling.temperature, 1e-30)
        np.exp(weights, out=weights)
        total = float(weights.sum())
        # All tokens under this floor together weigh less than top-p cuts off, so only the few above it need sorting.
        floor = min(1.0, max(sampling.min_p, (1 - sampling.top_p) * total / len(weights)))
        kept = np.flatnonzero(weights >= floor)
        if sampling.top_p < 1:
            kept = kept[np.argsort(-weights[kept])]
            kept = kept[: weights[kept].cumsum(dtype=np.float64).searchsorted(sampling.top_p * total) + 1]
        kept = kept[_plausible(weights[kept], sampling)]
        return kept if tokens is None else tokens[kept], weights[kept]

    def _allowed(self, logits: np.ndarray) -> np.ndarray | None:
        return self._constraint.allowed(len(logits)) if self._constraint else None

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        sampling, biases = self._sampling, self._biases.for_next()
        counted = sampling.presence_penalty or sampling.frequency_penalty
        if not (counted or biases or sampling.repetition_penalty != 1):
            return logits
        logits = logits.copy()
        for tokens, amounts in biases:
            known = tokens < len(logits)
            logits[tokens[known]] += amounts[known]
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.intp, len(self._seen))
            seen = seen[seen < len(logits)]
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if counted and self._counts:
            counts = np.array(list(self._counts.values()))
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        return logits


def _within(allowed: np.ndarray | None, logits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
    """Few tokens are picked out, since ranking a mass of equal bans is slow. Otherwise the rest are banned in place."""
    if allowed is None:
        return None, logits
    if 0 < np.count_nonzero(allowed) < len(allowed) // 2:
        return (tokens := np.flatnonzero(allowed)), logits[tokens]
    logits = logits.copy()
    logits[np.flatnonzero(~allowed)] = -np.inf
    return None, logits


def _plausible(weights: np.ndarray, sampling: Sampling) -> np.ndarray | slice:
    """The places that typical sampling and the two cutoffs leave."""
    if sampling.typical_p == 1 and not sampling.epsilon_cutoff and not sampling.eta_cutoff:
        return slice(None)

    def measured(places: np.ndarray) -> tuple[np.ndarray, float]:
        chances = weights[places] / weights[places].sum(dtype=np.float64)
        return chances, -(chances * np.log(chances)).sum()

    chances, entropy = measured(kept := np.flatnonzero(weights))
    if sampling.typical_p < 1:
        order = np.argsort(distances := np.abs(np.log(chances) + entropy))
        last = order[min(int(chances[order].cumsum().searchsorted(sampling.typical_p)), len(order) - 1)]
        chances, entropy = measured(kept := kept[distances <= distances[last]])
    chances, entropy = measured(kept := kept[chances >= min(sampling.epsilon_cutoff, chances.max())])
    eta = min(sampling.eta_cutoff, math.sqrt(sampling.eta_cutoff) * math.exp(-entropy))
    return kept[chances >= min(eta, chances.max())]


def score(logits: np.ndarray, token: int, alternatives: int) -> Score:
    shifted = logits - logits[_likeliest(logits)]
    shifted -= np.log(np.exp(shifted).sum())
    top = _largest(shifted, min(alternatives, len(shifted))) if alternatives else np.empty(0, np.intp)
    top = top[np.argsort(-shifted[top], kind="stable")][:alternatives]
    return Score(float(shifted[token]), list(zip(top.tolist(), shifted[top].tolist(), strict=True)))


def _likeliest(logits: np.ndarray, own: np.ndarray | None = None) -> int:
    """`own` are the model's, if `logits` have been adjusted."""
    token = int(logits.argmax())  # The first NaN, if there is one.
    if not math.isfinite(logits[token]):
        if own is not None and math.isfinite(own.max()):
            raise UsageError("The generation settings leave no token that may come next.")
        raise CheckpointError(NOT_NUMBERS)
    return token


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` largest values, and of any that tie with the last."""
    return np.flatnonzero(values >= np.partition(values, -count)[-count])
