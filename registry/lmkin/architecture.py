"""A decoder described as data.

A plugin answers `describe_decoder` with an `Architecture`. The shared decoder is built from it, and merging, the
low-bit fast path and export read it instead of knowing any family. Nothing here imports torch.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lmkin.errors import CheckpointError

NAME_KEY = "lmkin_model_type"
"""In config.json: the name that a saved model was loaded under, since vendors' files may not tell."""


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """The vendor's module paths. Those from `attention_norm` on are relative to one block. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Query, key and value, or one module whose rows are all of q, then k, then v."""
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """Gate and up, or one module whose rows are all of gate, then up."""
    down: str = "mlp.down_proj"

    @property
    def block_linears(self) -> tuple[str, ...]:
        return (*self.qkv, self.attention_out, *self.gate_up, self.down)


@dataclass(frozen=True, kw_only=True)
class Rotary:
    """Pair i of the first `dims` dimensions of a head turns by `position / position_divisor * base ** (-2i / dims)`."""

    dims: int
    base: float = 10000.0
    interleaved: bool = False
    """Pairs are (2i, 2i + 1) instead of (i, i + dims / 2)."""
    position_divisor: float = 1.0
    ntk_length: int | None = None
    """Outside training, a prompt longer than this raises the base, which then stays for the life of its cache."""
    logn_length: int | None = None
    """Outside training, the query at 1-based position m beyond this is multiplied by `log(m, logn_length)`."""

    def base_for(self, prompt_length: int) -> float:
        """The base for a row whose first pass holds `prompt_length` real tokens."""
        if self.ntk_length is None or prompt_length <= self.ntk_length:
            return self.base
        alpha = 2 ** (math.ceil(math.log2(prompt_length / self.ntk_length)) + 1) - 1
        return float(self.base * alpha ** (self.dims / (self.dims - 2)))


@dataclass(frozen=True, kw_only=True)
class Alibi:
    """Head h adds `slopes[h] * (key position - query position)` to its scaled scores."""

    def slopes(self, num_heads: int) -> list[float]:
        power = 2 ** int(math.log2(num_heads))
        first = [2 ** (-8 * k / power) for k in range(1, power + 1)]
        return first + [2 ** (-4 * k / power) for k in range(1, 2 * (num_heads - power), 2)]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A causal decoder of pre-norm blocks with RMS norms and a SiLU-gated MLP."""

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
    """No other linear layer has a bias."""
    tied_head: bool = False
    normalized_head: bool = False
    """Each row of the head is divided by its L2 norm before use. The stored rows are not normalised."""
    packed_bits: int | None = None
    """4 or 8: the blocks' linear weights are stored as int8 `[out, in * bits / 8]`, two's complement, high nibble
    first, each with a `weight_scale` `[out]` beside it. A weight is its integer times its row's scale."""
    attention_dropout: float = 0.0
    z_loss_weight: float = 0.0
    """The loss gains this times the mean squared largest logit."""

    def __post_init__(self) -> None:
        numbers = {name: getattr(self, name) for name in ("norm_eps", "attention_dropout", "z_loss_weight")}
        if isinstance(self.positions, Rotary):
            numbers |= {"rotary base": self.positions.base, "rotary scaling": self.positions.position_divisor}
        for name, value in numbers.items():
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise CheckpointError(f"config.json gives {value!r} for the {name}, which must be a number from 0 up.")
        if self.num_heads % self.num_kv_heads:
            raise CheckpointError(f"{self.num_heads} heads cannot share {self.num_kv_heads} key/value heads evenly.")
        if isinstance(self.positions, Rotary) and self.positions.dims not in range(2, self.head_dim + 1, 2):
            raise CheckpointError(f"Rotary pairs cannot cover {self.positions.dims} of a head's {self.head_dim} dims.")
        if self.packed_bits not in (None, 4, 8):
            raise CheckpointError(f"Weights packed in {self.packed_bits} bits are not supported, only in 4 or 8.")

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """How many rows q, k and v have."""
        return self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim, self.num_kv_heads * self.head_dim

    def block_shapes(self) -> dict[str, tuple[int, int]]:
        """`[out, in]` of each linear layer in a block, by its path within the block."""
        names, hidden = self.names, self.hidden_size
        qkv = self.qkv_sizes if len(names.qkv) == 3 else (sum(self.qkv_sizes),)
        gate_up = (self.mlp_size,) * 2 if len(names.gate_up) == 2 else (2 * self.mlp_size,)
        return {
            **{name: (rows, hidden) for name, rows in zip(names.qkv, qkv, strict=True)},
            names.attention_out: (hidden, self.qkv_sizes[0]),
            **{name: (rows, hidden) for name, rows in zip(names.gate_up, gate_up, strict=True)},
            names.down: (hidden, self.mlp_size),
        }


def size(config: Mapping[str, Any], *keys: str) -> int:
    """The value of the first of `keys` that the config has, which must be a positive integer."""
    key = next((key for key in keys if config.get(key) is not None), None)
    if key is None:
        raise CheckpointError(f"config.json lacks {' or '.join(keys)}.")
    if type(config[key]) is not int or not 0 < config[key] < 2**31:
        raise CheckpointError(f"In config.json, {key} must be a positive integer, not {config[key]!r}.")
    return int(config[key])


def require(config: Mapping[str, Any], **expected: Any) -> None:
    """Refuse a config in which one of these switches is set otherwise, since it describes another network."""
    for key, value in expected.items():
        if config.get(key) not in (None, value):
            raise CheckpointError(
                f"config.json has {key}={config[key]!r}, which describes another network than this family's "
                f"({key}={value!r}). lmkin cannot load it correctly."
            )
