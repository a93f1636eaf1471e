"""A block and its parts. Each part knows its layers by role, and the features that it uses."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import MISSING, dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from lmkin.architecture.layers import Layer
from lmkin.architecture.positions import Alibi, Rotary
from lmkin.errors import CheckpointError

if TYPE_CHECKING:
    from lmkin.architecture.decoder import Architecture

ACTIVATIONS = ("silu", "gelu_tanh", "gelu")


class Part(ABC):
    """A mixer or a feed-forward, as a frozen dataclass. Its fields that have a default are features."""

    kind: ClassVar[str]

    @abstractmethod
    def layers(self, network: Architecture) -> list[Layer]:
        """With their paths within the block."""

    def features(self, network: Architecture) -> set[str]:
        inner = (value.features(network) for value in vars(self).values() if isinstance(value, Part))
        return changed_fields(self).union({self.kind} - {Attention.kind, Mlp.kind}, *inner)


class Mixer(Part):
    """The part through which a token learns of earlier ones. So it has a state."""

    @abstractmethod
    def state_size(self, length: int) -> int:
        """How many numbers its state holds, at most, after `length` tokens."""


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    kind = "attention"

    num_heads: int
    num_kv_heads: int
    head_dim: int
    positions: Rotary | Alibi
    window: int | None = None
    """How many of the latest tokens a query sees, itself included. `None` is all."""
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norms: bool = False
    """Each head of q and of k is normed before it is turned."""
    grouped_qkv: bool = False
    """The fused layer holds, for each key/value head in turn, its query heads, its key and its value."""
    attention_scale: float | None = None
    """Multiplies the scores, instead of `head_dim ** -0.5`."""
    attention_softcap: float = 0.0
    """Scaled scores become `cap * tanh(score / cap)`."""
    attention_dropout: float = 0.0

    def __post_init__(self) -> None:
        check_numbers(attention_softcap=self.attention_softcap, attention_dropout=self.attention_dropout)
        if rotary := self.rotary:
            check_numbers(**{"rotary base": rotary.base, "rotary scaling": rotary.position_divisor})
            if rotary.dims not in range(2, self.head_dim + 1, 2):
                raise CheckpointError(f"Rotary pairs cannot cover {rotary.dims} of a head's {self.head_dim} dims.")
            if rotary.long_rope and {len(rotary.long_rope.short), len(rotary.long_rope.long)} != {rotary.dims // 2}:
                raise CheckpointError(f"Long-rope needs two factors for each of {rotary.dims // 2} pairs.")
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(f"{self.num_heads} heads cannot share {self.num_kv_heads} key/value heads evenly.")

    @property
    def rotary(self) -> Rotary | None:
        return self.positions if isinstance(self.positions, Rotary) else None

    @property
    def slopes(self) -> list[float] | None:
        return self.positions.slopes(self.num_heads) if isinstance(self.positions, Alibi) else None

    @property
    def score_scale(self) -> float:
        return float(self.head_dim**-0.5 if self.attention_scale is None else self.attention_scale)

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """How many rows q, k and v have."""
        return self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim, self.num_kv_heads * self.head_dim

    def state_size(self, length: int) -> int:
        return 2 * self.num_kv_heads * self.head_dim * length

    def layers(self, network: Architecture) -> list[Layer]:
        names, hidden, rows = network.names, network.hidden_size, dict(zip("qkv", self.qkv_sizes, strict=True))
        return [
            *_inputs(names.qkv, rows, hidden, self.qkv_bias, self.num_kv_heads if self.grouped_qkv else 1),
            *(network.norm(role, self.head_dim) for role in ("q_norm", "k_norm") if self.qk_norms),
            Layer(names.attention_out, {"out": hidden}, rows["q"], self.out_bias),
        ]

    def features(self, network: Architecture) -> set[str]:
        derived = {
            "windows": self.window,
            "alibi": isinstance(self.positions, Alibi),
            "partial_rotary": self.rotary and self.rotary.dims < self.head_dim,
            "own_head_dim": self.num_heads * self.head_dim != network.hidden_size,
        }
        found = (super().features(network) | changed_fields(self.positions)) - {"window", "base"}
        return found | {name for name, holds in derived.items() if holds}


@dataclass(frozen=True, kw_only=True)
class Mlp(Part):
    kind = "mlp"

    mlp_size: int
    mlp_bias: bool = False
    activation: str = "silu"
    ungated_mlp: bool = False
    """It is `down(activation(up(x)))`."""

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise CheckpointError(f"The activation {self.activation!r} is none of {', '.join(ACTIVATIONS)}.")

    def layers(self, network: Architecture) -> list[Layer]:
        return self.layers_at(network.names.gate_up, network.names.down, network.hidden_size)

    def layers_at(self, gate_up: tuple[str, ...], down: str, hidden: int) -> list[Layer]:
        roles = dict.fromkeys(("up",) if self.ungated_mlp else ("gate", "up"), self.mlp_size)
        return [
            *_inputs(gate_up[-len(roles) :], roles, hidden, self.mlp_bias),
            Layer(down, {"down": hidden}, self.mlp_size, self.mlp_bias),
        ]


@dataclass(frozen=True, kw_only=True)
class Experts:
    """A softmax over the router's outputs weighs the `chosen` likeliest of `count` MLPs."""

    count: int
    chosen: int
    renormalized: bool = True
    """The chosen weights are scaled to add up to 1."""


@dataclass(frozen=True, kw_only=True)
class Mixture(Part):
    kind = "experts"

    experts: Experts
    mlp: Mlp
    """What each expert is."""

    def __post_init__(self) -> None:
        if not 0 < self.experts.chosen <= self.experts.count:
            raise CheckpointError(f"A token cannot choose {self.experts.chosen} of {self.experts.count} experts.")

    def layers(self, network: Architecture) -> list[Layer]:
        names, numbers = network.names, range(self.experts.count)
        router = Layer(names.router, {"router": len(numbers)}, network.hidden_size, in_mixture=True)
        plain = self.mlp.layers_at(names.expert_gate_up, names.expert_down, network.hidden_size)

        def holding(experts: Any, layer: Layer, path: str) -> Layer:
            roles = {f"{role}.{expert}": rows for expert in experts for role, rows in layer.roles.items()}
            return replace(layer, path=path, roles=roles, in_mixture=True)

        if names.stacked_experts:
            return [router, *(holding(numbers, layer, layer.path) for layer in plain)]
        return [router, *(holding([n], layer, f"{names.experts}.{n}.{layer.path}") for n in numbers for layer in plain)]


@dataclass(frozen=True, kw_only=True)
class Block:
    """Each part in turn reads the normed residual, and adds its output to the residual."""

    mixer: Mixer
    feed_forward: Part
    post_norms: bool = False
    """The parts' outputs are normed before they join the residual."""

    @property
    def parts(self) -> list[tuple[str, Part, str | None]]:
        """Each between the roles of the norms before and after it."""
        after = ("attention_post_norm", "mlp_post_norm") if self.post_norms else (None, None)
        return [("attention_norm", self.mixer, after[0]), ("mlp_norm", self.feed_forward, after[1])]

    def features(self, network: Architecture) -> set[str]:
        return changed_fields(self).union(*(part.features(network) for _, part, _ in self.parts))


def changed_fields(record: Any) -> set[str]:
    optional = (one for one in fields(record) if one.default is not MISSING)
    return {one.name for one in optional if getattr(record, one.name) != one.default}


def check_numbers(**numbers: object) -> None:
    for name, value in numbers.items():
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise CheckpointError(f"config.json gives {value!r} for the {name}, which must be a number from 0 up.")


def _inputs(paths: tuple[str, ...], roles: dict[str, int], columns: int, bias: bool, groups: int = 1) -> list[Layer]:
    """One fused layer, or one for each role."""
    if len(paths) == 1:
        return [Layer(paths[0], roles, columns, bias, groups)]
    return [Layer(path, {role: rows}, columns, bias) for path, (role, rows) in zip(paths, roles.items(), strict=True)]
