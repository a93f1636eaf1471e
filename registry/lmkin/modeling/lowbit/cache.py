"""transformers' dynamic cache, held in the layout that native attention reads, and growing in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from lmkin.architecture import Attention
from lmkin.engine.pages import PAGE_TOKENS, PANEL, capacity_for, pages_in, panels_in
from lmkin.modeling.lowbit.recurrent_cache import RecurrentLayer

Layout = tuple[int, int, int, torch.dtype]
"""Batch, key/value heads, head size, dtype."""
_FROM_THE_START = np.zeros(1, np.uint32)


class PanelLayer(DynamicLayer):
    """Any use of `keys` or `values` turns the panels back into ordinary tensors, so all other code works unchanged."""

    buffers: tuple[Any, Any] | None = None
    layout: Layout
    length = capacity = 0
    has_window = False
    _first_held = 0
    _keys: Tensor | None
    _values: Tensor | None

    @property
    def keys(self) -> Tensor | None:
        self._leave_panels()
        return self._keys

    @keys.setter
    def keys(self, keys: Tensor | None) -> None:
        self._leave_panels()
        self._keys = keys

    @property
    def values(self) -> Tensor | None:
        self._leave_panels()
        return self._values

    @values.setter
    def values(self, values: Tensor | None) -> None:
        self._leave_panels()
        self._values = values

    def get_seq_length(self) -> int:
        return self.length if self.buffers else int(super().get_seq_length())

    def rows_for(self, past: int, new_tokens: int) -> list[tuple[np.ndarray, ...]]:
        """The buffers of each row of the batch."""
        return [(*row, _FROM_THE_START) if self.has_window else row for row in zip(*self.buffers or (), strict=True)]

    def grow_to(self, length: int) -> None:
        self.length = length

    def enter_panels(self, source: DynamicLayer, layout: Layout, capacity: int) -> None:
        """Take the tokens of `source`, which may be this layer, into new panels."""
        batch, heads, size, dtype = layout
        length = source.get_seq_length()
        keys = torch.empty(batch, heads, capacity // PAGE_TOKENS, size, PAGE_TOKENS, dtype=dtype)
        values = torch.empty(batch, heads, panels_in(size), capacity, PANEL, dtype=dtype)
        first = length - source.keys.shape[2] if length else 0  # A sliding layer holds only its last tokens.
        if length:
            paged = pad(source.keys, (0, 0, first % PAGE_TOKENS, -length % PAGE_TOKENS)).unflatten(2, (-1, PAGE_TOKENS))
            keys[:, :, first // PAGE_TOKENS : pages_in(length)] = paged.transpose(3, 4)
            panels = pad(source.values, (0, -size % PANEL)).unflatten(3, (-1, PANEL))
            values[:, :, :, first:length] = panels.transpose(2, 3)
        self._keys = self._values = None
        self.buffers, self.layout = (keys.view(torch.uint8).numpy(), values.view(torch.uint8).numpy()), layout
        self._first_held, self.capacity, self.device, self.is_initialized = first, capacity, keys.device, True
        self.grow_to(length)

    def _first_kept(self) -> int:
        return self._first_held

    def _leave_panels(self) -> None:
        if self.buffers is None:
            return
        (*_, size, dtype), first = self.layout, self._first_kept()
        keys, values = (torch.from_numpy(buffer).view(dtype) for buffer in self.buffers)
        pages = keys[:, :, first // PAGE_TOKENS : pages_in(self.length)].transpose(3, 4).flatten(2, 3)
        self._keys = pages.narrow(2, first % PAGE_TOKENS, self.length - first).contiguous()
        self._values = values[:, :, :, first : self.length].transpose(2, 3).flatten(3)[..., :size].contiguous()
        self.buffers = None


class SlidingPanelLayer(PanelLayer, DynamicSlidingWindowLayer):
    def grow_to(self, length: int) -> None:
        self.length = self.cumulative_length = length

    def _first_kept(self) -> int:
        return max(self._first_held, 0 if self.record_past else self.length + 1 - self.sliding_window)


_PANEL_TYPES = (PanelLayer, SlidingPanelLayer)


def native_layers(
    cache: Any, mixers: Sequence[Any], batch: int, dtype: torch.dtype, new_tokens: int
) -> list[PanelLayer | RecurrentLayer] | None:
    """The layers of the mixers that have a state, ready for `new_tokens`. None if it is no plain cache that fits."""
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    if not cache.layers and all(isinstance(one, Attention) and one.keys_from is None for one in mixers):
        cache.layers.extend(DynamicLayer() for _ in mixers)
    layers, past = cache.layers, int(cache.get_seq_length())

    def layout(mixer: Attention) -> Layout:
        return batch, mixer.num_kv_heads, mixer.head_dim, dtype

    def fits(layer: Any, mixer: Any) -> bool:
        if not isinstance(mixer, Attention):
            return RecurrentLayer.can_take(layer, mixer, batch, past)
        return _fits(layer, layout(mixer), past, mixer.window) if mixer.keys_from is None else type(layer) is DummyLayer

    if len(layers) != len(mixers) or not all(map(fits, layers, mixers)):
        return None
    for index, (source, mixer) in enumerate(zip(layers, mixers, strict=True)):
        if not isinstance(mixer, Attention):
            RecurrentLayer.taking(source, mixer, batch, dtype)
        elif mixer.keys_from is None:
            layer = layers[index] = source if type(source) in _PANEL_TYPES else _empty_like(source)
            if not layer.buffers or past + new_tokens > layer.capacity:
                layer.enter_panels(source, layout(mixer), capacity_for(past, new_tokens))
                layer.has_window = bool(mixer.window)
    return [layer for layer in layers if type(layer) is not DummyLayer]


def _empty_like(source: DynamicLayer) -> PanelLayer:
    if not source.is_sliding:
        return PanelLayer()
    layer = SlidingPanelLayer(source.sliding_window)
    layer.record_past = source.record_past
    return layer


def _fits(layer: Any, layout: Layout, past: int, window: int | None) -> bool:
    if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer, *_PANEL_TYPES) or layer.get_seq_length() != past:
        return False
    if layer.is_sliding and layer.sliding_window != window:
        return False
    if isinstance(layer, PanelLayer) and layer.buffers:
        return layer.layout == layout
    if not past:
        return True
    (batch, heads, size, dtype), held = layout, layer.keys.shape[2]
    expected = (batch, heads, held, size), dtype, "cpu"
    return min(past, (window or past + 1) - 1) <= held <= past and all(
        (part.shape, part.dtype, part.device.type) == expected for part in (layer.keys, layer.values)
    )
