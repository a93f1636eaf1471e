"""Whether a model that always takes its likeliest token would write a reply, without having it write.

The pass that gives the loss also shows the first token at which the model would part from the reply. Nearly always
that settles it. Only if the model merely spells the same text with other tokens is it asked again from there.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from lmkin.data.windows import UNTRAINED
from lmkin.evaluation.sequences import Predict, Sequence
from lmkin.text.encoding import encode_text

_MOST_SPARE_TOKENS = 16


class ReplyJudge:
    """White space around a reply does not count, nor which of the stop tokens ends it."""

    def __init__(self, model: Predict, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._model, self._tokenizer, self._stop_ids = model, tokenizer, stop_ids

    def verdicts(self, sequence: Sequence, predicted: np.ndarray) -> list[bool]:
        """For each reply that has not been cut short. `predicted` is the likeliest token at each position."""
        edges = np.flatnonzero(np.diff(sequence.targets != UNTRAINED, prepend=False, append=False))
        ids, targets, tops = sequence.ids.tolist(), sequence.targets.tolist(), predicted.tolist()
        return [
            self._would_write(ids[: start + 1], targets[start : end - 1], tops[start:end])
            for start, end in edges.reshape(-1, 2)
            if targets[end - 1] in self._stop_ids
        ]

    def _would_write(self, prompt: list[int], reply: list[int], predicted: list[int]) -> bool:
        wanted, guess, written = self._decode(reply).strip(), reply, list[int]()
        while len(written) <= len(wanted.encode()) + len(reply) + _MOST_SPARE_TOKENS:
            agreed = next((at for at, token in enumerate(guess) if token != predicted[at]), len(guess))
            written += guess[:agreed]
            if predicted[agreed] in self._stop_ids:
                return self._decode(written).strip() == wanted
            written.append(predicted[agreed])
            text = self._decode(written).lstrip().rstrip("\ufffd")  # The token may hold only part of a character.
            if not wanted.startswith(text) and text.rstrip() != wanted:
                return False
            guess = encode_text(self._tokenizer, wanted[len(text) :], add_special_tokens=False)
            predicted = self._model([([*prompt, *written, *guess], len(guess) + 1)])[0].argmax(1).tolist()
        return False

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)
