"""Rows of floats to rows of GGML blocks."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from lmkin.engine import native
from lmkin.errors import CheckpointError
from lmkin.modeling.lowbit import reference
from lmkin.weights.block_formats import BlockFormat, block_format, blocks_in
from lmkin.weights.blocks import scales_are_finite, whole_blocks
from lmkin.weights.tensor import LazyTensor, Rows


def quantize(rows: Tensor, low_bit: str | BlockFormat, *, name: str = "the tensor") -> Tensor:
    """Floats `[rows, columns]` to uint8 `[rows, bytes]`. A last block that is not full repeats its last value."""
    form = block_format(low_bit)
    values = torch.from_numpy(whole_blocks(rows.detach().float().contiguous().numpy()))
    chosen = native.instruction_set()
    if chosen == native.REFERENCE:
        blocks = reference.quantize(values, form)
    else:
        blocks = torch.empty(len(values), form.row_bytes(values.shape[1]), dtype=torch.uint8)
        sizes = len(values), blocks_in(values.shape[1])
        native.kernels.quantize(chosen, torch.get_num_threads(), form.code, *sizes, values.numpy(), blocks.numpy())
    if not scales_are_finite(blocks.numpy(), form):
        raise CheckpointError(f"{name} cannot be quantised: it holds NaN, infinity or values beyond float16's range")
    return blocks


def block_reader(tensor: LazyTensor, form: BlockFormat) -> Callable[[Rows], Tensor]:
    """Gives runs of rows as blocks: the stored values where the type can hold them, else rounded."""
    opened = functools.cache(tensor.open)

    def read(rows: Rows) -> Tensor:
        exact = tensor.exact_blocks(form, rows)
        return quantize(opened("cpu")(rows), form, name=tensor.label) if exact is None else torch.from_numpy(exact)

    return read
