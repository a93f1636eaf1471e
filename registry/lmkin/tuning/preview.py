"""A plan as text, for `--dry-run`. Nothing in it depends on how the file was named, encoded or shaped."""

import textwrap
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from lmkin.data.tokens import UNLIMITED, TokenizedExample
from lmkin.data.windows import UNTRAINED
from lmkin.tuning.plan import RunPlan

_CONTEXT, _TRAINED, _STOP = "context", "TRAINED", "STOP"
_WIDTH = 110
_MOST_PARTS = 8


def describe(plan: RunPlan) -> str:
    examples = [*plan.training, *plan.held_out]
    lengths = [len(example) + 1 for example in examples]
    marked = list(_marked_tokens(plan.first))
    trained, held_out = (len({example.source for example in part}) for part in (plan.training, plan.held_out))
    split = f", as {len(examples)} sequences" if len(examples) > trained + held_out else ""
    lines = [
        f"examples: {trained + held_out + plan.dropped} ({trained} to train on, {held_out} held out){split}",
        *[f"over {plan.max_length} tokens: {plan.cut} cut, {plan.dropped} dropped"] * (plan.max_length < UNLIMITED),
        f"tokens: {sum(lengths)} ({sum(e.trained_tokens for e in examples)} trained); longest example: {max(lengths)}",
        f"steps: {plan.steps}",
        "",
        "first example:",
    ]
    for mark, run in groupby(marked, key=itemgetter(0)):
        # A line may break between tokens only.
        spellings = _spellings(plan.tokenizer, [token for _, token in run])
        tokens = " ".join(spelling.replace(" ", "\0") for spelling in spellings)
        for line in textwrap.wrap(tokens, _WIDTH, break_long_words=False, break_on_hyphens=False):
            lines.append(f"  {mark:8} " + line.replace("\0", " "))
    if any(mark == _STOP for mark, _ in marked):
        lines.append(f"{_STOP} is trained, and is not in the input: the format goes straight on to the next turn.")
    return "\n".join(lines)


def _marked_tokens(example: TokenizedExample) -> Iterator[tuple[str, int]]:
    ids, targets = example.ids.tolist(), example.targets.tolist()
    yield _CONTEXT, ids[0]
    for following, target in zip([*ids[1:], targets[-1]], targets, strict=True):
        if target not in (following, UNTRAINED):
            yield _STOP, target
        yield _TRAINED if target == following else _CONTEXT, following


def _spellings(tokenizer: Any, tokens: list[int]) -> Iterator[str]:
    """Each token's text. Tokens that are parts of one character are shown together, with their count."""
    parts: list[int] = []
    for place, token in enumerate(tokens, 1):
        parts.append(token)
        text, piece = tokenizer.decode(parts), tokenizer.convert_ids_to_tokens(token)
        if text.endswith("\ufffd") and len(parts) < _MOST_PARTS and place < len(tokens):
            continue
        if len(parts) > 1:
            yield f"{text!r}({len(parts)})"
        else:
            # Alone, a sentencepiece word loses its space, and some control tokens decode to nothing.
            is_whole = text and "▁" not in piece and token not in tokenizer.added_tokens_decoder
            yield repr(text if is_whole else piece.replace("▁", " "))
        parts = []
