"""8-bit floats with a scale for each tensor, row or tile, as transformers, vLLM and llm-compressor save them.

Only the weights are read. Scales for activations and for the cache let a GPU compute in FP8, and floats need none.
"""

import functools
import math
import re
from dataclasses import replace
from typing import Any

import numpy as np

from lmkin.checkpoints.config_edits import unquantized
from lmkin.checkpoints.tensor_info import COMPUTE_DTYPES
from lmkin.errors import CheckpointError
from lmkin.weights.encoding import Weights
from lmkin.weights.grouped import Settings
from lmkin.weights.tensor import LazyTensor, Rows, bounds, from_arrays

METHOD = "fp8"
OTHER_READERS = ("triton",)
_MANTISSA_BITS = {"float8_e4m3fn": 3, "float8_e5m2": 2}
_SCALES = ("_scale_inv", "_scale")
_FOR_ACTIVATIONS = re.compile(r"[._]((input|activation|output|q|k|v|kv|prob)_scale(_ub)?|input_zero_point)$")


def describes(settings: Settings) -> bool:
    if (method := str(settings.get("quant_method")).lower()) != "compressed-tensors":
        return method in (METHOD, "fbgemm_fp8") or (method, settings.get("quant_algo")) == ("modelopt", "FP8")
    schemes = _schemes(settings)
    return bool(schemes) and all((one.get("type"), one.get("num_bits")) == ("float", 8) for one in schemes)


def _schemes(settings: Settings) -> list[Settings]:
    groups = settings.get("config_groups")
    found = [one.get("weights") for one in groups.values() if isinstance(one, dict)] if isinstance(groups, dict) else []
    return [one if isinstance(one, dict) else {} for one in found]


def refusal(settings: Settings) -> str | None:
    if settings.get("expert_dtype") not in (None, METHOD):
        return f"FP8 with experts in {settings['expert_dtype']!r:.40}"
    return "FP8 with a transform_config" if settings.get("transform_config") else None


def decode(weights: Weights, settings: Settings) -> Weights:
    tensors = {name: one for name, one in weights.tensors.items() if not _FOR_ACTIVATIONS.search(name)}
    tiles = [settings.get("weight_block_size"), *(one.get("block_structure") for one in _schemes(settings))]
    tile = next((one for one in tiles if isinstance(one, list) and len(one) == 2), [None, None])
    names = [name for name, one in tensors.items() if one.dtype in _MANTISSA_BITS]
    if not names:
        raise CheckpointError(f"{weights.name} says that it is quantised to FP8, but has no such tensors")
    for name in names:
        if (scale := next((name + end for end in _SCALES if name + end in tensors), None)) is None:
            raise CheckpointError(f"{weights.name} is saved in FP8, but lacks {name}{_SCALES[0]} or {name}{_SCALES[1]}")
        tensors[name] = _scaled(weights, name, scale, tile)
        del tensors[scale]
    return replace(weights, tensors=tensors, config=unquantized(weights.config), stored_quant="FP8")


def _scaled(weights: Weights, name: str, scale: str, tile: list[Any]) -> LazyTensor:
    """A matrix, or a stack of experts' matrices."""
    stored, found = weights.tensors[name], weights.tensors[scale].shape
    grid = (*found, *[1] * (len(stored.shape) - len(found)))
    stated = [None] * (len(grid) - 2) + tile
    steps = [_step(*axis) for axis in zip(stored.shape, grid, stated, strict=False)]
    if len(grid) != len(stored.shape) or len(grid) < 2 or not all(steps):
        raise CheckpointError(
            f"{weights.tensors[scale].label} has the wrong shape: {list(found)} does not tile {list(stored.shape)}"
        )

    def values(rows: Rows) -> np.ndarray:
        start, stop = bounds(rows, stored.shape[0])
        scales = _scales(weights, scale).reshape(grid)[np.arange(start, stop) // steps[0]]
        for axis in range(1, len(grid)):
            if grid[axis] > 1:
                scales = scales.take(np.arange(stored.shape[axis]) // steps[axis], axis)
        numbers = _table(stored.dtype).take(weights.checkpoint.read_bytes(name, slice(start, stop)))
        numbers = numbers.reshape(stop - start, *stored.shape[1:])
        numbers *= scales
        if not np.isfinite(numbers).all():
            raise CheckpointError(f"{stored.label} is damaged: a value or a scale is NaN or infinite")
        return numbers

    dtype = weights.resolved.dtype
    return from_arrays(stored.label, stored.shape, dtype if dtype in COMPUTE_DTYPES else "bfloat16", values)


def _step(size: int, count: int, stated: object) -> int:
    """How many values along an axis share a scale, or 0 if that many scales cannot cover it."""
    if type(stated) is int and stated > 0 and math.ceil(size / stated) == count:
        return stated
    return size // count if count and size % count == 0 else 0


def _scales(weights: Weights, name: str) -> np.ndarray:
    if (tensor := weights.tensors[name]).dtype in ("float8_e8m0fnu", "uint8"):  # A byte is an exponent.
        return np.exp2(weights.checkpoint.read_bytes(name).astype(np.float32) - 127)
    return tensor.array()


@functools.cache
def _table(dtype: str) -> np.ndarray:
    """The value of each byte."""
    bits, codes = _MANTISSA_BITS[dtype], np.arange(128)
    exponents, fractions = codes >> bits, (codes & (2**bits - 1)) / 2**bits
    sizes = (fractions + (exponents > 0)) * np.exp2(np.maximum(exponents, 1) - (2 ** (6 - bits) - 1))
    sizes[127 if bits == 3 else 124 :] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)
