"""One block of the shared decoder, with its layers under the vendor's names."""

from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lmkin.architecture import Architecture
from lmkin.compat.transformers import eager_attention_forward
from lmkin.errors import PluginError
from lmkin.modeling.config import DecoderConfig
from lmkin.modeling.layers import PackedLinear, RMSNorm
from lmkin.modeling.positions import Rotation


def place(root: nn.Module, path: str, module: nn.Module) -> attrgetter:
    """Put `module` at a dotted path. It is looked up anew at each use, since peft and quantisers replace modules."""
    parent = root
    *parents, name = path.split(".")
    for step in parents:
        if not hasattr(parent, step):
            parent.add_module(step, nn.Module())
        parent = getattr(parent, step)
    parent.add_module(name, module)
    return attrgetter(path)


def common_parent(*paths: str) -> str:
    parents = {path.partition(".")[0] for path in paths}
    if len(parents) != 1 or not all("." in path for path in paths):
        raise PluginError(f"The shared decoder needs these modules under one parent: {', '.join(paths)}")
    return parents.pop()


def below_parent(path: str) -> str:
    return path.partition(".")[2]


def _place_linear(parent: nn.Module, path: str, architecture: Architecture) -> attrgetter:
    layer = next(layer for layer in architecture.block_layers() if layer.path == path)
    rows, columns, bias, bits = layer.rows, layer.columns or 0, layer.bias, architecture.packed_bits
    linear = PackedLinear(columns, rows, bias, bits) if bits else nn.Linear(columns, rows, bias)
    return place(parent, below_parent(path), linear)


class DecoderAttention(nn.Module):
    def __init__(self, config: DecoderConfig, architecture: Architecture, layer_idx: int) -> None:
        super().__init__()
        # transformers' attention functions read these four.
        self.config = config
        self.layer_idx = layer_idx
        self.is_causal = True
        self.num_key_value_groups = architecture.num_heads // architecture.num_kv_heads
        self.head_dim = architecture.head_dim
        self.head_counts = (architecture.num_heads, architecture.num_kv_heads, architecture.num_kv_heads)
        self.dropout = architecture.attention_dropout
        self._qkv = [_place_linear(self, path, architecture) for path in architecture.names.qkv]
        self._out = _place_linear(self, architecture.names.attention_out, architecture)

    def forward(
        self,
        hidden: torch.Tensor,
        mask: torch.Tensor | None,
        rotation: Rotation | None,
        cache: Cache | None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        heads = [linear(self)(hidden).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for linear in self._qkv]
        query, key, value = heads if len(heads) == 3 else heads[0].split(self.head_counts, dim=1)
        if rotation is not None:
            query, key = rotation.apply(query), rotation.apply(key)
            if rotation.query_scale is not None:
                query = query * rotation.query_scale
            # Under autocast, float32 angles widen the two that were turned.
            query, key = query.to(value.dtype), key.to(value.dtype)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        dropout = self.dropout if self.training else 0.0
        output, weights = attend(self, query, key, value, mask, dropout=dropout, scaling=self.head_dim**-0.5, **kwargs)
        return self._out(self)(output.flatten(2)), weights


class DecoderMLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self._gate_up = [_place_linear(self, path, architecture) for path in architecture.names.gate_up]
        self._down = _place_linear(self, architecture.names.down, architecture)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = [linear(self)(hidden) for linear in self._gate_up]
        gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
        output: torch.Tensor = self._down(self)(functional.silu(gate) * up)
        return output


class DecoderBlock(GradientCheckpointingLayer):
    def __init__(self, config: DecoderConfig, architecture: Architecture, layer_idx: int) -> None:
        super().__init__()
        names, size, eps = architecture.names, architecture.hidden_size, architecture.norm_eps
        attention = DecoderAttention(config, architecture, layer_idx)
        self._attention_norm = place(self, names.attention_norm, RMSNorm(size, eps))
        self._attention = place(self, common_parent(*names.qkv, names.attention_out), attention)
        self._mlp_norm = place(self, names.mlp_norm, RMSNorm(size, eps))
        self._mlp = place(self, common_parent(*names.gate_up, names.down), DecoderMLP(architecture))

    def forward(
        self,
        hidden: torch.Tensor,
        mask: torch.Tensor | None = None,
        rotation: Rotation | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        attended, _ = self._attention(self)(self._attention_norm(self)(hidden), mask, rotation, cache, **kwargs)
        hidden = hidden + attended
        return hidden + self._mlp(self)(self._mlp_norm(self)(hidden))
