"""A decoder's tensors by the part they play, and under the names and row order of another layout."""

from dataclasses import replace
from functools import partial

import numpy as np

from lmkin.architecture import Architecture, Attention, Layer, ModuleNames
from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.experts import unstacked
from lmkin.weights.tensor import LazyTensor, Rows, chosen_rows, from_arrays, joined

ByRole = dict[str, LazyTensor]
"""Keys such as `q.weight`."""
_TURNED = ("q.", "k.", "q_", "k_")


class DecoderWeights:
    """Checks that the folder holds exactly the tensors that the architecture needs. The head comes normalised."""

    def __init__(self, weights: Weights, architecture: Architecture) -> None:
        self.architecture, self._folder = architecture, weights.resolved.gguf or weights.checkpoint.folder
        names, tensors = (
            architecture.names,
            {name: one for name, one in weights.tensors.items() if not name.endswith(".inv_freq")},
        )
        cut = unstacked(tensors, architecture)
        self.stored = cut if names.expert_files == "matrices" and not names.aliases else tensors
        """As transformers reads them."""
        self._left = left = {name: one for name, one in cut.items() if not names.is_unused(name)}
        embedding, head = f"{architecture.names.embedding}.weight", f"{architecture.names.head}.weight"
        self.tied = architecture.tied_head and head not in left and not architecture.normalized_head
        for absent, twin in ((head, embedding), (embedding, head)):
            if architecture.tied_head and absent not in left and twin in left:
                left[absent] = left[twin]
        self.outer = self._take("", architecture.outer_layers())
        self.blocks = [
            self._take(architecture.block_prefix(index), architecture.block_layers(index))
            for index in range(architecture.num_layers)
        ]
        if left:
            raise CheckpointError(f"{self._folder} has {min(left)}, which its config.json has no place for.")
        stored = self.outer["head.weight"]
        if architecture.normalized_head and stored.form is None:  # A low-bit head is stored normalised.
            self.outer["head.weight"] = normalized(stored)

    def arranged(
        self, names: ModuleNames, *, interleaved: bool, separate_head: bool = False, grouped: bool = False
    ) -> dict[str, LazyTensor]:
        """Every tensor for a runtime that has these names, pairs rotary dimensions in this way, and has plain norms."""
        target = replace(self.architecture, names=names).with_attentions(partial(replace, grouped_qkv=grouped))
        embedding, *last = target.outer_layers()
        outer = self._with_plain_norms(self.outer)
        tensors = _named("", [embedding], outer)
        for index, block in enumerate(map(self._with_plain_norms, self.blocks)):
            if attention := self.architecture.attentions.get(index):
                turned = (key for key in block if key[:2] in _TURNED)
                block = block | {key: _paired(block[key], attention, interleaved) for key in turned}
            tensors |= _named(target.block_prefix(index), target.block_layers(index), block)
        return tensors | _named("", last[:-1] if self.tied and not separate_head else last, outer)

    def _with_plain_norms(self, tensors: ByRole) -> ByRole:
        if not self.architecture.offset_norms:
            return tensors
        return tensors | {key: shifted(one, 1) for key, one in tensors.items() if key.endswith("norm.weight")}

    def _take(self, prefix: str, layers: list[Layer]) -> ByRole:
        found: ByRole = {}
        for layer in layers:
            for kind, shape in layer.shapes.items():
                name = prefix + layer.tensor_name(kind)
                if (tensor := self._left.pop(name, None)) is None:
                    raise CheckpointError(f"{self._folder} lacks {name}.")
                if tensor.shape != shape:
                    raise CheckpointError(f"{name} in {self._folder} is {list(tensor.shape)}, not {list(shape)}.")
                found |= {f"{role}.{kind}": chosen_rows(tensor, rows) for role, rows in layer.row_numbers().items()}
        return found


def _paired(heads: LazyTensor, attention: Attention, interleaved: bool) -> LazyTensor:
    if (rotary := attention.pairing) is None or rotary.interleaved == interleaved:
        return heads
    rows = np.arange(heads.shape[0]).reshape(-1, attention.head_dim)
    order = np.arange(rotary.dims).reshape((2, -1) if interleaved else (-1, 2)).T.flatten()
    return chosen_rows(heads, np.hstack([rows[:, order], rows[:, rotary.dims :]]).flatten())


def _named(prefix: str, layers: list[Layer], tensors: ByRole) -> dict[str, LazyTensor]:
    def fused(layer: Layer, kind: str) -> LazyTensor:
        whole = joined([tensors[f"{role}.{kind}"] for role in layer.roles])
        return chosen_rows(whole, np.concatenate(list(layer.row_numbers().values())).argsort())

    return {prefix + layer.tensor_name(kind): fused(layer, kind) for layer in layers for kind in layer.shapes}


def normalized(head: LazyTensor) -> LazyTensor:
    """In float32, which keeps the rounding for whoever chooses the dtype."""

    def values(rows: Rows) -> np.ndarray:
        found = head.array(rows)
        found /= np.maximum(np.sqrt(np.einsum("ij,ij->i", found, found, dtype=np.float64)), 1e-12)[:, None]
        return found

    return from_arrays(head.label, head.shape, "float32", values)


def shifted(norm: LazyTensor, amount: float) -> LazyTensor:
    """In float32, since 16 bits cannot hold 1 plus a small weight."""
    return norm.with_values(
        lambda device: lambda rows: norm.open(device)(rows).float() + amount,
        dtype="float32",
        read_array=lambda rows: norm.array(rows) + amount,
    )
