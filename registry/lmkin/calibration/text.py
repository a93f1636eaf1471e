"""The token ids to calibrate on: the user's, and the model's own for as many as are lacking."""

import logging
import random
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from lmkin.calibration.progress import Progress
from lmkin.calibration.sampling import write_text
from lmkin.data.chat_setup import set_up_chat
from lmkin.data.corpus import Corpus, PlainText
from lmkin.data.examples import Example
from lmkin.data.tokens import opening_ids, tokenize
from lmkin.host.resolve import ResolvedModel
from lmkin.text.encoding import encode_text

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_SEED = 0
_CHARACTERS_PER_TOKEN = 5
_LONGEST_EXAMPLE = 2**16


def calibration_ids(
    model: Any, resolved: ResolvedModel, tokenizer: Any, corpus: Corpus | None, count: int, length: int
) -> Tensor:
    """`[count, length]`, the same at each call."""
    given = torch.empty(0, length, dtype=torch.long)
    if corpus is not None:
        opening = opening_ids(tokenizer)
        rows = _rows(_documents(corpus, resolved, tokenizer, count, length), opening, length)
        given = torch.tensor(_sample(rows, count), dtype=torch.long).view(-1, length)
        if len(given) < count:
            logger.info("%s fills %d of the %d sequences; the model writes the rest.", corpus.path, len(given), count)
    if not (lacking := count - len(given)):
        return given
    with Progress("Writing calibration text", lacking * length) as progress:
        return torch.cat([given, write_text(model, tokenizer, lacking, length, progress.advance)])


def _documents(corpus: Corpus, resolved: ResolvedModel, tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Passages or examples from all over the file. Only those that are drawn are tokenised."""
    if isinstance(corpus, PlainText):
        passages = _sample(corpus.pieces(length * _CHARACTERS_PER_TOKEN), 4 * count)
        return [encode_text(tokenizer, passage, add_special_tokens=False) for passage in passages]
    examples: list[Example] = _sample(corpus.examples(), count * length // 8)
    chat = set_up_chat(resolved, tokenizer) if any(example.messages for example in examples) else None
    tokenized = tokenize(examples, tokenizer, chat, max_length=_LONGEST_EXAMPLE, path=corpus.path, skip_bad=False)
    return [[*one.ids.tolist(), int(one.targets[-1])] for one in tokenized.examples]


def _rows(documents: list[list[int]], opening: list[int], length: int) -> Iterator[list[int]]:
    """Each row opens as a text does. Short documents share a row, and a long one goes on in the next."""
    row: list[int] = []
    for document in documents:
        start = 0
        while start < len(document):
            if not row and document[start : start + len(opening)] != opening:
                row = list(opening)
            taken = document[start : start + length - len(row)]
            row, start = row + taken, start + len(taken)
            if len(row) == length:
                yield row
                row = []
                if len(document) - start < length // 2:  # So that the next row can open with a whole document.
                    break
    if row:
        yield (row * length)[:length]


def _sample(items: Iterator[Item], count: int) -> list[Item]:
    """Up to `count` of them, each as likely as any other, without holding the rest."""
    draw, kept = random.Random(_SEED), []
    for seen, item in enumerate(items):
        if seen < count:
            kept.append(item)
        elif (place := draw.randrange(seen + 1)) < count:
            kept[place] = item
    draw.shuffle(kept)
    return kept
