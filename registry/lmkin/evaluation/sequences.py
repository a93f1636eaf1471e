"""A file as batches of token ids, each position with the token that should follow it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, starmap
from typing import Any

import numpy as np

from lmkin.data.corpus import Examples, PlainText
from lmkin.data.tokens import Tokenizing, opening_ids
from lmkin.data.windows import windows

_EXAMPLES_AT_ONCE = 512
_TOKENS_IN_BATCH = 1024

Predict = Callable[[list[tuple[list[int], int]]], list[np.ndarray]]
"""For each sequence's ids and a count, the logits at that many of its last positions."""


@dataclass(frozen=True, eq=False)
class Sequence:
    ids: np.ndarray
    targets: np.ndarray
    """`UNTRAINED` where nothing is measured."""
    has_replies: bool = False


def text_sequences(text: PlainText, tokenizer: Any, max_length: int) -> Iterator[Sequence]:
    return starmap(Sequence, windows(text.token_ids(tokenizer), opening_ids(tokenizer), max_length))


def example_sequences(file: Examples, tokenizing: Tokenizing) -> Iterator[Sequence]:
    """The tokens that `tune` would train on."""
    examples = file.examples()
    while some := list(islice(examples, _EXAMPLES_AT_ONCE)):
        sequences = [
            Sequence(one.ids, one.targets, has_replies=bool(example.messages))
            for example in some
            for one in tokenizing.add(example)
        ]
        if not tokenizing.problems:  # After one, the rest is only checked.
            yield from sorted(sequences, key=lambda sequence: len(sequence.ids))
    tokenizing.finish(skip_bad=None)


def batches(sequences: Iterable[Sequence]) -> Iterator[list[Sequence]]:
    batch: list[Sequence] = []
    for sequence in sequences:
        if batch and (len(batch) + 1) * max(len(one.ids) for one in (*batch, sequence)) > _TOKENS_IN_BATCH:
            yield batch
            batch = []
        batch.append(sequence)
    if batch:
        yield batch
