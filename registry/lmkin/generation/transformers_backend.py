"""The scheduler's step on transformers models, on any device. A feed's `adapter` is the model that it runs on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from lmkin.architecture import Architecture
from lmkin.engine.step import Feed
from lmkin.errors import UsageError
from lmkin.generation.prefixes import rotaries_of

_Layers = list[tuple[torch.Tensor, torch.Tensor]]


class _Cache:
    """A sequence's tokens, and what has been computed of them. What is missing is computed when logits are wanted."""

    def __init__(self, token_bytes: int) -> None:
        self.tokens: list[int] = []
        self.computed = 0
        self.layers: _Layers = []
        """Plain keys and values, unless they are in a `_Stack` just now."""
        self.stack: _Stack | None = None
        self.opaque: Any = None
        """Any other model's cache, which can be neither cut nor shared."""
        self._token_bytes = token_bytes

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def nbytes(self) -> int:
        return self.computed * self._token_bytes

    def snapshot(self) -> None:
        """Every length is one already."""

    def nearest(self, length: int) -> int:
        return min(self.length, length)

    def go_back(self, length: int) -> None:
        del self.tokens[length:]
        if length < self.computed:
            self.layers = [(keys[..., :length, :], values[..., :length, :]) for keys, values in self.own_layers()]
            self.computed, self.opaque = length if self.layers else 0, None

    def copy(self) -> Self:
        twin = type(self)(self._token_bytes)
        # transformers joins new keys to a copy of the old ones, so these can be shared.
        twin.tokens, twin.layers = list(self.tokens), self.own_layers()
        twin.computed = self.computed if twin.layers else 0
        return twin

    def forget(self) -> None:
        self.own_layers()
        self.computed, self.layers, self.opaque = 0, [], None

    def own_layers(self) -> _Layers:
        if self.stack:
            self.stack.dissolve()
        return self.layers


class _Stack:
    """The caches of sequences that decode together, padded on the left. It lasts while the same ones do."""

    def __init__(self, members: list[_Cache]) -> None:
        self.members, self.width = members, max(member.computed for member in members)

        def stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
            return torch.cat([pad(tensor, (0, 0, self.width - tensor.shape[-2], 0)) for tensor in tensors])

        layers = zip(*(member.own_layers() for member in members), strict=True)
        self.cache = DynamicCache(tuple(map(stacked, zip(*pairs, strict=True))) for pairs in layers)
        for member in members:
            member.layers, member.stack = [], self

    def dissolve(self) -> None:
        for row, member in enumerate(self.members):
            own = (slice(row, row + 1), slice(None), slice(self.width - member.computed, self.width))
            member.layers = [(layer.keys[own].clone(), layer.values[own].clone()) for layer in self.cache.layers]
            member.stack = None
        self.members, self.cache = [], None


class TransformersBackend:
    """With `stacks`, sequences of one model decode in one batch. Otherwise each takes its turn through `generate`."""

    def __init__(self, architecture: Architecture | None, token_bytes: int, *, stacks: bool) -> None:
        self.architecture, self._token_bytes = architecture, token_bytes
        self._stacked_length = _steady_length(architecture) if architecture and stacks else 0
        self._stacks: list[_Stack] = []

    def new_cache(self, dtype: str = "") -> _Cache:
        """It is in the model's own dtype."""
        return _Cache(self._token_bytes)

    @torch.inference_mode()
    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        results: dict[int, torch.Tensor] = {}
        together: dict[Any, dict[int, _Cache]] = defaultdict(dict)
        for place, feed in enumerate(feeds):
            cache: Any = feed.cache
            cache.tokens += feed.tokens
            if max(cache.length, feed.prompt_length) > self._stacked_length:
                results[place] = _alone(feed.adapter, cache, feed.wanted, feed.prompt_length)
            elif feed.wanted == 1 and cache.length - 1 == cache.computed > 0:
                together[feed.adapter][place] = cache
            else:
                results[place] = _prefill(feed.adapter, cache, feed.wanted)
        for model, caches in together.items():
            results |= zip(caches, self._decode(model, list(caches.values())), strict=True)
        for stack in self._stacks:
            if not any(stack.members == list(caches.values()) for caches in together.values()):
                stack.dissolve()
        self._stacks = [stack for stack in self._stacks if stack.members]
        return [results[place].float().cpu().numpy() for place in range(len(feeds))]

    def _decode(self, model: Any, caches: list[_Cache]) -> torch.Tensor:
        stack = caches[0].stack
        if stack is None or stack.members != caches:
            self._stacks.append(stack := _Stack(caches))
        positions = torch.tensor([[cache.computed] for cache in caches], device=model.device)
        mask = torch.arange(stack.width + 1, device=model.device) >= stack.width - positions
        ids = torch.tensor([cache.tokens[-1:] for cache in caches], device=model.device)
        try:
            output = model(
                input_ids=ids, attention_mask=mask.long(), position_ids=positions, cache=stack.cache, use_cache=True
            )
        except BaseException:
            stack.dissolve()  # Some layers have grown, and others not.
            raise
        stack.width += 1
        for cache in caches:
            cache.computed += 1
        return output.logits


def _prefill(model: Any, cache: _Cache, wanted: int) -> torch.Tensor:
    past = DynamicCache(cache.own_layers())
    ids = torch.tensor([cache.tokens[cache.computed :]], device=model.device)
    logits = model(input_ids=ids, cache=past, use_cache=True, logits_to_keep=max(wanted, 1)).logits[0]
    cache.layers, cache.computed = [(layer.keys, layer.values) for layer in past.layers], cache.length
    return logits[len(logits) - wanted :]


def _alone(model: Any, cache: _Cache, wanted: int, prompt_length: int) -> torch.Tensor:
    """`generate` knows each model's inputs. A prompt goes whole and afresh, as it need not be read in order."""
    if not wanted:
        return torch.empty(0, 0)
    ids, has_encoder = torch.tensor([cache.tokens], device=model.device), model.config.is_encoder_decoder
    if cache.length <= prompt_length:
        cache.forget()
    if wanted > 1 or cache.length < prompt_length:
        if has_encoder or (prompt_length and not getattr(model, "causal_prompt", True)):
            raise UsageError("This model reads its prompt as a whole, so it cannot score the prompt's tokens.")
        return model(input_ids=ids, use_cache=False).logits[0, -wanted:]
    past = cache.opaque
    if layers := cache.own_layers():
        past = DynamicCache(layers)
        past.prompt_lengths = (prompt_length,)  # The shared decoder keeps the frequencies that these were turned with.
    inputs = {"input_ids": ids} if past is None else {"input_ids": ids, "cache": past}
    if has_encoder and cache.length > prompt_length:
        inputs |= {"input_ids": ids[:, :prompt_length], "decoder_input_ids": ids[:, prompt_length:]}
    cache.forget()
    output = model.generate(
        **inputs,
        attention_mask=torch.ones_like(inputs["input_ids"]),
        max_new_tokens=1,
        do_sample=False,
        num_beams=1,
        stop_strings=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    cache.opaque, cache.computed = output.cache, cache.length
    return output.logits[0]


def _steady_length(architecture: Architecture) -> float:
    """Up to here, a token's turn depends on nothing but its position."""
    lengths: list[float] = [math.inf]
    for rotary in rotaries_of(architecture):
        lengths += [scaling.length for scaling in (rotary.long_rope, rotary.dynamic) if scaling]
        lengths += filter(None, [rotary.ntk_length])
    return min(lengths)
