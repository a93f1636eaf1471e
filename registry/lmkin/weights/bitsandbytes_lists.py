"""4 bits as bitsandbytes 0.41 pickled them, with a list for each layer's `quant_state`.

The layout comes from reading that release and a vendor's loader: no published checkpoint has been opened with it.
"""

import math
from dataclasses import replace

import numpy as np

from lmkin.checkpoints.config_edits import unquantized
from lmkin.checkpoints.layout import entry_file
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError
from lmkin.host.resolve import ResolvedModel
from lmkin.weights.bitsandbytes import SCALE_BLOCK
from lmkin.weights.encoding import Weights
from lmkin.weights.grouped import Parts
from lmkin.weights.packing import Packing
from lmkin.weights.tensor import LazyTensor, Rows, bounds, packed, widened

_BLOCK = 64
_MARKER = ".weight.quant_state.0"


def holds(resolved: ResolvedModel) -> bool:
    settings = resolved.config.get("quantization_config")
    entry = entry_file(resolved.folder) if isinstance(settings, dict) and settings.get("load_in_4bit") else None
    return bool(entry and ".bin" in entry.suffixes and any(map(_is_marker, Checkpoint(resolved.folder).tensors)))


def _is_marker(name: str) -> bool:
    return name.endswith(_MARKER)


def decode(weights: Weights) -> Weights:
    modules = [name.removesuffix(_MARKER) for name in weights.tensors if _is_marker(name)]
    if not modules:
        return weights
    tensors = dict(weights.tensors)
    for module in modules:
        if (shape := weights.shape_of(f"{module}.weight")) is None:
            raise CheckpointError(
                f"{module} in {weights.name} is packed, but is no linear layer that a plugin describes"
            )
        tensors[f"{module}.weight"] = _matrix(Parts(weights, tensors, module, "bitsandbytes 0.41"), shape)
    method = weights.config.get("quantization_config", {}).get("bnb_4bit_quant_type", "nf4")
    return replace(weights, tensors=tensors, config=unquantized(weights.config), stored_quant=method)


def _matrix(parts: Parts, shape: tuple[int, int]) -> LazyTensor:
    count, state = math.prod(shape), "weight.quant_state"
    blocks, is_nested = -(-count // _BLOCK), parts.has(f"{state}.4.0")
    data, levels = parts.take("weight.data", (-(-count // 2), 1), "uint8"), parts.take(f"{state}.6", (16,))
    stored = parts.take(f"{state}.0", (blocks,), "uint8" if is_nested else "float32")
    nested = [("4.0", ()), ("4.1.0", (-(-blocks // SCALE_BLOCK),)), ("4.1.1", (256,))] if is_nested else []
    inner = [parts.take(f"{state}.{place}", size) for place, size in nested]

    def values(rows: Rows) -> np.ndarray:
        start, stop = (row * shape[1] for row in bounds(rows, shape[0]))
        first, last = start // _BLOCK, -(-stop // _BLOCK)
        scales = stored()[first:last]
        if inner:
            offset, peaks, table = (widened(part()) for part in inner)
            scales = table[scales] * peaks[np.arange(first, last) // SCALE_BLOCK] + offset
        if not np.isfinite(scales).all():
            raise CheckpointError(f"{parts.label} is damaged: a scale is NaN or infinite")
        table, byte = widened(levels()), np.arange(256)
        pairs = np.stack([table[byte >> 4], table[byte & 15]], axis=1)
        flat = pairs.take(data()[first * _BLOCK // 2 : last * _BLOCK // 2, 0], axis=0).reshape(-1)
        flat *= scales.repeat(_BLOCK)[: len(flat)]
        return flat[start - first * _BLOCK : stop - first * _BLOCK].reshape(-1, shape[1])

    return packed(parts.label, shape, "float16", Packing("4-bit bitsandbytes", 8 * parts.bytes / count), values)
