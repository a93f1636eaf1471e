"""Examples as token ids, each position with the token that it should learn to predict."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from lmkin.data.examples import Example, report_bad_records
from lmkin.errors import UsageError
from lmkin.text.encoding import encode_conversation, encode_text

if TYPE_CHECKING:
    from lmkin.data.chat_setup import ChatSetup

logger = logging.getLogger(__name__)

UNTRAINED = -100


@dataclass(frozen=True, eq=False)
class TokenizedExample:
    """`targets[i]` is what should follow `ids[i]`.

    That is `ids[i + 1]`, except after a reply in a format that goes straight on to the next turn. There the target is
    the stop token, while the input stays what the model will see in a real conversation.
    """

    ids: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained_tokens(self) -> int:
        return int((self.targets != UNTRAINED).sum())


@dataclass(frozen=True)
class Tokenized:
    examples: list[TokenizedExample]
    cut: int
    dropped: int


def tokenize(
    examples: Sequence[Example], tokenizer: Any, chat: ChatSetup | None, *, max_length: int, path: Path, skip_bad: bool
) -> Tokenized:
    """Cut each example to `max_length` tokens, and drop those that are left with nothing to train."""
    kept, problems, cut, dropped = [], [], 0, 0
    for example in tqdm(examples, "Tokenising", delay=3, leave=False, disable=None):
        try:
            ids, targets = (
                _conversation(example, tokenizer, chat) if chat and example.messages else _text(example, tokenizer)
            )
        except UsageError as error:
            problems.append((example.line, str(error)))
            continue
        # The last target is a token of the example too.
        trained = np.flatnonzero(targets != UNTRAINED)
        fitting = trained[trained < max_length - 1]
        if not len(fitting):
            dropped += 1
            continue
        cut += len(fitting) < len(trained)
        end = fitting[-1] + 1
        kept.append(TokenizedExample(ids[:end].copy(), targets[:end].copy()))
    report_bad_records(path, problems, skip=skip_bad and len(problems) < len(examples))
    if not kept:
        raise UsageError(f"no example has a token to train within its first {max_length}; raise --max-length")
    if cut or dropped:
        logger.warning(
            "of %d examples, %d were cut to %d tokens and %d were dropped, as their replies begin later (--max-length)",
            *(len(examples), cut, max_length, dropped),
        )
    return Tokenized(kept, cut, dropped)


def _text(example: Example, tokenizer: Any) -> tuple[np.ndarray, np.ndarray]:
    ids = list(encode_text(tokenizer, example.text))
    if ids[-1:] != [tokenizer.eos_token_id]:
        ids.append(tokenizer.eos_token_id)
    inputs, targets = np.array(ids[:-1], np.int32), np.array(ids[1:], np.int32)
    # Of the tokens that open every text, the second says nothing about this one.
    targets[: max(len(opening_ids(tokenizer)) - 1, 0)] = UNTRAINED
    return inputs, targets


def opening_ids(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text."""
    return [token for token in encode_text(tokenizer, "") if token != tokenizer.eos_token_id]


def _conversation(example: Example, tokenizer: Any, chat: ChatSetup) -> tuple[np.ndarray, np.ndarray]:
    encoded = encode_conversation(tokenizer, [{"role": m.role, "content": m.content} for m in example.messages])
    ids = np.array(encoded.ids, np.int32)
    targets = np.full_like(ids, UNTRAINED)
    spans = reply_spans(encoded.assistant_mask)
    wanted = [message.trained for message in example.messages if message.role == "assistant"]
    if not spans or (len(spans) != len(wanted) and not all(wanted)):
        raise UsageError("the replies cannot be told apart in what the chat template makes of them")
    for index, (start, end) in enumerate(spans):
        if all(wanted) or wanted[index]:
            start = max(start, 1)
            targets[start - 1 : end - 1] = ids[start:end]
            if ids[end - 1] not in chat.stop_ids:
                targets[end - 1] = chat.taught_stop_id
    return ids, targets


def reply_spans(assistant_mask: Sequence[bool]) -> list[tuple[int, int]]:
    spans, start = [], 0
    for is_reply, run in groupby(assistant_mask):
        end = start + sum(1 for _ in run)
        if is_reply:
            spans.append((start, end))
        start = end
    return spans
