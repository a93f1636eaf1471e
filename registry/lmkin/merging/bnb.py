"""Weights as bitsandbytes computes with them: those that it saved, and those that it would make from floats."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from lmkin.checkpoints.adapter_record import BaseQuantization
from lmkin.checkpoints.jsonfile import parse_json
from lmkin.checkpoints.reader import row_chunks
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES, byte_count, is_shape
from lmkin.errors import CheckpointError
from lmkin.merging.sources import Reader, Rows, Source, bounds
from lmkin.safe_imports import import_bitsandbytes

SCALE_BLOCK = 256
"""Double quantisation packs this many block scales together."""
_QUANT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")


def round_trip(source: Source, quantization: BaseQuantization, load_dtype: str) -> Source:
    """An `[out, in]` weight after being loaded in `load_dtype`, quantised, and dequantised to float32."""
    functional = import_bitsandbytes().functional
    dtype, block = getattr(torch, load_dtype), quantization.block_size

    def open_int8(device: torch.device) -> Reader:
        read = source.open(device)

        def read_int8(rows: Rows) -> torch.Tensor:
            values, scales, _ = functional.int8_vectorwise_quant(read(rows).to(dtype).half())
            return functional.int8_vectorwise_dequant(values, scales)

        return read_int8

    def open_4bit(device: torch.device) -> Reader:
        read, columns = source.open(device), source.shape[1]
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

    return replace(source, open=open_int8 if quantization.method == "int8" else open_4bit, computed=True)


def _block_peaks(values: torch.Tensor, block: int) -> torch.Tensor:
    flat = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % block))
    return flat.view(-1, block).abs().amax(1).float()


def unpack(tensors: dict[str, Source]) -> tuple[dict[str, Source], str | None]:
    """`tensors` with each saved bitsandbytes weight as one `[out, in]` float tensor, and the method if there is any."""
    unpacked, method = dict(tensors), None
    floats = [source for name, source in tensors.items() if source.is_float and name.endswith(("weight", "bias"))]
    dtype = max(floats, key=lambda source: math.prod(source.shape)).dtype if floats else "float16"

    def take(name: str) -> Source:
        if name not in unpacked:
            raise CheckpointError(f"the base is saved in bitsandbytes' form, but lacks {name}")
        return unpacked.pop(name)

    for name in tensors:
        if match := _QUANT_STATE.fullmatch(name):
            weight, method = match.groups()
            unpacked[weight] = _saved_4bit(weight, take(name), take)
        elif name.endswith(".SCB"):
            weight, method = name.removesuffix("SCB") + "weight", "int8"
            layout = unpacked.pop(f"{weight}_format", None)
            if layout and layout.load(torch.device("cpu")).any():
                raise CheckpointError(f"{layout.label} says that the weight is tiled for a GPU, which is not supported")
            unpacked[weight] = _saved_int8(take(weight), take(name), dtype)
    return unpacked, method


def _saved_int8(values: Source, scale: Source, dtype: str) -> Source:
    if values.dtype != "int8" or len(values.shape) != 2 or scale.shape != values.shape[:1]:
        raise CheckpointError(f"{values.label} is not an int8 matrix with one scale for each row")

    def open_int8(device: torch.device) -> Reader:
        read, scales = values.open(device), scale.floats(device)[:, None]
        return lambda rows: read(rows) * scales[rows or slice(None)] * (1 / 127)

    return replace(values, dtype=dtype, open=open_int8, computed=True)


def _saved_4bit(name: str, described: Source, take: Callable[[str], Source]) -> Source:
    state = parse_json(described.load(torch.device("cpu")).numpy().tobytes(), described.label)
    shape, block, dtype = state.get("shape", ()), state.get("blocksize", 0), str(state.get("dtype"))
    packed, scale, levels = take(name), take(f"{name}.absmax"), take(f"{name}.quant_map")
    nested = [take(f"{name}.nested_absmax"), take(f"{name}.nested_quant_map")] if "nested_offset" in state else []
    scale_block, offset = state.get("nested_blocksize", SCALE_BLOCK), state.get("nested_offset", 0.0)
    try:
        fits = (
            is_shape(shape)
            and dtype in FLOAT_DTYPES
            and byte_count(packed.shape, packed.dtype) == math.ceil(shape[0] * shape[1] / 2)
            and (scale.shape, levels.shape) == ((math.ceil(math.prod(shape) / block),), (16,))
            and [part.shape for part in nested] in ([], [(math.ceil(scale.shape[0] / scale_block),), (256,)])
        )
    except (TypeError, IndexError, ZeroDivisionError):
        fits = False
    if not fits:
        raise CheckpointError(f"{packed.label} does not have the size that its quant_state gives")

    def open_4bit(device: torch.device) -> Reader:
        data, table = packed.load(device).flatten().view(torch.uint8), levels.floats(device)
        scales = scale.load(device)
        if nested:
            peaks, codes = (part.floats(device) for part in nested)
            scales = codes[scales.int()] * peaks.repeat_interleave(scale_block)[: len(scales)] + offset

        def read_4bit(rows: Rows) -> torch.Tensor:
            start, stop = (row * shape[1] for row in bounds(rows, shape[0]))
            first, last = start // block, math.ceil(stop / block)
            pairs = data[first * block // 2 : last * block // 2]
            values = table[torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten().int()]
            values *= scales[first:last].repeat_interleave(block)[: len(values)]
            return values[start - first * block : stop - first * block].view(-1, shape[1])

        return read_4bit

    return Source(tuple(shape), dtype, packed.label, open_4bit, computed=True)
