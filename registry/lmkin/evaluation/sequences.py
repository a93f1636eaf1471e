"""A file as batches of token ids, each position with the token that should follow it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from lmkin.data.chat_setup import ChatSetup
from lmkin.data.corpus import Examples, PlainText
from lmkin.data.tokens import UNTRAINED, opening_ids, tokenize
from lmkin.errors import UsageError
from lmkin.text.encoding import encode_text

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
    return _windows(text.token_ids(tokenizer), opening_ids(tokenizer), max_length)


def example_sequences(file: Examples, tokenizer: Any, chat: ChatSetup | None, max_length: int) -> Iterator[Sequence]:
    """The tokens that `tune` would train on, except that a long text is measured to its end."""
    examples, opening = file.examples(), opening_ids(tokenizer)
    while some := list(islice(examples, _EXAMPLES_AT_ONCE)):
        sequences: list[Sequence] = []
        for example in some:
            if not example.messages:
                ids = encode_text(tokenizer, example.text, add_special_tokens=False)
                sequences += _windows([ids, [tokenizer.eos_token_id]], opening, max_length)
        if chats := [example for example in some if example.messages]:
            tokenized = tokenize(chats, tokenizer, chat, max_length=max_length, path=file.path, skip_bad=False)
            sequences += [Sequence(one.ids, one.targets, has_replies=True) for one in tokenized.examples]
        yield from sorted(sequences, key=lambda sequence: len(sequence.ids))


def batches(sequences: Iterable[Sequence]) -> Iterator[list[Sequence]]:
    batch: list[Sequence] = []
    for sequence in sequences:
        if batch and (len(batch) + 1) * max(len(one.ids) for one in (*batch, sequence)) > _TOKENS_IN_BATCH:
            yield batch
            batch = []
        batch.append(sequence)
    if batch:
        yield batch


def _windows(parts: Iterable[list[int]], opening: list[int], max_length: int) -> Iterator[Sequence]:
    """Every token is predicted once. Each window opens as a text does, or else with the token before it."""
    lead, waiting = opening, list[int]()
    size = max_length - max(len(opening), 1)
    if size < 1:
        raise UsageError(f"--max-length {max_length} leaves no room after the tokens that open every text.")
    for part in parts:
        waiting += part
        if not lead:
            lead, waiting = waiting[:1], waiting[1:]
        whole = len(waiting) - len(waiting) % size
        for start in range(0, whole, size):
            yield _window(lead, waiting[start : start + size])
            lead = opening or [waiting[start + size - 1]]
        del waiting[:whole]
    if waiting:
        yield _window(lead, waiting)


def _window(lead: list[int], predicted: list[int]) -> Sequence:
    return Sequence(np.array([*lead, *predicted[:-1]]), np.array([UNTRAINED] * (len(lead) - 1) + predicted))
