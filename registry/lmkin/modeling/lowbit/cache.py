"""transformers' dynamic cache, held in the layout that native attention reads, and growing in place."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from lmkin.architecture import Attention
from lmkin.engine.pages import PAGE_TOKENS, PANEL, capacity_for, pages_in, panels_in

Layout = tuple[int, int, int, torch.dtype]
"""Batch, key/value heads, head size, dtype."""


class PanelLayer(DynamicLayer):
    """Any use of `keys` or `values` turns the panels back into ordinary tensors, so all other code works unchanged."""

    buffers: tuple[Any, Any] | None = None
    layout: Layout
    length = capacity = 0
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


def panel_layers(
    cache: Any, attentions: Collection[Attention], batch: int, dtype: torch.dtype, new_tokens: int
) -> list[PanelLayer] | None:
    """The cache's layers, in panels with room for `new_tokens`. None if it is not a plain dynamic cache that fits."""
    if type(cache) is not DynamicCache or cache.offloading or len(cache.layers) not in (0, len(attentions)):
        return None
    layers, past = cache.layers, cache.get_seq_length()
    layouts = [(batch, one.num_kv_heads, one.head_dim, dtype) for one in attentions]
    capacity = getattr(layers[0], "capacity", 0) if layers else 0
    if past + new_tokens <= capacity and all(
        type(layer) in _PANEL_TYPES
        and layer.buffers
        and (layer.length, layer.capacity, layer.layout) == (past, capacity, layout)
        for layer, layout in zip(layers, layouts, strict=True)
    ):
        return layers
    if not all(
        _fits(layer, layout, past, one.window) for layer, layout, one in zip(layers, layouts, attentions, strict=False)
    ):
        return None
    layers.extend(DynamicLayer() for _ in range(len(attentions) - len(layers)))
    for index, source in enumerate(layers):
        layer = source if type(source) in _PANEL_TYPES else _empty_like(source)
        layer.enter_panels(source, layouts[index], capacity_for(past, new_tokens))
        layers[index] = layer
    return layers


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
