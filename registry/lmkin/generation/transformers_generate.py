"""transformers' `generate`, for what the sampler cannot do: beams, or a caller's own logits processor.

`generate` then only chooses the tokens. Stopping, text and parts are the pipeline's.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from lmkin.errors import CheckpointError
from lmkin.generation.options import KNOWN_OPTIONS, only_in_generate
from lmkin.generation.request import Request, RequestError
from lmkin.generation.sampling import NOT_NUMBERS, Sampling
from lmkin.generation.scheduler import Generation

_ONLY_IN_SAMPLER = ("presence_penalty", "frequency_penalty", "logit_bias")

Report = Callable[[], object]


def seeded(sampling: Sampling) -> Sampling:
    """Scripts make a transformers model repeatable with `torch.manual_seed`."""
    needs_one = sampling.temperature and sampling.seed is None
    return replace(sampling, seed=int(torch.randint(2**62, ()))) if needs_one else sampling


def writer(module: Any, request: Request, settings: Mapping[str, Any]) -> Callable[[Generation, Report], None] | None:
    """`None` unless the request needs `generate`."""
    lacking = only_in_generate(settings, request.options)
    if getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False):
        lacking = "learned prompts"
    if not lacking or request.max_tokens == 0:
        return None
    unmet = {name: settings.get(name) for name in _ONLY_IN_SAMPLER}
    unmet |= {"logprobs": request.logprobs is not None, "json_schema": request.json_schema is not None}
    unmet |= {"must_call": request.must_call, "strict": request.is_constrained}
    for name in filter(unmet.get, unmet):
        raise RequestError(f"{name} cannot be combined with {lacking}.", name)
    given = {name: value for name, value in settings.items() if name in KNOWN_OPTIONS or name in request.options}
    return partial(_write, module, {name: value for name, value in given.items() if name not in _ONLY_IN_SAMPLER})


def _write(module: Any, options: dict[str, Any], generation: Generation, report: Report) -> None:
    if (seed := options.pop("seed", None)) is not None:
        torch.manual_seed(seed % 2**64)
    watcher = _Watcher(generation, report, options.get("streamer"))
    # Beams are known only at the end, and so cannot be streamed.
    if not (has_beams := (options.get("num_beams") or 1) > 1):
        criteria = [*(options.get("stopping_criteria") or ()), watcher.is_over]
        options |= {"streamer": watcher, "stopping_criteria": StoppingCriteriaList(criteria)}
    options["logits_processor"] = LogitsProcessorList([_check_numbers, *(options.get("logits_processor") or ())])
    options |= {"max_new_tokens": generation.max_tokens, "max_length": None, "stop_strings": None}
    options |= {"return_dict_in_generate": True, "eos_token_id": list(generation.stop_ids) or None}
    ids = torch.tensor([generation.prompt], device=module.device)
    try:
        sequence = module.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options).sequences[0]
        if has_beams:
            watcher.take(sequence[1 if module.config.is_encoder_decoder else ids.shape[1] :])
    except Exception as error:
        if generation.finish:
            raise
        generation.finish, generation.error = "error", error
    generation.finish = generation.finish or "stop"
    report()


def _check_numbers(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    if not scores.max().isfinite():
        raise CheckpointError(NOT_NUMBERS)
    return scores


class _Watcher:
    """transformers' streamer protocol. It passes everything on to the caller's own streamer."""

    def __init__(self, generation: Generation, report: Report, streamer: Any) -> None:
        self._generation, self._report, self._streamer = generation, report, streamer
        self._saw_prompt = False

    def take(self, tokens: torch.Tensor) -> None:
        for token in tokens.flatten().tolist():
            if not self._generation.finish:
                self._generation.take(token)
        self._report()

    def put(self, tokens: torch.Tensor) -> None:
        if self._streamer is not None:
            self._streamer.put(tokens)
        if self._saw_prompt:
            self.take(tokens)
        self._saw_prompt = True

    def end(self) -> None:
        if self._streamer is not None:
            self._streamer.end()

    def is_over(self, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.full((len(ids),), bool(self._generation.finish), device=ids.device)
