"""Calibration text that the model writes itself, so that it is in the model's own languages and formats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from lmkin.data.tokens import opening_ids
from lmkin.errors import UsageError
from lmkin.text.encoding import encode_conversation, encode_text

_SEED = 0
_TOP_K = 50
_CHAT_SHARE = 0.375
_CODE_SHARE = 0.125
_CODE_OPENINGS = ("import", "#include <", "def __init__(self", "function", "public class", "SELECT", "<div", "#!/")
_CACHE_BYTES = 2**30


class _Prompt(NamedTuple):
    ids: list[int]
    banned: list[int]
    """A chat model would turn any text into a chat, if it could write the control tokens."""


def write_text(model: Any, tokenizer: Any, count: int, length: int, advance: Callable[[int], object]) -> Tensor:
    """Token ids `[count, length]`, the same at each call. `advance` hears of each new batch of tokens."""
    generator = torch.Generator().manual_seed(_SEED)
    # A model that reads its prompt in both directions cannot write one.
    user_turn = _start_of_user_turn(tokenizer) if getattr(model, "causal_prompt", True) else []
    chats = round(count * _CHAT_SHARE) if 0 < len(user_turn) <= length // 2 else 0
    added = tokenizer.added_tokens_decoder
    controls = sorted({*tokenizer.all_special_ids, *(i for i, token in added.items() if token.special)})
    starts = [
        encode_text(tokenizer, _CODE_OPENINGS[number % len(_CODE_OPENINGS)], add_special_tokens=False)
        for number in range(round(count * _CODE_SHARE))
    ]
    # A first token from anywhere in the vocabulary spreads the texts over the model's languages and subjects.
    rows = min(len(tokenizer), model.get_input_embeddings().weight.shape[0])
    ordinary = torch.tensor(sorted(set(range(rows)) - set(controls)))
    draws = torch.randint(len(ordinary), (count - chats - len(starts), 1), generator=generator)
    opening = opening_ids(tokenizer)
    prompts = [_Prompt(user_turn, [])] * chats
    prompts += [_Prompt([*opening, *start], controls) for start in (*starts, *ordinary[draws].tolist())]

    batch = max(1, _CACHE_BYTES // (length * _cache_bytes_per_token(model)))
    batches = [prompts[start : start + batch] for start in range(0, count, batch)]
    return torch.cat([_continue(model, _Sampler(some, generator, advance), length) for some in batches])


class _Sampler(LogitsProcessor):
    """Leaves one token possible: the prompt's next, then a draw from a generator of its own."""

    def __init__(self, prompts: list[_Prompt], generator: torch.Generator, advance: Callable[[int], object]) -> None:
        self.prompts, self._generator, self._advance = prompts, generator, advance

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        for row, prompt in enumerate(self.prompts):
            scores[row, [token for token in prompt.banned if token < scores.shape[1]]] = -torch.inf
        likeliest, tokens = scores.topk(min(_TOP_K, scores.shape[1]))
        chosen = tokens.gather(1, torch.multinomial(likeliest.nan_to_num().softmax(1), 1, generator=self._generator))
        for row, prompt in enumerate(self.prompts):
            if input_ids.shape[1] < len(prompt.ids):
                chosen[row] = prompt.ids[input_ids.shape[1]]
        self._advance(len(scores))
        return scores.fill_(-torch.inf).scatter_(1, chosen, 0.0)


def _continue(model: Any, sampler: _Sampler, length: int) -> Tensor:
    """No token stops it: after the user's turn the model writes the reply, and then the next turn."""
    shared = min(len(prompt.ids) for prompt in sampler.prompts)
    ids = torch.tensor([prompt.ids[:shared] for prompt in sampler.prompts])
    own_settings, model.generation_config = model.generation_config, GenerationConfig()
    try:
        return model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=length - shared,
            logits_processor=LogitsProcessorList([sampler]),
        )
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
