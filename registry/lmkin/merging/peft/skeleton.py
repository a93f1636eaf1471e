"""What must be known about the live model to place an adapter's tensors among the stored ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lmkin.architecture import unwrapped
from lmkin.weights.encoding import Weights

Kind = Literal["linear", "transposed", "embedding", "convolution", "experts", "transposed experts", "custom", "other"]


class ExpertPart(NamedTuple):
    """A stored matrix that is some rows of one expert in a live stack."""

    stored: str
    expert: int
    rows: slice


@dataclass
class Slot:
    """A tensor of the live model."""

    shape: tuple[int, ...]
    kind: Kind = "other"
    stored: str | None = None
    """The name of the same tensor in the base's files."""
    parts: list[ExpertPart] = field(default_factory=list)
    window: tuple[str, int] | None = None
    """The stored matrix that it is cut from, and its first row there."""
    converted: bool = False
    """transformers rearranges stored tensors to make it."""
    quantizable: bool = False
    """bitsandbytes would replace its layer, unless told to spare it."""


@dataclass
class Skeleton:
    slots: dict[str, Slot]
    embedding: str | None = None
    head: str | None = None
    """Like `embedding`, the name of a weight."""
    ties: list[list[str]] = field(default_factory=list)
    """Groups of names that the config says are one tensor."""
    spared: list[str] = field(default_factory=list)
    """Patterns of the layers that transformers does not quantise by default."""
    legacy: dict[str, Slot] = field(default_factory=dict)
    """Stored matrices that were layers of their own before transformers 5."""
    float32: set[str] = field(default_factory=set)
    """Stored tensors that transformers keeps in float32 under every dtype."""
    required: list[str] = field(default_factory=list)
    """The parameters that transformers would fill with random numbers if the files lacked them."""
    model_class: str | None = None
    normalized_head: bool = False
    knows_ties: bool = True
    flag_only_ties: bool = True
    """`tie_word_embeddings` does nothing but tie."""
    rename: Callable[[str], str] = str
    """The live name of a tensor, given the name under which some release saved it."""

    def locate(self, name: str) -> str | None:
        return next((found for found in (name, self.rename(name)) if found in self.slots), None)


def out_of_wrapper(base: Weights, name: str) -> str | None:
    """What a GGUF file's model calls a tensor that an adapter names as a part of its vision or audio wrapper."""
    alone = unwrapped(base.architecture).names.spelled(name) if base.resolved.gguf and base.architecture else name
    return None if alone == name else alone


def described_skeleton(base: Weights) -> Skeleton | None:
    """The skeleton of a decoder that a plugin describes. It spares the import of transformers."""
    architecture = base.architecture
    if architecture is None or f"{architecture.names.embedding}.weight" not in base.tensors:
        return None
    family = base.resolved.entry
    names = architecture.names
    # transformers' classes stack the experts, scale within the embedding's module, and have layers of other kinds.
    is_plain = not (architecture.mixtures or architecture.is_recurrent or names.aliases or names.unused)
    if not (is_plain and architecture.embedding_scale == 1) and not (family and family.implements("model_class")):
        return None
    embedding, head = f"{names.embedding}.weight", f"{names.head}.weight"
    slots = {name: Slot(source.shape, stored=name) for name, source in base.tensors.items()}
    slots.setdefault(head, Slot(slots[embedding].shape))
    linears = architecture.linear_shapes()
    for name, slot in slots.items():
        if len(slot.shape) == 2 and name in linears:
            slot.kind, slot.quantizable = "linear", True
    slots[embedding].kind = "embedding"

    def rename(name: str) -> str:
        # An adapter of the decoder without its head lacks the first part of each name.
        return out_of_wrapper(base, name) or f"{names.blocks.partition('.')[0]}.{name}"

    ties = [[embedding, head]] if architecture.tied_head else []
    return Skeleton(
        slots, embedding, head, ties, [names.head], normalized_head=architecture.normalized_head, rename=rename
    )


def stored_skeleton(base: Weights, transposed: bool) -> Skeleton:
    """The skeleton of a model that brings its own code, whose names can only be taken to be the stored ones."""
    slots = {name: Slot(source.shape, stored=name) for name, source in base.tensors.items()}
    for name, slot in slots.items():
        if name.endswith(".weight") and len(slot.shape) >= 2:
            slot.kind = "convolution" if len(slot.shape) > 2 else "transposed" if transposed else "linear"
            # Its code may tie, scale or normalise the embedding and the head.
            if base.config.get("vocab_size") == slot.shape[0]:
                slot.kind = "custom"
    return Skeleton(slots, knows_ties=False)
