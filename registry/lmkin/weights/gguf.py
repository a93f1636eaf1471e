"""The tensors of a GGUF file, under the names and in the row order of the model that its config describes."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np

from lmkin.architecture import Architecture
from lmkin.checkpoints.config_edits import with_dtype
from lmkin.checkpoints.reader import Checkpoint
from lmkin.errors import CheckpointError, UsageError
from lmkin.gguf.rotary import TABLES
from lmkin.gguf.tensors import as_stored
from lmkin.host.gguf_folder import gguf_target
from lmkin.host.resolve import ResolvedModel
from lmkin.weights.encoding import Source, Weights
from lmkin.weights.ggml_types import ggml_matrix
from lmkin.weights.roles import DecoderWeights, shifted
from lmkin.weights.tensor import LazyTensor, Rows, from_arrays


def holds(resolved: ResolvedModel) -> bool:
    """Whether it is a GGUF file with quantised tensors."""
    return bool(resolved.gguf) and any(info.ggml_type for info in Checkpoint(resolved.folder).tensors.values())


def decode(weights: Weights) -> Weights:
    if (file := weights.resolved.gguf) is None:
        return weights
    if (network := weights.architecture) is None:
        raise UsageError(f"{file} cannot be opened: {weights.resolved.description}.")
    tensors = {name: _tensor(weights, name) for name in weights.tensors if name not in TABLES}
    in_file = as_stored(network, gguf_target(file), tensors)
    by_role = DecoderWeights(replace(weights, tensors=tensors | _absent_biases(in_file, tensors)), in_file)
    tensors = by_role.arranged(network.names, interleaved=any(rotary.interleaved for rotary in network.rotaries))
    if network.offset_norms:
        tensors |= {name: shifted(one, -1) for name, one in tensors.items() if name.endswith("norm.weight")}
    kinds = sorted({info.ggml_type for info in weights.checkpoint.tensors.values() if info.ggml_type})
    config = with_dtype(weights.config, "float16", "torch_dtype") if kinds else weights.config
    return replace(weights, tensors=tensors, config=config, stored_quant=" and ".join(kinds) or None)


def _absent_biases(network: Architecture, tensors: Collection[str]) -> dict[str, LazyTensor]:
    """Zeros for a bias of the attention that no block has: transformers' Llama has all four or none."""
    absent: dict[str, LazyTensor] = {}
    for roles in (("q", "k", "v"), ("out",)):
        rows = {f"{path}.bias": one.rows for path, one in network.layers() if one.bias and one.role in roles}
        if rows.keys().isdisjoint(tensors):
            absent |= {name: _zeros(name, count) for name, count in rows.items()}
    return absent if len(absent) < sum(one.bias for _, one in network.layers()) else {}


def _zeros(name: str, count: int) -> LazyTensor:
    return from_arrays(name, (count,), "float32", lambda rows: np.zeros(count, np.float32)[rows or slice(None)])


def _tensor(weights: Weights, name: str) -> LazyTensor:
    """A stack of experts is one tall matrix."""
    info, plain = weights.checkpoint.tensors[name], weights.tensors[name]
    shape = (math.prod(info.shape[:-1]), info.shape[-1])
    if info.ggml_type and len(info.shape) > 1:
        return ggml_matrix(plain.label, info.ggml_type, shape, partial(_rows, weights.source(name), shape))
    if not info.is_float:
        raise CheckpointError(f"{plain.label} is {info.ggml_type or info.dtype}, where floats are expected")
    if len(info.shape) <= 2:
        return plain
    return from_arrays(plain.label, shape, info.dtype, partial(_rows, weights.source(name), shape))


def _rows(source: Source, shape: tuple[int, int], rows: Rows) -> np.ndarray:
    return source().reshape(shape)[rows or slice(None)]
