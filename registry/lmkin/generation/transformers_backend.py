"""The scheduler's step on transformers models, on any device. A feed's `adapter` is the model that it runs on."""

import math
import sys
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import pad
from transformers import DynamicCache, DynamicLayer

from lmkin.architecture import Architecture
from lmkin.engine.step import Feed
from lmkin.errors import UsageError
from lmkin.generation.drafts import MAX_DRAFT
from lmkin.modeling.lowbit.model import settled_path

_ONE_STEP: dict[str, Any] = {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
_ONE_STEP |= dict.fromkeys(("max_length", "stop_strings", "cache_implementation"))
_ONE_STEP |= {"output_logits": True, "return_dict_in_generate": True}


class _Cache:
    """A `SequenceState`: a sequence's tokens, and what has been computed of them.

    Plain keys and values can be cut anywhere. Any other cache only goes back to its start, since transformers cannot be
    relied on to continue a recurrent state with several tokens at once.
    """

    needs_snapshots = False

    def __init__(self, bytes_for: Callable[[int], int]) -> None:
        self.tokens: list[int] = []
        self.computed = 0
        self.past: Any = None
        """transformers' cache, unless that is part of a `_Stack` just now."""
        self.is_plain = True
        self.stack: _Stack | None = None
        self.per_reply: Any = None
        """What need not be worked out at each step: an encoder's output, or the path that a low-bit model takes."""
        self._bytes_for = bytes_for

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def nbytes(self) -> int:
        return self.bytes_for(self.computed)

    def bytes_for(self, length: int) -> int:
        return self._bytes_for(length)

    def snapshot(self) -> None:
        """It keeps none."""

    def nearest(self, length: int) -> int:
        return min(self.computed, length) if self.is_plain else 0

    def go_back(self, length: int) -> None:
        length = self.nearest(length)
        if length < self.computed:
            self.past, self.computed = self._cut(length), length
        del self.tokens[length:]

    def copy(self) -> Self:
        twin, length = type(self)(self._bytes_for), self.nearest(self.length)
        twin.tokens, twin.computed, twin.past = self.tokens[:length], length, self._cut(length)
        return twin

    def dump(self, span: range | None) -> list[np.ndarray]:
        return [part.contiguous().view(torch.uint8).cpu().numpy() for part in self._parts(span)]

    def blank(self, tokens: Sequence[int]) -> Self:
        def empty(like: torch.Tensor) -> torch.Tensor:
            return like.new_empty((*like.shape[:-2], len(tokens), like.shape[-1]))

        twin = type(self)(self._bytes_for)
        twin.tokens, twin.computed = list(tokens), len(tokens)
        twin.past = DynamicCache((empty(keys), empty(values)) for keys, values in self.layers())
        return twin

    def load(self, span: range | None, parts: Iterable[np.ndarray]) -> None:
        for own, part in zip(self._parts(span), parts, strict=True):
            own.copy_(torch.from_numpy(np.ascontiguousarray(part)).view(own.dtype))

    def _parts(self, span: range | None) -> list[torch.Tensor]:
        return [tensor[..., span.start : span.stop, :] for pair in self.layers() for tensor in pair] if span else []

    def layers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        if self.stack:
            self.stack.dissolve()
        return [(layer.keys, layer.values) for layer in self.past.layers]

    def hand_over(self) -> Any:
        """The cache, for a pass to extend. If that fails, some layers have grown and others not, so it is forgotten."""
        if self.stack:
            self.stack.dissolve()
        past, self.past, self.computed = self.past, None, 0
        return past

    def _cut(self, length: int) -> DynamicCache | None:
        layers = self.layers() if length or self.stack else []
        return DynamicCache((k[..., :length, :], v[..., :length, :]) for k, v in layers) if length else None


class _Stack:
    """The caches of sequences that decode together, padded on the left. It lasts while the same ones do.

    Caches move in and out a layer at a time, so none is held twice. If that is interrupted, they are computed again.
    """

    def __init__(self, members: list[_Cache]) -> None:
        lengths = [member.computed for member in members]
        self.members, self.width = members, max(lengths)

        def stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
            return torch.cat([pad(tensor, (0, 0, self.width - tensor.shape[-2], 0)) for tensor in tensors])

        layers = zip(*[_emptying(member.hand_over()) for member in members], strict=True)
        self.cache = DynamicCache(tuple(map(stacked, zip(*pairs, strict=True))) for pairs in layers)
        for member, length in zip(members, lengths, strict=True):
            member.computed, member.stack = length, self

    def dissolve(self) -> None:
        members, cache, self.members, self.cache = self.members, self.cache, [], None
        lengths, pasts = [member.computed for member in members], [DynamicCache() for _ in members]
        for member in members:
            member.computed, member.stack = 0, None
        for index, pair in enumerate(_emptying(cache) if members else ()):
            for row, (past, length) in enumerate(zip(pasts, lengths, strict=True)):
                past.update(*(tensor[row : row + 1, :, self.width - length : self.width] for tensor in pair), index)
        for member, past, length in zip(members, pasts, lengths, strict=True):
            member.past, member.computed = past, length


def _emptying(cache: DynamicCache) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    while cache.layers:
        layer = cache.layers.pop(0)
        yield layer.keys, layer.values


class TransformersBackend:
    """With `stacks`, sequences of one model decode in one batch. Otherwise each takes its turn."""

    def __init__(self, architecture: Architecture | None, bytes_for: Callable[[int], int], *, stacks: bool) -> None:
        self.architecture, self._bytes_for = architecture, bytes_for
        self.steady_length = _steady_length(architecture) if architecture else 0
        """A sequence up to this length can be fed in any pieces."""
        self._may_stack = stacks
        self._stacks: list[_Stack] = []
        self._padding_bytes = sys.maxsize

    def set_aside(self, cache_bytes: int) -> int:
        """How much of the caches' memory it takes for padding. Sequences that would need more decode apart."""
        self._padding_bytes = cache_bytes // 16 if self._may_stack else 0
        return self._padding_bytes

    def leaps(self, cache: _Cache, neighbours: int) -> bool:
        """Whether to feed several tokens of a reply at once. That would take a sequence out of its stack."""
        is_steady = not self.architecture or cache.length + MAX_DRAFT < self.steady_length
        return cache.is_plain and is_steady and not (neighbours and self._may_stack)

    def new_cache(self, dtype: str = "") -> _Cache:
        """It is in the model's own dtype."""
        return _Cache(self._bytes_for)

    @torch.no_grad()
    def step(self, feeds: Sequence[Feed]) -> list[np.ndarray]:
        results: dict[int, torch.Tensor] = {}
        together: dict[Any, dict[int, _Cache]] = defaultdict(dict)
        for place, feed in enumerate(feeds):
            cache: Any = feed.cache
            cache.tokens += feed.tokens
            is_steady = max(cache.length, feed.prompt_length) <= self.steady_length
            if is_steady and self._may_stack and feed.wanted == 1 and cache.length - 1 == cache.computed > 0:
                together[feed.adapter][place] = cache
            elif is_steady:
                results[place] = _forward(feed, cache)
            elif not feed.wanted:  # Any other prompt is read in one pass, as its end may change its start.
                results[place] = torch.empty(0, 0)
            elif feed.wanted > 1 or not 0 < feed.prompt_length <= cache.length:
                results[place] = _scores(feed, cache)
            else:
                results[place] = _forward(feed, cache) if self.architecture else _through_generate(feed, cache)
        batches = [
            (model, {place: caches[place] for place in places})
            for model, caches in together.items()
            for places in self._of_like_length(caches, self._padding_bytes / len(together))
        ]
        for stack in self._stacks:
            if not any(stack.members == list(caches.values()) for _, caches in batches):
                stack.dissolve()
        self._stacks = [stack for stack in self._stacks if stack.members]
        for model, caches in batches:
            results |= zip(caches, self._decode(model, list(caches.values())), strict=True)
        return [results[place].float().cpu().numpy() for place in range(len(feeds))]

    def _of_like_length(self, caches: dict[int, _Cache], spare_bytes: float) -> list[list[int]]:
        """Their places, in groups. Each cut is the one that saves the most padding, until the rest fits."""
        places = sorted(caches, key=lambda place: -caches[place].computed)
        lengths, cuts = [caches[place].computed for place in places], [0, len(places)]
        while True:
            members = [(first, one, end) for first, end in pairwise(cuts) for one in range(first, end)]
            padding = sum(lengths[first] - lengths[one] for first, one, _ in members)
            if padding * self._bytes_for(1) <= spare_bytes:
                return [places[first:end] for first, end in pairwise(cuts)]
            insort(cuts, max(((lengths[first] - lengths[one]) * (end - one), one) for first, one, end in members)[1])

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


def _forward(feed: Feed, cache: _Cache) -> torch.Tensor:
    model: Any = feed.adapter
    ids = torch.tensor([cache.tokens[cache.computed :]], device=model.device)
    if cache.per_reply is None or cache.length <= feed.prompt_length:
        cache.per_reply = settled_path(model)
    past = cache.hand_over()
    past = DynamicCache() if past is None else past
    past.prompt_lengths = (feed.prompt_length,)  # By this the shared decoder keeps the prompt's frequencies.
    output = cache.per_reply.run(model, input_ids=ids, cache=past, use_cache=True, logits_to_keep=max(feed.wanted, 1))
    cache.past, cache.computed = past, cache.length
    return output.logits[0, output.logits.shape[1] - feed.wanted :]


def _scores(feed: Feed, cache: _Cache) -> torch.Tensor:
    model: Any = feed.adapter
    if model.config.is_encoder_decoder or (feed.prompt_length and not getattr(model, "causal_prompt", True)):
        raise UsageError("This model reads its prompt as a whole, so it cannot score the prompt's tokens.")
    return model(input_ids=torch.tensor([cache.tokens], device=model.device), use_cache=False).logits[0, -feed.wanted :]


def _through_generate(feed: Feed, cache: _Cache) -> torch.Tensor:
    """One step of a model that no plugin describes. `generate` knows each model's inputs."""
    model: Any = feed.adapter
    ids, past = torch.tensor([cache.tokens], device=model.device), cache.hand_over()
    inputs = {"input_ids": ids} if past is None else {"input_ids": ids, "cache": past}
    if model.config.is_encoder_decoder:
        prompt, written = ids[:, : feed.prompt_length], cache.tokens[feed.prompt_length :]
        if past is None:
            cache.per_reply = model.get_encoder()(input_ids=prompt, return_dict=True)
        decoded = torch.tensor([[decoder_start(model), *written]], device=model.device)
        inputs |= {"input_ids": prompt, "encoder_outputs": cache.per_reply, "decoder_input_ids": decoded}
        inputs["decoder_attention_mask"] = torch.ones_like(decoded)  # Or else it would feed them all again.
    output = model.generate(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), **_ONE_STEP)
    cache.past, cache.computed = output.cache, cache.length
    cache.is_plain = _is_plain(model, output.cache, cache.length)
    return output.logits[0]


def decoder_start(model: Any) -> int:
    own = model.generation_config
    return int(own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id)


def _is_plain(model: Any, past: Any, length: int) -> bool:
    """Whether it holds every token's keys, and they depend on nothing that came later."""
    rope = str(getattr(model.config.get_text_config(), "rope_parameters", ""))
    looks_ahead = not getattr(model, "causal_prompt", True) or "dynamic" in rope or "longrope" in rope
    if looks_ahead or type(past) is not DynamicCache:
        return False
    return all(type(layer) is DynamicLayer and layer.get_seq_length() == length for layer in past.layers)


def _steady_length(architecture: Architecture) -> float:
    """Up to here, a token's turn depends on nothing but its position."""
    lengths: list[float] = [math.inf]
    for rotary in architecture.rotaries:
        lengths += [scaling.length for scaling in (rotary.long_rope, rotary.dynamic) if scaling]
        lengths += filter(None, [rotary.ntk_length])
    return min(lengths)
