"""A conversation with a model, which streams its replies and continues on its cache."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lmkin.architecture import Rotary
from lmkin.errors import UsageError
from lmkin.text.encoding import encode_conversation, encode_text, shared_length
from lmkin.text.profile import as_ids
from lmkin.text.streaming import TextStream

if TYPE_CHECKING:
    import torch
    from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reply:
    text: str
    token_ids: list[int]
    seconds_to_first_token: float
    tokens_per_second: float | None
    """After the first token."""
    cut_short: bool
    """It reached the limit of new tokens before the model stopped."""


class Conversation:
    """What the vendors' `model.chat()` does. Without a chat template, each text is continued on its own."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, system: str | None = None
    ) -> None:
        if system and not tokenizer.chat_template:
            raise UsageError("This model has no chat template, so it cannot take a system message.")
        self.model, self.tokenizer = model, tokenizer
        self.messages: list[dict[str, str]] = [{"role": "system", "content": system}] if system else []
        self._cache: Cache | None = None
        self._cached_ids: list[int] = []
        self._first_prompt_length = 0

    def reply(
        self,
        text: str,
        on_text: Callable[[str], object] = lambda piece: None,
        *,
        max_new_tokens: int = 512,
        **generate_options: Any,
    ) -> Reply:
        """Answer `text`, passing each new piece to `on_text`. An interrupted reply is remembered as far as it came."""
        import torch

        question = {"role": "user", "content": text}
        prompt = self._prompt(question, max_new_tokens)
        max_new_tokens = min(max_new_tokens, self._context_length() - len(prompt))
        stops = set(as_ids(generate_options.get("eos_token_id", self.model.generation_config.eos_token_id)))
        context = [] if self.tokenizer.chat_template else prompt
        stream = _Streamer(TextStream(self.tokenizer.backend_tokenizer, context), stops, on_text)
        ids = torch.tensor([prompt], device=self.model.device)
        cache = self._reusable_cache(prompt)
        try:
            output = self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max_new_tokens,
                streamer=stream,
                return_dict_in_generate=True,
                **({} if cache is None else {"cache": cache}),
                **generate_options,
            )
        finally:
            if self.tokenizer.chat_template and stream.ids:
                self.messages += [question, {"role": "assistant", "content": stream.text}]
        if not self.model.config.is_encoder_decoder:
            self._cache, self._cached_ids = output.cache, (prompt + stream.ids)[:-1]
        count, times = len(stream.ids), stream.times
        speed = (count - 1) / (times[-1] - times[1]) if count > 1 else None
        return Reply(stream.text, stream.ids, times[1] - times[0], speed, cut_short=stream.ids[-1] not in stops)

    def clear(self) -> None:
        """Forget everything but the system message."""
        self.messages = [message for message in self.messages if message["role"] == "system"]

    def _context_length(self) -> int:
        config = self.model.config.get_text_config()
        return int(getattr(config, "max_position_embeddings", None) or 2**31)

    def _prompt(self, question: dict[str, str], max_new_tokens: int) -> list[int]:
        """The prompt's ids. The oldest turns go when the reply would not fit otherwise."""
        length, forgotten = self._context_length(), 0
        kept = [message for message in self.messages if message["role"] == "system"]
        turns = self.messages[len(kept) :]
        while True:
            if self.tokenizer.chat_template:
                messages = [*kept, *turns[forgotten:], question]
                ids = encode_conversation(self.tokenizer, messages, add_generation_prompt=True).ids
            else:
                ids = encode_text(self.tokenizer, question["content"])
            if len(ids) + min(max_new_tokens, length // 2) <= length or forgotten >= len(turns):
                break
            forgotten += 2
        if not 0 < len(ids) < length:
            raise UsageError(f"The prompt has {len(ids)} tokens, and this model takes 1 to {length - 1}.")
        rows = getattr(self.model.get_input_embeddings(), "num_embeddings", None)
        if rows is not None and max(ids) >= rows:
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise UsageError(f"The token {token!r} has id {max(ids)}, but the model's embedding has only {rows} rows.")
        if forgotten:
            logger.warning("To stay within %d tokens, the %d oldest messages were forgotten.", length, forgotten)
            self.messages = [*kept, *turns[forgotten:]]
        return ids

    def _reusable_cache(self, prompt: list[int]) -> Cache | None:
        """The last reply's cache, cut to what it shares with `prompt`. It is handed over, so a failure discards it."""
        cache, self._cache = self._cache, None
        shared = shared_length(self._cached_ids, prompt[:-1])
        rotary = getattr(getattr(self.model, "architecture", None), "positions", None)
        other_base = isinstance(rotary, Rotary) and rotary.base_for(len(prompt)) != rotary.base_for(
            self._first_prompt_length
        )
        if cache is None or not shared or other_base or not _can_be_cut(cache):
            self._first_prompt_length = len(prompt)
            return None
        if surplus := cache.get_seq_length() - shared:
            cache.crop(-surplus)
        return cache


def _can_be_cut(cache: Cache) -> bool:
    """Sliding windows and recurrent states cannot go back."""
    from transformers import DynamicLayer

    layers = getattr(cache, "layers", [None])
    return all(isinstance(layer, DynamicLayer) and not layer.is_sliding for layer in layers)


class _Streamer:
    """transformers' streamer protocol."""

    def __init__(self, stream: TextStream, stops: set[int], on_text: Callable[[str], object]) -> None:
        self.ids: list[int] = []
        self.times = [time.perf_counter()]
        self._stream, self._stops, self._on_text = stream, stops, on_text
        self._saw_prompt = False

    @property
    def text(self) -> str:
        return self._stream.text

    def put(self, tokens: torch.Tensor) -> None:
        if not self._saw_prompt:
            self._saw_prompt = True
            return
        self.times.append(time.perf_counter())
        for token in tokens.flatten().tolist():
            self.ids.append(token)
            if token not in self._stops and (piece := self._stream.add(token)):
                self._on_text(piece)

    def end(self) -> None:
        if piece := self._stream.finish():
            self._on_text(piece)
