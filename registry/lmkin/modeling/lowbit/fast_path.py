"""A transformers model's forward pass, answered by the engine. docs/fast-path.md explains it."""

from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from lmkin.architecture import Architecture, Rotary, ShortConv
from lmkin.checkpoints.tensor_info import dtype_name
from lmkin.engine.decoder import NativeDecoder, Positions, Span
from lmkin.engine.matrix import FLOAT_TYPES
from lmkin.engine.network import require_covered
from lmkin.engine.step import NotCovered
from lmkin.modeling import positions
from lmkin.modeling.decoder import DecoderForCausalLM
from lmkin.modeling.lowbit.cache import native_layers
from lmkin.modeling.lowbit.examination import examine, parameters_of
from lmkin.modeling.lowbit.matrix import as_floats


class FastDecoder:
    """Translates between transformers' calls and a `NativeDecoder` on the model's own weights."""

    def __init__(self, model: Any, architecture: Architecture, expected: dict[str, type], low_bit: str) -> None:
        require_covered(architecture)
        if not model.use_fast_path:
            raise NotCovered("the fast path is switched off")
        modules, adapter = examine(model, architecture, expected)
        self.architecture, self._config = architecture, model.config.get_text_config()
        self._mixers = [block.mixer for block in architecture.blocks]
        self._has_conv_bias = any(isinstance(one, ShortConv) and one.conv_bias for one in self._mixers)
        self._is_shared_decoder = isinstance(model, DecoderForCausalLM)
        self._dtype = modules[architecture.names.embedding].weight.dtype
        self._cache_type = dtype_name(self._dtype)
        if self._cache_type not in FLOAT_TYPES:
            raise NotCovered(f"the model is in {self._dtype}")
        outer, blocks = parameters_of(modules, architecture)
        self.engine = NativeDecoder(architecture, outer, blocks, torch.get_num_threads(), low_bit)
        self.adapter = self.engine.adapt(adapter) if adapter.updates or adapter.token_rows else None

    def forward(
        self,
        input_ids: Tensor | None = None,
        *,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: Any = 0,
        return_dict: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        """Raises `NotCovered`, having changed nothing, for a call that it cannot answer as the model would."""
        architecture, config = self.architecture, self._config
        # A wrapper's `generate` passes an empty dict for the images and sounds that there are not.
        given = {name: value for name, value in others.items() if not isinstance(value, dict) or value}
        if asked := [name for name, value in given.items() if value is not None and value is not False]:
            raise NotCovered(f"the call passes {', '.join(asked)}")
        if (
            config.output_hidden_states
            or config.output_attentions
            or not (config.return_dict if return_dict is None else return_dict)
        ):
            raise NotCovered("the call asks for other outputs than the logits and the cache")
        if not (config.use_cache if use_cache is None else use_cache):
            raise NotCovered("use_cache is off")
        if (input_ids is None) == (inputs_embeds is None) or type(logits_to_keep) is not int or logits_to_keep < 0:
            raise NotCovered("the call's inputs are unusual")
        hidden = self._embeddings(input_ids, inputs_embeds)
        batch, length, _ = hidden.shape
        cache = DynamicCache(config=config) if cache is None else cache
        past = int(cache.get_seq_length()) if isinstance(cache, DynamicCache) else 0
        if attention_mask is not None and getattr(attention_mask, "shape", None) != (batch, past + length):
            raise NotCovered("the attention mask is not one row for each sequence")
        if position_ids is not None and position_ids.ndim == 3 and (position_ids == position_ids[:1]).all():
            position_ids = position_ids[0]  # A wrapper has several for an image, which are alike for text.
        if position_ids is not None and position_ids.shape not in ((batch, length), (1, length)):
            raise NotCovered("the positions are not one row for each sequence")
        if self._has_conv_bias and attention_mask is not None and not attention_mask.all():
            raise NotCovered("padding would leave a convolution's bias in its state")
        if (layers := native_layers(cache, self._mixers, batch, self._dtype, length)) is None:
            raise NotCovered("the cache is not a plain DynamicCache of this model's shape")

        ranks = None
        if attention_mask is not None:
            real = attention_mask != 0
            counts = real.cumsum(dim=1)
            ranks = as_floats(counts * real)
            if position_ids is None and self._is_shared_decoder:
                position_ids = (counts[:, past:] - 1).clamp_min(0)
        if position_ids is None:
            position_ids = torch.arange(past, past + length)[None]
        places = [self._positions(one, position_ids.expand(batch, length), cache) for one in architecture.rotaries]

        shared = past, length, min(logits_to_keep or length, length), self._cache_type
        rows = (tuple(chain(*row)) for row in zip(*(layer.rows_for(past, length) for layer in layers), strict=True))
        spans = [
            Span(*shared, own, None if ranks is None else ranks[row], self.adapter) for row, own in enumerate(rows)
        ]
        ids = None if input_ids is None else input_ids.numpy().astype(np.int64).ravel()
        found = self.engine.run(spans, hidden.reshape(batch * length, -1), places, ids)
        for layer in layers:
            layer.grow_to(past + length)
        logits = torch.from_numpy(found.reshape(batch, -1, architecture.vocab_size))
        # Its constructor inspects every field, which costs 0.2 ms once the weights have flushed the CPU's caches.
        output = CausalLMOutputWithPast.__new__(CausalLMOutputWithPast)
        output["logits"], output["cache"] = logits if self._dtype is torch.float32 else logits.to(self._dtype), cache
        return output

    def _embeddings(self, input_ids: Tensor | None, inputs_embeds: Any) -> np.ndarray:
        """A fresh `[batch, length, hidden]`."""
        size = self.architecture.hidden_size
        if input_ids is not None:
            if input_ids.ndim == 2 and input_ids.numel() and input_ids.dtype in (torch.int64, torch.int32):
                return self.engine.embed(input_ids.numpy().ravel(), self.adapter).reshape(*input_ids.shape, size)
        elif self.architecture.embedding_scale != 1 or self.architecture.blocks[0].layer_input:
            raise NotCovered("families differ in whether they scale the embeddings that a call gives")
        elif inputs_embeds.ndim == 3 and inputs_embeds.numel() and inputs_embeds.shape[2] == size:
            return as_floats(inputs_embeds).copy()
        raise NotCovered("the call's inputs are unusual")

    def _positions(self, rotary: Rotary, position_ids: Tensor, cache: DynamicCache) -> Positions:
        # In transformers' classes, the longest row sets the frequencies of all. In the shared decoder each has its own.
        rows = position_ids if self._is_shared_decoder else position_ids.reshape(1, -1)
        angles = as_floats(positions.angles(rotary, rows, cache, training=False)).reshape(-1, rotary.dims // 2)
        is_scaled = rotary.logn_length or rotary.query_growth
        return Positions(angles, rotary.query_scales(position_ids.numpy().ravel()) if is_scaled else None)
