"""A plan as text, for `--dry-run`. Nothing in it depends on how the file was named, encoded or shaped."""

import textwrap
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

from lmkin.tuning.plan import Plan
from lmkin.tuning.tokens import UNTRAINED, TokenizedExample

_CONTEXT, _TRAINED, _STOP = "context", "TRAINED", "STOP"
_WIDTH = 110


def describe(plan: Plan) -> str:
    examples = [*plan.training, *plan.held_out]
    lengths = [len(example) + 1 for example in examples]
    marked = list(_marked_tokens(plan.first))
    lines = [
        f"examples: {len(examples) + plan.dropped} ({len(plan.training)} to train on, {len(plan.held_out)} held out)",
        f"over {plan.max_length} tokens: {plan.cut} cut, {plan.dropped} dropped",
        f"tokens: {sum(lengths)} ({sum(e.trained_tokens for e in examples)} trained); longest example: {max(lengths)}",
        f"steps: {plan.steps}",
        "",
        "first example:",
    ]
    for mark, run in groupby(marked, key=itemgetter(0)):
        # A line may break between tokens only.
        tokens = " ".join(_spelling(plan.tokenizer, token).replace(" ", "\0") for _, token in run)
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


def _spelling(tokenizer: Any, token: int) -> str:
    piece, text = tokenizer.convert_ids_to_tokens(token), tokenizer.decode([token])
    # Alone, part of a character decodes to nothing readable, and a sentencepiece word loses its space.
    is_readable = text and "\ufffd" not in text and "▁" not in piece and token not in tokenizer.added_tokens_decoder
    return repr(text if is_readable else piece.replace("▁", " "))
