"""The weights that bitsandbytes saved, in 4 or 8 bits."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lmkin.checkpoints.config_edits import unquantized
from lmkin.checkpoints.jsonfile import parse_json
from lmkin.checkpoints.tensor_info import FLOAT_DTYPES, byte_count, is_shape
from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.row_scaled import row_scaled
from lmkin.weights.tensor import LazyTensor, Reader, Rows, bounds

SCALE_BLOCK = 256
"""Double quantisation packs this many block scales together."""
_QUANT_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")


def decode(weights: Weights) -> Weights:
    settings = weights.config.get("quantization_config")
    declared = isinstance(settings, dict) and settings.get("quant_method") in (None, "bitsandbytes")
    if weights.is_paddle or (settings and not declared):
        return weights
    tensors, method = dict(weights.tensors), None
    floats = [one for name, one in tensors.items() if one.is_float and name.endswith(("weight", "bias"))]
    dtype = max(floats, key=lambda one: math.prod(one.shape)).dtype if floats else "float16"

    def take(name: str) -> LazyTensor:
        if name not in tensors:
            raise CheckpointError(f"{weights.name} is saved in bitsandbytes' form, but lacks {name}")
        return tensors.pop(name)

    for name in weights.tensors:
        if match := _QUANT_STATE.fullmatch(name):
            weight, method = match.groups()
            tensors[weight] = _saved_4bit(weight, take(name), take)
        elif name.endswith(".SCB"):
            weight, method = name.removesuffix("SCB") + "weight", "int8"
            layout = tensors.pop(f"{weight}_format", None)
            if layout and layout.load().any():
                raise CheckpointError(f"{layout.label} says that the weight is tiled for a GPU, which is not supported")
            tensors[weight] = replace(row_scaled(take(weight), take(name), 8, 1 / 127), dtype=dtype)
    if settings and not method:
        raise CheckpointError(f"{weights.name} has a quantization_config, but no tensors in bitsandbytes' form")
    return (
        replace(weights, tensors=tensors, config=unquantized(weights.config), stored_quant=method)
        if method
        else weights
    )


def _saved_4bit(name: str, described: LazyTensor, take: Callable[[str], LazyTensor]) -> LazyTensor:
    import torch

    state = parse_json(described.load().numpy().tobytes(), described.label)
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

    def open_4bit(device: Any) -> Reader:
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

    return LazyTensor(tuple(shape), dtype, packed.label, open_4bit, computed=True)
