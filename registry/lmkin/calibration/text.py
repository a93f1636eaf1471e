"""The user's text as sequences to calibrate on. Only what is used is tokenised."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from lmkin.data.chat_setup import set_up_chat
from lmkin.data.corpus import Corpus, PlainText, pieces_of
from lmkin.data.examples import Example, report_bad_records
from lmkin.data.tokens import opening_ids
from lmkin.errors import UsageError
from lmkin.host.resolve import ResolvedModel
from lmkin.text.encoding import encode_conversation, encode_text

Item = TypeVar("Item")

_SEED = 0
_CHARACTERS_PER_TOKEN = 5
_FEWEST_TOKENS_EACH = 8
# So that a few long conversations do not take all the room, each message and each conversation is cut.
_ROWS_PER_MESSAGE, _ROWS_PER_CONVERSATION = 2, 8


def given_rows(corpus: Corpus, resolved: ResolvedModel, tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Up to `count` sequences of `length` tokens from all over the file, the same at each call."""
    size = length * _CHARACTERS_PER_TOKEN
    drawn = _sample(_parts(corpus, size), count * length // _FEWEST_TOKENS_EACH)
    if any(isinstance(part, Example) for part in drawn):
        set_up_chat(resolved, tokenizer)

    def encoded(part: str | Example) -> list[int]:
        if isinstance(part, str):
            return encode_text(tokenizer, part, add_special_tokens=False)
        messages = [message.for_template() for message in part.messages]
        for message in messages:
            if isinstance(content := message.get("content"), str):
                message["content"] = content[: _ROWS_PER_MESSAGE * size]
        most = _ROWS_PER_CONVERSATION * length
        try:
            return encode_conversation(
                tokenizer, messages, tools=part.tools, options=part.options, max_tokens=most
            ).ids[:most]
        except UsageError as error:
            report_bad_records(corpus.path, [(part.place, str(error))], skip=False, way_out="")
            raise

    return list(islice(_rows(map(encoded, drawn), opening_ids(tokenizer), length), count))


def _parts(corpus: Corpus, size: int) -> Iterator[str | Example]:
    """Conversations, and passages of up to `size` characters."""
    if isinstance(corpus, PlainText):
        yield from corpus.pieces(size)
        return
    for example in corpus.examples():
        yield from [example] if example.messages else pieces_of([example.text], size)


def _rows(documents: Iterable[list[int]], opening: list[int], length: int) -> Iterator[list[int]]:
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
