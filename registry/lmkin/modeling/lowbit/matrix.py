"""A quantised matrix in a torch model: the engine's tiles, held by a tensor."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lmkin.engine import native
from lmkin.engine.matrix import Arena, FloatMatrix, TiledMatrix, multiply, row_runs
from lmkin.modeling.lowbit import reference
from lmkin.weights.block_formats import BlockFormat


def as_floats(tensor: Tensor | None) -> Any:
    """A tensor as the kernels read it: a buffer of contiguous float32."""
    if tensor is None:
        return None
    tensor = tensor if tensor.dtype is torch.float32 else tensor.float()
    return tensor.contiguous().numpy(force=True)


def as_float_matrix(tensor: Tensor) -> FloatMatrix:
    """Without a copy, where the kernels know its dtype."""
    tensor = tensor.detach()
    return FloatMatrix((tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy())


class CompactMatrix:
    """`[rows, columns]` in any form that is smaller than floats."""

    rows: int
    columns: int
    nbytes: int

    def float_rows(self, run: slice) -> Tensor:
        raise NotImplementedError

    def runs(self) -> Iterator[slice]:
        return row_runs(self.rows, self.columns)

    def floats(self) -> Tensor:
        return self.float_rows(slice(0, self.rows))

    def multiply(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        """`inputs @ self.T + bias` in float32, a few megabytes of rows at a time."""
        inputs, out = inputs.float(), torch.empty(len(inputs), self.rows, dtype=torch.float32)
        for run in self.runs():
            out[:, run] = inputs @ self.float_rows(run).T
        return out if bias is None else out + bias.float()

    def multiply_back(self, gradient: Tensor) -> Tensor:
        """`gradient @ self`."""
        onward = gradient.new_zeros(len(gradient), self.columns)
        for run in self.runs():
            onward.addmm_(gradient[:, run], self.float_rows(run).to(gradient.dtype))
        return onward


class PackedMatrix(CompactMatrix):
    """`[rows, columns]` in blocks. `data` holds them in tiles, or as rows without the kernels."""

    def __init__(self, form: BlockFormat, rows: int, columns: int, arena: Arena | None = None) -> None:
        self.rows, self.columns = rows, columns
        self.allocate(form, arena)

    def allocate(self, form: BlockFormat, arena: Arena | None) -> None:
        """Room for blocks of this type. Any that it held are gone."""
        self.form, self.data = form, torch.from_numpy(TiledMatrix.empty(form, self.rows, self.columns, arena).data)
        self.nbytes = self.data.nbytes

    @property
    def tiled(self) -> TiledMatrix:
        """The same memory, as the engine takes it."""
        return TiledMatrix(self.form, self.rows, self.columns, self.data.numpy())

    def share_memory_(self) -> None:
        if not self.is_shared():  # A copy, since a running engine may be reading the old memory.
            self.data = torch.empty_like(self.data).share_memory_().copy_(self.data)

    def is_shared(self) -> bool:
        return self.data.is_shared()

    def write(self, run: slice, blocks: Tensor) -> None:
        """Store GGML blocks as one of `runs`."""
        if native.kernels is None:
            self.data[run] = blocks
        else:
            self.tiled.write(run, blocks.numpy(), torch.get_num_threads())

    def blocks(self, run: slice) -> Tensor:
        """One of `runs` as GGML blocks."""
        if native.kernels is None:
            return self.data[run]
        return torch.from_numpy(self.tiled.blocks(run, torch.get_num_threads()))

    def lookup(self, indices: Tensor) -> Tensor:
        """The rows with these numbers, as float32 `[*indices.shape, columns]`."""
        flat = indices.reshape(-1).to(torch.int64).contiguous()
        if native.kernels is None:
            values = reference.dequantize(self.data[: self.rows].index_select(0, flat), self.form)[:, : self.columns]
        else:
            values = torch.from_numpy(self.tiled.lookup(flat.numpy(), torch.get_num_threads()))
        return values.reshape(*indices.shape, self.columns)

    def float_rows(self, run: slice) -> Tensor:
        return self.lookup(torch.arange(run.start, run.stop))

    def multiply(self, inputs: Tensor, bias: Tensor | None = None) -> Tensor:
        """With the inputs, `[tokens, columns]`, rounded to 8 bits."""
        if native.instruction_set() != native.REFERENCE:
            return torch.from_numpy(multiply(self.tiled, as_floats(inputs), as_floats(bias), torch.get_num_threads()))
        return super().multiply(reference.round_inputs(inputs.float(), self.form), bias)
