"""transformers' dynamic cache, held in the layout that native attention reads, and growing in place."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from lmkin.weights.block_formats import BLOCK, blocks_in

CACHE_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # In the order of CacheType in csrc/lowbit.h.
_SPARE_TOKENS = 256

Layout = tuple[int, int, int, torch.dtype]
"""Batch, key/value heads, head size, dtype."""


class PanelLayer(DynamicLayer):
    """Any use of `keys` or `values` turns the panels back into ordinary tensors, so all other code works unchanged."""

    buffers: tuple[Any, Any] | None = None
    layout: Layout
    length = capacity = 0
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

    def enter_panels(self, source: DynamicLayer, layout: Layout, capacity: int) -> None:
        """Take the tokens of `source`, which may be this layer, into new panels."""
        batch, heads, size, dtype = self.layout = layout
        length = source.get_seq_length()
        keys = torch.empty(batch, heads, capacity // BLOCK, size, BLOCK, dtype=dtype)
        values = torch.empty(batch, heads, blocks_in(size), capacity, BLOCK, dtype=dtype)
        if length:
            pad = torch.nn.functional.pad
            paged = pad(source.keys, (0, 0, 0, -length % BLOCK)).unflatten(2, (-1, BLOCK))
            keys[:, :, : blocks_in(length)] = paged.transpose(3, 4)
            values[:, :, :, :length] = pad(source.values, (0, -size % BLOCK)).unflatten(3, (-1, BLOCK)).transpose(2, 3)
        self._keys = self._values = None
        self.buffers = keys.view(torch.uint8).numpy(), values.view(torch.uint8).numpy()
        self.length, self.capacity, self.device, self.is_initialized = length, capacity, keys.device, True

    def _leave_panels(self) -> None:
        if self.buffers is None:
            return
        *_, size, dtype = self.layout
        keys, values = (torch.from_numpy(buffer).view(dtype) for buffer in self.buffers)
        self._keys = (
            keys[:, :, : blocks_in(self.length)].transpose(3, 4).flatten(2, 3)[:, :, : self.length].contiguous()
        )
        self._values = values[:, :, :, : self.length].transpose(2, 3).flatten(3)[..., :size].contiguous()
        self.buffers = None


def panel_layers(cache: Any, count: int, layout: Layout, new_tokens: int) -> list[PanelLayer] | None:
    """The cache's layers, in panels with room for `new_tokens`. None if it is not a plain dynamic cache that fits."""
    if type(cache) is not DynamicCache or cache.offloading or len(cache.layers) not in (0, count):
        return None
    layers, past = cache.layers, cache.get_seq_length()
    capacity = getattr(layers[0], "capacity", 0) if layers else 0
    if past + new_tokens <= capacity and all(
        type(layer) is PanelLayer
        and layer.buffers
        and (layer.length, layer.capacity, layer.layout) == (past, capacity, layout)
        for layer in layers
    ):
        return layers
    if not all(type(layer) in (DynamicLayer, PanelLayer) and _fits(layer, layout, past) for layer in layers):
        return None
    capacity = blocks_in(past + new_tokens + max(_SPARE_TOKENS, past // 2)) * BLOCK
    layers.extend(DynamicLayer() for _ in range(count - len(layers)))
    for index, source in enumerate(layers):
        layer = source if type(source) is PanelLayer else PanelLayer()
        layer.enter_panels(source, layout, capacity)
        layers[index] = layer
    return layers


def _fits(layer: DynamicLayer, layout: Layout, past: int) -> bool:
    if layer.get_seq_length() != past:
        return False
    if isinstance(layer, PanelLayer) and layer.buffers:
        return layer.layout == layout
    batch, heads, size, dtype = layout
    expected = (batch, heads, past, size), dtype, "cpu"
    return not past or all(
        (part.shape, part.dtype, part.device.type) == expected for part in (layer.keys, layer.values)
    )
