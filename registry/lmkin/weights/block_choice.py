"""The block type that each tensor gets. The engine, the torch layers, the plan, quantize and export all ask here."""

import logging
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from lmkin.architecture import Architecture, ModuleNames
from lmkin.architecture.layers import EMBEDDINGS, STEERING
from lmkin.checkpoints.tensor_info import byte_count
from lmkin.weights import mxfp4
from lmkin.weights.block_formats import BLOCK, TIED_FORMAT, BlockFormat, Mix
from lmkin.weights.encoding import Weights
from lmkin.weights.mixes import Place, type_in
from lmkin.weights.packing import WIDEST
from lmkin.weights.tensor import LazyTensor

logger = logging.getLogger(__name__)

TIED = "tied"
"""The role of one matrix that is both the embedding and the head."""


@dataclass(frozen=True)
class BlockTypes:
    """Reads headers only. `weights` is `None` for a model that its plugin loads in a format of its own."""

    weights: Weights | None = field(repr=False)
    asked: BlockFormat | None = None
    keep_float: Collection[str] = ()
    """Names of modules, or parts of their paths."""
    network: Architecture | None = None
    """Whose paths `of` is given, if they are not those of the weights."""
    for_gguf: bool = False
    """A file has no padded blocks and no order of columns, and keeps in float what another tool did."""

    @property
    def main(self) -> BlockFormat | None:
        """The type that the model goes by, though single tensors may have others. `None` for a float model."""
        stored = self.weights.form if self.weights else None
        if self.for_gguf and self.weights and any(one.form and one.form.order for one in self.weights.tensors.values()):
            stored = WIDEST
        return (self.asked or stored) if self._is_packed else (stored or self.asked)

    def of(self, path: str, tensor: LazyTensor, role: str = "linear") -> BlockFormat | None:
        """`None` keeps it in float. `role` says what the path may not: `embedding`, `head`, TIED, or an expert's."""
        form = self._of(path, tensor, role)
        if self.for_gguf:
            form = WIDEST if form and form.order else form
            return None if form and tensor.shape[-1] % form.block_size else form
        holders = tensor.packing.holders if tensor.packing else ()
        return next((holder for holder in holders if holder.in_order == form), form)

    def _of(self, path: str, tensor: LazyTensor, role: str) -> BlockFormat | None:
        if role in STEERING or (self._network and self._network.names.steers(path)):
            return None
        if tensor.form:  # Our own blocks are never rounded again, and another tool's only if a type is asked for.
            is_open = tensor.packing and role not in (*EMBEDDINGS, TIED)
            form = self._asked_for(path, tensor, role) if self.asked and is_open else tensor.form
            # No other type is as small and as exact for MXFP4's values.
            return tensor.form if tensor.form.ggml_name == "MXFP4" and form.bits >= 4 else form
        if tensor.shape[-1] < BLOCK or any(is_within(path, one) for one in self.keep_float):
            return None
        is_spared = self._is_packed and not (self.asked and self.weights and mxfp4.is_original(self.weights))
        if role in EMBEDDINGS and (is_spared or not isinstance(self.asked, Mix)):
            return None
        if is_spared:  # The other tool spared this layer for a reason.
            return None if self.for_gguf or (self.weights and self.weights.resolved.gguf) else WIDEST
        if self.asked is None or (self.weights and self.weights.form and not self._is_packed):
            return None
        return self._asked_for(path, tensor, role)

    def _asked_for(self, path: str, tensor: LazyTensor, role: str) -> BlockFormat:
        assert self.asked is not None
        if not isinstance(self.asked, Mix):
            return TIED_FORMAT if role == TIED else self.asked
        return type_in(
            self.asked, tensor.shape[-1], Place(["head"]) if role in ("head", TIED) else self._place(path, role)
        )

    def _place(self, path: str, role: str) -> Place | None:
        network, found = self._network, re.search(r"\.(\d+)\.", path)
        if not network or not found or (index := int(found[1])) >= network.num_layers:
            return None
        layer = next((one for one in network.block_layers(index) if one.path == path[found.end() :]), None)
        roles, attention = (
            [one.partition(".")[0] for one in (layer.roles if layer else [role])],
            network.attentions.get(index),
        )
        return Place(
            roles, index, network.num_layers, bool(attention and attention.num_heads >= 4 * attention.num_kv_heads)
        )

    def by_name(self) -> dict[str, BlockFormat | None]:
        """For each stored matrix. Without a description, only the model's modules tell which float ones are linear."""
        tensors, network = (self.weights.tensors, self.weights.architecture) if self.weights else ({}, None)
        matrices = {name: one for name, one in tensors.items() if len(one.shape) > 1 and (network or one.form)}
        names = network.names if network else ModuleNames()
        is_tied = bool(network and network.tied_head and not network.normalized_head)
        paths = {name: names.spelled(name).removesuffix(".weight") for name in matrices}
        return {name: self.of(path, matrices[name], role_of(path, names, tied=is_tied)) for name, path in paths.items()}

    def warn_of_rounding(self) -> None:
        """Say what another tool's packed weights lose. For whoever is about to convert them."""
        if not self.weights or not self._is_packed:
            return
        tensors = [(self.weights.tensors[name], form) for name, form in self.by_name().items()]
        packings = ((one.packing, form) for one, form in tensors if one.packing and form)  # Floats hold any value.
        rounded = {(packing.name, form) for packing, form in packings if form not in packing.holders}
        if self.asked and (narrowed := sorted(name for name, form in rounded if form != WIDEST)):
            logger.warning(
                "%s is already quantised, and %s cannot hold its weights (%s). This is a second rounding, which loses "
                "accuracy: leave the type out, or start from the float model.",
                self.weights.name,
                self.asked.name,
                ", ".join(narrowed),
            )
        elif rounded:
            logger.warning(
                "Weights that no block type holds exactly (%s) are rounded to %s, which loses next to nothing, but "
                "the model takes %.3g GB, where its files take %.3g.",
                ", ".join(sorted(name for name, _ in rounded)),
                WIDEST.name,
                sum(_held_bytes(one, form) for one, form in tensors) / 1e9,
                sum(info.nbytes for info in self.weights.checkpoint.tensors.values()) / 1e9,
            )

    @property
    def _network(self) -> Architecture | None:
        return self.network or (self.weights.architecture if self.weights else None)

    @cached_property
    def _is_packed(self) -> bool:
        return bool(self.weights and any(tensor.packing for tensor in self.weights.tensors.values()))


def _held_bytes(tensor: LazyTensor, form: BlockFormat | None) -> int:
    if form is None:
        return byte_count(tensor.shape, tensor.dtype)
    return math.prod(tensor.shape[:-1]) * form.row_bytes(tensor.shape[-1])


def role_of(path: str, names: ModuleNames, *, tied: bool) -> str:
    """The role, for `BlockTypes.of`, of the layer at `path` in a decoder with these names."""
    if tied and path in (names.embedding, names.head):
        return TIED
    if path in (names.embedding, names.layer_embedding):
        return "embedding"
    if path == names.head:
        return "head"
    return "router" if names.steers(path) else "linear"


def is_within(path: str, name: str) -> bool:
    """Whether `name` is the module's own name, or a part of its path."""
    return f".{name}." in f".{path}."
