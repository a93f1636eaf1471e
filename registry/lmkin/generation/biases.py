"""The settings that favour or ban tokens, by the rules of transformers' processors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lmkin.errors import UsageError

if TYPE_CHECKING:
    from lmkin.generation.sampling import Sampling


class Biases:
    """What the settings add to the next token's logits, which depends on the latest tokens. A ban adds -inf."""

    def __init__(self, sampling: Sampling, history: Sequence[int], stop_ids: Collection[int]) -> None:
        self._tokens, self._start = list(history), len(history)
        self._shortest = self._start + sampling.min_new_tokens if sampling.min_new_tokens else sampling.min_length
        self._stop_ids, self._ngram = stop_ids, sampling.no_repeat_ngram_size
        self._followers: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for end in range(self._ngram, self._start + 1) if self._ngram else ():
            self._note_ngram(end)
        after: dict[tuple[int, ...], dict[int, float]] = defaultdict(lambda: defaultdict(float))
        try:
            runs = sampling.sequence_bias
            listed = [*(runs.items() if isinstance(runs, Mapping) else runs)]
            listed += [([token], bias) for token, bias in sampling.logit_bias.items()]
            listed += [([token], -math.inf) for token in sampling.suppress_tokens]
            listed += [(run, -math.inf) for run in sampling.bad_words_ids if len(run) > 1 or run[0] not in stop_ids]
            for (*before, token), bias in listed:
                after[tuple(before)][token] += bias
            self._after = {before: _as_arrays(amounts) for before, amounts in after.items()}
            self._at_start = _banning(sampling.begin_suppress_tokens)
        except (TypeError, ValueError, IndexError, OverflowError):
            raise UsageError(
                "suppress_tokens and begin_suppress_tokens take a list of token ids, bad_words_ids a list of such "
                "lists, and sequence_bias pairs of such a list and a number."
            ) from None
        self._lengths = set(map(len, after))

    def add(self, token: int) -> None:
        self._tokens.append(token)
        if 0 < self._ngram <= len(self._tokens):
            self._note_ngram(len(self._tokens))

    def for_next(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Tokens, and an amount for each."""
        length = len(self._tokens)
        found = []
        for count in self._lengths:
            if count <= length and (ending := self._latest(count)) in self._after:
                found.append(self._after[ending])
        if length == self._start and len(self._at_start[0]):
            found.append(self._at_start)
        if length < self._shortest:
            found.append(_banning(self._stop_ids))
        if self._followers:
            found.append(_banning(self._followers.get(self._latest(self._ngram - 1), ())))
        return found

    def _latest(self, count: int) -> tuple[int, ...]:
        return tuple(self._tokens[len(self._tokens) - count :])

    def _note_ngram(self, end: int) -> None:
        self._followers[tuple(self._tokens[end - self._ngram : end - 1])].add(self._tokens[end - 1])


def _banning(tokens: Collection[int]) -> tuple[np.ndarray, np.ndarray]:
    return _as_arrays(dict.fromkeys(tokens, -math.inf))


def _as_arrays(amounts: Mapping[int, float]) -> tuple[np.ndarray, np.ndarray]:
    """A negative id wraps round to one that no vocabulary has."""
    return np.array(list(amounts), np.int64).astype(np.uint32), np.array(list(amounts.values()), np.float32)
