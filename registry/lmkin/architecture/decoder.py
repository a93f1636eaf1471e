"""`Architecture`: a decoder's sizes, its layers by role, and the features that it uses."""

import math
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from lmkin.architecture.names import ModuleNames
from lmkin.architecture.positions import Alibi, Rotary
from lmkin.errors import CheckpointError

ACTIVATIONS = ("silu", "gelu_tanh", "gelu")
TRAINING_ONLY = ("attention_dropout", "embedding_dropout", "residual_dropout", "z_loss_weight")
"""The features that a back end for inference can ignore."""
_NUMBERS = (
    *TRAINING_ONLY,
    *("norm_eps", "embedding_scale", "residual_scale", "logit_scale"),
    *("attention_softcap", "logit_softcap"),
)


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A softmax over the router's outputs weighs the `chosen` likeliest of `count` MLPs, each `mlp_size` wide."""

    count: int
    chosen: int
    renormalized: bool = True
    """The chosen weights are scaled to add up to 1."""


@dataclass(frozen=True)
class Layer:
    """A module that has a weight: a norm if it has no `columns`, else a matrix `[rows, columns]`."""

    path: str
    roles: Mapping[str, int]
    """How many rows each of its roles has, in order. A fused layer has several. Expert 3's up is `up.3`."""
    columns: int | None = None
    bias: bool = False
    groups: int = 1
    """The rows come in this many groups, each of which holds its share of every role."""

    @property
    def rows(self) -> int:
        return sum(self.roles.values())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        weight = (self.rows,) if self.columns is None else (self.rows, self.columns)
        return {"weight": weight, "bias": (self.rows,)} if self.bias else {"weight": weight}

    def row_numbers(self) -> dict[str, Any]:
        """For each role, its rows as an array."""
        import numpy as np

        ends = np.cumsum(list(self.roles.values()))[:-1] // self.groups
        parts = np.split(np.arange(self.rows).reshape(self.groups, -1), ends, axis=1)
        return {role: part.flatten() for role, part in zip(self.roles, parts, strict=True)}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A causal decoder of pre-norm blocks. With every option at its default, it is a Llama."""

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_size: int
    norm_eps: float
    max_positions: int
    positions: Rotary | Alibi
    names: ModuleNames = field(default_factory=ModuleNames)

    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False

    layer_norm: bool = False
    """Norms subtract the mean and have a bias. Otherwise they are RMS norms."""
    offset_norms: bool = False
    """Norms multiply by 1 + their stored weight."""
    qk_norms: bool = False
    """Each head of q and of k is normed before it is turned."""
    post_norms: bool = False
    """The outputs of attention and of the MLP are normed before they join the residual."""

    grouped_qkv: bool = False
    """The fused layer holds, for each key/value head in turn, its query heads, its key and its value."""
    attention_scale: float | None = None
    """Multiplies the scores, instead of `head_dim ** -0.5`."""
    attention_softcap: float = 0.0
    """Scaled scores become `cap * tanh(score / cap)`."""
    windows: tuple[int | None, ...] = ()
    """For each block, how many of the latest tokens a query sees, itself included. `None` is all."""
    window_positions: Rotary | None = None
    """For the blocks that have a window, if theirs differ."""

    activation: str = "silu"
    ungated_mlp: bool = False
    """The MLP is `down(activation(up(x)))`."""
    experts: Experts | None = None

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Multiplies the outputs of attention and of the MLP as they join the residual."""
    logit_scale: float = 1.0
    """Multiplies the head's input."""
    logit_softcap: float = 0.0
    tied_head: bool = False
    normalized_head: bool = False
    """Each row of the head is divided by its L2 norm before use. The stored rows are not normalised."""

    packed_bits: int | None = None
    """4 or 8: the blocks' linear weights are stored as int8 `[out, in * bits / 8]`, two's complement, high nibble
    first, each with a `weight_scale` `[out]` beside it. A weight is its integer times its row's scale."""
    attention_dropout: float = 0.0
    embedding_dropout: float = 0.0
    residual_dropout: float = 0.0
    """On the outputs of attention and of the MLP, before they join the residual."""
    z_loss_weight: float = 0.0
    """The loss gains this times the mean squared largest logit."""

    def __post_init__(self) -> None:
        numbers = {name: getattr(self, name) for name in _NUMBERS}
        for rotary in self._rotaries():
            numbers |= {"rotary base": rotary.base, "rotary scaling": rotary.position_divisor}
            if rotary.dims not in range(2, self.head_dim + 1, 2):
                raise CheckpointError(f"Rotary pairs cannot cover {rotary.dims} of a head's {self.head_dim} dims.")
            if rotary.long_rope and {len(rotary.long_rope.short), len(rotary.long_rope.long)} != {rotary.dims // 2}:
                raise CheckpointError(f"Long-rope needs two factors for each of {rotary.dims // 2} pairs.")
        for name, value in numbers.items():
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise CheckpointError(f"config.json gives {value!r} for the {name}, which must be a number from 0 up.")
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(f"{self.num_heads} heads cannot share {self.num_kv_heads} key/value heads evenly.")
        if self.packed_bits not in (None, 4, 8):
            raise CheckpointError(f"Weights packed in {self.packed_bits} bits are not supported, only in 4 or 8.")
        if self.activation not in ACTIVATIONS:
            raise CheckpointError(f"The activation {self.activation!r} is none of {', '.join(ACTIVATIONS)}.")
        if len(self.windows) not in (0, self.num_layers):
            raise CheckpointError(f"{len(self.windows)} attention windows do not fit {self.num_layers} layers.")
        if self.experts and not 0 < self.experts.chosen <= self.experts.count:
            raise CheckpointError(f"A token cannot choose {self.experts.chosen} of {self.experts.count} experts.")

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """How many rows q, k and v have."""
        return self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim, self.num_kv_heads * self.head_dim

    def window(self, block: int) -> int | None:
        return self.windows[block] if self.windows else None

    def positions_in(self, block: int) -> Rotary | Alibi:
        return (self.window(block) and self.window_positions) or self.positions

    def outer_layers(self) -> list[Layer]:
        """The embedding, the final norm and the head."""
        names, hidden = self.names, self.hidden_size
        return [
            Layer(names.embedding, {"embedding": self.vocab_size}, hidden),
            self._norm("final_norm", hidden),
            Layer(names.head, {"head": self.vocab_size}, hidden, self.head_bias),
        ]

    def block_layers(self) -> list[Layer]:
        """The layers of one block, with their paths within it."""
        names, hidden = self.names, self.hidden_size
        groups = self.num_kv_heads if self.grouped_qkv else 1
        return [
            self._norm("attention_norm", hidden),
            *self._inputs(names.qkv, dict(zip("qkv", self.qkv_sizes, strict=True)), self.qkv_bias, groups),
            *(self._norm(role, self.head_dim) for role in ("q_norm", "k_norm") if self.qk_norms),
            Layer(names.attention_out, {"out": hidden}, self.qkv_sizes[0], self.out_bias),
            *(self._norm(role, hidden) for role in ("attention_post_norm", "mlp_post_norm") if self.post_norms),
            self._norm("mlp_norm", hidden),
            *(self._expert_layers(self.experts.count) if self.experts else self._mlp(names.gate_up, names.down, "")),
        ]

    def block_shapes(self) -> dict[str, tuple[int, int]]:
        """`[out, in]` of each linear layer in a block, by its path within the block."""
        return {layer.path: (layer.rows, layer.columns) for layer in self.block_layers() if layer.columns}

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """The same for every linear layer, the head included, by the name of its weight."""
        shapes = self.block_shapes()
        return {f"{self.names.head}.weight": (self.vocab_size, self.hidden_size)} | {
            f"{self.names.blocks}.{index}.{path}.weight": shape
            for index in range(self.num_layers)
            for path, shape in shapes.items()
        }

    def parameter_count(self) -> int:
        outer = self.outer_layers()[: -1 if self.tied_head else None]
        counts = [
            sum(math.prod(shape) for layer in layers for shape in layer.shapes.values())
            for layers in (outer, self.block_layers())
        ]
        return counts[0] + self.num_layers * counts[1]

    def features(self) -> set[str]:
        """What it has beyond a plain Llama: each field that is not at its default, and what follows from the sizes."""
        found = _changed_fields(self).union(*map(_changed_fields, self._rotaries())) - {"base"}
        derived = {
            "alibi": isinstance(self.positions, Alibi),
            "partial_rotary": any(rotary.dims < self.head_dim for rotary in self._rotaries()),
            "own_head_dim": self.num_heads * self.head_dim != self.hidden_size,
        }
        return found | {name for name, holds in derived.items() if holds}

    def unimplemented(self, implemented: Collection[str]) -> str:
        """The features that a back end lacks, for its refusal. So a new field is refused, and never ignored."""
        return ", ".join(sorted(self.features().difference(implemented)))

    def _rotaries(self) -> list[Rotary]:
        return [scheme for scheme in (self.positions, self.window_positions) if isinstance(scheme, Rotary)]

    def _norm(self, role: str, size: int) -> Layer:
        return Layer(getattr(self.names, role), {role: size}, bias=self.layer_norm)

    def _inputs(self, paths: tuple[str, ...], roles: dict[str, int], bias: bool, groups: int = 1) -> list[Layer]:
        if len(paths) == 1:
            return [Layer(paths[0], roles, self.hidden_size, bias, groups)]
        pairs = zip(paths, roles.items(), strict=True)
        return [Layer(path, {role: rows}, self.hidden_size, bias) for path, (role, rows) in pairs]

    def _mlp(self, gate_up: tuple[str, ...], down: str, suffix: str) -> list[Layer]:
        roles = {role + suffix: self.mlp_size for role in (("up",) if self.ungated_mlp else ("gate", "up"))}
        return [
            *self._inputs(gate_up[-len(roles) :], roles, self.mlp_bias),
            Layer(down, {"down" + suffix: self.hidden_size}, self.mlp_size, self.mlp_bias),
        ]

    def _expert_layers(self, count: int) -> list[Layer]:
        names = self.names
        layers = [Layer(names.router, {"router": count}, self.hidden_size)]
        if names.stacked_experts:
            return layers + [
                Layer(
                    layer.path,
                    {f"{role}.{expert}": rows for expert in range(count) for role, rows in layer.roles.items()},
                    layer.columns,
                    layer.bias,
                )
                for layer in self._mlp(names.expert_gate_up, names.expert_down, "")
            ]
        for expert in range(count):
            *gate_up, down = (f"{names.experts}.{expert}.{path}" for path in (*names.expert_gate_up, names.expert_down))
            layers += self._mlp(tuple(gate_up), down, f".{expert}")
        return layers


def _changed_fields(record: Any) -> set[str]:
    optional = (one for one in fields(record) if one.default is not MISSING)
    return {one.name for one in optional if getattr(record, one.name) != one.default}
