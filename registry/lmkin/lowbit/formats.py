"""Rows of floats to rows of GGML blocks, and back."""

import torch
from torch import Tensor

from lmkin.errors import CheckpointError
from lmkin.lowbit import native, reference
from lmkin.lowbit.block_format import BLOCK, FORMATS, BlockFormat, block_format, blocks_in

__all__ = ["BLOCK", "FORMATS", "BlockFormat", "block_format", "dequantize", "quantize", "quantize_scaled_integers"]


def quantize(rows: Tensor, low_bit: str | BlockFormat, *, name: str = "the tensor") -> Tensor:
    """Floats `[rows, columns]` to uint8 `[rows, bytes]`. A last block that is not full repeats its last value."""
    form = block_format(low_bit)
    values = _whole_blocks(rows.detach().to(torch.float32)).contiguous()
    chosen = native.instruction_set()
    if chosen == native.REFERENCE:
        blocks = reference.quantize(values, form)
    else:
        blocks = torch.empty(len(values), form.row_bytes(values.shape[1]), dtype=torch.uint8)
        sizes = len(values), blocks_in(values.shape[1])
        native.kernels.quantize(chosen, torch.get_num_threads(), form.code, *sizes, values.numpy(), blocks.numpy())
    if not scales_are_finite(blocks, form):
        raise CheckpointError(f"{name} cannot be quantised: it holds NaN, infinity or values beyond float16's range")
    return blocks


def quantize_scaled_integers(integers: Tensor, scales: Tensor, bits: int, form: BlockFormat) -> Tensor | None:
    """Blocks that hold exactly these signed `bits`-bit integers times each row's scale, or None if none can."""
    offset = 0 if form.bits == 8 else 2 ** (form.bits - 1)
    header = torch.stack([scales.float(), scales.float() * -offset][: 1 + form.has_minimum], dim=1)
    if bits > form.bits or not torch.equal(header.half().float(), header):
        return None
    header = header.repeat_interleave(blocks_in(integers.shape[1]), dim=0)
    stored = _whole_blocks(integers).reshape(-1, BLOCK) + offset
    return reference.join_fields(header, stored, form).view(len(integers), -1)


def dequantize(blocks: Tensor, low_bit: str | BlockFormat, columns: int | None = None) -> Tensor:
    """Uint8 `[rows, bytes]` to float32 `[rows, columns]`; by default, all the columns that the blocks hold."""
    form = block_format(low_bit)
    if blocks.dtype != torch.uint8 or blocks.ndim != 2 or blocks.shape[1] % form.block_bytes:
        raise CheckpointError(f"{blocks.dtype} {list(blocks.shape)} is not rows of {form.name} blocks")
    return reference.dequantize(blocks, form)[:, :columns]


def scales_are_finite(blocks: Tensor, form: BlockFormat) -> bool:
    high_bytes = blocks.numpy().reshape(-1, form.block_bytes)[:, 1 : form.header_bytes : 2]
    return not (high_bytes & 0x7C == 0x7C).any()


def _whole_blocks(rows: Tensor) -> Tensor:
    missing = -rows.shape[1] % BLOCK
    return torch.cat([rows, rows[:, -1:].expand(-1, missing)], dim=1) if missing else rows
