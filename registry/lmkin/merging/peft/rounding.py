"""Float weights as bitsandbytes computed with them in training."""

import math
from typing import Any

import torch

from lmkin.adapters.record import BaseQuantization
from lmkin.checkpoints.reader import row_chunks
from lmkin.compat.bitsandbytes import import_bitsandbytes
from lmkin.merging.completeness import damaged
from lmkin.weights.bitsandbytes import SCALE_BLOCK
from lmkin.weights.tensor import LazyTensor, Reader, Rows, bounds, peak


def round_trip(source: LazyTensor, quantization: BaseQuantization, load_dtype: str) -> LazyTensor:
    """An `[out, in]` weight after being loaded in `load_dtype`, quantised, and dequantised to float32."""
    functional = import_bitsandbytes().functional
    dtype, block = getattr(torch, load_dtype), quantization.block_size

    def open_finite(device: torch.device) -> Reader:
        read = source.open(device)

        def read_finite(rows: Rows) -> torch.Tensor:
            if not math.isfinite(peak(values := read(rows))):  # Quantising would make a number of it.
                raise damaged(source)
            return values

        return read_finite

    def open_int8(device: torch.device) -> Reader:
        read = open_finite(device)

        def read_int8(rows: Rows) -> torch.Tensor:
            values, scales, _ = functional.int8_vectorwise_quant(read(rows).to(dtype).half())
            return functional.int8_vectorwise_dequant(values, scales)

        return read_int8

    def open_4bit(device: torch.device) -> Reader:
        read, columns = open_finite(device), source.shape[1]
        # Blocks run on from row to row, so rows are quantised in groups that hold whole blocks.
        group = block // math.gcd(block, columns)

        def quantize(start: int, stop: int) -> tuple[torch.Tensor, Any]:
            rows = read(slice(start, stop)).to(dtype)
            return functional.quantize_4bit(rows, blocksize=block, quant_type=quantization.method)

        scales = None
        if quantization.double_quant:
            groups = row_chunks((math.ceil(source.shape[0] / group), group * columns))
            spans = (slice(rows.start * group, rows.stop * group) for rows in groups if rows)
            exact = torch.cat([_block_peaks(read(rows).to(dtype), block) for rows in spans])
            mean = exact.mean()
            scales = functional.dequantize_blockwise(
                *functional.quantize_blockwise(exact - mean, blocksize=SCALE_BLOCK)
            )
            scales += mean

        def read_4bit(rows: Rows) -> torch.Tensor:
            start, stop = bounds(rows, source.shape[0])
            first = start - start % group
            packed, state = quantize(first, stop + -stop % group)
            if scales is not None:
                state.absmax = scales[first * columns // block :][: len(state.absmax)].contiguous()
            # Flat, because the CPU kernel is only right for rows of whole blocks.
            count = math.prod(state.shape)
            state.shape, state.dtype = torch.Size([count]), torch.float32
            return functional.dequantize_4bit(packed, state).reshape(-1, columns)[start - first : stop - first]

        return read_4bit

    return source.with_values(open_int8 if quantization.method == "int8" else open_4bit)


def _block_peaks(values: torch.Tensor, block: int) -> torch.Tensor:
    flat = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % block))
    return flat.view(-1, block).abs().amax(1).float()
