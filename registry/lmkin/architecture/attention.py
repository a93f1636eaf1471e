"""`Attention`, the mixer that keeps every token's key and value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lmkin.architecture.layers import Layer, inputs
from lmkin.architecture.parts import Mixer
from lmkin.architecture.positions import Alibi, Rotary
from lmkin.architecture.records import changed_fields, check_numbers, optional
from lmkin.errors import CheckpointError

if TYPE_CHECKING:
    from lmkin.architecture.decoder import Architecture


@dataclass(frozen=True, kw_only=True, repr=False)
class Attention(Mixer):
    """q and k are projected, normed and turned, in that order. Query head h reads key/value head
    `h // (num_heads / num_kv_heads)`."""

    kind = "attention"

    num_heads: int
    num_kv_heads: int
    head_dim: int
    positions: Rotary | Alibi | None
    """With `None`, nothing is turned or added."""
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
    whole_qk_norms: bool = optional(False)
    """With `qk_norms`: all heads of q are normed as one vector, and so are those of k."""
    gated_output: bool = optional(False)
    """q's layer holds, for each head in turn, `head_dim` rows of the query and as many of a gate (role `out_gate`).
    The heads' output is multiplied by `sigmoid(gate)` before the layer `out`. The gate is neither normed nor turned."""
    sinks: bool = optional(False)
    """Head h's softmax has one more score, `sinks[h]`, which is not scaled and has no value."""
    value_norm: bool = optional(False)
    """Each head of v is divided by its RMS, with the norms' epsilon and no weight."""
    keys_as_values: bool = optional(False)
    """There is no layer v. The values are what the layer k gives, before k's norm and turn."""
    keys_from: int | None = optional(None)
    """The number of an earlier block whose finished keys and values it reads. It has no k, v, `k_norm` or state."""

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
    def pairing(self) -> Rotary | None:
        """What orders the rows of q and k. Converters order those of a block without positions like the others."""
        return Rotary(dims=self.head_dim) if self.positions is None else self.rotary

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
        return 2 * self.num_kv_heads * self.head_dim * length if self.keys_from is None else 0

    def layers(self, network: Architecture) -> list[Layer]:
        names, hidden, rows = network.names, network.hidden_size, dict(zip("qkv", self.qkv_sizes, strict=True))
        own = "q" if self.keys_from is not None else "qk" if self.keys_as_values else "qkv"
        groups = self.num_kv_heads if self.grouped_qkv else 1
        first, *others = inputs(
            names.qkv[: len(own)], {role: rows[role] for role in own}, hidden, self.qkv_bias, groups
        )
        if self.gated_output:
            if len(names.qkv) == 1:
                raise CheckpointError("A gated attention needs separate layers for q, k and v.")
            first = Layer(first.path, {"q": rows["q"], "out_gate": rows["q"]}, hidden, self.qkv_bias, self.num_heads)
        normed = {f"{role}_norm": rows[role] if self.whole_qk_norms else self.head_dim for role in own[:2]}
        return [
            first,
            *others,
            *(network.norm(role, size) for role, size in normed.items() if self.qk_norms),
            *([network.vector("sinks", self.num_heads)] if self.sinks else []),
            Layer(names.attention_out, {"out": hidden}, rows["q"], self.out_bias),
        ]

    def features(self, network: Architecture) -> set[str]:
        derived = {
            "windows": self.window,
            "alibi": isinstance(self.positions, Alibi),
            "no_positions": self.positions is None,
            "partial_rotary": self.rotary and self.rotary.dims < self.head_dim,
            "own_head_dim": self.num_heads * self.head_dim != network.hidden_size,
        }
        found = super().features(network) | (changed_fields(self.positions) if self.positions else set())
        found -= {self.kind, "window", "base"}
        return found | {name for name, holds in derived.items() if holds}
