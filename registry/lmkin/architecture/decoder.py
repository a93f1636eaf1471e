"""`Architecture`: a decoder as a list of blocks, with its layers by role and the features that it uses."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeVar

from lmkin.architecture.attention import Attention
from lmkin.architecture.feed_forwards import Experts, Mixture, Mlp
from lmkin.architecture.layers import Layer
from lmkin.architecture.names import ModuleNames
from lmkin.architecture.parts import Block, Part
from lmkin.architecture.positions import Alibi, Rotary
from lmkin.architecture.records import changed_fields, check_numbers
from lmkin.errors import CheckpointError, PluginError

TRAINING_ONLY = ("attention_dropout", "embedding_dropout", "residual_dropout", "z_loss_weight")
"""The features that a back end for inference can ignore."""
MAX_BLOCKS = 10_000
_NUMBERS = (*TRAINING_ONLY, "norm_eps", "embedding_scale", "residual_scale", "logit_scale", "logit_softcap")
_Record = TypeVar("_Record", Attention, Mlp, Block)


class _OwnBlocks(tuple[Block, ...]):
    """They remember the usual blocks that they stand in for, so that a later change of those is not lost in silence."""

    usual: tuple[Block, ...]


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
    positions: Rotary | Alibi | None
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
        if getattr(self.own_blocks, "usual", self._usual_blocks) != self._usual_blocks:
            raise PluginError("This Architecture has own_blocks, so change those, and not the fields for all blocks.")
        own = _OwnBlocks(self.own_blocks)
        own.usual = self._usual_blocks
        object.__setattr__(self, "own_blocks", () if own in ((), own.usual) else own)
        self._check_lenders()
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

    @property
    def is_recurrent(self) -> bool:
        """Whether some mixer's state is no list of keys and values."""
        return len(self.attentions) < self.num_layers

    def with_blocks(self, change: Callable[[int, Block], Block]) -> "Architecture":
        """`change` takes each block's number and the block."""
        return replace(self, own_blocks=[change(index, block) for index, block in enumerate(self.blocks)])

    def with_attentions(self, change: Callable[[Attention], Attention]) -> "Architecture":
        mixers = {index: change(attention) for index, attention in self.attentions.items()}
        return self.with_blocks(lambda index, block: replace(block, mixer=mixers.get(index, block.mixer)))

    def state_size(self, length: int) -> int:
        """How many numbers the mixers hold, at most, for a sequence of `length` tokens."""
        return sum(block.mixer.state_size(length) for block in self.blocks)

    def norm(self, role: str, size: int) -> Layer:
        return Layer(getattr(self.names, role), {role: size}, bias=self.layer_norm, is_norm=True)

    def vector(self, role: str, size: int) -> Layer:
        """A parameter by itself, used as it is stored."""
        return Layer(getattr(self.names, role), {role: size}, bare=True)

    def outer_layers(self) -> list[Layer]:
        """The embedding, any layers that the blocks' parts share, the final norm and the head."""
        names, hidden = self.names, self.hidden_size
        return [
            Layer(names.embedding, {"embedding": self.vocab_size}, hidden),
            *(layer for _, part, _ in self.blocks[0].parts for layer in part.outer_layers(self)),
            self.norm("final_norm", hidden),
            Layer(names.head, {"head": self.vocab_size}, hidden, self.head_bias),
        ]

    def block_layers(self, index: int) -> list[Layer]:
        """With their paths within the block."""
        block, layers = self.blocks[index], []
        for before, part, after in block.parts:
            layers += [self.norm(before, self.hidden_size)] if before else []
            layers += self.part_layers(part)
            layers += [self.norm(after, self.hidden_size)] if after else []
        return [*layers, self.vector("block_scale", 1)] if block.block_scale else layers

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

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor, by its whole name."""
        named = ((replace(layer, path=path), layer.shapes) for path, layer in self.layers())
        return {layer.tensor_name(kind): shape for layer, shapes in named for kind, shape in shapes.items()}

    def block_shapes(self, index: int = 0) -> dict[str, tuple[int, int]]:
        """`[out, in]` of each linear layer in a block, by its path within the block."""
        return {layer.path: (layer.rows, layer.columns) for layer in self.block_layers(index) if layer.columns}

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """The same for every linear layer, the head included, by the name of its weight."""
        layers = ((path, layer) for path, layer in self.layers() if layer.is_linear)
        return {f"{path}.weight": (layer.rows, layer.columns or 0) for path, layer in layers}

    def parameter_count(self) -> int:
        layers = (layer for _, layer in self.layers() if not (self.tied_head and layer.role == "head"))
        return sum(math.prod(shape) for layer in layers for shape in layer.shapes.values())

    def features(self) -> set[str]:
        """What it has beyond a plain Llama: each field that is not at its default, here or in a block."""
        return changed_fields(self).union(*(block.features(self) for block in set(self.blocks)))

    def unimplemented(self, implemented: Collection[str]) -> str:
        """The features that a back end lacks, for its refusal. So a new field or part is refused, and never ignored."""
        return ", ".join(sorted(self.features().difference(implemented)))

    def _check_lenders(self) -> None:
        """What blocks take from outside themselves is there, in their shape."""
        if len({block.layer_input for block in self.blocks}) > 1:
            raise CheckpointError("Every block must have the same layer_input, or none.")
        for index, one in self.attentions.items():
            if one.keys_from is None:
                continue
            lender = self.attentions.get(one.keys_from) if one.keys_from < index else None
            shapes = {(each.num_kv_heads, each.head_dim, each.window) for each in (one, lender or one)}
            if lender is None or lender.keys_from is not None or len(shapes) > 1:
                raise CheckpointError(f"Block {one.keys_from} has no keys that block {index} could share.")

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
