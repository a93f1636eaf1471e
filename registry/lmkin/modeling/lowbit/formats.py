"""Rows of floats to rows of GGML blocks."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lmkin.engine import matrix, native
from lmkin.modeling.lowbit import reference
from lmkin.modeling.lowbit.matrix import as_floats
from lmkin.weights.block_formats import BlockFormat, block_format
from lmkin.weights.blocks import whole_blocks
from lmkin.weights.mixes import type_in
from lmkin.weights.tensor import LazyTensor, Rows


def quantize(rows: Tensor, low_bit: str | BlockFormat, *, name: str = "the tensor") -> Tensor:
    """Floats `[rows, columns]` to uint8 `[rows, bytes]`. A last block that is not full repeats its last value."""
    form = type_in(block_format(low_bit), rows.shape[1])
    values = as_floats(rows)
    if native.instruction_set() != native.REFERENCE or not form.is_plain:
        return torch.from_numpy(matrix.quantize(values, form, name, torch.get_num_threads()))
    blocks = reference.quantize(torch.from_numpy(whole_blocks(values)), form)
    return torch.from_numpy(matrix.checked_blocks(blocks.numpy(), form, name))


def block_reader(tensor: LazyTensor, form: BlockFormat) -> Callable[[Rows], Tensor]:
    """Gives runs of rows as blocks: the stored values where the type can hold them, else rounded."""
    opened = functools.cache(tensor.open)

    def read(rows: Rows) -> Tensor:
        exact = tensor.exact_blocks(form, rows)
        if exact is None:
            return quantize(opened("cpu")(rows), form, name=tensor.label)
        return torch.from_numpy(exact if exact.flags.writeable else exact.copy())

    return read
