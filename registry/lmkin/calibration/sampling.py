"""Calibration text that the model writes itself, so that it is in the model's own languages and formats."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from lmkin.data.tokens import opening_ids
from lmkin.errors import UsageError
from lmkin.generation.sampling import Sampler, Sampling
from lmkin.generation.scheduler import Backend, Generation, Scheduler
from lmkin.text.encoding import encode_conversation, encode_text

_SEED = 0
# Livelier than a reply would be. The more the tokens differ, the more each one tells of a layer's inputs.
_SAMPLING = Sampling(temperature=1.3, top_k=50, presence_penalty=0.7, frequency_penalty=0.35)
_MOST_REPEATS = 2
# The kinds of text in turn, so that any run of them has each.
_KINDS = ("chat", "prose", "code", "prose", "chat", "prose", "chat", "prose")
_CODE_OPENINGS = ("import", "#include <", "def __init__(self", "function", "public class", "SELECT", "<div", "#!/")
_CACHE_BYTES = 2**30

Advance = Callable[[int], object]
"""Hears how many tokens have been added."""


class _Unstuck(Sampler):
    """A model that repeats one token without end would teach nothing about the others."""

    _latest, _repeats = -1, 0

    def choose(self, logits: np.ndarray) -> int:
        if self._repeats >= _MOST_REPEATS:
            logits = logits.copy()
            logits[self._latest] = -np.inf
        token = super().choose(logits)
        self._latest, self._repeats = token, self._repeats + 1 if token == self._latest else 0
        return token


def texts_to_write(model: Any, tokenizer: Any, count: int, length: int) -> list[Generation]:
    """The same at each call. No token stops one: after the user's turn the model writes the reply, and goes on."""
    # A model that reads its prompt in both directions cannot write one.
    user_turn = _start_of_user_turn(tokenizer) if getattr(model, "causal_prompt", True) else []
    added, opening = tokenizer.added_tokens_decoder, opening_ids(tokenizer)
    controls = sorted({*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)})
    # A first token from anywhere in the vocabulary spreads the texts over the model's languages and subjects.
    rows = min(len(tokenizer), model.get_input_embeddings().weight.shape[0])
    ordinary = torch.tensor(sorted(set(range(rows)) - set(controls)))
    firsts = ordinary[torch.randint(len(ordinary), (count, 1), generator=torch.Generator().manual_seed(_SEED))].tolist()
    texts = []
    for number, first in enumerate(firsts):
        turn, place = divmod(number, len(_KINDS))
        if _KINDS[place] == "code":
            first = encode_text(tokenizer, _CODE_OPENINGS[turn % len(_CODE_OPENINGS)], add_special_tokens=False)
        is_chat = _KINDS[place] == "chat" and 0 < len(user_turn) <= length // 2
        # A chat model would turn any text into a chat, if it could write the control tokens.
        prompt, banned = (user_turn, []) if is_chat else ([*opening, *first][: length - 1], controls)
        sampler = _Unstuck(replace(_SAMPLING, suppress_tokens=banned, seed=number), prompt)
        texts.append(Generation(prompt=prompt, max_tokens=length - len(prompt), sampler=sampler))
    return texts


def write_on_engine(engine: Backend, texts: list[Generation], length: int, advance: Advance) -> None:
    at_once = max(1, _CACHE_BYTES // max(1, engine.new_cache("float16").bytes_for(length)))
    scheduler = Scheduler(engine, speculate=False, max_running=at_once)
    for text in texts:
        scheduler.add(text)
    while scheduler:
        stepped = scheduler.step()
        if failure := next((text.error for text in stepped if text.error), None):
            raise failure
        advance(len(stepped))


def write_through_generate(model: Any, texts: list[Generation], length: int, advance: Advance) -> None:
    """For a model that the engine cannot run, whose sequences the scheduler would take one at a time."""

    def choose(ids: Tensor, scores: Tensor) -> Tensor:
        for text, row in zip(batch, scores, strict=True):
            if ids.shape[1] >= len(text.prompt):
                text.take(text.sampler.choose(row.float().numpy()))
            row.fill_(-torch.inf)[[*text.prompt, *text.tokens][ids.shape[1]]] = 0
        advance(len(batch))
        return scores

    at_once = max(1, _CACHE_BYTES // (length * _cache_bytes_per_token(model)))
    own_settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        for start in range(0, len(texts), at_once):
            batch = texts[start : start + at_once]
            shared = min(len(text.prompt) for text in batch)
            ids = torch.tensor([text.prompt[:shared] for text in batch])
            options = {"max_new_tokens": length - shared, "logits_processor": LogitsProcessorList([choose])}
            model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    finally:
        model.generation_config = own_settings


def _start_of_user_turn(tokenizer: Any) -> list[int]:
    """What the chat template puts before the user's first word; nothing if there is no template."""
    if not tokenizer.chat_template:
        return []
    try:
        one, other = (encode_conversation(tokenizer, [{"role": "user", "content": text}]).ids for text in "A1")
    except UsageError:
        return []
    return list(one[: next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), 0)])


def _cache_bytes_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None) or 1
    shared = (getattr(config, "num_key_value_heads", None) or heads) / heads
    width = model.get_input_embeddings().weight.shape[1]
    return int(2 * getattr(config, "num_hidden_layers", 32) * width * shared * model.dtype.itemsize)
