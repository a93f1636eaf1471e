"""Signed integers with one scale for each row, as `Architecture.packed_bits` describes."""

from dataclasses import replace
from typing import Any

import numpy as np

from lmkin.checkpoints.config_edits import unquantized
from lmkin.errors import CheckpointError
from lmkin.weights.block_formats import BlockFormat
from lmkin.weights.blocks import scaled_integers
from lmkin.weights.encoding import Weights
from lmkin.weights.tensor import LazyTensor, Reader, Rows


def decode(weights: Weights) -> Weights:
    if not (bits := weights.architecture and weights.architecture.packed_bits):
        return weights
    tensors = dict(weights.tensors)
    for name, packed in weights.tensors.items():
        if packed.dtype == "int8":
            tensors[name] = row_scaled(packed, tensors.pop(f"{name}_scale", None), bits)
    method = weights.stored_quant or f"int{bits}"
    return replace(weights, tensors=tensors, config=unquantized(weights.config), stored_quant=method)


def unpack(packed: Any, bits: int) -> Any:
    """The integers in a torch tensor of int8."""
    import torch

    return torch.stack((packed >> 4, packed << 4 >> 4), dim=-1).flatten(1) if bits == 4 else packed


def row_scaled(packed: LazyTensor, scale: LazyTensor | None, bits: int, unit: float = 1.0) -> LazyTensor:
    """Each integer times its row's scale, times `unit`."""
    if packed.dtype != "int8" or len(packed.shape) != 2 or scale is None or scale.shape != packed.shape[:1]:
        raise CheckpointError(f"{packed.label} is not an int8 matrix with a scale for each row beside it")

    def open_floats(device: Any) -> Reader:
        read, scales = packed.open(device), scale.floats(device)[:, None]
        return lambda rows: (unpack(read(rows), bits) * scales[rows or slice(None)]).mul_(unit)

    def blocks(form: BlockFormat, rows: Rows) -> np.ndarray | None:
        integers, scales = unpack(packed.open("cpu")(rows), bits), scale.open("cpu")(rows).float() * unit
        return scaled_integers(integers.numpy(), scales.numpy(), bits, form)

    shape = (packed.shape[0], packed.shape[1] * 8 // bits)
    return packed.with_values(open_floats, shape=shape, dtype=scale.dtype, exact_blocks=blocks)
