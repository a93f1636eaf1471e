"""`Architecture`: a decoder as a list of blocks, with its layers by role and the features that it uses."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeVar

from lmkin.architecture.layers import Layer
from lmkin.architecture.names import ModuleNames
from lmkin.architecture.parts import Attention, Block, Experts, Mixture, Mlp, Part, changed_fields, check_numbers
from lmkin.architecture.positions import Alibi, Rotary
from lmkin.errors import CheckpointError

TRAINING_ONLY = ("attention_dropout", "embedding_dropout", "residual_dropout", "z_loss_weight")
"""The features that a back end for inference can ignore."""
MAX_BLOCKS = 10_000
_NUMBERS = (*TRAINING_ONLY, "norm_eps", "embedding_scale", "residual_scale", "logit_scale", "logit_softcap")
_Record = TypeVar("_Record", Attention, Mlp, Block)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A causal decoder. With every option at its default, it is a Llama.

    A field that `Attention`, `Mlp` or `Block` has too, and explains, says once what all blocks are like. `own_blocks`
    describes them one by one instead. Either way, a back end reads `blocks`.
    """

    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    mlp_size: int
    norm_eps: float
    max_positions: int
    """The length of its context. YaRN raises it to the length that it stretches to."""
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
    post_norms: bool = False

    grouped_qkv: bool = False
    attention_scale: float | None = None
    attention_softcap: float = 0.0
    windows: tuple[int | None, ...] = ()
    """Each block's `Attention.window`."""
    window_positions: Rotary | None = None
    """For the blocks that have a window, if theirs differ."""

    activation: str = "silu"
    ungated_mlp: bool = False
    experts: Experts | None = None

    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Multiplies the parts' outputs as they join the residual."""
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
    """On the parts' outputs, before they join the residual."""
    z_loss_weight: float = 0.0
    """The loss gains this times the mean squared largest logit."""

    own_blocks: Sequence[Block] = field(default=(), repr=False)
    """Every block, in the place of those that the other fields describe."""

    def __post_init__(self) -> None:
        check_numbers(**{name: getattr(self, name) for name in _NUMBERS})
        if self.packed_bits not in (None, 4, 8):
            raise CheckpointError(f"Weights packed in {self.packed_bits} bits are not supported, only in 4 or 8.")
        if self.num_layers > MAX_BLOCKS:
            raise CheckpointError(f"config.json asks for {self.num_layers:,} layers. The limit is {MAX_BLOCKS:,}.")
        for name, each in (("attention windows", self.windows), ("blocks", self.own_blocks)):
            if len(each) not in (0, self.num_layers):
                raise CheckpointError(f"{len(each)} {name} do not fit {self.num_layers} layers.")
        own = tuple(self.own_blocks)
        object.__setattr__(self, "own_blocks", () if own == self._usual_blocks else own)
        stretched = (int(one.yarn.factor * one.yarn.length) for one in self.rotaries if one.yarn)
        object.__setattr__(self, "max_positions", max([self.max_positions, *stretched]))

    @property
    def blocks(self) -> Sequence[Block]:
        return self.own_blocks or self._usual_blocks

    @cached_property
    def attentions(self) -> dict[int, Attention]:
        """By the numbers of the blocks that have them."""
        return {index: block.mixer for index, block in enumerate(self.blocks) if isinstance(block.mixer, Attention)}

    @cached_property
    def mixtures(self) -> dict[int, Mixture]:
        """By the numbers of the blocks that have them."""
        parts = (block.feed_forward for block in self.blocks)
        return {index: part for index, part in enumerate(parts) if isinstance(part, Mixture)}

    @cached_property
    def rotaries(self) -> tuple[Rotary, ...]:
        """Each that some block uses, once."""
        return tuple(dict.fromkeys(one.rotary for one in self.attentions.values() if one.rotary))

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        """How many rows q, k and v have in the usual block."""
        return self._usual(Attention).qkv_sizes

    def with_attentions(self, change: Callable[[Attention], Attention]) -> "Architecture":
        blocks = list(self.blocks)
        for index, attention in self.attentions.items():
            blocks[index] = replace(blocks[index], mixer=change(attention))
        return replace(self, own_blocks=blocks)

    def state_size(self, length: int) -> int:
        """How many numbers the mixers hold, at most, for a sequence of `length` tokens."""
        return sum(block.mixer.state_size(length) for block in self.blocks)

    def norm(self, role: str, size: int) -> Layer:
        return Layer(getattr(self.names, role), {role: size}, bias=self.layer_norm)

    def outer_layers(self) -> list[Layer]:
        """The embedding, the final norm and the head."""
        names, hidden = self.names, self.hidden_size
        return [
            Layer(names.embedding, {"embedding": self.vocab_size}, hidden),
            self.norm("final_norm", hidden),
            Layer(names.head, {"head": self.vocab_size}, hidden, self.head_bias),
        ]

    def block_layers(self, index: int) -> list[Layer]:
        """With their paths within the block."""
        layers = []
        for before, part, after in self.blocks[index].parts:
            layers += [self.norm(before, self.hidden_size), *self.part_layers(part)]
            layers += [self.norm(after, self.hidden_size)] if after else []
        return layers

    def part_layers(self, part: Part) -> list[Layer]:
        return self._layers_by_part[part]

    def block_prefix(self, index: int) -> str:
        return f"{self.names.blocks}.{index}."

    def layers(self) -> Iterator[tuple[str, Layer]]:
        """Every layer with its whole path: the outer ones, then each block's."""
        yield from ((layer.path, layer) for layer in self.outer_layers())
        for index in range(self.num_layers):
            prefix = self.block_prefix(index)
            yield from ((prefix + layer.path, layer) for layer in self.block_layers(index))

    def block_shapes(self, index: int = 0) -> dict[str, tuple[int, int]]:
        """`[out, in]` of each linear layer in a block, by its path within the block."""
        return {layer.path: (layer.rows, layer.columns) for layer in self.block_layers(index) if layer.columns}

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """The same for every linear layer, the head included, by the name of its weight."""
        layers = ((path, layer) for path, layer in self.layers() if layer.role != "embedding")
        return {f"{path}.weight": (layer.rows, layer.columns) for path, layer in layers if layer.columns}

    def parameter_count(self) -> int:
        layers = (layer for _, layer in self.layers() if not (self.tied_head and layer.role == "head"))
        return sum(math.prod(shape) for layer in layers for shape in layer.shapes.values())

    def features(self) -> set[str]:
        """What it has beyond a plain Llama: each field that is not at its default, here or in a block."""
        return changed_fields(self).union(*(block.features(self) for block in set(self.blocks)))

    def unimplemented(self, implemented: Collection[str]) -> str:
        """The features that a back end lacks, for its refusal. So a new field or part is refused, and never ignored."""
        return ", ".join(sorted(self.features().difference(implemented)))

    @cached_property
    def _layers_by_part(self) -> dict[Part, list[Layer]]:
        return {part: part.layers(self) for block in set(self.blocks) for _, part, _ in block.parts}

    @cached_property
    def _usual_blocks(self) -> tuple[Block, ...]:
        attention, mlp = self._usual(Attention), self._usual(Mlp)
        feed_forward = Mixture(experts=self.experts, mlp=mlp) if self.experts else mlp

        def block(window: int | None) -> Block:
            positions = (window and self.window_positions) or self.positions
            mixer = replace(attention, window=window, positions=positions)
            return self._usual(Block, mixer=mixer, feed_forward=feed_forward)

        windows = self.windows or (None,) * self.num_layers
        by_window = {window: block(window) for window in set(windows)}
        return tuple(by_window[window] for window in windows)

    def _usual(self, record: type[_Record], **others: Any) -> _Record:
        """Its fields are those of the same names here."""
        return record(**{one.name: vars(self)[one.name] for one in fields(record) if one.name in vars(self)}, **others)
