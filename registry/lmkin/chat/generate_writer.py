"""A conversation's next tokens, from transformers' `generate`, which continues on the last reply's cache."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from transformers import Cache, DynamicLayer, LogitsProcessorList, StoppingCriteriaList

from lmkin.errors import CheckpointError
from lmkin.generation.model import TextModel
from lmkin.generation.prefixes import frequency_kind, rotaries_of
from lmkin.generation.sampling import NOT_NUMBERS
from lmkin.text.encoding import shared_length

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class GenerateWriter:
    def __init__(self, model: TextModel) -> None:
        self._module = model.module
        self._defaults = {name: model.settings[name] for name in _SAMPLING if name in model.settings}
        self._rotaries = rotaries_of(model.backend.architecture)
        self._kept: tuple[Cache, list[int], Hashable] | None = None

    def write(
        self, prompt: Sequence[int], max_tokens: int, options: Mapping[str, Any], take: Callable[[int], bool]
    ) -> None:
        """Give each token to `take`, until that says that the reply is over."""
        module, options = self._module, {**self._defaults, **options, "stop_strings": None}
        if (seed := options.pop("seed", None)) is not None:
            torch.manual_seed(seed % 2**64)
        config = options.get("generation_config") or module.generation_config
        # Beams are known only at the end, and so cannot be streamed.
        has_beams = (options.get("num_beams") or config.num_beams or 1) > 1
        watcher = _Watcher(take, options.get("streamer"))
        if not has_beams:
            criteria = [*(options.get("stopping_criteria") or ()), watcher.is_over]
            options |= {"streamer": watcher, "stopping_criteria": StoppingCriteriaList(criteria)}
        options["logits_processor"] = LogitsProcessorList([_check_numbers, *(options.get("logits_processor") or ())])
        if (cache := self._reusable_cache(prompt)) is not None and not has_beams:
            options["cache"] = cache
        ids = torch.tensor([prompt], device=module.device)
        output = module.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_tokens,
            **options | {"return_dict_in_generate": True, "max_length": None},
        )
        sequence, has_encoder = output.sequences[0].tolist(), module.config.is_encoder_decoder
        if has_beams:
            any(map(take, sequence[1 if has_encoder else len(prompt) :]))
        elif not has_encoder and getattr(module, "causal_prompt", True):
            self._kept = output.cache, sequence[:-1], frequency_kind(self._rotaries, len(prompt))

    def _reusable_cache(self, prompt: Sequence[int]) -> Cache | None:
        """The last reply's cache, cut to what it shares with `prompt`. It is handed over, so a failure discards it."""
        kept, self._kept = self._kept, None
        if kept is None:
            return None
        cache, ids, kind = kept
        shared = shared_length(ids, prompt[:-1])
        # A reply that crossed long-rope's length has left keys of the other kind behind.
        crossed = any(rotary.long_rope and len(ids) > rotary.long_rope.length for rotary in self._rotaries)
        if not shared or crossed or kind != frequency_kind(self._rotaries, len(prompt)) or not _can_be_cut(cache):
            return None
        if surplus := cache.get_seq_length() - shared:
            cache.crop(-surplus)
        return cache


def _can_be_cut(cache: Cache) -> bool:
    """Sliding windows and recurrent states cannot go back."""
    layers = getattr(cache, "layers", [None])
    return all(isinstance(layer, DynamicLayer) and not layer.is_sliding for layer in layers)


def _check_numbers(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if not scores.max().isfinite():
        raise CheckpointError(NOT_NUMBERS)
    return scores


class _Watcher:
    """transformers' streamer protocol. It passes everything on to the caller's own streamer."""

    def __init__(self, take: Callable[[int], bool], streamer: Any) -> None:
        self._take, self._streamer = take, streamer
        self._saw_prompt = self._over = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._streamer is not None:
            self._streamer.put(tokens)
        if self._saw_prompt:
            self._over = self._over or any(map(self._take, tokens.flatten().tolist()))
        self._saw_prompt = True

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def is_over(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.full((len(ids),), self._over, device=ids.device)
