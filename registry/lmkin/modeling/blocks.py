"""One block of the shared decoder, with its layers under the vendor's names."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from lmkin.architecture import Architecture, Attention, Layer, Mixture, Mlp, Part
from lmkin.compat.transformers import attention_implementation, eager_attention_forward
from lmkin.errors import PluginError
from lmkin.modeling.config import DecoderConfig
from lmkin.modeling.layers import OffsetRMSNorm, RMSNorm
from lmkin.modeling.lowbit.layers import LowBitLinear
from lmkin.modeling.positions import Rotation

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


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


def make_norm(architecture: Architecture, size: int) -> nn.Module:
    if architecture.layer_norm:
        return nn.LayerNorm(size, architecture.norm_eps)
    return (OffsetRMSNorm if architecture.offset_norms else RMSNorm)(size, architecture.norm_eps)


def _place_layers(
    parent: nn.Module, prefix: str, architecture: Architecture, layers: Iterable[Layer]
) -> list[attrgetter]:
    """Make these layers of a block under `parent`, whose own path in the block is `prefix`."""
    placed = []
    for layer in layers:
        module: nn.Module
        if layer.columns is None:
            module = make_norm(architecture, layer.rows)
        elif architecture.packed_bits:
            module = LowBitLinear.row_scaled(layer.columns, layer.rows, layer.bias, architecture.packed_bits)
        else:
            module = nn.Linear(layer.columns, layer.rows, layer.bias)
        placed.append(place(parent, layer.path.removeprefix(f"{prefix}."), module))
    return placed


class DecoderAttention(nn.Module):
    def __init__(
        self, config: DecoderConfig, architecture: Architecture, part: Attention, layer_idx: int, path: str
    ) -> None:
        super().__init__()
        # transformers' attention functions read these four.
        self.config = config
        self.layer_idx = layer_idx
        self.is_causal = True
        self.num_key_value_groups = part.num_heads // part.num_kv_heads
        self.head_dim = part.head_dim
        self.head_counts = (part.num_heads, part.num_kv_heads, part.num_kv_heads)
        self.is_grouped = part.grouped_qkv
        self.dropout = part.attention_dropout
        self.options: dict[str, Any] = {"scaling": part.score_scale}
        if part.attention_softcap:
            self.options["softcap"] = part.attention_softcap
        if part.window:
            self.options["sliding_window"] = part.window
        *inputs, out = architecture.part_layers(part)
        self._qkv = _place_layers(self, path, architecture, (layer for layer in inputs if layer.columns))
        self._norms = _place_layers(self, path, architecture, (layer for layer in inputs if not layer.columns))
        (self._out,) = _place_layers(self, path, architecture, [out])

    def _project(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        """Queries, keys and values, each `[batch, heads, length, head_dim]`."""
        parts = [linear(self)(hidden).unflatten(-1, (-1, self.head_dim)) for linear in self._qkv]
        if len(parts) == 1 and self.is_grouped:
            groups = parts[0].unflatten(2, (self.head_counts[1], -1))
            parts = [part.flatten(2, 3) for part in groups.split((self.num_key_value_groups, 1, 1), dim=3)]
        elif len(parts) == 1:
            parts = list(parts[0].split(self.head_counts, dim=2))
        for index, norm in enumerate(self._norms):
            parts[index] = norm(self)(parts[index])
        return [part.transpose(1, 2) for part in parts]

    def forward(
        self,
        hidden: torch.Tensor,
        mask: torch.Tensor | None,
        rotation: Rotation | None,
        cache: Cache | None,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        query, key, value = self._project(hidden)
        if rotation is not None:
            query, key = rotation.apply(query), rotation.apply(key)
            if rotation.query_scale is not None:
                query = query * rotation.query_scale
        # Under autocast, float32 angles and norms widen these two.
        query, key = query.to(value.dtype), key.to(value.dtype)
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx, kwargs=kwargs)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(attention_implementation(self.config), eager_attention_forward)
        dropout = self.dropout if self.training else 0.0
        output, weights = attend(self, query, key, value, mask, dropout=dropout, **self.options, **kwargs)
        return self._out(self)(output.flatten(2)), weights


class DecoderMLP(nn.Module):
    def __init__(self, architecture: Architecture, part: Mlp, layers: Iterable[Layer], path: str) -> None:
        super().__init__()
        self.activation, self.is_gated = _ACTIVATIONS[part.activation], not part.ungated_mlp
        *self._gate_up, self._down = _place_layers(self, path, architecture, layers)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = [linear(self)(hidden) for linear in self._gate_up]
        if self.is_gated:
            gate, up = parts if len(parts) == 2 else parts[0].chunk(2, dim=-1)
            inner = self.activation(gate) * up
        else:
            inner = self.activation(parts[0])
        output: torch.Tensor = self._down(self)(inner)
        return output


class DecoderExperts(nn.Module):
    def __init__(self, architecture: Architecture, part: Mixture, path: str) -> None:
        super().__init__()
        self.routing, names = part.experts, architecture.names
        (self._router,) = _place_layers(self, path, architecture, architecture.part_layers(part)[:1])
        layers = part.mlp.layers_at(names.expert_gate_up, names.expert_down, architecture.hidden_size)
        mlps = (DecoderMLP(architecture, part.mlp, layers, "") for _ in range(part.experts.count))
        self._experts = place(self, below_parent(names.experts), nn.ModuleList(mlps))

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        tokens = hidden.flatten(0, 1)
        weights, chosen = self._router(self)(tokens).float().softmax(-1).topk(self.routing.chosen)
        if self.routing.renormalized:
            weights = weights / weights.sum(-1, keepdim=True)
        output = torch.zeros_like(tokens)
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            weighed = self._experts(self)[expert](tokens[rows]) * weights[rows, places, None]
            output.index_add_(0, rows, weighed.to(output.dtype))
        return output.view_as(hidden)


class DecoderBlock(GradientCheckpointingLayer):
    def __init__(self, config: DecoderConfig, architecture: Architecture, layer_idx: int) -> None:
        super().__init__()
        self.residual_scale, self.dropout = architecture.residual_scale, architecture.residual_dropout

        def place_norm(role: str) -> attrgetter:
            return _place_layers(self, "", architecture, [architecture.norm(role, architecture.hidden_size)])[0]

        def place_part(part: Part) -> attrgetter:
            layers = architecture.part_layers(part)
            path = common_parent(*(layer.path for layer in layers))
            if isinstance(part, Attention):
                return place(self, path, DecoderAttention(config, architecture, part, layer_idx, path))
            if isinstance(part, Mixture):
                return place(self, path, DecoderExperts(architecture, part, path))
            assert isinstance(part, Mlp)  # `Decoder` has refused any other.
            return place(self, path, DecoderMLP(architecture, part, layers, path))

        parts = architecture.blocks[layer_idx].parts
        (self._attention_norm, self._attention), (self._mlp_norm, self._mlp) = (
            (place_norm(str(before)), place_part(part)) for before, part, _ in parts
        )
        self._post_norms = [place_norm(after) for *_, after in parts if after]

    def _join(self, residual: torch.Tensor, branch: torch.Tensor, index: int) -> torch.Tensor:
        if self._post_norms:
            branch = self._post_norms[index](self)(branch)
        if self.dropout:
            branch = functional.dropout(branch, self.dropout, self.training)
        return residual.add(branch, alpha=self.residual_scale)

    def forward(
        self,
        hidden: torch.Tensor,
        mask: torch.Tensor | None = None,
        rotation: Rotation | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        attended, _ = self._attention(self)(self._attention_norm(self)(hidden), mask, rotation, cache, **kwargs)
        hidden = self._join(hidden, attended, 0)
        return self._join(hidden, self._mlp(self)(self._mlp_norm(self)(hidden)), 1)
