"""A decoder described as data.

A plugin answers `describe_decoder` with an `Architecture`. The shared decoder is built from it, and merging, the
low-bit fast path and export read it instead of knowing any family. Nothing here imports torch.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import TYPE_CHECKING, Any

from lmkin.errors import CheckpointError

if TYPE_CHECKING:
    import numpy as np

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


GGUF_NAMES = ModuleNames(
    embedding="token_embd",
    blocks="blk",
    final_norm="output_norm",
    head="output",
    attention_norm="attn_norm",
    qkv=("attn_q", "attn_k", "attn_v"),
    attention_out="attn_output",
    mlp_norm="ffn_norm",
    gate_up=("ffn_gate", "ffn_up"),
    down="ffn_down",
)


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

    def frequencies(self, prompt_length: int = 0) -> "np.ndarray":
        """Radians a position for each pair, rounded to float32 at the steps at which the vendors' code rounds."""
        import numpy as np

        exponents = np.arange(0, self.dims, 2, dtype=np.float32) / np.float32(self.dims)
        periods = float(np.float32(self.base_for(prompt_length))) ** exponents.astype(np.float64)
        return 1 / periods.astype(np.float32) / np.float32(self.position_divisor)


@dataclass(frozen=True, kw_only=True)
class Alibi:
    """Head h adds `slopes[h] * (key position - query position)` to its scaled scores."""

    def slopes(self, num_heads: int) -> list[float]:
        power = 2 ** int(math.log2(num_heads))
        first = [2 ** (-8 * k / power) for k in range(1, power + 1)]
        return first + [2 ** (-4 * k / power) for k in range(1, 2 * (num_heads - power), 2)]


@dataclass(frozen=True)
class Layer:
    """A module that has a weight: a norm if it has no `columns`, else a matrix `[rows, columns]`."""

    path: str
    roles: Mapping[str, int]
    """How many rows each of its roles has, in order. A fused layer has several."""
    columns: int | None = None
    bias: bool = False

    @property
    def rows(self) -> int:
        return sum(self.roles.values())

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        weight = (self.rows,) if self.columns is None else (self.rows, self.columns)
        return {"weight": weight, "bias": (self.rows,)} if self.bias else {"weight": weight}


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

    def outer_layers(self) -> list[Layer]:
        """The embedding, the final norm and the head."""
        names, hidden = self.names, self.hidden_size
        return [
            Layer(names.embedding, {"embedding": self.vocab_size}, hidden),
            Layer(names.final_norm, {"final_norm": hidden}),
            Layer(names.head, {"head": self.vocab_size}, hidden),
        ]

    def block_layers(self) -> list[Layer]:
        """The layers of one block, with their paths within it."""
        names, hidden, mlp = self.names, self.hidden_size, self.mlp_size

        def linears(paths: tuple[str, ...], roles: dict[str, int], bias: bool = False) -> list[Layer]:
            groups = [roles] if len(paths) == 1 else [dict([role]) for role in roles.items()]
            return [Layer(path, group, hidden, bias) for path, group in zip(paths, groups, strict=True)]

        return [
            Layer(names.attention_norm, {"attention_norm": hidden}),
            *linears(names.qkv, dict(zip("qkv", self.qkv_sizes, strict=True)), self.qkv_bias),
            Layer(names.attention_out, {"out": hidden}, self.qkv_sizes[0]),
            Layer(names.mlp_norm, {"mlp_norm": hidden}),
            *linears(names.gate_up, {"gate": mlp, "up": mlp}),
            Layer(names.down, {"down": hidden}, mlp),
        ]

    def block_shapes(self) -> dict[str, tuple[int, int]]:
        """`[out, in]` of each linear layer in a block, by its path within the block."""
        return {layer.path: (layer.rows, layer.columns) for layer in self.block_layers() if layer.columns}

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """The same for every linear layer, the head included, by the name of its weight."""
        return {f"{self.names.head}.weight": (self.vocab_size, self.hidden_size)} | {
            f"{self.names.blocks}.{index}.{path}.weight": shape
            for index in range(self.num_layers)
            for path, shape in self.block_shapes().items()
        }

    def features(self) -> set[str]:
        """What it has beyond a plain Llama: each field that is not at its default, and what follows from the sizes."""
        found = _changed_fields(self) | _changed_fields(self.positions) - {"base"}
        derived = {
            "alibi": isinstance(self.positions, Alibi),
            "partial_rotary": isinstance(self.positions, Rotary) and self.positions.dims < self.head_dim,
            "own_head_dim": self.num_heads * self.head_dim != self.hidden_size,
        }
        return found | {name for name, holds in derived.items() if holds}

    def unimplemented(self, implemented: Collection[str]) -> str:
        """The features that a back end lacks, for its refusal. So a new field is refused, and never ignored."""
        return ", ".join(sorted(self.features().difference(implemented)))


def _changed_fields(record: Any) -> set[str]:
    optional = (one for one in fields(record) if one.default is not MISSING)
    return {one.name for one in optional if getattr(record, one.name) != one.default}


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
