"""Layers that keep another tool's packed weights as they are, and multiply by their exact values."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lmkin.modeling.lowbit.layers import packed_product
from lmkin.modeling.lowbit.matrix import row_runs
from lmkin.modeling.lowbit.weight import content_of
from lmkin.weights.block_formats import BLOCK
from lmkin.weights.tensor import LazyTensor


class HeldMatrix:
    """A packed tensor whose bytes are in memory. It offers what a `PackedMatrix` does, and rounds no inputs."""

    def __init__(self, tensor: LazyTensor) -> None:
        assert tensor.form is not None
        self._tensor, (self.rows, self.columns) = tensor, tensor.shape
        bits = tensor.packing.bits if tensor.packing else 8 * tensor.form.block_bytes / BLOCK
        self.nbytes = round(math.prod(tensor.shape) * bits / 8)

    def runs(self) -> Iterator[slice]:
        return row_runs(self.rows, self.columns)

    def float_rows(self, run: slice) -> Tensor:
        return self._tensor.open("cpu")(run)

    def floats(self) -> Tensor:
        return torch.cat([self.float_rows(run) for run in self.runs()])

    def lookup(self, indices: Tensor) -> Tensor:
        wanted, places = indices.unique(return_inverse=True)
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < self.rows:
            raise IndexError("index out of range in self")
        rows = [self._tensor.array(slice(row, row + 1)) for row in wanted.tolist()]
        return torch.from_numpy(np.array(rows, np.float32).reshape(-1, self.columns))[places]

    def multiply(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        """`inputs @ self.T + bias` in float32, a few megabytes of rows at a time."""
        inputs, out = inputs.float(), torch.empty(len(inputs), self.rows, dtype=torch.float32)
        for run in self.runs():
            out[:, run] = inputs @ self.float_rows(run).T
        return out if bias is None else out + bias


class UnpackingLinear(nn.Linear):
    """`transposed` says that the layer it replaces held its weight as `[in, out]`."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, *, transposed: bool) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.weight, self.transposed = weight, transposed
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        matrix: Any = content_of(self.weight)
        # Writing to the weight, as merging an adapter does, makes it float.
        if isinstance(matrix, Tensor) or (self.weight.requires_grad and torch.is_grad_enabled()):
            return super().forward(input)
        product = packed_product(input.reshape(-1, self.in_features), matrix, self.bias)
        return product.view(*input.shape[:-1], self.out_features).to(input.dtype)
