"""MXFP4 as transformers stores stacks of experts: 4-bit floats, with a power of two for each 32 of them."""

from dataclasses import replace
from functools import partial

import numpy as np

from lmkin.checkpoints.config_edits import unquantized
from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Source, Weights
from lmkin.weights.experts import STACKS, join_stack
from lmkin.weights.ggml_types import ggml_matrix
from lmkin.weights.grouped import Settings
from lmkin.weights.tensor import LazyTensor, Rows

METHOD = "mxfp4"
OTHER_READERS = ("transformers",)
_NAN_SCALE = 255


def refusal(settings: Settings) -> None:
    """There is only one layout."""


def decode(weights: Weights, settings: Settings) -> Weights:
    tensors = dict(weights.tensors)
    stacks = [name.removesuffix("_blocks") for name in tensors if name.removesuffix("_blocks").endswith(STACKS)]
    if not (packed := [name for name in stacks if f"{name}_blocks" in tensors]):
        raise CheckpointError(f"{weights.name} says that it is quantised with MXFP4, but has no _blocks tensors")
    for name in packed:
        if name in tensors or f"{name}_scales" not in tensors:
            raise CheckpointError(f"{weights.name} must have {name}_scales, and no {name}, beside {name}_blocks")
        tensors[name] = _stack(weights, name, tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
    return replace(weights, tensors=tensors, config=unquantized(weights.config), stored_quant="MXFP4")


def is_original(weights: Weights) -> bool:
    """Such a model was trained in MXFP4: no float model came before it, and no tool has spared its other layers."""
    return weights.stored_quant == "MXFP4" and not weights.resolved.gguf


def _stack(weights: Weights, name: str, blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """The files have `[experts, out, in / 32, 16]` and `[experts, out, in / 32]`, with gate and up alternating."""
    count = 2 if name.endswith(STACKS[0]) else 1
    is_whole = len(scales.shape) == 3 and all(scales.shape) and scales.shape[1] % count == 0
    if not is_whole or blocks.shape != (*scales.shape, 16) or {blocks.dtype, scales.dtype} != {"uint8"}:
        raise CheckpointError(
            f"{blocks.label} is {blocks.dtype} {list(blocks.shape)}, which are no MXFP4 blocks for its scales "
            f"({scales.dtype} {list(scales.shape)})"
        )
    experts, rows, groups = scales.shape
    sources = weights.source(f"{name}_blocks"), weights.source(f"{name}_scales")

    def matrix(expert: int, part: int) -> LazyTensor:
        read = partial(_ggml_blocks, scales.label, *sources, (expert, slice(part, None, count)))
        # It holds every MXFP4 value, which float16 does not.
        return replace(ggml_matrix(blocks.label, "MXFP4", (rows // count, 17 * groups), read), dtype="bfloat16")

    return join_stack([tuple(matrix(e, part) for part in range(count)) for e in range(experts)], transposed=True)


def _ggml_blocks(label: str, blocks: Source, scales: Source, place: tuple[int, slice], rows: Rows) -> np.ndarray:
    """Here a byte holds two neighbours. GGML's holds values i and i + 16, and the scale comes first."""
    pairs, exponents = (source()[place][rows or slice(None)] for source in (blocks, scales))
    if (exponents == _NAN_SCALE).any():
        raise CheckpointError(f"{label} is damaged: a block's scale is NaN")
    words = np.ascontiguousarray(pairs).view(np.uint64)
    first, second, low = words[..., 0], words[..., 1], np.uint64(0x0F0F0F0F0F0F0F0F)
    swapped = (first >> np.uint64(4) ^ second) & low
    even, odd = first ^ swapped << np.uint64(4), second ^ swapped
    found = np.empty((*exponents.shape, 17), np.uint8)
    found[..., 0], found[..., 1::2], found[..., 2::2] = (
        exponents,
        *(one[..., None].view(np.uint8) for one in (even, odd)),
    )
    return found.reshape(len(found), -1)
