"""Matrices that stay as another tool packed them. They multiply by their exact values, and round no inputs."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from lmkin.modeling.lowbit.matrix import CompactMatrix
from lmkin.weights import row_scaled
from lmkin.weights.tensor import LazyTensor


class HeldMatrix(CompactMatrix):
    """A packed tensor whose bytes are in memory."""

    def __init__(self, tensor: LazyTensor) -> None:
        assert tensor.form is not None
        self._tensor, (self.rows, self.columns) = tensor, tensor.shape
        bits = tensor.packing.bits if tensor.packing else 8 * tensor.form.block_bytes / tensor.form.block_size
        self.nbytes = round(math.prod(tensor.shape) * bits / 8)

    def float_rows(self, run: slice) -> Tensor:
        return self._tensor.open("cpu")(run)

    def floats(self) -> Tensor:
        return self._tensor.as_dtype(torch.float32)

    def lookup(self, indices: Tensor) -> Tensor:
        wanted, places = indices.unique(return_inverse=True)
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < self.rows:
            raise IndexError("index out of range in self")
        rows = [self._tensor.array(slice(row, row + 1)) for row in wanted.tolist()]
        return torch.from_numpy(np.array(rows, np.float32).reshape(-1, self.columns))[places]


class RowScaledMatrix(CompactMatrix):
    """As `Architecture.packed_bits` describes. It works on its tensors' own device, in `dtype`."""

    def __init__(self, integers: Tensor, scales: Tensor, bits: int, dtype: torch.dtype) -> None:
        self._integers, self._scales, self._bits, self._dtype = integers, scales, bits, dtype
        self.rows, self.columns = len(integers), integers.shape[1] * 8 // bits

    def runs(self) -> Iterator[slice]:
        yield slice(0, self.rows)

    def float_rows(self, run: slice) -> Tensor:
        integers = row_scaled.unpack(self._integers[run], self._bits)
        return integers.to(self._dtype) * self._scales[run, None].to(self._dtype)

    def multiply(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        product = nn.functional.linear(inputs, self.floats())
        return product if bias is None else product + bias
